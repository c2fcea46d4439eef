"""A nodule's solid component, which follows from its type and its measured core."""

from dataclasses import replace

import numpy as np
import scipy  # It loads its parts on first use, which most runs are spared.

from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Scan
from nodulenet.core.shape import measure_shape


def _longest_core_mm(scan: Scan, nodule: Nodule) -> float:
    """In any of the three planes. The core is the densest voxels, as many as make its volume."""
    count = round(np.pi / 6 * nodule.core_mm**3 / scan.grid.voxel_volume)
    if not count:
        return nodule.core_mm
    hu = scan.hu[nodule.mask_region]
    densest_first = np.sort(hu[nodule.mask])[::-1]
    # Of several solid parts, the guidelines measure the largest.
    parts, _ = scipy.ndimage.label(nodule.mask & (hu >= densest_first[:count][-1]))
    core = (parts == np.bincount(parts.ravel())[1:].argmax() + 1).astype(float)
    return max(long for long, _ in measure_shape(core, scan.grid.spacing).axes_mm.values())


def with_type(nodule: Nodule, kind: str | None, scan: Scan | None) -> Nodule:
    """The nodule as one of that type. Without the scan, its solid component's longest diameter is not measured."""
    solid_mm = {"solid": nodule.diameter_mm, "part-solid": round(nodule.core_mm, 2), "non-solid": 0.0}.get(kind or "")
    longest_mm = None
    if kind == "part-solid" and scan and nodule.mask.size:
        longest_mm = round(_longest_core_mm(scan, nodule), 1)
    return replace(
        nodule,
        type=kind,
        measured_core_mm=round(nodule.core_mm, 2),
        solid_diameter_mm=solid_mm,
        solid_long_axis_mm=longest_mm,
    )
