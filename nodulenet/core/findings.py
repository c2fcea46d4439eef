"""What the detector reports of one scan, and how that is saved and loaded."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, overload

import numpy as np

from nodulenet.core.about import NOTICE, __version__
from nodulenet.core.anatomy import Anatomy
from nodulenet.core.errors import DataError, UsageError
from nodulenet.core.files import StrPath, json_text
from nodulenet.core.nodule import Nodule, Unmeasured, as_point
from nodulenet.core.output_kinds import file_of
from nodulenet.core.output_manifests import case_manifest
from nodulenet.core.risk_factors import RiskFactors
from nodulenet.core.scan import Grid, Scan
from nodulenet.core.stored_findings import (
    GRID_KEYS,
    NO_GRID,
    SCHEMA_VERSION,
    completed_document,
    geometry_of,
    naming_damage,
    stored_document,
    stored_lungs,
)

_NO_MASKS = "This result was stored without masks, so its nodules have no outlines."
_LARGEST_LABEL = np.iinfo(np.uint16).max


def now() -> str:
    """The time in UTC, to a second, as stored files have it."""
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
    run_time: str | None = field(default_factory=now, compare=False)
    searched_ml: Mapping[str, float] | None = field(default=None, hash=False)  # of the `left` and the `right` lung
    lung_mask: Callable[[], np.ndarray] | None = field(default=None, repr=False, compare=False)  # 1 left, 2 right
    lungs_wholly_searched: bool | None = None
    unmeasured: tuple[Unmeasured, ...] = ()  # of the points that `Detector.measure` was given
    assessment: Mapping[str, Any] | None = field(default=None, hash=False)  # the exam's category by a guideline
    comparison: tuple[str, ...] = ()  # with the scan before, in words
    review: str | None = None  # that a reader has changed these findings, in words
    anatomy: Anatomy | None = field(default=None, repr=False, compare=False)
    emphysema: Mapping[str, Any] | None = field(default=None, hash=False)
    risk_factors: RiskFactors = field(default_factory=RiskFactors)
    grading_threshold: float | None = None  # None is the default one
    since_review: tuple[str, ...] = ()  # what the reader has not seen, in words

    def __post_init__(self) -> None:
        nodules = tuple(self.nodules)
        for label, count in Counter(nodule.label for nodule in nodules).items():
            if count > 1 or not 0 < label <= _LARGEST_LABEL:
                raise UsageError(
                    f"Each nodule needs a label of its own, from 1 to {_LARGEST_LABEL}; {count} have {label}."
                )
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
        """Replaces the nodules.

        Args:
            nodules: The nodules to have instead.

        Returns:
            New findings. Their categories are dropped, since they may no longer hold.
        """
        ungraded = (replace(n, category=None, category_row=None) if n.category else n for n in nodules)
        return replace(self, nodules=tuple(ungraded), assessment=None)

    def as_measured(self) -> "Findings":
        """Without all that was concluded of them: categories, risks, the comparison and the review."""
        nodules = tuple(nodule.as_measured() for nodule in self)
        return replace(self, nodules=nodules, assessment=None, comparison=(), review=None, since_review=())

    def with_changed(self, id: str, **changes: Any) -> "Findings":
        """Changes one nodule.

        Args:
            id: The nodule's `id`.
            **changes: New values for its fields, such as `type="part-solid"`.

        Returns:
            New findings.
        """
        if id not in {nodule.id for nodule in self}:
            raise UsageError(f"{self.scan_id} has no nodule with the id {id!r}.")
        return self.with_nodules(replace(nodule, **changes) if nodule.id == id else nodule for nodule in self)

    def with_added(self, scan: Scan, mask: np.ndarray, **known: Any) -> "Findings":
        """Adds a nodule, which is measured from its mask.

        Args:
            scan: The findings' scan.
            mask: A boolean array with the shape of `scan.hu`.
            **known: Values for the nodule's fields, such as `type`.

        Returns:
            New findings, with the nodule last.
        """
        if np.shape(mask) != scan.grid.shape:
            raise UsageError(f"The mask has the shape {np.shape(mask)}, and the scan {scan.grid.shape}.")
        known.setdefault("label", 1 + max((nodule.label for nodule in self), default=0))
        return self.with_nodules([*self, Nodule.from_mask(scan, mask, **known)])

    def instance_mask(self) -> np.ndarray:
        """Paints each nodule's `label` into one volume.

        Returns:
            An integer array with the shape of `scan.hu`. Where two nodules overlap, the earlier one shows.
        """
        labels = np.zeros(self.grid.shape, np.min_scalar_type(max((nodule.label for nodule in self), default=0)))
        for nodule in reversed(self.nodules):
            labels[nodule.mask_region][nodule.mask] = nodule.label
        return labels

    def document(self) -> dict[str, Any]:
        """The content of `nodules.json`. docs/results.md describes each key."""
        first = {"id": self.scan_id, "path": "", "series_uid": None, **geometry_of(self.grid)}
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
            "emphysema": self.emphysema,
            "risk_factors": asdict(self.risk_factors),
            "grading_threshold": self.grading_threshold,
            "since_review": self.since_review,
        }

    def save(self, folder: StrPath) -> None:
        """Writes `nodules.json`, which is all that `load` needs.

        Args:
            folder: Where it goes.
        """
        case_manifest(Path(folder)).write_text(file_of("json"), json_text(self.document()))

    @classmethod
    def load(cls, folder: StrPath) -> "Findings":
        """Reads a scan's results, whichever release wrote them. It changes no file, and needs no torch.

        Args:
            folder: The scan's own folder among the results, or its `nodules.json`.

        Returns:
            The findings, with the nodules' masks.
        """
        folder = Path(folder).parent if Path(folder).name == file_of("json") else Path(folder)
        with naming_damage(folder):
            findings = findings_in(stored_document(folder), folder)
        if findings.grid.shape == NO_GRID.shape:
            raise DataError(f"{folder}: it was written with neither JSON nor a mask. Run the scan again.")
        if any(not nodule.mask.size for nodule in findings):
            findings = replace(findings, warnings=(*findings.warnings, _NO_MASKS))
        return replace(findings, lung_mask=stored_lungs(folder, findings.grid))

    @classmethod
    def from_document(cls, document: Mapping[str, Any], labels: np.ndarray | None = None) -> "Findings":
        """The inverse of `document`. Nodules without a mask get theirs from the instance `labels`."""
        source = document["input"]
        steps = np.array(source["axes"]) * np.array(source["spacing_mm"])[:, None]
        return cls(
            scan_id=source["id"],
            nodules=tuple(Nodule.from_record(record, labels) for record in document["nodules"]),
            grid=Grid.of_lists(source["size"][::-1], source["origin_mm"], steps[::-1].tolist()),
            threshold=float(document["threshold"]),
            model_sha256=document["model_sha256"],
            warnings=tuple(document["warnings"]),
            notes=tuple(document["notes"]),
            source={key: value for key, value in source.items() if key not in ("id", *GRID_KEYS)},
            run_time=document.get("run_time"),
            searched_ml=document.get("searched_ml"),
            lungs_wholly_searched=document.get("lungs_wholly_searched"),
            unmeasured=tuple(
                Unmeasured(point["label"], as_point(point["center_mm"]), point["remark"])
                for point in document.get("unmeasured", ())
            ),
            assessment=document.get("assessment"),
            comparison=tuple(document.get("comparison", ())),
            review=document.get("review"),
            emphysema=document.get("emphysema"),
            risk_factors=RiskFactors(**document.get("risk_factors", {})),
            grading_threshold=document.get("grading_threshold"),
            since_review=tuple(document.get("since_review", ())),
        )


def findings_in(document: dict[str, Any], folder: Path) -> Findings:
    """The findings of a document that is stored in `folder`. Raises `DataError` if it is damaged."""
    with naming_damage(folder):
        return Findings.from_document(*completed_document(document, folder))
