"""The pattern of a nodule's calcium, measured from its voxels."""

import numpy as np
import scipy  # It loads its parts on first use, which most runs are spared.

from nodulenet.core.scan import Scan

COMPLETE = "complete"
CENTRAL = "central"
INDETERMINATE = "indeterminate"
BENIGN_PATTERNS = (COMPLETE, CENTRAL, "popcorn", "laminated")  # Only a reader can name the last two.
PATTERNS = (*BENIGN_PATTERNS, INDETERMINATE, "none")
MASS_ABOVE_MM = 30

_CALCIUM_FROM_HU = 200
_PEAK_FROM_HU = 500  # Enhancing tissue and noise pass 200 HU, but not this.
_TISSUE_HU = 40
_BLURRED_RIM_MM = 1.7  # Even a wholly calcified nodule has an edge that reads as soft tissue.
_MOST_OFFSET = 0.3  # of the calcium's centre from the nodule's, in the nodule's radii
_SLICE_POSITION_ERROR = 0.25  # of a slice, on average: calcium anywhere in a thick slice appears at its middle
_LEAST_CENTRAL_WIDTH = 0.3  # of the nodule's diameter, which is a tenth of its cross-section
_MOST_SPREAD = 1.25  # of the calcium, over that of a ball of its volume
_BALL_SPREAD = 0.6**0.5  # the root mean square distance of a ball's points from its centre, in radii
_SURROUNDINGS_MM = 4
_OUTLINE_ERROR_MM = 2


def _radius(chosen: np.ndarray, scan: Scan) -> float:
    return float(np.cbrt(3 / (4 * np.pi) * np.count_nonzero(chosen) * scan.grid.voxel_volume))


def _is_centred(calcium: np.ndarray, mask: np.ndarray, scan: Scan) -> bool:
    spacing = scan.grid.spacing
    offset = np.abs(np.argwhere(calcium).mean(0) - np.argwhere(mask).mean(0)) * spacing
    offset = (offset - _SLICE_POSITION_ERROR * (spacing - spacing.min())).clip(0)
    return float(np.linalg.norm(offset)) <= _MOST_OFFSET * _radius(mask, scan)


def _is_central(calcium: np.ndarray, mask: np.ndarray, scan: Scan) -> bool:
    """One large, compact deposit in the middle, and so neither a fleck nor stippling."""
    spacing = scan.grid.spacing
    spread = np.sqrt((np.argwhere(calcium) * spacing).var(0).sum())
    is_compact = spread <= _MOST_SPREAD * _BALL_SPREAD * _radius(calcium, scan)
    is_large = _radius(calcium, scan) >= _LEAST_CENTRAL_WIDTH * _radius(mask, scan)
    return bool(is_compact and is_large and _is_centred(calcium, mask, scan))


def _continues_outside(bright: np.ndarray, mask: np.ndarray, scan: Scan) -> bool:
    """As a vessel with contrast in it does, or a rib that the outline has caught."""
    pieces, _ = scipy.ndimage.label(bright)
    is_far = scipy.ndimage.distance_transform_edt(~mask, scan.grid.spacing) > _OUTLINE_ERROR_MM
    return bool(np.isin(pieces[is_far & bright], pieces[mask & bright]).any())


def calcification_of(scan: Scan, mask: np.ndarray, start: tuple[int, ...], diameter_mm: float) -> str | None:
    """`complete`, `central` or `indeterminate`; None with no sure calcium. `mask` starts at the voxel `start`."""
    end = np.add(start, mask.shape)
    peak_hu = float(scan.hu[tuple(map(slice, start, end))][mask].max())
    if peak_hu < _PEAK_FROM_HU:
        return None
    margin = np.ceil(_SURROUNDINGS_MM / scan.grid.spacing).astype(int)
    low = np.maximum(start - margin, 0)
    high = np.minimum(end + margin, scan.grid.shape)
    hu = scan.hu[tuple(map(slice, low, high))]
    mask = np.pad(mask, list(zip(start - low, high - end)))
    bright = hu >= _CALCIUM_FROM_HU
    if diameter_mm > MASS_ABOVE_MM or _continues_outside(bright, mask, scan):
        return INDETERMINATE
    calcium = mask & bright
    if _radius(mask, scan) - _radius(calcium, scan) <= _BLURRED_RIM_MM and _is_centred(calcium, mask, scan):
        # A lesion that enhances is bright throughout too, and then the peak is a fleck's or noise.
        is_dense = np.percentile(hu[calcium], 90) >= _PEAK_FROM_HU
        return COMPLETE if is_dense else INDETERMINATE
    half_maximum_hu = (peak_hu + _TISSUE_HU) / 2
    return CENTRAL if _is_central(mask & (hu >= half_maximum_hu), mask, scan) else INDETERMINATE
