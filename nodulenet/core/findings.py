"""What the detector reports of one scan, and how that is saved and loaded."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np

from nodulenet import NOTICE, __version__
from nodulenet.base.errors import DataError, UsageError
from nodulenet.base.files import StrPath, write_json
from nodulenet.core.nodule import Nodule, Unmeasured, as_point
from nodulenet.core.output_kinds import file_of
from nodulenet.core.result_folder import SCHEMA_VERSION, damaged, read_document
from nodulenet.core.scan import RAS_TO_LPS, Grid, Scan

_GRID_KEYS = ("size", "spacing_mm", "origin_mm", "axes")
_NO_MASKS = "This result was stored without masks, so its nodules have no outlines."


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Findings:
    """The nodules of one scan, most probable first. Every edit gives new findings."""

    scan_id: str
    nodules: tuple[Nodule, ...]
    grid: Grid = field(repr=False, compare=False)
    threshold: float
    model_sha256: str
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    source: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # as `Scan.describe` gives it
    run_time: str | None = field(default_factory=_now, compare=False)
    searched_ml: Mapping[str, float] | None = field(default=None, hash=False)  # of the `left` and the `right` lung
    lung_mask: Callable[[], np.ndarray] | None = field(default=None, repr=False, compare=False)  # 1 left, 2 right
    lungs_wholly_searched: bool | None = None
    unmeasured: tuple[Unmeasured, ...] = ()  # of the points that `Detector.measure` was given
    assessment: Mapping[str, Any] | None = field(default=None, hash=False)  # the exam's category by a guideline
    comparison: tuple[str, ...] = ()  # with the scan before, in words
    review: str | None = None  # that a reader has changed these findings, in words

    def __post_init__(self) -> None:
        nodules = tuple(self.nodules)
        for label, count in Counter(nodule.label for nodule in nodules).items():
            if count > 1 or not 0 < label < 2**16:
                raise UsageError(f"Each nodule needs a label of its own, from 1 to 65535; {count} have {label}.")
        first_with = {nodule.id: nodule for nodule in reversed(nodules)}  # An edited copy of a nodule is another one.
        object.__setattr__(self, "nodules", tuple(n if first_with[n.id] is n else replace(n, id="") for n in nodules))

    def __iter__(self) -> Iterator[Nodule]:
        return iter(self.nodules)

    def __len__(self) -> int:
        return len(self.nodules)

    @overload
    def __getitem__(self, index: int) -> Nodule: ...

    @overload
    def __getitem__(self, index: slice) -> "Findings": ...

    def __getitem__(self, index: int | slice) -> "Nodule | Findings":
        return self.with_nodules(self.nodules[index]) if isinstance(index, slice) else self.nodules[index]

    def with_nodules(self, nodules: Iterable[Nodule]) -> "Findings":
        """Categories go, since they may no longer hold."""
        ungraded = (replace(n, category=None, category_row=None) if n.category else n for n in nodules)
        return replace(self, nodules=tuple(ungraded), assessment=None)

    def with_changed(self, id: str, **changes: Any) -> "Findings":
        """With other values for some fields of one nodule."""
        if id not in {nodule.id for nodule in self}:
            raise UsageError(f"{self.scan_id} has no nodule with the id {id!r}.")
        return self.with_nodules(replace(nodule, **changes) if nodule.id == id else nodule for nodule in self)

    def with_added(self, scan: Scan, mask: np.ndarray, **known: Any) -> "Findings":
        """With one more nodule, measured from a mask on the scan's grid. `known` sets fields, such as `type`."""
        if np.shape(mask) != scan.grid.shape:
            raise UsageError(f"The mask has the shape {np.shape(mask)}, and the scan {scan.grid.shape}.")
        known.setdefault("label", 1 + max((nodule.label for nodule in self), default=0))
        return self.with_nodules([*self, Nodule.from_mask(scan, mask, **known)])

    def instance_mask(self) -> np.ndarray:
        """One volume on the scan's grid, with each nodule's label. Where two overlap, the earlier one shows."""
        labels = np.zeros(self.grid.shape, np.uint8 if all(nodule.label < 256 for nodule in self) else np.uint16)
        for nodule in reversed(self.nodules):
            labels[nodule.mask_region][nodule.mask] = nodule.label
        return labels

    def document(self) -> dict[str, Any]:
        """The content of `nodules.json`. docs/results.md describes each key."""
        grid = self.grid
        geometry = (grid.shape[::-1], grid.spacing[::-1].tolist(), grid.origin.tolist(), grid.axes[::-1].tolist())
        first = {"id": self.scan_id, "path": "", "series_uid": None, **dict(zip(_GRID_KEYS, geometry))}
        return {
            "schema_version": SCHEMA_VERSION,
            "notice": NOTICE,
            "package_version": __version__,
            "model_sha256": self.model_sha256,
            "threshold": self.threshold,
            "coordinate_system": "LPS",
            "input": first | dict(self.source),
            "warnings": self.warnings,
            "notes": self.notes,
            "nodules": [nodule.record() for nodule in self],
            "run_time": self.run_time,
            "searched_ml": self.searched_ml,
            "lungs_wholly_searched": self.lungs_wholly_searched,
            "unmeasured": [asdict(point) for point in self.unmeasured],
            "assessment": self.assessment,
            "comparison": self.comparison,
            "review": self.review,
        }

    def save(self, folder: StrPath) -> None:
        """Writes `nodules.json`, which is all that `load` needs."""
        write_json(Path(folder, file_of("json")), self.document())

    @classmethod
    def load(cls, folder: StrPath) -> "Findings":
        """Reads a scan's result folder, of any release, with the nodules' masks."""
        folder = Path(folder).parent if Path(folder).name == file_of("json") else Path(folder)
        document = read_document(folder)
        try:
            return cls._from_document(document, folder)
        except _SIGNS_OF_DAMAGE as error:
            raise damaged(folder, error) from error

    @classmethod
    def _from_document(cls, document: dict[str, Any], folder: Path) -> "Findings":
        source = document["input"]
        mask_file = folder / file_of("mask")
        lungs_file = folder / file_of("lungs")
        lacks_masks = any("mask" not in record for record in document["nodules"])
        labels = _labels(mask_file) if lacks_masks and mask_file.exists() else None
        grid = _stored_grid(source, mask_file)
        if labels is not None and labels.shape != grid.shape:
            raise ValueError(f"{mask_file.name} is of another scan")
        return cls(
            scan_id=source["id"],
            nodules=tuple(Nodule.from_record(record, labels) for record in document["nodules"]),
            grid=grid,
            threshold=document["threshold"],
            model_sha256=document["model_sha256"],
            warnings=(*document["warnings"], *([_NO_MASKS] if lacks_masks and labels is None else [])),
            notes=tuple(document["notes"]),
            source={key: value for key, value in source.items() if key not in ("id", *_GRID_KEYS)},
            run_time=document.get("run_time"),
            searched_ml=document.get("searched_ml"),
            lung_mask=partial(_labels, lungs_file) if lungs_file.exists() else None,
            lungs_wholly_searched=document.get("lungs_wholly_searched"),
            unmeasured=tuple(
                Unmeasured(point["label"], as_point(point["center_mm"]), point["remark"])
                for point in document.get("unmeasured", ())
            ),
            assessment=document.get("assessment"),
            comparison=tuple(document.get("comparison", ())),
            review=document.get("review"),
        )


_SIGNS_OF_DAMAGE = (ValueError, KeyError, TypeError, UsageError, OSError, EOFError, zlib.error)


def _nifti(path: Path) -> Any:
    import nibabel

    try:
        return nibabel.load(path)
    except nibabel.filebasedimages.ImageFileError as error:
        raise ValueError(error) from error


def _labels(path: Path) -> np.ndarray:
    return np.asarray(_nifti(path).dataobj).T


def _stored_grid(source: Mapping[str, Any], mask_file: Path) -> Grid:
    if "size" in source:
        size, spacing, origin, axes = (source[key] for key in _GRID_KEYS)
        return Grid.of_lists(size[::-1], origin, (np.array(axes) * np.array(spacing)[:, None])[::-1].tolist())
    if not mask_file.exists():
        raise DataError(f"{mask_file.parent}: it was written with neither JSON nor a mask. Run the scan again.")
    image = _nifti(mask_file)
    columns = image.affine[:3] * RAS_TO_LPS[:, None]
    return Grid(image.shape[::-1], columns[:, 3], columns[:, 2::-1].T)
