"""A training case whose arrays stay on disk, where patches are read without loading the volume."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from nodulenet.core.errors import DataError
from nodulenet.core.scan import Grid
from nodulenet.io.datasets import Record
from nodulenet.io.datasets.instances import Marks
from nodulenet.io.marks import UNLABELLED, Annotation

ARRAY_TYPES = {"hu": "<i2", "labels": "<u2", "places": "<i2", "near_lungs": "?"}
Region = tuple[slice, ...]

_OPEN_ARRAYS = 128
_MAPPED_FROM_VALUES = 2**18
_PLACE_BYTES = 3 * np.dtype(ARRAY_TYPES["places"]).itemsize
_REJECTED_MARGIN_MM = 3
_LONGEST_IN_DIAMETERS = 3


@lru_cache(maxsize=_OPEN_ARRAYS)
def _mapped(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Kept open, since whole chests are cut from again and again, and the first touch of a page is slow."""
    return np.asarray(np.memmap(path, ARRAY_TYPES[path.name], "r", shape=shape))


def _stored(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """A small array is read whole, so that many crops do not push the chests out of the open ones."""
    try:
        if math.prod(shape) < _MAPPED_FROM_VALUES:
            return np.fromfile(path, ARRAY_TYPES[path.name]).reshape(shape)
        return _mapped(path, shape)
    except (OSError, ValueError) as error:
        raise DataError(f"{path.parent}: this part of the cache is damaged ({error}). Delete it.") from error


@dataclass(frozen=True)
class CachedCase:
    """An axial volume of cubic voxels."""

    id: str
    voxels: Path  # the folder of what follows from the image alone
    drawing: Path | None  # and that of its mask
    grid: Grid
    slice_mm: float
    cells: Grid  # the coarse grid of the lungs
    has_lungs: bool
    searched_litres: float
    marks: Marks
    rejected: tuple[Annotation, ...]
    partly_labelled: bool
    reference: str  # the scan's
    record: Record = field(repr=False, compare=False)
    has_unlabelled: bool = False  # whether its mask leaves some voxels open
    _boxes: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def nodules(self) -> tuple[Annotation, ...]:
        """The findings to learn and to find."""
        return self.marks.nodules

    @property
    def ignored(self) -> tuple[Annotation, ...]:
        """The findings that count as neither true nor false."""
        return self.marks.ignored

    @property
    def counts_false_marks(self) -> bool:
        """Whether it says how many false positives per scan gets."""
        return self.has_lungs and not self.partly_labelled and not self.has_unlabelled

    def hu(self, region: Region | None = None) -> np.ndarray:
        """`[D, H, W]` in Hounsfield units, of a region or of the whole volume."""
        return self._read(self.voxels / "hu", region)

    def labels(self, region: Region | None = None) -> np.ndarray:
        """`[D, H, W]`: each voxel's instance label, or 0. The case must have a drawing."""
        assert self.drawing is not None
        return self.marks.relabelled(self._read(self.drawing / "labels", region))

    def nodule_box(self, index: int) -> np.ndarray:
        """`[6]`: the box, in voxels, around a nodule's mask, or else around a ball of its diameter."""
        if index not in self._boxes:
            nodule = self.nodules[index]
            centre = self.grid.to_voxels(nodule.center_mm)
            radius = nodule.diameter_mm / self.grid.spacing / 2
            low = np.maximum(centre - _LONGEST_IN_DIAMETERS * radius - 1, 0).astype(int)
            region = tuple(map(slice, low, np.ceil(centre + _LONGEST_IN_DIAMETERS * radius + 1).astype(int)))
            voxels = np.zeros([0, 3]) if nodule.label is None else np.argwhere(self.labels(region) == nodule.label)
            ends = (
                (voxels.min(0) + low, voxels.max(0) + low + 1.0) if len(voxels) else (centre - radius, centre + radius)
            )
            self._boxes[index] = np.concatenate(ends)
        return self._boxes[index]

    def _read(self, path: Path, region: Region | None) -> np.ndarray:
        volume = _stored(path, self.grid.shape)
        return np.array(volume if region is None else volume[region])

    def hu_at(self, voxels: np.ndarray) -> np.ndarray:
        """`[n]`: the values at `voxels[n, 3]`; beyond the volume, those of its edge."""
        return self._read_at(self.voxels / "hu", voxels)

    def _read_at(self, path: Path, voxels: np.ndarray) -> np.ndarray:
        indices = voxels.astype(int).clip(0, np.subtract(self.grid.shape, 1))
        return _stored(path, self.grid.shape)[tuple(indices.T)]

    def places(self, depths: np.ndarray) -> np.ndarray:
        """Voxels `[n, 3]` of the lungs, or of a crop. `depths[n]` go by volume: 0 is the surface, 1 the core."""
        path = self.voxels / "places"
        stored = _stored(path, (path.stat().st_size // _PLACE_BYTES, 3))
        return np.array(stored[(depths * len(stored)).astype(int)], float)

    def is_unlabelled(self, voxels: np.ndarray) -> np.ndarray:
        """Whether each of `voxels[n, 3]` may lie in a nodule that nobody listed."""
        is_open = np.zeros(len(voxels), bool)
        if self.drawing and self.has_unlabelled:
            is_open = self._read_at(self.drawing / "labels", voxels) == UNLABELLED
        if not self.partly_labelled:
            return is_open
        near_lungs = _stored(self.voxels / "near_lungs", self.cells.shape)
        points = self.grid.to_world(voxels)
        cells = self.cells.to_voxels(points).astype(int).clip(0, np.subtract(self.cells.shape, 1))
        unlabelled = near_lungs[tuple(cells.T)]
        for mark in self.rejected:
            unlabelled &= np.linalg.norm(points - mark.center_mm, axis=1) > mark.diameter_mm / 2 + _REJECTED_MARGIN_MM
        return unlabelled | is_open
