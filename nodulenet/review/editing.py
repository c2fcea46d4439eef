"""What a reader can change of a nodule."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from nodulenet.base.errors import UsageError
from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Scan

_STEP = 1.2  # in volume
_KEPT = ("id", "probability", "type", "lung", "calcified", "spiculated", "outputs", "tracking_uid")


def with_type(nodule: Nodule, kind: str | None) -> Nodule:
    """A nodule that becomes part-solid has no measured solid component."""
    if kind == nodule.type:
        return nodule
    return replace(nodule, type=kind, solid_diameter_mm={"solid": nodule.diameter_mm, "non-solid": 0.0}.get(kind or ""))


def resized(scan: Scan, nodule: Nodule, grows: bool) -> Nodule:
    """With a fifth more or less volume: the densest voxels near its edge come first, and go last."""
    if not nodule.mask.size:
        raise UsageError("This finding was stored without an outline. Reject it, and click it to outline it anew.")
    margin = np.ceil((2 + 0.1 * nodule.diameter_mm) / scan.grid.spacing).astype(int)
    low = np.maximum(nodule.mask_start - margin, 0)
    hu = scan.hu[tuple(map(slice, low, np.add(nodule.mask_start, nodule.mask.shape) + margin))]
    inside = np.zeros(hu.shape, bool)
    inside[tuple(map(slice, nodule.mask_start - low, nodule.mask_start - low + nodule.mask.shape))] = nodule.mask
    within, beyond = (ndimage.distance_transform_edt(part, scan.grid.spacing) for part in (inside, ~inside))
    merit = 1e3 * inside + within - beyond + hu.clip(-1000, 100) / 700
    count = int(inside.sum())
    wanted = max(count + 1, round(count * _STEP)) if grows else max(1, min(count - 1, round(count / _STEP)))
    mask = np.zeros(hu.shape, bool)
    mask.flat[np.argsort(-merit, None, "stable")[:wanted]] = True

    changed = Nodule.from_mask(scan, mask, low, label=nodule.label, **{name: getattr(nodule, name) for name in _KEPT})
    widening = changed.diameter_mm - nodule.diameter_mm
    solid_mm = nodule.solid_diameter_mm and (
        changed.diameter_mm if nodule.type == "solid" else min(nodule.solid_diameter_mm, changed.diameter_mm)
    )
    pleura_mm = None if nodule.pleura_mm is None else round(max(nodule.pleura_mm - widening / 2, 0), 1)
    return replace(changed, solid_diameter_mm=solid_mm, pleura_mm=pleura_mm)
