"""Each scan, resampled once and kept on disk, where patches are read without loading the volume."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from nodulenet.errors import DataError, NoduleNetError
from nodulenet.files import replacing, write_json, write_text
from nodulenet.io.cases import Case
from nodulenet.io.datasets import Record
from nodulenet.io.marks import Annotation
from nodulenet.pipeline.lungs import LungFinder
from nodulenet.pipeline.resample import resample, resample_nearest
from nodulenet.scan import AIR_HU, Grid

CACHE_VERSION = 1
_TYPES = {"hu": "<i2", "labels": "<u2", "places": "<i2"}


@dataclass(frozen=True)
class CachedCase:
    """An axial volume of cubic voxels. Its arrays stay on disk."""

    id: str
    folder: Path
    grid: Grid
    nodules: tuple[Annotation, ...]
    ignored: tuple[Annotation, ...]
    has_lungs: bool
    searched_litres: float

    def read(self, name: str, region: tuple[slice, ...] | None = None) -> np.ndarray:
        """A part of `hu`, or of `labels` if a nodule has one. Plain reads are faster here than page faults."""
        depth, height, width = self.grid.shape
        z, y, x = region or (slice(0, depth), slice(0, height), slice(0, width))
        rows = np.empty((y.stop - y.start, width), _TYPES[name])
        part = np.empty((z.stop - z.start, len(rows), x.stop - x.start), rows.dtype)
        with open(self.folder / name, "rb", buffering=0) as file:
            for index, plane in enumerate(part, z.start):
                file.seek((index * height + y.start) * rows.strides[0])
                if file.readinto(rows.data) != rows.nbytes:
                    raise DataError(f"{self.folder}: this part of the cache is damaged. Delete it.")
                plane[...] = rows[:, x]
        return part

    def place(self, rng: np.random.Generator) -> np.ndarray:
        """A random voxel of the lungs, or of anywhere in a crop."""
        places = np.fromfile(self.folder / "places", _TYPES["places"]).reshape(-1, 3)
        return places[rng.integers(len(places))].astype(float)


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nodulenet"


def _content_digest(path: Path, cache: Path) -> str:
    """Remembered by size and times, so that a start does not read 100 GB again."""
    state = path.stat()
    stamp = ascii((str(path.resolve()), state.st_size, state.st_mtime_ns, state.st_ctime_ns))
    note = cache / "digests" / hashlib.sha256(stamp.encode()).hexdigest()
    if not note.exists():
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
        write_text(note, digest.hexdigest())
    return note.read_text()


def _key(record: Record, spacing_mm: float, cache: Path) -> str:
    seed = record.image if isinstance(record.image, int) else None
    settings = (CACHE_VERSION, spacing_mm, seed, record.nodules, record.ignored, record.instances, record.min_readers)
    contents = [_content_digest(path, cache) for path in record.files()]
    return hashlib.sha256(ascii((settings, contents)).encode()).hexdigest()[:32]


def _save(path: Path, array: np.ndarray) -> None:
    with replacing(path) as partial:
        partial.write_bytes(np.ascontiguousarray(array, _TYPES[path.name]).data)


def _preprocess(record: Record, spacing_mm: float, folder: Path) -> None:
    loaded = record.load()
    scan = loaded.scan.axial()
    grid = scan.grid.isotropic(spacing_mm)
    hu, spacing = torch.from_numpy(np.ascontiguousarray(scan.hu)), torch.tensor(scan.grid.spacing).float()
    step, size = spacing_mm / spacing, list(grid.shape)
    _save(folder / "hu", resample(hu, torch.zeros(3), step, size).clamp_(AIR_HU, 32767).round_().numpy())
    if loaded.labels is not None:
        labels = torch.from_numpy(loaded.scan.grid.to_axial(loaded.labels).astype(np.int32))
        _save(folder / "labels", resample_nearest(labels, step, size).numpy())
    finder = LungFinder()
    lungs = finder(hu, spacing)
    cells = finder.searched(lungs).nonzero().numpy()
    _save(folder / "places", np.minimum((cells + 0.5) * finder.cell_mm / spacing_mm, size))
    # Written last: a folder without it was cut short, and is made again.
    summary = {
        "grid": [grid.shape, grid.origin.tolist(), grid.steps.tolist()],
        "nodules": [asdict(nodule) for nodule in loaded.nodules],
        "ignored": [asdict(finding) for finding in loaded.ignored],
        "has_lungs": bool(lungs.any()),
        "searched_litres": len(cells) * finder.cell_mm**3 / 1e6,
    }
    write_json(folder / "case.json", summary)


def _open(name: str, folder: Path) -> CachedCase:
    summary = json.loads((folder / "case.json").read_text())
    shape, origin, steps = summary["grid"]
    nodules, ignored = (
        tuple(Annotation(**{**mark, "center_mm": tuple(mark["center_mm"])}) for mark in summary[kind])
        for kind in ("nodules", "ignored")
    )
    grid = Grid(tuple(shape), np.array(origin), np.array(steps))
    return CachedCase(name, folder, grid, nodules, ignored, summary["has_lungs"], summary["searched_litres"])


def prepare_cases(
    records: list[Record], spacing_mm: float, cache: Path, advance: Callable[[], None]
) -> tuple[dict[str, CachedCase], list[str]]:
    """The cases by id, and the problems of those that cannot be used. Decoding and resampling release the GIL."""

    def prepare(record: Record) -> CachedCase | str:
        if isinstance(record.image, Case) and record.image.problem:
            return f"{record.image.path}: {record.image.problem}"
        try:
            folder = cache / _key(record, spacing_mm, cache)
            if not (folder / "case.json").exists():
                _preprocess(record, spacing_mm, folder)
            return _open(record.id, folder)
        except NoduleNetError as error:
            return str(error)
        except OSError as error:
            if error.filename and not Path(error.filename).is_relative_to(cache):
                return f"{error.filename}: it cannot be read ({error.strerror})."
            raise DataError(
                f"{cache}: the cache cannot be written ({error}). Free space, or set data.cache."
            ) from error
        finally:
            advance()

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = list(pool.map(prepare, records))
    cases = {result.id: result for result in results if isinstance(result, CachedCase)}
    return cases, [result for result in results if isinstance(result, str)]
