"""Volume and axial diameters of a fractional mask."""

from dataclasses import dataclass

import numpy as np
from contourpy import contour_generator

# The outline is traced on this many cells, z, y, x, whatever the mask's own size.
_FINE = (32, 48, 48)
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


def _outlines(shares: np.ndarray, spacing: np.ndarray) -> list[list[np.ndarray]]:
    """Each axial plane's closed loops, in millimetres, at the level that keeps the volume.

    A fixed level of 0.5 would shrink what is small or blurred.
    """
    fine = shares
    # Thick slices flatten a nodule's widest plane the most, so they are sharpened the most.
    for coarse, cells, sharpening in zip(shares.shape, _FINE, np.minimum(0.24 * spacing / spacing.min(), 0.9)):
        fine = np.tensordot(fine, _interpolation(coarse, cells, sharpening), (0, 0))
    level = min(np.quantile(fine, 1 - shares.mean()), 0.9 * fine.max())
    cell_xy = (spacing * shares.shape / _FINE)[:0:-1]
    planes = [contour_generator(z=np.pad(plane, 1)).lines(level) for plane in fine if plane.max() > level]
    return [[np.asarray(loop) * cell_xy for loop in loops] for loops in planes]


def _longest_chord(loops: list[np.ndarray], along: np.ndarray) -> float:
    """The longest span of the outline across the direction `along`."""
    frame = np.stack([along, [-along[1], along[0]]], 1)
    starts, ends = (np.concatenate([loop[part] for loop in loops]) @ frame for part in (np.s_[:-1], np.s_[1:]))
    stations = np.linspace(starts[:, 0].min(), starts[:, 0].max(), 64)[:, None]
    crosses = (starts[:, 0] <= stations) != (ends[:, 0] <= stations)
    share = (stations - starts[:, 0]) / np.where(crosses, ends[:, 0] - starts[:, 0], 1)
    across = starts[:, 1] + share * (ends[:, 1] - starts[:, 1])
    return float((across.max(1, where=crosses, initial=-np.inf) - across.min(1, where=crosses, initial=np.inf)).max())


def measure_shape(shares: np.ndarray, spacing_zyx: np.ndarray) -> Shape:
    """`shares` is how much of each voxel the nodule fills.

    The long axis is the longest in any axial plane; the short axis is the longest perpendicular to it, in that plane.
    """
    if not shares.any():
        return Shape(0.0, 0.0, 0.0)
    filled = np.argwhere(shares > 0.01 * shares.max())
    planes = _outlines(np.pad(shares[tuple(map(slice, filled.min(0), filled.max(0) + 1))], 1), spacing_zyx)
    widths = np.array([np.ptp(np.concatenate(loops) @ _DIRECTIONS, axis=0) for loops in planes])
    plane, angle = np.unravel_index(widths.argmax(), widths.shape)
    short = _longest_chord(planes[plane], _DIRECTIONS[:, angle])
    return Shape(float(shares.sum() * np.prod(spacing_zyx)), float(widths.max()), min(short, float(widths.max())))
