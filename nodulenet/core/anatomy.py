"""A scan's lungs and lobes on coarse cells, and as labels on its own grid."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nodulenet.core.scan import Grid

SIDES = ("left", "right")
SHARE_STEPS = 255  # Shares are rounded to bytes at once, so that a stored anatomy gives just the same.
_UPPER, _MIDDLE, _LOWER = range(3)


@dataclass(frozen=True)
class Anatomy:
    """The cells are those of `grid.axial().isotropic(cell_mm)`."""

    grid: Grid  # the scan's own
    cell_mm: float
    lungs: np.ndarray  # `[2, D, H, W]`: the left and the right lung's share of each cell
    heights: np.ndarray | None = None  # `[3, D, H, W]`: the probability of the upper, the middle and the lower lobe

    @cached_property
    def cells(self) -> Grid:
        """Where the cells lie."""
        return self.grid.axial().isotropic(self.cell_mm)

    @cached_property
    def is_lung(self) -> np.ndarray:
        """`[D, H, W]`: which cells are mostly lung."""
        return self.lungs.sum(0) > 0.5

    def cells_of(self, side: str) -> np.ndarray:
        """`[D, H, W]`: which cells are that lung."""
        is_left = self.lungs[0] >= self.lungs[1]
        return self.is_lung & (is_left if side == "left" else ~is_left)

    def lung_cells(self, cell_mm: float) -> np.ndarray:
        """Which cells of `grid.axial().isotropic(cell_mm)` are lung."""
        shape = self.grid.axial().isotropic(cell_mm).shape
        nearest = [
            np.minimum((np.arange(side) + 0.5) * cell_mm / self.cell_mm, own - 1).astype(int)
            for side, own in zip(shape, self.lungs.shape[1:])
        ]
        return self.is_lung[np.ix_(*nearest)]

    def lobes_of(self, cells: np.ndarray) -> np.ndarray:
        """The lobe's label, from 1, of each lung cell that the mask `cells` chooses."""
        assert self.heights is not None
        return 1 + _lobe_chances(self.heights[:, cells], self.lungs[0][cells] >= self.lungs[1][cells]).argmax(0)

    def lung_labels(self) -> np.ndarray:
        """On the scan's own grid: 1 is the left lung, and 2 the right."""
        return self._labels(with_lobes=False)

    def lobe_labels(self) -> np.ndarray:
        """On the scan's own grid: 1 to 5 are RUL, RML, RLL, LUL and LLL."""
        return self._labels(with_lobes=True)

    def _labels(self, with_lobes: bool) -> np.ndarray:
        axial = self.grid.axial()
        shares = np.concatenate([self.lungs, self.heights]) if with_lobes and self.heights is not None else self.lungs
        z, y, x = (self._interpolation(*axis) for axis in zip(axial.shape, axial.spacing, shares.shape[1:]))
        labels = np.zeros(axial.shape, np.uint8)
        for plane, weights in zip(labels, z):
            near = np.flatnonzero(weights)
            fine = y @ np.tensordot(shares[:, near], weights[near], (1, 0)) @ x.T
            is_lung = fine[0] + fine[1] > 0.5
            is_left = (fine[0] >= fine[1])[is_lung]
            if with_lobes:
                plane[is_lung] = 1 + _lobe_chances(fine[len(SIDES) :, is_lung], is_left).argmax(0)
            else:
                plane[is_lung] = np.where(is_left, 1, 2)
        return self.grid.from_axial(labels)

    def _interpolation(self, voxels: int, spacing: float, cells: int) -> np.ndarray:
        position = ((np.arange(voxels) + 0.5) * spacing / self.cell_mm - 0.5).clip(0, cells - 1)
        return (1 - np.abs(position[:, None] - np.arange(cells))).clip(0).astype(np.float32)


def _lobe_chances(heights: np.ndarray, is_left: np.ndarray) -> np.ndarray:
    """From `[3, ...]` to `[5, ...]`. What would be a middle lobe on the left is the upper lobe's lingula."""
    on_the_right = np.where(is_left, 0, heights)
    on_the_left = np.where(is_left, np.stack([heights[_UPPER] + heights[_MIDDLE], heights[_LOWER]]), 0)
    return np.concatenate([on_the_right, on_the_left])
