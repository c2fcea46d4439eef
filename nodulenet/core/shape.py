"""Volume and axial diameters of a fractional mask."""

from dataclasses import dataclass

import numpy as np

# The outline is traced on this many cells, z, y, x, whatever the mask's own size.
_FINE = (32, 48, 48)
_CHORDS = 80  # that are tried for the short axis; each is sampled at as many places
_ANGLE_STEP_DEGREES = 2
_ANGLES = np.radians(np.arange(0, 180, _ANGLE_STEP_DEGREES))
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_SHARPENING = 0.24  # along the axis with the finest spacing
_MOST_SHARPENING = 0.9
_HIGHEST_LEVEL_SHARE = 0.9  # of the peak, so that something is always inside the outline
_FAINTEST_SHARE = 0.01  # of the peak; what is fainter does not widen the traced region


@dataclass(frozen=True)
class Shape:
    """A nodule's volume, and its two diameters in the axial plane where it is longest."""

    volume_mm3: float
    long_axis_mm: float
    short_axis_mm: float


def _interpolation(coarse: int, fine: int, sharpening: float) -> np.ndarray:
    """A cubic B-spline, sharpened to undo its own blur and that of averaging over a voxel: `[coarse, fine]`."""
    knots = np.arange(-1, coarse + 1)  # one more at each end, for the sharpening
    places = (np.arange(fine) + 0.5) * coarse / fine - 0.5
    distance = np.abs(knots[:, None] - places)
    near = 2 / 3 - distance**2 + distance**3 / 2
    far = (2 - distance).clip(0) ** 3 / 6
    spline = np.where(distance < 1, near, far)
    return (1 + 2 * sharpening) * spline[1:-1] - sharpening * (spline[2:] + spline[:-2])


def _axial_planes(shares: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The fine planes that hold the nodule, positive inside it, at the level that keeps the volume.

    A fixed level of 0.5 would shrink what is small or blurred.
    """
    fine = shares
    # Thick slices flatten a nodule's widest plane the most, so they are sharpened the most.
    sharpenings = np.minimum(_SHARPENING * spacing / spacing.min(), _MOST_SHARPENING)
    for coarse, cells, sharpening in zip(shares.shape, _FINE, sharpenings):
        fine = np.tensordot(fine, _interpolation(coarse, cells, sharpening), (0, 0))
    level = min(np.quantile(fine, 1 - shares.mean()), _HIGHEST_LEVEL_SHARE * fine.max())
    planes = fine[fine.max((1, 2)) > level]
    return np.pad(planes, ((0, 0), (1, 1), (1, 1))) - level  # The border closes every outline.


def _crossings(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each row of a plane enters or leaves the nodule: the rows, and the places along them."""
    rows, columns = np.nonzero((plane[:, :-1] > 0) != (plane[:, 1:] > 0))
    before = plane[rows, columns]
    after = plane[rows, columns + 1]
    return rows, columns + before / (before - after)


def _outline(plane: np.ndarray) -> np.ndarray:
    """Points on it, `[points, 2]` as row and column."""
    rows, along_rows = _crossings(plane)
    columns, along_columns = _crossings(plane.T)
    return np.concatenate([np.column_stack([rows, along_rows]), np.column_stack([along_columns, columns])])


def _linear_weights(places: np.ndarray, cells: int) -> np.ndarray:
    """What each cell of an axis gives to each place in linear interpolation: `[*places.shape, cells]`."""
    distances = np.abs(places.clip(0, cells - 1)[..., None] - np.arange(cells))
    return (1 - distances).clip(0)


def _longest_chord(plane: np.ndarray, cell_mm: np.ndarray, along: np.ndarray) -> float:
    """The longest span of the outline across the direction `along`, in mm."""
    frame = np.stack([along, [-along[1], along[0]]])
    points = _outline(plane) * cell_mm @ frame.T
    margin = cell_mm.max()
    stations, across = np.linspace(points.min(0) - margin, points.max(0) + margin, _CHORDS).T

    # The plane is sampled anew, turned so that each row is a chord.
    places = np.stack(np.meshgrid(stations, across, indexing="ij"), -1) @ frame / cell_mm
    row_weights = _linear_weights(places[..., 0], plane.shape[0])
    column_weights = _linear_weights(places[..., 1], plane.shape[1])
    turned = (row_weights @ plane * column_weights).sum(-1)

    rows, ends = _crossings(turned)
    is_same_row = rows[:, None] == rows
    spans = np.abs(ends[:, None] - ends)[is_same_row]
    sample_mm = across[1] - across[0]
    return float(spans.max(initial=0) * sample_mm)


def measure_shape(shares: np.ndarray, spacing_zyx: np.ndarray) -> Shape:
    """Measures a nodule from how much of each voxel it fills, `[z, y, x]` from 0 to 1. The spacing is in mm.

    The long axis is the longest in any axial plane; the short axis is the longest perpendicular to it, in that plane.
    """
    if not shares.any():
        return Shape(0.0, 0.0, 0.0)
    filled = np.argwhere(shares > _FAINTEST_SHARE * shares.max())
    box = tuple(map(slice, filled.min(0), filled.max(0) + 1))
    padded = np.pad(shares[box], 1)
    planes = _axial_planes(padded, spacing_zyx)
    cell_mm = (spacing_zyx * padded.shape / _FINE)[1:]
    widths = np.array([np.ptp(_outline(plane) * cell_mm @ _DIRECTIONS, axis=0) for plane in planes])
    plane, angle = np.unravel_index(widths.argmax(), widths.shape)
    long_axis_mm = float(widths.max())
    chord_mm = _longest_chord(planes[plane], cell_mm, _DIRECTIONS[:, angle])
    return Shape(
        volume_mm3=float(shares.sum() * np.prod(spacing_zyx)),
        long_axis_mm=long_axis_mm,
        short_axis_mm=min(chord_mm, long_axis_mm),
    )
