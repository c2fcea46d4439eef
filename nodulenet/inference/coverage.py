"""What the lung mask says about a scan: which side a point is on, how much was searched, and what was not."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Grid, Scan
from nodulenet.io.checks import CHECK_SPACING

SIDES = ("left", "right")
_NARROWEST_PAIR_MM = 170
_CUT_AREA_MM2 = 2500
_FACES = (("bottom", "top"), ("front", "back"), ("right", "left"))
_LARGE_OPACITY_ML = 20
_SMALLEST_SHARE_OF_OTHER = 0.15


def _split_at_midline(both: np.ndarray, cells: Grid, axial: Scan) -> np.ndarray:
    """For a model that finds the lungs as one."""
    if not both.any():
        return np.stack([both, both])
    points = cells.to_world(np.argwhere(both) + 0.5)
    right, left = np.percentile(points[:, 0], [1, 99])
    midline = (right + left) / 2
    if left - right < _NARROWEST_PAIR_MM:  # One lung says nothing of where the middle is, but the body does.
        z = int(np.clip(axial.grid.to_voxels(points.mean(0))[0], 0, len(axial.hu) - 1))
        midline = axial.grid.to_world([z, *np.argwhere(axial.hu[z] > -300).mean(0)])[0]
    is_left = np.zeros(both.shape, bool)
    is_left[both > 0] = points[:, 0] > midline
    return np.stack([both * is_left, both * ~is_left])


def _widened(cells: np.ndarray) -> np.ndarray:
    """By one cell to every side. Importing scipy for this would take a tenth of a run."""
    wide = cells.copy()
    for axis in range(3):
        along = np.moveaxis(wide, axis, 0)
        along[1:] |= along[:-1].copy()
        along[:-1] |= along[1:].copy()
    return wide


class LungMask:
    """Each lung's share of coarse cells, which a call turns into labels on the scan's own grid: 1 left, 2 right."""

    def __init__(self, shares: np.ndarray, cell_mm: float, grid: Grid) -> None:
        self.shares = shares
        self.cell_mm = cell_mm
        self.grid = grid

    def __call__(self) -> np.ndarray:
        axial = self.grid.axial()
        z, y, x = (self._interpolation(*axis) for axis in zip(axial.shape, axial.spacing, self.shares.shape[1:]))
        labels = np.zeros(axial.shape, np.uint8)
        for plane, weights in zip(labels, z):
            left, right = y @ np.tensordot(self.shares, weights, (1, 0)) @ x.T
            plane[...] = (left + right > 0.5) * (1 + (right > left))
        return self.grid.from_axial(labels)

    def _interpolation(self, voxels: int, spacing: float, cells: int) -> np.ndarray:
        position = ((np.arange(voxels) + 0.5) * spacing / self.cell_mm - 0.5).clip(0, cells - 1)
        return (1 - np.abs(position[:, None] - np.arange(cells))).clip(0).astype(np.float32)


class Coverage:
    def __init__(self, shares: np.ndarray, cell_mm: float, scan: Scan) -> None:
        self.axial = scan.axial()
        self.cell_ml = cell_mm**3 / 1000
        self.cells = self.axial.grid.isotropic(cell_mm)
        shares = shares[(slice(None), *map(slice, self.cells.shape))]
        shares = shares if len(shares) == len(SIDES) else _split_at_midline(shares[0], self.cells, self.axial)
        self.mask = LungMask(shares, cell_mm, scan.grid)
        self.is_lung = shares.sum(0) > 0.5
        self.is_side = dict(
            zip(SIDES, (self.is_lung & (shares[0] >= shares[1]), self.is_lung & (shares[0] < shares[1])))
        )
        self.found = bool(self.is_lung.any())
        self.searched_ml = {side: round(int(cells.sum()) * self.cell_ml, 1) for side, cells in self.is_side.items()}

    def side_of(self, center_mm: np.ndarray, diameter_mm: float) -> str | None:
        """By the lung around the point, the nearest counting the most. None if there is no lung near."""
        centre = self.cells.to_voxels(center_mm)
        reach = (diameter_mm / 2 + 25) / self.mask.cell_mm
        low = np.maximum(centre - reach, 0).astype(int)
        region = tuple(map(slice, low, np.maximum(centre + reach + 1, 0).astype(int)))
        votes = {}
        for side, cells in self.is_side.items():
            distances = np.linalg.norm(np.argwhere(cells[region]) + low + 0.5 - centre, axis=1)
            votes[side] = (1 / (1 + distances[distances < reach] ** 4)).sum()
        return max(SIDES, key=lambda side: votes[side]) if any(votes.values()) else None

    def warnings(self, nodules: Sequence[Nodule]) -> tuple[str, ...]:
        if not self.found:
            return ()
        return (
            *self._cut_off(),
            *self._impossible_size(),
            *(text for side in SIDES for text in self._not_assessed(side, nodules)),
        )

    def _cut_off(self) -> list[str]:
        cut = [
            name
            for axis, names in enumerate(_FACES)
            for name, index in zip(names, (0, -1))
            if self.is_lung.take(index, axis).sum() * self.mask.cell_mm**2 > _CUT_AREA_MM2
        ]
        return [f"The lungs are cut off at the {' and '.join(cut)} of the scan; nodules may lie beyond."] if cut else []

    def _impossible_size(self) -> list[str]:
        """Whole lungs are about as tall as the pair is wide. Air is surer than the outline of a chest so unlike any."""
        is_aerated = self.is_lung & (self._cell_hu < -500)
        if not is_aerated.any():
            return []
        low, high = np.percentile(np.argwhere(is_aerated), [0.2, 99.8], axis=0)
        height, _, width = (high - low + 1) * self.mask.cell_mm
        areas = is_aerated.sum((1, 2))
        is_whole = max(areas[0], areas[-1]) < 0.3 * areas.max()
        if height < 440 and width < 380 and not (is_whole and min(self.searched_ml.values()) and height < 0.45 * width):
            return []
        return [f"The lungs come out {height:.0f} mm tall and {width:.0f} mm wide, an impossible size. {CHECK_SPACING}"]

    @cached_property
    def _cell_hu(self) -> np.ndarray:
        grid = self.axial.grid
        centres = [
            np.minimum((np.arange(cells) + 0.5) * self.mask.cell_mm / spacing, voxels - 1).astype(int)
            for cells, spacing, voxels in zip(self.is_lung.shape, grid.spacing, grid.shape)
        ]
        return self.axial.hu[np.ix_(*centres)]

    @cached_property
    def _is_opaque(self) -> np.ndarray:
        """Dense lung that is too thick to be a vessel or the outline's own edge."""
        return _widened(~_widened(~self.is_lung | (self._cell_hu <= -250)))

    def _not_assessed(self, side: str, nodules: Sequence[Nodule]) -> list[str]:
        if self.searched_ml[side] < _SMALLEST_SHARE_OF_OTHER * max(self.searched_ml.values()):
            how_much = f"Only {self.searched_ml[side]:.0f} mL of" if self.searched_ml[side] >= 1 else "None of"
            return [
                f"{how_much} the {side} lung was found and searched: it may be collapsed, filled, removed or outside "
                "the scan. A nodule there would be missed."
            ]
        points = self.cells.to_world(np.argwhere(self._is_opaque & self.is_side[side]) + 0.5)
        for low, high in (np.add(nodule.box_mm, [[-6], [6]]) for nodule in nodules):
            points = points[((points < low) | (points > high)).any(1)]
        if len(points) * self.cell_ml < _LARGE_OPACITY_ML:
            return []
        return [
            f"The {side} lung holds a large opacity, of about {len(points) * self.cell_ml:.0f} mL, that was not "
            "assessed. It may be a tumour, or hide one."
        ]
