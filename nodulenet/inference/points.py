"""Whether what was outlined at a given point is anything at all."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import scipy  # It loads its parts on first use, which most runs are spared.

from nodulenet.core.nodule import Nodule, Unmeasured, as_point
from nodulenet.core.scan import Scan

_FAINTEST_HU = 70  # above its surroundings
_SMALLEST_MM = 1.5
_CONFIDENT_PROBABILITY = 0.05  # What is less likely must stand out.
_SURROUNDINGS_MM = 3
_SURROUNDINGS_PERCENTILE = 25
_SMOOTHING_VOXELS = 3
_NEAR_MARGIN_MM = 1
_SAME_NODULE_SHARE = 0.25  # of the smaller diameter, between two centres


def _has_contrast(scan: Scan, nodule: Nodule) -> bool:
    """The mask head draws something wherever it is sent, also in empty lung or in the liver."""

    margin = np.ceil(_SURROUNDINGS_MM / scan.grid.spacing).astype(int)
    low = np.maximum(nodule.mask_start - margin, 0)
    high = np.add(nodule.mask_start, nodule.mask.shape) + margin
    around = scan.hu[tuple(map(slice, low, high))]
    # Smoothed, so that noise does not pass for the darker side of a nodule on the wall.
    smoothed = scipy.ndimage.uniform_filter(around.astype(np.float32), _SMOOTHING_VOXELS)
    return nodule.mean_hu - np.percentile(smoothed, _SURROUNDINGS_PERCENTILE) > _FAINTEST_HU


def _is_there(scan: Scan, nodule: Nodule, point: np.ndarray, reach_mm: float) -> bool:
    extent = max(nodule.long_axis_mm, float(np.ptp(nodule.box_mm, axis=0).max()))
    is_near = math.dist(nodule.center_mm, point) <= extent / 2 + reach_mm + _NEAR_MARGIN_MM
    is_large_enough = nodule.diameter_mm >= _SMALLEST_MM
    if not (is_near and is_large_enough):
        return False
    return nodule.probability >= _CONFIDENT_PROBABILITY or _has_contrast(scan, nodule)


def split_measured(
    scan: Scan, points: np.ndarray, outlined: Sequence[Nodule], reach_mm: float
) -> tuple[tuple[Nodule, ...], tuple[Unmeasured, ...]]:
    """The nodules that are really there, and why each other point has none. `points` is `[points, 3]` in LPS mm.

    A nodule's label is its point's number, from 1. Points outside the scan have none among `outlined`.
    """
    by_label = {nodule.label: nodule for nodule in outlined}
    nodules = []
    unmeasured = []
    for label, point in enumerate(points, 1):
        if label not in by_label:
            unmeasured.append(Unmeasured(label, as_point(point), "it is outside the scan"))
        elif not _is_there(scan, by_label[label], point, reach_mm):
            unmeasured.append(Unmeasured(label, as_point(point), "nothing is there"))
        else:
            nodules.append(by_label[label])
    return tuple(nodules), tuple(unmeasured)


def same_nodule_warnings(nodules: Sequence[Nodule]) -> tuple[str, ...]:
    """A warning for each two points whose outlines have nearly the same centre."""
    warnings = []
    for first, second in combinations(nodules, 2):
        smaller_mm = min(first.diameter_mm, second.diameter_mm)
        if math.dist(first.center_mm, second.center_mm) < _SAME_NODULE_SHARE * smaller_mm:
            warnings.append(f"Points {first.label} and {second.label} are on one nodule.")
    return tuple(warnings)
