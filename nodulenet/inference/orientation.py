"""Checking a scan's stated orientation against its anatomy: the spine lies behind, the apex above, the heart left.

Each sign is a number that is positive where the anatomy agrees, and 0 where the scan does not show it.
scripts/benchmarks/anatomy.py measures them on real scans, as they are and turned.
"""

import numpy as np

from nodulenet.base.words import joined
from nodulenet.core.anatomy import Anatomy

_SMALLEST_LUNG_ML = 300
_BONE_HU = 180
_SPINE_REACH_MM = 30  # to each side of the midline
_AERATED_HU = -400
_STRAY_PERCENT = 0.5
# As shares of the lungs' depth, from their front.
_STERNUM_DEPTHS = (-0.1, 0.15)
_SPINE_DEPTHS = (0.75, 1.1)
_BULK_WEIGHT = 2
_USUAL_BONE_MM2 = 100  # Less than this says little.
_END_SHARE = 0.15  # of the lungs' volume
_SHORTEST_MM = 120
_HEART_LEVEL_SHARE = 0.7  # of its largest area, which each lung has in the slices above the diaphragm
_FEWEST_HEART_ROWS = 40
_HEART_PERCENTILE = 85
_LEAST_BALANCE = 0.6  # of the smaller lung over the larger: beyond this, disease may have moved the heart
_SPINE_DISAGREES = -0.15
_APEX_DISAGREES = -0.08
_HEART_DISAGREES = -0.15


def _contrast(expected: float, other: float, floor: float = 0.0) -> float:
    """From -1 to 1."""
    return float((expected - other) / (expected + other + floor))


def _midline(is_lung: np.ndarray) -> float:
    return float(np.mean(np.percentile(np.nonzero(is_lung)[2], [1, 99])))


def spine_sign(hu: np.ndarray, anatomy: Anatomy) -> float:
    """More bone lies between the backs of the lungs than between their fronts, and the heart takes from their fronts.

    The middle is left out, where contrast in the heart would pass for bone.
    """
    z, y, _ = np.nonzero(anatomy.is_lung & (hu < _AERATED_HU))
    if not len(y):
        return 0.0
    front, back = np.percentile(y, [_STRAY_PERCENT, 100 - _STRAY_PERCENT])
    reach = _SPINE_REACH_MM / anatomy.cell_mm
    middle = _midline(anatomy.is_lung)
    is_bone = (
        hu[int(z.min()) : int(z.max()) + 1, :, max(round(middle - reach), 0) : round(middle + reach) + 1] > _BONE_HU
    )

    def bone_between(shares: tuple[float, float]) -> float:
        first, last = (max(int(front + share * (back - front)), 0) for share in shares)
        return float(np.median(is_bone[:, first:last].sum((1, 2))))

    bone = _contrast(bone_between(_SPINE_DEPTHS), bone_between(_STERNUM_DEPTHS), _USUAL_BONE_MM2 / anatomy.cell_mm**2)
    quarter = (back - front) / 4
    bulk = _contrast(int(np.sum(y > back - quarter)), int(np.sum(y < front + quarter)), floor=1)
    return bone + _BULK_WEIGHT * bulk


def apex_sign(anatomy: Anatomy) -> float:
    """How far the lungs' lowest part lies from the midline, against their highest."""
    z, _, x = np.nonzero(anatomy.is_lung)
    if np.ptp(z) * anatomy.cell_mm < _SHORTEST_MM:
        return 0.0
    offsets = np.abs(x - _midline(anatomy.is_lung))
    count = int(_END_SHARE * len(z))
    return _contrast(offsets[:count].mean(), offsets[-count:].mean())


def heart_sign(anatomy: Anatomy) -> float:
    """How far the space between the lungs' fronts reaches to the left, against the right."""
    is_lung = anatomy.is_lung
    middle = round(_midline(is_lung))
    halves = is_lung[:, :, middle:], is_lung[:, :, middle::-1]
    areas = np.array([half.sum((1, 2)) for half in halves])
    if areas.sum(1).min() < _LEAST_BALANCE * areas.sum(1).max():
        return 0.0
    is_level = (areas >= _HEART_LEVEL_SHARE * areas.max(1, keepdims=True)).all(0)
    front = int(np.median(np.nonzero(is_lung)[1]))
    left, right = (half[is_level, :front] for half in halves)
    has_both = left.any(2) & right.any(2)
    if has_both.sum() < _FEWEST_HEART_ROWS:
        return 0.0
    to_left, to_right = (np.percentile(half.argmax(2)[has_both], _HEART_PERCENTILE) for half in (left, right))
    return _contrast(to_left, to_right, floor=1)


def orientation_warnings(hu: np.ndarray, anatomy: Anatomy) -> list[str]:
    """`hu` has a value for each of the anatomy's cells. Positions are the patient's, so a prone scan agrees too."""
    if anatomy.lungs.sum((1, 2, 3)).min() * anatomy.cell_mm**3 / 1000 < _SMALLEST_LUNG_ML:
        return []
    signs = []
    if spine_sign(hu, anatomy) < _SPINE_DISAGREES:
        signs.append("the spine lies in front")
    elif heart_sign(anatomy) < _HEART_DISAGREES:
        signs.append("the heart lies on the right")
    if apex_sign(anatomy) < _APEX_DISAGREES:
        signs.append("the lungs' apices point to the feet")
    if not signs:
        return []
    return [
        f"The anatomy disagrees with the stated orientation: {joined(signs)}. The voxels may be mirrored or stacked "
        "backwards against their header, so sides, lobes and positions are in doubt."
    ]
