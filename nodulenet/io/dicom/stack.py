"""Deciding the regular grid that a series' slices fill. Only their positions count."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.core.scan import Grid
from nodulenet.io.checks import check_grid
from nodulenet.io.dicom.frames import Frame, heights_of
from nodulenet.io.dicom.passes import ROUNDING_MM, one_pass, usual_step

WIDEST_GAP_MM = 6.0


@dataclass(frozen=True)
class Stack:
    frames: list[Frame]  # along the grid's first axis
    grid: Grid
    resampled: bool
    warnings: tuple[str, ...]


def parallel_groups(frames: list[Frame]) -> list[list[Frame]]:
    """Largest first. A scout may share a series with the slices."""
    groups: list[list[Frame]] = []
    for frame in frames:
        for group in groups:
            if np.linalg.norm(np.cross(group[0].normal, frame.normal)) * frame.width_mm < 0.25:
                group.append(frame)
                break
        else:
            groups.append([frame])
    return sorted(groups, key=len, reverse=True)


def _check_gaps(frames: list[Frame], gaps: np.ndarray, usual: float) -> None:
    widest = int(gaps.argmax())
    if gaps[widest] > max(WIDEST_GAP_MM, usual) + ROUNDING_MM:
        axis = int(np.abs(frames[0].normal).argmax())
        ends = sorted(frame.position[axis] for frame in frames[widest : widest + 2])
        raise ScanError(
            f"slices are missing between {'xyz'[axis]} = {ends[0]:.1f} and {ends[1]:.1f} mm: a gap of "
            f"{gaps[widest]:.1f} mm, where the usual step is {usual:.3g} mm. Export the whole series."
        )


def _planes(heights: np.ndarray, usual: float) -> tuple[float, float, int]:
    """The first height, the step and the count. Uneven slices get planes through as many of them as can be."""
    if np.abs(heights - np.linspace(heights[0], heights[-1], len(heights))).max() <= ROUNDING_MM:
        return heights[0], (heights[-1] - heights[0]) / (len(heights) - 1), len(heights)
    middle = heights[len(heights) // 2]
    below = round((middle - heights[0]) / usual)
    above = round((heights[-1] - middle) / usual)
    return middle - below * usual, usual, below + above + 1


def _corners(frame: Frame) -> np.ndarray:
    return frame.position + np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * np.subtract(frame.shape, 1) @ frame.steps


def build_stack(frames: list[Frame]) -> Stack:
    """`frames` are parallel."""
    frames, warnings = one_pass(frames)
    if len(frames) < 2:
        raise ScanError("it is a single slice. Give the whole series or volume.")
    commonest = Counter(frame.pixel_grid for frame in frames).most_common(1)[0][0]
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
    own = grid.to_voxels(_corners(main))[:, 1:] - 0.5
    drifts = np.linalg.norm((corners - own) * grid.spacing[1:], axis=2)
    is_misplaced = drifts.max() > 3 * ROUNDING_MM
    if is_misplaced:
        low = np.floor(corners.min((0, 1)) + 1e-3)
        high = np.ceil(corners.max((0, 1)) - 1e-3)
        grid = grid.crop((0, *low), (count, *(int(size) for size in high - low + 1)))
        check_grid(grid)
        if np.ptp(drifts, axis=1).max() > ROUNDING_MM:
            warnings.append(
                f"Parts of the series differ in pixel size; all were resampled to {grid.spacing[2]:.3g} mm."
            )
        else:
            tilt = np.degrees(np.arctan2(drifts.max(), np.ptp(heights_of(frames))))
            warnings.append(f"The slices are sheared, as by a gantry tilt of {tilt:.1f} degrees; they were resampled.")
    return Stack(frames, grid, bool(is_uneven or is_misplaced), tuple(warnings))
