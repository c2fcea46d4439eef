"""Each scan and each mask, resampled once and kept on disk. Tables are joined afresh, so editing one costs nothing."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from nodulenet.base.errors import DataError, NoduleNetError
from nodulenet.base.files import replacing, write_json, write_text
from nodulenet.core.scan import AIR_HU, Grid
from nodulenet.datasets import Record
from nodulenet.datasets.instances import Drawing
from nodulenet.inference.model_file import load_model
from nodulenet.io.cases import Case
from nodulenet.io.marks import Annotation
from nodulenet.pipeline.resample import resample, resample_nearest
from nodulenet.training.cached_case import ARRAY_TYPES, CachedCase

CACHE_VERSION = 2


def _usual_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("nodulenet")


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _save(path: Path, array: np.ndarray) -> None:
    with replacing(path) as partial:
        partial.write_bytes(np.ascontiguousarray(array, ARRAY_TYPES[path.name]).data)


def _annotation(stored: dict[str, Any]) -> Annotation:
    return Annotation(tuple(stored["center_mm"]), stored["diameter_mm"], stored["label"], stored["values"])


class Cache:
    """A folder's summary is written last: one without it was cut short, and is made again."""

    def __init__(self, folder: Path | None, spacing_mm: float) -> None:
        self.folder = folder or _usual_folder()
        self.spacing_mm = spacing_mm
        self.pipeline = load_model().pipeline()

    def contents(self, paths: list[Path]) -> list[str]:
        """Each file's digest. It is remembered by size and times, so that a start does not read 100 GB again."""
        notes = []
        for path in paths:
            state = path.stat()
            stamp = _digest(str(path.resolve()), state.st_size, state.st_mtime_ns, state.st_ctime_ns)
            notes.append(self.folder / "digests" / stamp)
            if not notes[-1].exists():
                digest = hashlib.sha256()
                with open(path, "rb") as file:
                    while block := file.read(1 << 22):
                        digest.update(block)
                write_text(notes[-1], digest.hexdigest())
        return [note.read_text() for note in notes]

    def _voxels_folder(self, record: Record) -> Path:
        image = record.image
        # One zip may hold several studies.
        part = (image.study, sorted(str(each.member) for each in image.locations)) if isinstance(image, Case) else image
        return self.folder / _digest(CACHE_VERSION, self.spacing_mm, part, self.contents(record.image_files()))

    def _steps(self, source: Grid) -> tuple[torch.Tensor, list[int]]:
        axial = source.axial()
        return self.spacing_mm / torch.tensor(axial.spacing).float(), list(axial.isotropic(self.spacing_mm).shape)

    @torch.no_grad()
    def _store_voxels(self, record: Record, folder: Path) -> None:
        scan = record.read_scan()
        axial = scan.axial()
        (step, size) = self._steps(scan.grid)
        hu = torch.from_numpy(np.ascontiguousarray(axial.hu))
        _save(folder / "hu", resample(hu, torch.zeros(3), step, size).clamp_(AIR_HU, 32767).round_().numpy())

        lungs = self.pipeline.lungs(hu, torch.tensor(axial.grid.spacing).float())
        cell_mm = self.pipeline.lungs.cell_mm
        cells = axial.grid.isotropic(cell_mm)
        searched = self.pipeline.region(lungs).numpy()[tuple(map(slice, cells.shape))]
        _save(folder / "near_lungs", ndimage.binary_dilation(searched, np.ones((3, 3, 3))))
        depths = ndimage.distance_transform_cdt(np.pad(searched, 1))[1:-1, 1:-1, 1:-1][searched]
        places = np.argwhere(searched)[depths.argsort(kind="stable")]
        _save(folder / "places", np.minimum((places + 0.5) * cell_mm / self.spacing_mm, size))
        summary = {
            "source": scan.grid.as_lists(),
            "cells": cells.as_lists(),
            "has_lungs": bool(lungs.any()),
            "searched_litres": len(places) * cell_mm**3 / 1e6,
        }
        write_json(folder / "summary.json", summary)

    def _drawing(self, record: Record, source: Grid, folder: Path) -> Drawing:
        if not (folder / "summary.json").exists():
            labels, drawing = record.read_drawing(source)
            axial = torch.from_numpy(source.to_axial(labels).astype(np.int32))
            _save(folder / "labels", resample_nearest(axial, *self._steps(source)).numpy())
            write_json(folder / "summary.json", asdict(drawing))
        stored = json.loads((folder / "summary.json").read_text())
        instances, ignored = (tuple(map(_annotation, stored[kind])) for kind in ("instances", "ignored"))
        return Drawing(instances, ignored, stored["whole"] and _annotation(stored["whole"]), stored["is_balls"])

    def case(self, record: Record) -> CachedCase:
        voxels = self._voxels_folder(record)
        drawn = None
        drawing = None
        if not (voxels / "summary.json").exists():
            self._store_voxels(record, voxels)
        summary = json.loads((voxels / "summary.json").read_text())
        source = Grid.of_lists(*summary["source"])
        if record.is_drawn:
            drawn = voxels / _digest(record.instances, record.min_readers, self.contents(record.drawing_files()))
            drawing = self._drawing(record, source, drawn)
        return CachedCase(
            id=record.id,
            voxels=voxels,
            drawing=drawn,
            grid=source.axial().isotropic(self.spacing_mm),
            slice_mm=float(source.axial().spacing[0]),
            cells=Grid.of_lists(*summary["cells"]),
            has_lungs=summary["has_lungs"],
            searched_litres=summary["searched_litres"],
            marks=record.marks(source, drawing),
            rejected=record.rejected,
            partly_labelled=record.partly_labelled,
        )

    def cases(self, records: list[Record], advance: Callable[[], None]) -> tuple[dict[str, CachedCase], list[str]]:
        """The cases by id, and the problems of those that cannot be used. Decoding and resampling release the GIL."""

        def prepare(record: Record) -> CachedCase | str:
            if isinstance(record.image, Case) and record.image.problem:
                return f"{record.image.path}: {record.image.problem}"
            try:
                return self.case(record)
            except NoduleNetError as error:
                return str(error)
            except OSError as error:
                if error.filename and not Path(error.filename).is_relative_to(self.folder):
                    return f"{error.filename}: it cannot be read ({error.strerror})."
                advice = "Free space, or set data.cache."
                raise DataError(f"{self.folder}: the cache cannot be written ({error}). {advice}") from error
            finally:
                advance()

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            results = list(pool.map(prepare, records))
        cases = {result.id: result for result in results if isinstance(result, CachedCase)}
        return cases, [result for result in results if isinstance(result, str)]
