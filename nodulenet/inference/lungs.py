"""What the coarse lung mask says about a scan: which side a point is on, and whether the lungs are cut off."""

import numpy as np

from nodulenet.scan import Scan

_NARROWEST_PAIR_MM = 170
_CUT_AREA_MM2 = 2500
_FACES = (("bottom", "top"), ("front", "back"), ("right", "left"))


class Lungs:
    def __init__(self, cells: np.ndarray, cell_mm: float, axial: Scan) -> None:
        self.cells, self.cell_mm = cells, cell_mm
        self.found = bool(cells.any())
        self.points = axial.grid.to_world((np.argwhere(cells) + 0.5) * cell_mm / axial.grid.spacing)
        self.midline = self._midline(axial) if self.found else 0.0

    def _midline(self, axial: Scan) -> float:
        right, left = np.percentile(self.points[:, 0], [1, 99])
        if left - right >= _NARROWEST_PAIR_MM:
            return float(right + left) / 2
        # One lung says nothing of where the middle is, but the body does.
        z = int(np.clip(axial.grid.to_voxels(self.points.mean(0))[0], 0, len(axial.hu) - 1))
        return float(axial.grid.to_world([z, *np.argwhere(axial.hu[z] > -300).mean(0)])[0])

    def side_of(self, center_mm: np.ndarray, diameter_mm: float) -> str | None:
        """By the lung around the point, since a lung may bulge past the midline. None if there is no lung near."""
        near = self.points[np.linalg.norm(self.points - center_mm, axis=1) < diameter_mm / 2 + 25]
        if not len(near):
            return None
        return "left" if np.median(near[:, 0]) > self.midline else "right"

    def warnings(self) -> tuple[str, ...]:
        cut = [
            name
            for axis, names in enumerate(_FACES)
            for name, index in zip(names, (0, -1))
            if self.cells.take(index, axis).sum() * self.cell_mm**2 > _CUT_AREA_MM2
        ]
        return (
            (f"The lungs are cut off at the {' and '.join(cut)} of the scan; nodules may lie beyond.",) if cut else ()
        )
