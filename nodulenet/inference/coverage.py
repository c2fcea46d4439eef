"""What the lungs' outline says about a scan: how much was searched, and what was not."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nodulenet.core.anatomy import SHARE_STEPS, SIDES, Anatomy
from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Grid, Scan
from nodulenet.inference.orientation import orientation_warnings
from nodulenet.io.checks import CHECK_SPACING

_NARROWEST_PAIR_MM = 170
_TISSUE_HU = -300
_CUT_AREA_MM2 = 2500
_FACES = (("bottom", "top"), ("front", "back"), ("right", "left"))
_AERATED_HU = -500
_TALLEST_MM = 440
_WIDEST_MM = 380
_FLATTEST_SHAPE = 0.45  # the height of whole lungs over their width
_END_AREA_SHARE = 0.3  # of the widest slice: lungs whose first and last slices hold less are whole
_STRAY_PERCENT = 0.2
_OPAQUE_HU = -250
_LARGE_OPACITY_ML = 20
_NODULE_MARGIN_MM = 6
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
        midline = axial.grid.to_world([z, *np.argwhere(axial.hu[z] > _TISSUE_HU).mean(0)])[0]
    is_left = np.zeros(both.shape, bool)
    is_left[both > 0] = points[:, 0] > midline
    return np.stack([both * is_left, both * ~is_left])


def anatomy_of(scan: Scan, cell_mm: float, lungs: np.ndarray, heights: np.ndarray | None) -> Anatomy:
    """From the segmenters' shares `[C, D, H, W]`, which may reach beyond the scan."""
    cells = scan.grid.axial().isotropic(cell_mm)

    def within(shares: np.ndarray) -> np.ndarray:
        return (shares[(slice(None), *map(slice, cells.shape))] * SHARE_STEPS).round() / SHARE_STEPS

    lungs = within(lungs)
    if len(lungs) < len(SIDES):
        lungs = _split_at_midline(lungs[0], cells, scan.axial())
    return Anatomy(scan.grid, cell_mm, lungs, None if heights is None else within(heights))


def _widened(cells: np.ndarray) -> np.ndarray:
    """By one cell to every side. Importing scipy for this would take a tenth of a run."""
    wide = cells.copy()
    for axis in range(3):
        along = np.moveaxis(wide, axis, 0)
        along[1:] |= along[:-1].copy()
        along[:-1] |= along[1:].copy()
    return wide


class Coverage:
    """Judges a scan's lungs as they were found."""

    def __init__(self, scan: Scan, anatomy: Anatomy) -> None:
        self.axial = scan.axial()
        self.anatomy = anatomy
        self.cell_ml = anatomy.cell_mm**3 / 1000
        self.found = bool(anatomy.is_lung.any())
        self.searched_ml = {side: round(int(anatomy.cells_of(side).sum()) * self.cell_ml, 1) for side in SIDES}

    def gaps(self, nodules: Sequence[Nodule]) -> list[str]:
        """Warnings of lung that was not searched, or not assessed."""
        if not self.found:
            return []
        unassessed = [text for side in SIDES for text in self._not_assessed(side, nodules)]
        return [*self._cut_off(), *self._impossible_size(), *unassessed]

    def doubts(self) -> list[str]:
        """Warnings of anatomy that contradicts the scan's header."""
        return orientation_warnings(self.cell_hu, self.anatomy) if self.found else []

    def _cut_off(self) -> list[str]:
        cut = [
            name
            for axis, names in enumerate(_FACES)
            for name, index in zip(names, (0, -1))
            if self.anatomy.is_lung.take(index, axis).sum() * self.anatomy.cell_mm**2 > _CUT_AREA_MM2
        ]
        return [f"The lungs are cut off at the {' and '.join(cut)} of the scan; nodules may lie beyond."] if cut else []

    def _impossible_size(self) -> list[str]:
        """Whole lungs are about as tall as the pair is wide. Air is surer than the outline of a chest so unlike any."""
        is_aerated = self.anatomy.is_lung & (self.cell_hu < _AERATED_HU)
        if not is_aerated.any():
            return []
        low, high = np.percentile(np.argwhere(is_aerated), [_STRAY_PERCENT, 100 - _STRAY_PERCENT], axis=0)
        height, _, width = (high - low + 1) * self.anatomy.cell_mm
        areas = is_aerated.sum((1, 2))
        are_both_whole = max(areas[0], areas[-1]) < _END_AREA_SHARE * areas.max() and min(self.searched_ml.values())
        is_flat = are_both_whole and height < _FLATTEST_SHAPE * width
        if height < _TALLEST_MM and width < _WIDEST_MM and not is_flat:
            return []
        return [f"The lungs come out {height:.0f} mm tall and {width:.0f} mm wide, an impossible size. {CHECK_SPACING}"]

    @cached_property
    def cell_hu(self) -> np.ndarray:
        """The voxel at the centre of each of the anatomy's cells."""
        grid = self.axial.grid
        centres = [
            np.minimum((np.arange(cells) + 0.5) * self.anatomy.cell_mm / spacing, voxels - 1).astype(int)
            for cells, spacing, voxels in zip(self.anatomy.is_lung.shape, grid.spacing, grid.shape)
        ]
        return self.axial.hu[np.ix_(*centres)]

    @cached_property
    def _is_opaque(self) -> np.ndarray:
        """Dense lung that is too thick to be a vessel or the outline's own edge."""
        return _widened(~_widened(~self.anatomy.is_lung | (self.cell_hu <= _OPAQUE_HU)))

    def _not_assessed(self, side: str, nodules: Sequence[Nodule]) -> list[str]:
        if self.searched_ml[side] < _SMALLEST_SHARE_OF_OTHER * max(self.searched_ml.values()):
            how_much = f"Only {self.searched_ml[side]:.0f} mL of" if self.searched_ml[side] >= 1 else "None of"
            return [
                f"{how_much} the {side} lung was found and searched: it may be collapsed, filled, removed or outside "
                "the scan. A nodule there would be missed."
            ]
        points = self.anatomy.cells.to_world(np.argwhere(self._is_opaque & self.anatomy.cells_of(side)) + 0.5)
        for low, high in (np.array(nodule.box_mm) for nodule in nodules):
            points = points[((points < low - _NODULE_MARGIN_MM) | (points > high + _NODULE_MARGIN_MM)).any(1)]
        if len(points) * self.cell_ml < _LARGE_OPACITY_ML:
            return []
        return [
            f"The {side} lung holds a large opacity, of about {len(points) * self.cell_ml:.0f} mL, that was not "
            "assessed. It may be a tumour, or hide one."
        ]
