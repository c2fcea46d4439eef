"""Measuring the solid component of a part-solid nodule from its voxels."""

from dataclasses import replace

import numpy as np
import scipy  # It loads its parts on first use, which most runs are spared.

from nodulenet.core.nodule import Nodule, sphere_diameter
from nodulenet.core.scan import Scan
from nodulenet.core.shape import measure_shape

_SOLID_FROM_HU = -300  # about halfway from ground glass to soft tissue
_SLICING_AXES = ((0, 1, 2), (1, 0, 2), (2, 0, 1))


def with_measured_core(scan: Scan, nodule: Nodule) -> Nodule:
    """With the core's longest diameter in any of the three planes, and its size by volume if that is not known."""
    if nodule.type != "part-solid" or not nodule.mask.size:
        return nodule

    hu = scan.hu[nodule.mask_region]
    densest_first = np.sort(hu[nodule.mask])[::-1]
    if nodule.solid_diameter_mm is None:
        solid_mm3 = np.count_nonzero(densest_first >= _SOLID_FROM_HU) * scan.grid.voxel_volume
        nodule = replace(nodule, solid_diameter_mm=round(min(sphere_diameter(solid_mm3), nodule.diameter_mm), 2))
    assert nodule.solid_diameter_mm is not None
    count = round(np.pi / 6 * nodule.solid_diameter_mm**3 / scan.grid.voxel_volume)
    if not count:
        return replace(nodule, solid_long_axis_mm=round(nodule.solid_diameter_mm, 1))
    # Of several solid parts, the guidelines measure the largest.
    parts, _ = scipy.ndimage.label(nodule.mask & (hu >= densest_first[:count][-1]))
    core = (parts == np.bincount(parts.ravel())[1:].argmax() + 1).astype(float)
    lengths = [
        measure_shape(core.transpose(axes), scan.grid.spacing[list(axes)]).long_axis_mm for axes in _SLICING_AXES
    ]
    return replace(nodule, solid_long_axis_mm=round(max(lengths), 1))
