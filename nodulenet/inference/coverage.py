"""What the lungs' outline says about a scan: how much was searched, and what was not."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch

from nodulenet.core.anatomy import SHARE_STEPS, SIDES, Anatomy
from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Grid, Scan
from nodulenet.core.words import joined
from nodulenet.inference.measuring import axial_boxes_mm, volume_tensors
from nodulenet.io.checks import CHECK_SPACING
from nodulenet.model.pipeline.cells import values_at_centres
from nodulenet.model.pipeline.lung_checks import LungChecks

_NARROWEST_PAIR_MM = 170
_TISSUE_HU = -300
_CHECKED_MARGIN_CELLS = (2, 10, 2)  # The spine and the sternum lie beyond the lungs.
_FACES = ("bottom", "top", "front", "back", "right", "left")
_DISAGREEMENTS = ("the spine lies in front", "the heart lies on the right", "the lungs' apices point to the feet")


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
        steps = shares[(slice(None), *map(slice, cells.shape))] * SHARE_STEPS
        return np.divide(np.rint(steps, out=steps), SHARE_STEPS, out=steps)

    lungs = within(lungs)
    if len(lungs) < len(SIDES):
        lungs = _split_at_midline(lungs[0], cells, scan.axial())
    return Anatomy(scan.grid, cell_mm, lungs, None if heights is None else within(heights))


def _around(is_lung: np.ndarray) -> list[slice]:
    """The lungs' box with all that the checks look at. It is a third of a scan, and so of their time."""
    region = []
    for axis, margin in enumerate(_CHECKED_MARGIN_CELLS):
        filled = np.flatnonzero(is_lung.any(tuple({0, 1, 2} - {axis})))
        region.append(slice(max(filled[0] - margin, 0), filled[-1] + margin + 1) if len(filled) else slice(0, 2))
    return region


class Coverage:
    """Puts into words what `LungChecks` finds of a scan's lungs, beside some nodules."""

    def __init__(self, scan: Scan, anatomy: Anatomy, nodules: Sequence[Nodule] = ()) -> None:
        axial = scan.axial()
        lungs = torch.from_numpy(anatomy.lungs).float()
        hu, spacing = volume_tensors(axial)
        boxes_mm = axial_boxes_mm(scan, nodules)
        cell_hu = values_at_centres(hu, anatomy.cell_mm / spacing, lungs[0])
        z, y, x = _around(anatomy.is_lung)
        boxes_mm -= np.tile([z.start, y.start, x.start], 2) * anatomy.cell_mm
        checks = LungChecks(anatomy.cell_mm)
        self.facts = checks(lungs[:, z, y, x], cell_hu[z, y, x], torch.from_numpy(boxes_mm).float())
        self.found = bool(self.facts.volumes_ml.any())
        self.searched_ml = {side: round(ml, 1) for side, ml in zip(SIDES, self.facts.volumes_ml.tolist())}

    def gaps(self) -> list[str]:
        """Warnings of lung that was not searched, or not assessed."""
        facts = self.facts
        warnings = []
        if cut := list(compress(_FACES, facts.is_cut.flatten())):
            warnings.append(f"The lungs are cut off at the {' and '.join(cut)} of the scan; nodules may lie beyond.")
        if facts.has_impossible_size:
            size = f"{facts.height_mm:.0f} mm tall and {facts.width_mm:.0f} mm wide"
            warnings.append(f"The lungs come out {size}, an impossible size. {CHECK_SPACING}")
        for index, side in enumerate(SIDES):
            if facts.is_missing[index]:
                how_much = f"Only {self.searched_ml[side]:.0f} mL of" if self.searched_ml[side] >= 1 else "None of"
                warnings.append(
                    f"{how_much} the {side} lung was found and searched: it may be collapsed, filled, removed or "
                    "outside the scan. A nodule there would be missed."
                )
            if facts.has_opacity[index]:
                warnings.append(
                    f"The {side} lung holds a large opacity, of about {facts.opacities_ml[index]:.0f} mL, that was not "
                    "assessed. It may be a tumour, or hide one."
                )
        return warnings

    def doubts(self) -> list[str]:
        """Warnings of anatomy that contradicts the scan's header."""
        signs = list(compress(_DISAGREEMENTS, self.facts.disagreements))
        if not signs:
            return []
        return [
            f"The anatomy disagrees with the stated orientation: {joined(signs)}. The voxels may be mirrored or "
            "stacked backwards against their header, so sides, lobes and positions are in doubt."
        ]
