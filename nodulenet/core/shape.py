"""Volume and diameters of a fractional mask."""

from collections.abc import Mapping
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

AXIAL = "axial"
_PLANES = {AXIAL: (0, 1, 2), "coronal": (1, 0, 2), "sagittal": (2, 0, 1)}  # The first axis crosses the plane.
_THIN_UP_TO_MM = 2.6  # Thicker slices blur the coronal and sagittal planes too much.
_CLEARLY_LARGER_MM = 1.5  # in mean diameter
Axes = tuple[float, float]  # the long and the short one, in mm


@dataclass(frozen=True)
class Shape:
    """A nodule's volume, its two axes in each plane that can be measured, and the plane that shows its size."""

    volume_mm3: float
    axes_mm: Mapping[str, Axes]
    plane: str = AXIAL


def clearest_plane(axes_mm: Mapping[str, Axes], usual: str = AXIAL) -> str:
    """The `usual` plane, unless the nodule is clearly larger in another."""
    means = {plane: sum(axes) / 2 for plane, axes in axes_mm.items()}
    largest = max(means, key=means.__getitem__)
    return largest if means[largest] - means[usual] > _CLEARLY_LARGER_MM else usual


def _interpolation(coarse: int, fine: int, sharpening: float) -> np.ndarray:
    """A cubic B-spline, sharpened to undo its own blur and that of averaging over a voxel: `[coarse, fine]`."""
    knots = np.arange(-1, coarse + 1)  # one more at each end, for the sharpening
    places = (np.arange(fine) + 0.5) * coarse / fine - 0.5
    distance = np.abs(knots[:, None] - places)
    near = 2 / 3 - distance**2 + distance**3 / 2
    far = (2 - distance).clip(0) ** 3 / 6
    spline = np.where(distance < 1, near, far)
    return (1 + 2 * sharpening) * spline[1:-1] - sharpening * (spline[2:] + spline[:-2])


def _fine_planes(shares: np.ndarray, spacing: np.ndarray) -> np.ndarray:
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


def _axes(padded: np.ndarray, spacing: np.ndarray) -> Axes:
    """The longest diameter in any plane across the first axis, and the longest perpendicular to it in that plane."""
    planes = _fine_planes(padded, spacing)
    cell_mm = (spacing * padded.shape / _FINE)[1:]
    widths = np.array([np.ptp(_outline(plane) * cell_mm @ _DIRECTIONS, axis=0) for plane in planes])
    plane, angle = np.unravel_index(widths.argmax(), widths.shape)
    long_axis_mm = float(widths.max())
    return long_axis_mm, min(_longest_chord(planes[plane], cell_mm, _DIRECTIONS[:, angle]), long_axis_mm)


def measure_shape(shares: np.ndarray, spacing_zyx: np.ndarray, slice_mm: float = 0) -> Shape:
    """Measures a nodule from how much of each voxel it fills, `[z, y, x]` from 0 to 1. The spacing is in mm.

    If the scan's slices, `slice_mm` apart, are thick, only the axial plane is measured.
    """
    if not shares.any():
        return Shape(0.0, {AXIAL: (0.0, 0.0)})
    filled = np.argwhere(shares > _FAINTEST_SHARE * shares.max())
    box = tuple(map(slice, filled.min(0), filled.max(0) + 1))
    padded = np.pad(shares[box], 1)
    axes_mm = {
        plane: _axes(padded.transpose(order), spacing_zyx[list(order)])
        for plane, order in _PLANES.items()
        if plane == AXIAL or slice_mm <= _THIN_UP_TO_MM
    }
    return Shape(float(shares.sum() * np.prod(spacing_zyx)), axes_mm, clearest_plane(axes_mm))
