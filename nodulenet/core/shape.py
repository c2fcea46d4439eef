"""Volume and axial diameters of a fractional mask."""

from dataclasses import dataclass

import numpy as np

# The outline is traced on this many cells, z, y, x, whatever the mask's own size.
_FINE = (32, 48, 48)
_CHORDS = 80
_ANGLES = np.radians(np.arange(0, 180, 2))
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)])


@dataclass(frozen=True)
class Shape:
    volume_mm3: float
    long_axis_mm: float
    short_axis_mm: float


def _interpolation(coarse: int, fine: int, sharpening: float) -> np.ndarray:
    """A cubic B-spline, sharpened to undo its own blur and that of averaging over a voxel: `[coarse, fine]`."""
    distance = np.abs(np.arange(-1, coarse + 1)[:, None] - ((np.arange(fine) + 0.5) * coarse / fine - 0.5))
    spline = np.where(distance < 1, 2 / 3 - distance**2 + distance**3 / 2, (2 - distance).clip(0) ** 3 / 6)
    return (1 + 2 * sharpening) * spline[1:-1] - sharpening * (spline[2:] + spline[:-2])


def _axial_planes(shares: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The fine planes that hold the nodule, positive inside it, at the level that keeps the volume.

    A fixed level of 0.5 would shrink what is small or blurred.
    """
    fine = shares
    # Thick slices flatten a nodule's widest plane the most, so they are sharpened the most.
    for coarse, cells, sharpening in zip(shares.shape, _FINE, np.minimum(0.24 * spacing / spacing.min(), 0.9)):
        fine = np.tensordot(fine, _interpolation(coarse, cells, sharpening), (0, 0))
    level = min(np.quantile(fine, 1 - shares.mean()), 0.9 * fine.max())
    return np.pad(fine[fine.max((1, 2)) > level], ((0, 0), (1, 1), (1, 1))) - level


def _crossings(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each row of a plane enters or leaves the nodule: the rows, and the places along them."""
    rows, columns = np.nonzero((plane[:, :-1] > 0) != (plane[:, 1:] > 0))
    before = plane[rows, columns]
    after = plane[rows, columns + 1]
    return rows, columns + before / (before - after)


def _outline(plane: np.ndarray) -> np.ndarray:
    """Points on it, as row and column."""
    return np.concatenate([np.column_stack(_crossings(plane)), np.column_stack(_crossings(plane.T)[::-1])])


def _linear_weights(places: np.ndarray, cells: int) -> np.ndarray:
    return (1 - np.abs(places.clip(0, cells - 1)[..., None] - np.arange(cells))).clip(0)


def _longest_chord(plane: np.ndarray, cell_mm: np.ndarray, along: np.ndarray) -> float:
    """The longest span of the outline across the direction `along`."""
    frame = np.stack([along, [-along[1], along[0]]])
    points = _outline(plane) * cell_mm @ frame.T
    stations, across = np.linspace(points.min(0) - cell_mm.max(), points.max(0) + cell_mm.max(), _CHORDS).T
    places = np.stack(np.meshgrid(stations, across, indexing="ij"), -1) @ frame / cell_mm
    down, right = (_linear_weights(places[..., axis], plane.shape[axis]) for axis in range(2))
    rows, ends = _crossings((down @ plane * right).sum(-1))
    spans = np.abs(ends[:, None] - ends)[rows[:, None] == rows]
    return float(spans.max(initial=0) * (across[1] - across[0]))


def measure_shape(shares: np.ndarray, spacing_zyx: np.ndarray) -> Shape:
    """`shares` is how much of each voxel the nodule fills.

    The long axis is the longest in any axial plane; the short axis is the longest perpendicular to it, in that plane.
    """
    if not shares.any():
        return Shape(0.0, 0.0, 0.0)
    filled = np.argwhere(shares > 0.01 * shares.max())
    padded = np.pad(shares[tuple(map(slice, filled.min(0), filled.max(0) + 1))], 1)
    planes = _axial_planes(padded, spacing_zyx)
    cell_mm = (spacing_zyx * padded.shape / _FINE)[1:]
    widths = np.array([np.ptp(_outline(plane) * cell_mm @ _DIRECTIONS, axis=0) for plane in planes])
    plane, angle = np.unravel_index(widths.argmax(), widths.shape)
    short = _longest_chord(planes[plane], cell_mm, _DIRECTIONS[:, angle])
    return Shape(float(shares.sum() * np.prod(spacing_zyx)), float(widths.max()), min(short, float(widths.max())))
