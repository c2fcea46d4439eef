"""Each scan and each mask, resampled once and kept on disk. Tables are joined afresh, so editing one costs nothing."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage

from nodulenet.core.errors import DataError, NoduleNetError
from nodulenet.core.files import replacing, write_json, write_text
from nodulenet.core.scan import AIR_HU, Grid
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case
from nodulenet.io.datasets import Record
from nodulenet.io.datasets.dicom_labels import BadLabelError
from nodulenet.io.datasets.instances import Drawing, Marks
from nodulenet.io.marks import Annotation
from nodulenet.model.model_file import load_model
from nodulenet.model.pipeline.resample import resample, resample_nearest
from nodulenet.training.cached_case import ARRAY_TYPES, CachedCase

CACHE_VERSION = 2
_DRAWING_VERSION = 3  # It is no part of a key, by which stored runs know their data.
KEY_CHARACTERS = 32

_READ_BLOCK_BYTES = 1 << 22
_HIGHEST_STORED_HU = np.iinfo(ARRAY_TYPES["hu"]).max
_CUBIC_MM_PER_LITRE = 1e6
_MOST_THREADS = 8
_USUAL_DIAMETER_MM = 6.0


class _Resampling(NamedTuple):
    step: torch.Tensor  # [3]: the scan's voxels in one of the cache's
    size: list[int]


def _usual_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("nodulenet")


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:KEY_CHARACTERS]


def _save(path: Path, array: np.ndarray) -> None:
    with replacing(path) as partial:
        partial.write_bytes(np.ascontiguousarray(array, ARRAY_TYPES[path.name]).data)


def _annotation(stored: dict[str, Any]) -> Annotation:
    return Annotation(tuple(stored["center_mm"]), stored["diameter_mm"], stored["label"], stored["values"])


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _cells_from_surface_inwards(searched: np.ndarray) -> np.ndarray:
    """`[n, 3]`: the indices of the cells that are set."""
    # Padded, so that the volume's own faces count as surface.
    depths = ndimage.distance_transform_cdt(np.pad(searched, 1))[1:-1, 1:-1, 1:-1]
    return np.argwhere(searched)[depths[searched].argsort(kind="stable")]


class TrainingCache:
    """A folder's summary is written last: one without it was cut short, and is made again."""

    def __init__(self, folder: Path | None, spacing_mm: float, segmenters: Path | None = None) -> None:
        self.folder = folder or _usual_folder()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"{self.folder}: the cache cannot be made ({error.strerror}). Set data.cache.") from error
        self.spacing_mm = spacing_mm
        model = load_model(segmenters)
        self.pipeline = model.pipeline()
        self.segmenters_key = [model.sha256] if segmenters else []

    def contents(self, paths: list[Path]) -> list[str]:
        """Each file's digest. It is remembered by size and times, so that a start does not read 100 GB again."""
        digests = []
        for path in paths:
            state = path.stat()
            stamp = _digest(str(path.resolve()), state.st_size, state.st_mtime_ns, state.st_ctime_ns)
            note = self.folder / "digests" / stamp
            if not note.exists():
                write_text(note, _file_digest(path))
            digests.append(note.read_text())
        return digests

    def _voxels_folder(self, record: Record) -> Path:
        image = record.image
        part: object
        if isinstance(image, Case):  # One zip may hold several studies.
            part = (image.study, sorted(str(each.member) for each in image.locations))
        else:
            part = image.seed
        contents = self.contents(record.image_files())
        return self.folder / _digest(CACHE_VERSION, self.spacing_mm, part, contents, *self.segmenters_key)

    def _resampling(self, source: Grid) -> _Resampling:
        axial = source.axial()
        return _Resampling(
            step=self.spacing_mm / torch.tensor(axial.spacing).float(),
            size=list(axial.isotropic(self.spacing_mm).shape),
        )

    @torch.no_grad()
    def _store_voxels(self, record: Record, folder: Path) -> None:
        scan = record.read_scan()
        axial = scan.axial()
        step, size = self._resampling(scan.grid)
        hu = torch.from_numpy(np.ascontiguousarray(axial.hu))
        resampled = resample(hu, torch.zeros(3), step, size)
        _save(folder / "hu", resampled.clamp_(AIR_HU, _HIGHEST_STORED_HU).round_().numpy())

        lungs = self.pipeline.lungs(hu, torch.tensor(axial.grid.spacing).float())
        cell_mm = self.pipeline.lungs.cell_mm
        cells = axial.grid.isotropic(cell_mm)
        depth, height, width = cells.shape
        searched = self.pipeline.region(lungs).numpy()[:depth, :height, :width]
        _save(folder / "near_lungs", ndimage.binary_dilation(searched, np.ones((3, 3, 3))))
        places = _cells_from_surface_inwards(searched)
        _save(folder / "places", np.minimum((places + 0.5) * cell_mm / self.spacing_mm, size))
        summary = {
            "source": scan.grid.as_lists(),
            "reference": scan.reference,
            "cells": cells.as_lists(),
            "has_lungs": bool(lungs.any()),
            "searched_litres": len(places) * cell_mm**3 / _CUBIC_MM_PER_LITRE,
        }
        write_json(folder / "summary.json", summary)

    def _drawing(self, record: Record, source: Grid, folder: Path) -> Drawing:
        summary = folder / "summary.json"
        if not summary.exists() or json.loads(summary.read_text()).get("version") != _DRAWING_VERSION:
            labels, drawing = record.read_drawing(source)
            axial = torch.from_numpy(source.to_axial(labels).astype(np.int32))
            _save(folder / "labels", resample_nearest(axial, *self._resampling(source)).numpy())
            write_json(summary, {"version": _DRAWING_VERSION, **asdict(drawing)})
        stored = json.loads(summary.read_text())
        return Drawing(
            instances=tuple(map(_annotation, stored["instances"])),
            ignored=tuple(map(_annotation, stored["ignored"])),
            whole=_annotation(stored["whole"]) if stored["whole"] else None,
            is_balls=stored["is_balls"],
            class_values=tuple(stored["class_values"]),
            has_unlabelled=stored["has_unlabelled"],
            open_labels=tuple(stored["open_labels"]),
        )

    def _with_sizes(self, record: Record, marks: Marks, voxels: Path) -> Marks:
        """A point without a diameter gets that of the bundled model's outline there, if it finds one."""
        points = [nodule.center_mm for nodule in marks.nodules if not nodule.has_size]
        if not points:
            return marks
        stored = voxels / f"sizes-{_digest(points)}.json"
        if not stored.exists():
            found = {
                each.label: each.diameter_mm for each in Detector.load(device="cpu").measure(record.read_scan(), points)
            }
            write_json(stored, [found.get(label, _USUAL_DIAMETER_MM) for label in range(1, len(points) + 1)])
        sizes = iter(json.loads(stored.read_text()))
        nodules = (each if each.has_size else replace(each, diameter_mm=next(sizes)) for each in marks.nodules)
        return replace(marks, nodules=tuple(nodules))

    def case(self, record: Record) -> CachedCase:
        """The record's case, with whatever the cache lacks of it stored first."""
        voxels = self._voxels_folder(record)
        drawn = None
        drawing = None
        if not (voxels / "summary.json").exists():
            self._store_voxels(record, voxels)
        summary = json.loads((voxels / "summary.json").read_text())
        if "reference" not in summary:  # A cache from before version 0.3.
            summary["reference"] = record.read_scan().reference
            write_json(voxels / "summary.json", summary)
        source = Grid.of_lists(*summary["source"])
        if record.outlines is not None:
            drawn = voxels / _digest(
                *record.drawing_settings(), *record.choice_of_labels(), self.contents(record.drawing_files())
            )
            drawing = self._drawing(record, source, drawn)
        marks = self._with_sizes(record, record.marks(source, drawing), voxels)
        if drawing and drawing.open_labels:  # Such an outline may be incomplete, so it teaches only the place.
            nodules = (
                replace(each, label=None) if each.label in drawing.open_labels else each for each in marks.nodules
            )
            marks = replace(marks, nodules=tuple(nodules))
        return CachedCase(
            id=record.id,
            voxels=voxels,
            drawing=drawn,
            grid=source.axial().isotropic(self.spacing_mm),
            slice_mm=float(source.axial().spacing[0]),
            cells=Grid.of_lists(*summary["cells"]),
            has_lungs=summary["has_lungs"],
            searched_litres=summary["searched_litres"],
            marks=marks,
            rejected=record.rejected,
            partly_labelled=record.partly_labelled,
            reference=summary["reference"],
            record=record,
            has_unlabelled=bool(drawing and drawing.has_unlabelled),
        )

    def cases(
        self, records: list[Record], advance: Callable[[], None]
    ) -> tuple[dict[str, CachedCase], dict[str, NoduleNetError]]:
        """By id: the cases, and why the others cannot be used. Decoding and resampling release the GIL."""

        def prepare(record: Record) -> CachedCase | NoduleNetError:
            if isinstance(record.image, Case) and record.image.problem:
                return DataError(f"{record.image.path}: {record.image.problem}")
            try:
                return self.case(record)
            except NoduleNetError as error:
                # A copy, since a traceback would keep the scan alive.
                return (BadLabelError if isinstance(error, BadLabelError) else DataError)(str(error), error.flags)
            except OSError as error:
                if error.filename and not Path(error.filename).is_relative_to(self.folder):
                    return DataError(f"{error.filename}: it cannot be read ({error.strerror}).")
                advice = "Free space, or set data.cache."
                raise DataError(f"{self.folder}: the cache cannot be written ({error}). {advice}") from error
            finally:
                advance()

        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            results = list(pool.map(prepare, records))
        cases = {result.id: result for result in results if isinstance(result, CachedCase)}
        return cases, {record.id: each for record, each in zip(records, results) if isinstance(each, NoduleNetError)}
