"""Deciding the regular grid that a series' slices fill. Only their positions count."""

from dataclasses import dataclass
from statistics import mode
from typing import NamedTuple

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.core.scan import Grid
from nodulenet.io.checks import check_grid
from nodulenet.io.dicom.frames import Frame, heights_of
from nodulenet.io.dicom.passes import ROUNDING_MM, one_pass, usual_step

WIDEST_GAP_MM = 6.0
_PARALLEL_WITHIN_MM = 0.25  # how far two planes may part over a slice's width
_MISPLACED_ABOVE_MM = 3 * ROUNDING_MM
_ROUNDING_PIXELS = 1e-3
_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])  # as shares of a slice's rows and columns


class _Planes(NamedTuple):
    """Evenly spaced heights."""

    first_mm: float
    step_mm: float
    slices: int


@dataclass(frozen=True)
class Stack:
    """The slices of one volume, and the grid that they fill: as they are, or once `resampled`."""

    frames: list[Frame]  # along the grid's first axis
    grid: Grid
    resampled: bool
    warnings: tuple[str, ...]


def parallel_groups(frames: list[Frame]) -> list[list[Frame]]:
    """The slices by orientation, the largest group first. A scout may share a series with the slices."""
    groups: list[list[Frame]] = []
    for frame in frames:
        for group in groups:
            sine = np.linalg.norm(np.cross(group[0].normal, frame.normal))
            if sine * frame.width_mm < _PARALLEL_WITHIN_MM:
                group.append(frame)
                break
        else:
            groups.append([frame])
    return sorted(groups, key=len, reverse=True)


def _check_gaps(frames: list[Frame], gaps: np.ndarray, usual: float) -> None:
    widest = int(gaps.argmax())
    if gaps[widest] > max(WIDEST_GAP_MM, usual) + ROUNDING_MM:
        axis = int(np.abs(frames[0].normal).argmax())
        low, high = sorted(frame.position[axis] for frame in frames[widest : widest + 2])
        raise ScanError(
            f"slices are missing between {'xyz'[axis]} = {low:.1f} and {high:.1f} mm: a gap of "
            f"{gaps[widest]:.1f} mm, where the usual step is {usual:.3g} mm. Export the whole series."
        )


def _planes(heights: np.ndarray, usual: float) -> _Planes:
    """Uneven slices get planes through as many of them as can be."""
    count = len(heights)
    even = np.linspace(heights[0], heights[-1], count)
    if np.abs(heights - even).max() <= ROUNDING_MM:
        return _Planes(first_mm=heights[0], step_mm=(heights[-1] - heights[0]) / (count - 1), slices=count)
    middle = heights[count // 2]
    below = round((middle - heights[0]) / usual)
    above = round((heights[-1] - middle) / usual)
    return _Planes(first_mm=middle - below * usual, step_mm=usual, slices=below + above + 1)


def _corners(frame: Frame) -> np.ndarray:
    """The centres of its corner pixels, `[4, 3]` in LPS mm."""
    pixels = _CORNERS * np.subtract(frame.shape, 1)
    return frame.position + pixels @ frame.steps


def _widened(grid: Grid, corners: np.ndarray) -> Grid:
    """The grid's planes, over all of `corners`: `[frames, 4, 2]` in its rows and columns."""
    low = np.floor(corners.min((0, 1)) + _ROUNDING_PIXELS)
    high = np.ceil(corners.max((0, 1)) - _ROUNDING_PIXELS)
    rows, columns = high - low + 1
    return grid.crop((0, *low), (grid.shape[0], int(rows), int(columns)))


def _misplacement_warning(frames: list[Frame], grid: Grid, drifts_mm: np.ndarray) -> str:
    """`drifts_mm` is `[frames, 4]`. Shear moves a slice's four corners alike; another pixel size does not."""
    if np.ptp(drifts_mm, axis=1).max() > ROUNDING_MM:
        return f"Parts of the series differ in pixel size; all were resampled to {grid.spacing[2]:.3g} mm."
    tilt = np.degrees(np.arctan2(drifts_mm.max(), np.ptp(heights_of(frames))))
    return f"The slices are sheared, as by a gantry tilt of {tilt:.1f} degrees; they were resampled."


def build_stack(frames: list[Frame]) -> Stack:
    """One volume from parallel slices in any order; or a `ScanError`, if too many are missing."""
    frames, warnings = one_pass(frames)
    if len(frames) < 2:
        raise ScanError("it is a single slice. Give the whole series or volume.")
    commonest = mode(frame.pixel_grid for frame in frames)
    main = next(frame for frame in frames if frame.pixel_grid == commonest)
    heights = np.array([frame.position for frame in frames]) @ main.normal
    if heights[0] > heights[-1]:
        frames = frames[::-1]
        heights = heights[::-1]
    gaps = np.diff(heights)
    usual = usual_step(heights)
    _check_gaps(frames, gaps, usual)

    first, step, count = _planes(heights, usual)
    origin = main.position + (first - main.position @ main.normal) * main.normal
    grid = Grid((count, *main.shape), origin, np.vstack([main.normal * step, main.steps]))
    check_grid(grid)
    is_uneven = count != len(frames) or np.abs(heights - first - step * np.arange(count)).max() > ROUNDING_MM
    if is_uneven:
        warnings.append(
            f"Slices are missing or unevenly spaced (steps of {gaps.min():.3g} to {gaps.max():.3g} mm); "
            f"they were resampled to {step:.3g} mm."
        )

    corners = grid.to_voxels([_corners(frame) for frame in frames])[..., 1:] - 0.5
    main_corners = grid.to_voxels(_corners(main))[:, 1:] - 0.5
    drifts_mm = np.linalg.norm((corners - main_corners) * grid.spacing[1:], axis=2)
    is_misplaced = drifts_mm.max() > _MISPLACED_ABOVE_MM
    if is_misplaced:
        grid = _widened(grid, corners)
        check_grid(grid)
        warnings.append(_misplacement_warning(frames, grid, drifts_mm))
    return Stack(frames, grid, bool(is_uneven or is_misplaced), tuple(warnings))
