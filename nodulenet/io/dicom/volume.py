"""From a study's files to a Scan."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.core.scan import AIR_HU, DicomSource, Scan
from nodulenet.io.dicom.files import DicomFile
from nodulenet.io.dicom.frames import Frame
from nodulenet.io.dicom.pixels import is_lossy, read_frames
from nodulenet.io.dicom.series import choose_series
from nodulenet.io.dicom.stack import Stack, build_stack

_MOST_THREADS = 8
# Rounding takes away the arithmetic's noise, which would blend in a neighbour or push an edge outside its slice.
_MATRIX_DECIMALS = 7
_OFFSET_DECIMALS = 3  # in pixels
_POSITION_DECIMALS = 4  # in slices
_IDENTITY_TOLERANCE = 1e-3


def _read_into(frames: list[Frame], planes: list[np.ndarray]) -> None:
    by_file = defaultdict(list)
    for index, frame in enumerate(frames):
        by_file[frame.file.location].append(index)

    def read_file(indices: list[int]) -> None:
        read_frames([frames[index] for index in indices], [planes[index] for index in indices])

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(read_file, by_file.values()))


def _regularised(planes: list[np.ndarray], stack: Stack) -> np.ndarray:
    """Each new slice is a blend of the two around it, each moved in plane to where it belongs."""
    from scipy.ndimage import affine_transform

    grid = stack.grid
    places = grid.to_voxels([frame.position for frame in stack.frames]) - 0.5

    @lru_cache(maxsize=2)
    def placed(index: int) -> np.ndarray:
        plane = np.maximum(planes[index], AIR_HU, dtype=np.float32)
        to_grid = (stack.frames[index].steps @ np.linalg.inv(grid.steps))[:, 1:].T
        matrix = np.linalg.inv(to_grid).round(_MATRIX_DECIMALS)
        offset = (-matrix @ places[index, 1:]).round(_OFFSET_DECIMALS)
        if plane.shape == grid.shape[1:] and np.allclose(matrix, np.eye(2), atol=_IDENTITY_TOLERANCE):
            return plane
        return affine_transform(plane, matrix, offset, grid.shape[1:], order=1, cval=AIR_HU)

    hu = np.empty(grid.shape, np.float32)
    # Where each new slice lies among the old ones.
    positions = np.interp(np.arange(len(hu)), places[:, 0], np.arange(len(planes))).round(_POSITION_DECIMALS)
    for z, position in enumerate(positions):
        low = int(position)
        share = position % 1
        if share:
            hu[z] = placed(low) * (1 - share) + placed(low + 1) * share
        else:
            hu[z] = placed(low)
    return hu


def _voxels(stack: Stack) -> np.ndarray:
    frames = stack.frames
    bare = [frame for frame in frames if not frame.has_rescale]
    if bare and any(frame.intercept for frame in frames):
        raise ScanError(
            f"'{bare[0].file.location}' has no RescaleIntercept, unlike other slices. Export the series again."
        )
    whole = all(frame.slope.is_integer() and frame.intercept.is_integer() for frame in frames)
    dtype = np.int16 if whole else np.float32
    if stack.resampled:
        planes: list[np.ndarray] = [np.empty(frame.shape, dtype) for frame in frames]
        _read_into(frames, planes)
        return _regularised(planes, stack)
    hu: np.ndarray = np.empty(stack.grid.shape, dtype)
    _read_into(frames, list(hu))
    return hu


def _slice_numbers(frames: list[Frame]) -> list[int]:
    """Instance numbers if they run in order; otherwise viewers sort by position, and so do we."""
    numbers = [frame.number or 0 for frame in frames]
    steps = np.diff(numbers)
    if (steps > 0).all() or (steps < 0).all():
        return numbers
    return list(range(1, len(frames) + 1))


def read_study(files: list[DicomFile]) -> Scan:
    """The best chest CT among one study's files, on a regular grid. Its values are not checked here."""
    choice = choose_series(files)
    series = choice.series
    warnings = list(choice.warnings)
    stack = build_stack(series.frames)
    used = list(dict.fromkeys(frame.file for frame in stack.frames))
    headers = [file.header for file in used]
    if any(map(is_lossy, headers)):
        warnings.append(
            "The images were compressed with loss: small or faint nodules may be missed, and sizes changed."
        )
    positions = np.array([frame.position for frame in stack.frames])
    numbers = _slice_numbers(stack.frames)
    places = {file: index for index, file in enumerate(used)}
    frames = [(places[frame.file], frame.index) for frame in stack.frames]
    source = DicomSource(series.uid, series.description, headers, positions, numbers, stack.resampled, frames)
    return Scan(
        _voxels(stack),
        stack.grid,
        warnings=(*warnings, *stack.warnings),
        notes=choice.notes,
        dicom=source,
        is_partial=choice.is_partial,
    )
