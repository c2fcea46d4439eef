"""Filling the contours of a radiotherapy structure set (DICOM PS3.3, C.8.8.6)."""

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nodulenet.core.scan import Grid
from nodulenet.io.dicom.files import text_of
from nodulenet.io.dicom.stack import WIDEST_GAP_MM

if TYPE_CHECKING:
    from pydicom import Dataset

_XOR = "CLOSEDPLANAR_XOR"
_PLANE_DECIMALS = 1  # in slices
_ON_SLICE_WITHIN = 0.25  # slices
_ON_CENTRE_WITHIN = 0.02  # pixels


class _Loop(NamedTuple):
    points: np.ndarray  # [N, 2]: rows and columns
    is_xor: bool


def _planes(structures: list["Dataset"], grid: Grid) -> dict[float, list[_Loop]]:
    """The closed contours, by their height in slices."""
    planes = defaultdict(list)
    for contour in (each for structure in structures for each in structure.get("ContourSequence", ())):
        kind = text_of(contour, "ContourGeometricType")
        if kind in ("CLOSED_PLANAR", _XOR):
            voxels = grid.to_voxels(np.array(text_of(contour, "ContourData").split("\\"), float).reshape(-1, 3))
            if np.ptp(voxels[:, 0]) > 1:
                raise ValueError("a contour crosses the scan's slices, so it was drawn on other images")
            planes[round(float(voxels[:, 0].mean()), _PLANE_DECIMALS)].append(_Loop(voxels[:, 1:], kind == _XOR))
    return planes


def _thickness(heights: np.ndarray, grid: Grid, names_other_series: bool) -> float:
    """In slices. A contour belongs to the image that it was drawn on, which may be a thicker one of another series."""
    if not names_other_series and (np.abs(heights % 1 - 0.5) < _ON_SLICE_WITHIN).all():
        return 1.0
    gaps = np.diff(heights)
    steps = gaps[(gaps > _ON_SLICE_WITHIN) & (gaps * grid.spacing[0] <= WIDEST_GAP_MM)]
    return max(float(steps.min()), 1.0) + 10**-_PLANE_DECIMALS if len(steps) else 1.0


def _pixels_on(points: np.ndarray) -> np.ndarray:
    """`[n, 2]`: the pixels whose centres a closed path passes through."""
    ends = np.roll(points, -1, 0)
    counts = np.round(2 * np.abs(ends - points).max(1)).astype(int) + 1  # in steps of half a pixel
    path = np.concatenate([np.linspace(*segment) for segment in zip(points, ends, counts)])
    return np.floor(path[(np.abs(path % 1 - 0.5) < _ON_CENTRE_WITHIN).all(1)]).astype(int)


def _fill(plane: np.ndarray, loops: list[_Loop]) -> None:
    """The standard's holes are keyholes and XOR contours. Most writers also mean one by a contour inside another."""
    from matplotlib.path import Path

    for loop in sorted(loops, key=lambda loop: -np.ptp(loop.points, axis=0).prod()):
        low = np.floor(loop.points.min(0)).clip(0).astype(int)
        region = plane[tuple(map(slice, low, np.ceil(loop.points.max(0)).clip(0).astype(int)))]
        centres = np.indices(region.shape).reshape(2, -1).T + low + 0.5
        inside = Path(loop.points).contains_points(centres).reshape(region.shape)
        around = (other for other in loops if not np.array_equal(other.points, loop.points))
        if loop.is_xor or any(Path(other.points).contains_points(loop.points).all() for other in around):
            region ^= inside
        else:
            region |= inside
    # The path itself belongs to the structure, and some writers draw it through the centres of the outermost pixels.
    pixels = np.concatenate([_pixels_on(loop.points) for loop in loops])
    plane[tuple(pixels[((pixels >= 0) & (pixels < plane.shape)).all(1)].T)] = True


def structure_mask(dataset: "Dataset", number: int, grid: Grid, names_other_series: bool) -> np.ndarray:
    """The structure with that number, on the scan's grid."""
    mask = np.zeros(grid.shape, bool)
    planes = _planes([each for each in dataset.ROIContourSequence if int(each.ReferencedROINumber) == number], grid)
    heights = np.array(sorted(planes))
    reach = _thickness(heights, grid, names_other_series) / 2
    for index, plane in enumerate(mask if planes else ()):
        offsets = heights - index - 0.5
        nearest = np.abs(offsets).argmin()
        if -reach <= offsets[nearest] < reach:
            _fill(plane, planes[heights[nearest]])
    return mask
