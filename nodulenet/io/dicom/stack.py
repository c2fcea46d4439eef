"""Putting slices in order, and deciding the regular grid that they fill. Only their positions count."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nodulenet.errors import ScanError
from nodulenet.io.checks import check_grid
from nodulenet.io.dicom.frames import Frame
from nodulenet.scan import Grid

WIDEST_GAP_MM = 6.0
ROUNDING_MM = 0.11  # Some archives write positions to one decimal.


@dataclass(frozen=True)
class Stack:
    frames: list[Frame]  # along the grid's first axis
    grid: Grid
    resampled: bool
    warnings: tuple[str, ...]


def split_by_geometry(frames: list[Frame]) -> list[list[Frame]]:
    """Groups of parallel slices of one size, largest first. A scout may share a series with the slices."""
    groups: list[list[Frame]] = []
    for frame in frames:
        for group in groups:
            drift = np.abs(group[0].steps - frame.steps).max() * max(frame.shape)
            if group[0].shape == frame.shape and drift < 0.25:
                group.append(frame)
                break
        else:
            groups.append([frame])
    return sorted(groups, key=len, reverse=True)


def normal_of(frame: Frame) -> np.ndarray:
    normal = np.cross(frame.steps[1], frame.steps[0])
    return normal / (np.linalg.norm(normal) or 1)


def _heights(frames: list[Frame]) -> np.ndarray:
    return np.array([frame.position for frame in frames]) @ normal_of(frames[0])


def _one_acquisition(frames: list[Frame]) -> tuple[list[Frame], list[str]]:
    """Acquisitions that follow each other are one volume; those that cover the same stretch must not be mixed."""
    by_acquisition = defaultdict(list)
    for frame in frames:
        by_acquisition[frame.acquisition].append(frame)
    spans = {key: (_heights(group).min(), _heights(group).max()) for key, group in by_acquisition.items()}
    taken: list[tuple[float, float]] = []
    kept: list[Frame] = []
    for key in sorted(spans, key=lambda key: (round(spans[key][0] - spans[key][1]), -len(by_acquisition[key]), key)):
        group = by_acquisition[key]
        new = [frame for frame, at in zip(group, _heights(group)) if not any(low <= at <= high for low, high in taken)]
        if len(new) >= len(group) / 2:
            kept += new
            taken.append(spans[key])
    if len(kept) == len(frames):
        return frames, []
    return kept, [
        f"The series holds {len(spans)} acquisitions that overlap; there, the longest was used "
        f"({len(kept)} of {len(frames)} slices)."
    ]


def _ordered(frames: list[Frame]) -> tuple[list[Frame], list[str]]:
    """Of slices at one place, the first by instance number stays, so that an unlabelled second pass drops out whole."""
    heights = _heights(frames)
    places: list[list[Frame]] = []
    last = -np.inf
    for index in np.argsort(heights):
        if heights[index] - last > ROUNDING_MM:
            places.append([])
            last = heights[index]
        places[-1].append(frames[index])
    kept = [min(place, key=lambda frame: (frame.number or 0, frame.file.text("SOPInstanceUID"))) for place in places]
    extra = len(frames) - len(kept)
    return kept, [f"{extra} slices repeat the position of another, and were left out."] if extra else []


def _check_gaps(frames: list[Frame], gaps: np.ndarray, usual: float) -> None:
    widest = int(gaps.argmax())
    if gaps[widest] > max(WIDEST_GAP_MM, usual) + ROUNDING_MM:
        axis = int(np.abs(normal_of(frames[0])).argmax())
        ends = sorted(frame.position[axis] for frame in frames[widest : widest + 2])
        raise ScanError(
            f"slices are missing between {'xyz'[axis]} = {ends[0]:.1f} and {ends[1]:.1f} mm: a gap of "
            f"{gaps[widest]:.1f} mm, where the usual step is {usual:.3g} mm. Export the whole series."
        )


def build_stack(frames: list[Frame]) -> Stack:
    """`frames` are parallel and of one size."""
    frames, warnings = _one_acquisition(frames)
    frames, repeats = _ordered(frames)
    warnings += repeats
    if len(frames) < 2:
        raise ScanError("it is a single slice. Give the whole series or volume.")
    first, normal, heights = frames[0], normal_of(frames[0]), _heights(frames)
    gaps, length = np.diff(heights), heights[-1] - heights[0]
    usual = float(np.sort(gaps)[(len(gaps) - 1) // 2])
    _check_gaps(frames, gaps, usual)

    uneven = np.abs(heights - np.linspace(heights[0], heights[-1], len(frames))).max() > ROUNDING_MM
    count = round(length / usual) + 1 if uneven else len(frames)
    grid = Grid((count, *first.shape), first.position, np.vstack([normal * length / (count - 1), first.steps]))
    check_grid(grid)
    if uneven:
        warnings.append(
            f"Slices are missing or unevenly spaced (steps of {gaps.min():.3g} to {gaps.max():.3g} mm); "
            f"they were resampled to {grid.spacing[0]:.3g} mm."
        )
    offsets = grid.to_voxels([frame.position for frame in frames])[:, 1:] - 0.5
    drift = float(np.linalg.norm(offsets * grid.spacing[1:], axis=1).max())
    if drift > 2 * ROUNDING_MM:
        low, high = np.floor(offsets.min(0) + 1e-3), np.ceil(offsets.max(0) - 1e-3)
        grid = grid.crop((0, *low), (count, *(int(size) for size in first.shape + high - low)))
        check_grid(grid)
        tilt = np.degrees(np.arctan2(drift, length))
        warnings.append(f"The slices are sheared, as by a gantry tilt of {tilt:.1f} degrees; they were resampled.")
    return Stack(frames, grid, bool(uneven or drift > 2 * ROUNDING_MM), tuple(warnings))
