"""Whether what was outlined at a given point is anything at all."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from nodulenet.core.nodule import Nodule, Unmeasured, as_point
from nodulenet.core.scan import Scan

_FAINTEST_HU = 70
_SMALLEST_MM = 1.5
_BELIEVED = 0.05


def _stands_out(scan: Scan, nodule: Nodule) -> bool:
    """The mask head draws something wherever it is sent, also in empty lung or in the liver."""
    from scipy import ndimage

    margin = np.ceil(3 / scan.grid.spacing).astype(int)
    low = np.maximum(nodule.mask_start - margin, 0)
    around = scan.hu[tuple(map(slice, low, np.add(nodule.mask_start, nodule.mask.shape) + margin))]
    # Smoothed, so that noise does not pass for the darker side of a nodule on the wall.
    return nodule.mean_hu - np.percentile(ndimage.uniform_filter(around.astype(np.float32), 3), 25) > _FAINTEST_HU


def _is_there(scan: Scan, nodule: Nodule, point: np.ndarray, reach_mm: float) -> bool:
    extent = max(nodule.long_axis_mm, float(np.ptp(nodule.box_mm, axis=0).max()))
    is_near = math.dist(nodule.center_mm, point) <= extent / 2 + reach_mm + 1
    return (
        is_near
        and nodule.diameter_mm >= _SMALLEST_MM
        and (nodule.probability >= _BELIEVED or _stands_out(scan, nodule))
    )


def sort_out(
    scan: Scan, points: np.ndarray, outlined: Sequence[Nodule], reach_mm: float
) -> tuple[tuple[Nodule, ...], tuple[Unmeasured, ...]]:
    """A nodule's label is its point's number. Points outside the scan have none among `outlined`."""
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
    return tuple(
        f"Points {first.label} and {second.label} are on one nodule."
        for first, second in combinations(nodules, 2)
        if math.dist(first.center_mm, second.center_mm) < min(first.diameter_mm, second.diameter_mm) / 4
    )
