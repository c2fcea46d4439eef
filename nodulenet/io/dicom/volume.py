"""From a study's files to a Scan."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nodulenet.errors import ScanError
from nodulenet.io.dicom.files import DicomFile, tolerant
from nodulenet.io.dicom.frames import Frame, read_frames
from nodulenet.io.dicom.series import choose_series
from nodulenet.io.dicom.stack import Stack, build_stack
from nodulenet.scan import AIR_HU, DicomSource, Scan


def _read_slices(frames: list[Frame]) -> np.ndarray:
    bare = [frame for frame in frames if not frame.has_rescale]
    if bare and any(frame.intercept for frame in frames):
        raise ScanError(
            f"'{bare[0].file.location}' has no RescaleIntercept, unlike other slices. Export the series again."
        )
    whole = all(frame.slope.is_integer() and frame.intercept.is_integer() for frame in frames)
    slices = np.empty((len(frames), *frames[0].shape), np.int16 if whole else np.float32)
    by_file = defaultdict(list)
    for index, frame in enumerate(frames):
        by_file[frame.file.location].append(index)

    def read_file(indices: list[int]) -> None:
        read_frames([frames[index] for index in indices], [slices[index] for index in indices])

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(read_file, by_file.values()))
    return slices


def _regularise(slices: np.ndarray, stack: Stack) -> np.ndarray:
    """Each new slice is a blend of the two around it, each moved in plane to where it belongs."""
    from scipy.ndimage import affine_transform

    places = stack.grid.to_voxels([frame.position for frame in stack.frames]) - 0.5

    def placed(index: int) -> np.ndarray:
        plane = np.maximum(slices[index], AIR_HU, dtype=np.float32)
        if plane.shape == stack.grid.shape[1:]:
            return plane
        return affine_transform(plane, np.ones(2), -places[index, 1:], stack.grid.shape[1:], order=1, cval=AIR_HU)

    hu = np.empty(stack.grid.shape, np.float32)
    for z, position in enumerate(np.interp(np.arange(len(hu)), places[:, 0], np.arange(len(slices)))):
        low, share = int(position), position % 1
        hu[z] = placed(low) if share < 1e-6 else placed(low) * (1 - share) + placed(low + 1) * share
    return hu


def _slice_numbers(frames: list[Frame]) -> list[int]:
    """Instance numbers if they run in order; otherwise viewers sort by position, and so do we."""
    numbers = [frame.number or 0 for frame in frames]
    steps = np.diff(numbers)
    return numbers if (steps > 0).all() or (steps < 0).all() else list(range(1, len(frames) + 1))


def read_study(files: list[DicomFile]) -> Scan:
    with tolerant():
        series, warnings, notes = choose_series(files)
        stack = build_stack(series.frames)
        slices = _read_slices(stack.frames)
    headers = list({frame.file.location: frame.file.header for frame in stack.frames}.values())
    positions = np.array([frame.position for frame in stack.frames])
    source = DicomSource(
        series.uid, series.description, headers, positions, _slice_numbers(stack.frames), stack.resampled
    )
    hu = _regularise(slices, stack) if stack.resampled else slices
    return Scan(hu, stack.grid, warnings=(*warnings, *stack.warnings), notes=tuple(notes), dicom=source)
