"""The outcome of registering two scans of a chest: where each point of one lies in the other."""

from dataclasses import dataclass

import numpy as np
import scipy  # It loads its parts on first use, which most runs are spared.
from numpy.typing import ArrayLike

from nodulenet.core.errors import NoduleNetError
from nodulenet.core.scan import Grid

# The correlation of the lungs' vessels. docs/guidelines.md gives what one patient, and what two, come to.
REFUSED_BELOW = 0.1
DOUBTED_BELOW = 0.3
_LATTICE = (5, 4, 5)
_INVERSION_STEPS = 20
_LANDMARK_CELL_MM = 4.0
_NEARNESS_POWER = 4


class RegistrationError(NoduleNetError):
    """Two scans that cannot be shown to be of one chest."""


@dataclass(frozen=True)
class Alignment:
    """From the earlier scan's LPS millimetres to the later one's, and back."""

    cells: Grid  # in the earlier scan
    field: np.ndarray  # `[3, D, H, W]`: each cell's displacement in millimetres, x, y, z, before the affine part
    matrix: np.ndarray
    offset: np.ndarray
    agreement: float

    @classmethod
    def of_landmarks(cls, pairs: np.ndarray, agreement: float) -> "Alignment":
        """Through pairs of points `[N, 2, 3]` that are the same in both scans."""
        earlier, later = pairs[:, 0], pairs[:, 1]
        affine = np.linalg.lstsq(np.column_stack([earlier, np.ones(len(pairs))]), later, rcond=None)[0]
        matrix, offset = affine[:3].T, affine[3]
        displacements = (later - offset) @ np.linalg.inv(matrix).T - earlier
        shape = tuple((np.ptp(earlier, axis=0)[::-1] / _LANDMARK_CELL_MM).astype(int) + 2)
        cells = Grid(shape, earlier.min(0), np.eye(3)[::-1] * _LANDMARK_CELL_MM)
        planes = []
        for plane in cells.to_world(np.moveaxis(np.indices(shape), 0, -1) + 0.5):
            weights = 1 / (1 + np.linalg.norm(plane[:, :, None] - earlier, axis=-1) ** _NEARNESS_POWER)
            planes.append(weights @ displacements / weights.sum(-1, keepdims=True))
        return cls(cells, np.moveaxis(np.stack(planes), -1, 0).astype(np.float32), matrix, offset, agreement)

    @property
    def is_refused(self) -> bool:
        """Whether the scans may be of two people."""
        return not self.agreement >= REFUSED_BELOW

    @property
    def is_doubted(self) -> bool:
        """Whether a place in one scan cannot be trusted to be that in the other."""
        return self.agreement < DOUBTED_BELOW

    @property
    def lattice(self) -> np.ndarray:
        """Points `[N, 3]` that are spread over the earlier scan's lungs."""
        return self.cells.to_world((np.indices(_LATTICE).reshape(3, -1).T + 0.5) / _LATTICE * self.cells.shape)

    def _displacements(self, points: np.ndarray) -> np.ndarray:
        cells = (self.cells.to_voxels(points) - 0.5).T
        return np.stack([scipy.ndimage.map_coordinates(part, cells, order=1, mode="nearest") for part in self.field], 1)

    def forward(self, points: ArrayLike) -> np.ndarray:
        """`[N, 3]`: where points of the earlier scan lie in the later one."""
        earlier = np.reshape(points, (-1, 3)).astype(float)
        return (earlier + self._displacements(earlier)) @ self.matrix.T + self.offset

    def backward(self, points: ArrayLike) -> np.ndarray:
        """`[N, 3]`: where points of the later scan lie in the earlier one."""
        displaced = (np.reshape(points, (-1, 3)) - self.offset) @ np.linalg.inv(self.matrix).T
        earlier = displaced
        for _ in range(_INVERSION_STEPS):
            earlier = (earlier + displaced - self._displacements(earlier)) / 2
        return earlier
