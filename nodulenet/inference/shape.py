"""Volume and axial diameters of a fractional mask."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

# The outline is traced on this many cells, z, y, x, whatever the mask's own size.
_FINE = (24, 112, 112)
_ANGLES = np.radians(np.arange(0, 180, 2))
_DIRECTIONS = np.stack([np.sin(_ANGLES), np.cos(_ANGLES)])


@dataclass(frozen=True)
class Shape:
    volume_mm3: float
    long_axis_mm: float
    short_axis_mm: float


def _solid(shares: np.ndarray) -> np.ndarray:
    """A finer, binary mask of the same volume. A fixed level of 0.5 would shrink what is small or blurred."""
    fine = F.interpolate(torch.from_numpy(shares).float()[None, None], _FINE, mode="trilinear")[0, 0].numpy()
    count = max(1, round(float(shares.mean()) * fine.size))
    return fine >= np.partition(fine.ravel(), -count)[-count]


def measure_shape(shares: np.ndarray, spacing_zyx: np.ndarray) -> Shape:
    """`shares` is how much of each voxel the nodule fills.

    The long axis is the longest in any axial plane; the short axis is the longest perpendicular to it, in that plane.
    """
    if not shares.any():
        return Shape(0.0, 0.0, 0.0)
    filled = np.argwhere(shares > 0.01 * shares.max())
    padded = np.pad(shares[tuple(map(slice, filled.min(0), filled.max(0) + 1))], 1)
    solid, cell = _solid(padded), (padded.shape * spacing_zyx / _FINE)[1:]

    def widths(plane: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(plane.any(1))
        ends = np.append(plane[rows].argmax(1), plane.shape[1] - 1 - plane[rows, ::-1].argmax(1))
        return np.ptp(np.column_stack([np.tile(rows, 2), ends]) * cell @ _DIRECTIONS, axis=0)

    planes = solid[solid.any((1, 2))]
    by_plane = np.array([widths(plane) for plane in planes])
    plane, angle = np.unravel_index(by_plane.argmax(), by_plane.shape)
    points = np.argwhere(planes[plane]) * cell
    along, across = points @ _DIRECTIONS[:, angle], points @ _DIRECTIONS[:, (angle + len(_ANGLES) // 2) % len(_ANGLES)]
    strips = np.round(along / (1.5 * cell.max()))
    short = max(np.ptp(across[strips == strip]) for strip in np.unique(strips))
    # Distances run between cells' centres, which lie a little inside the outline.
    long, short = by_plane.max() + 0.2 * cell.mean(), short + 0.5 * cell.mean()
    return Shape(float(shares.sum() * np.prod(spacing_zyx)), float(long), float(min(short, long)))
