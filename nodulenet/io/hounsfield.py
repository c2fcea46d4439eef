"""Whether values are Hounsfield units, judged by where air and soft tissue lie.

`export/input_checks.py` asks the same of tensors, by the same numbers.
"""

from typing import NamedTuple

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.core.scan import AIR_HU, Grid


class _Band(NamedTuple):
    """The values between two limits in HU, neither included."""

    low: float
    high: float

    def share_of(self, sample: np.ndarray) -> float:
        """How much of the sample is in the band, from 0 to 1."""
        return float(np.mean((sample > self.low) & (sample < self.high)))


LUNG = _Band(-980, -400)
DENSE = _Band(-450, np.inf)
SOFT_TISSUE = _Band(-170, 170)
RAISED_TISSUE = _Band(850, 1200)  # where soft tissue lies if 1024 was added

_SAMPLE_VOXELS = 200_000
NARROWEST_BODY_MM = 120  # Anything narrower is a crop, which need hold neither outside air nor soft tissue.
HIGHEST_AIR_HU = -300
HIGHEST_AIR_AROUND_BODY_HU = -700

# Padding that has overflowed.
LOWEST_WRAPPED_HU = 500
FEWEST_PADDED_CORNERS = 6  # of 8
_HIGHEST_TISSUE_HU = 4000

# Values that are offset by 1024. Tissue is judged at one percentile of the values, and air at another.
TISSUE_PERCENTILE = 90
AIR_PERCENTILE = 25
RAISED_TISSUE_SHARE = 0.05
RAISED_TISSUE_OVER_LUNG = 2
RAISED_TISSUE_ABOVE_HU = 700
LOWERED_TISSUE_BELOW_HU = -700
LOWERED_AIR_BELOW_HU = -1200

# Where enough of a body is dense, a good part of that is soft tissue.
ENOUGH_DENSE_SHARE = 0.05
LEAST_SOFT_SHARE_OF_DENSE = 0.3

# Values that are cut to a window: where its ends lie, and how many voxels are heaped on each.
WINDOW_TOP_BELOW_HU = 1000
TOP_HEAP_SHARE = 0.002
WINDOW_BOTTOM_ABOVE_HU = -940
BOTTOM_HEAP_SHARE = 0.1
NOISY_SHARE = 0.2  # of neighbours in the sample that differ


def _sample(values: np.ndarray) -> np.ndarray:
    stride = max(1, round((values.size / _SAMPLE_VOXELS) ** (1 / 3)))
    return values[::stride, ::stride, ::stride]


def _without_wrapped_padding(values: np.ndarray) -> np.ndarray:
    """Padding far below air may overflow to one value as high as metal. It fills the corners, as no tissue does."""
    ends = [0, -1]
    corners = np.sort(values[np.ix_(ends, ends, ends)], axis=None)
    padding = corners[len(corners) // 2]
    fills_corners = np.count_nonzero(corners == padding) >= FEWEST_PADDED_CORNERS
    if padding < LOWEST_WRAPPED_HU or not fills_corners or values.min() > HIGHEST_AIR_HU:
        return values
    air = values.dtype.type(AIR_HU)
    if padding > _HIGHEST_TISSUE_HU:  # Resampling may have smeared its edge.
        return np.where(values > _HIGHEST_TISSUE_HU, air, values)
    # Bone may have the same value, but not in every slice; and any axis may be that of the slices.
    is_padding = values == padding
    in_every_slice = [is_padding.all(axis, keepdims=True) for axis in range(3)]
    return np.where(max(in_every_slice, key=np.mean), air, values)


def _is_offset(sample: np.ndarray, low: float) -> bool:
    """Whether 1024 seems to have been added to Hounsfield units, or taken from them."""
    # A scanner pads with one constant, which may pass for air.
    unpadded = sample[sample > low] if np.any(sample > low) else sample
    most_raised_share = max(RAISED_TISSUE_SHARE, RAISED_TISSUE_OVER_LUNG * LUNG.share_of(unpadded))
    if RAISED_TISSUE.share_of(unpadded) > most_raised_share:
        return True
    tissue = np.percentile(unpadded, TISSUE_PERCENTILE)
    if low > HIGHEST_AIR_HU and tissue > RAISED_TISSUE_ABOVE_HU:
        return True
    return bool(tissue < LOWERED_TISSUE_BELOW_HU and np.percentile(unpadded, AIR_PERCENTILE) < LOWERED_AIR_BELOW_HU)


def _fault(sample: np.ndarray, low: float, is_body: bool) -> str | None:
    if _is_offset(sample, low):
        return "it seems to be offset by 1024"
    highest_air = HIGHEST_AIR_AROUND_BODY_HU if is_body else HIGHEST_AIR_HU
    if low > highest_air:
        return "it has no air, so it may have been windowed or normalised"
    dense = DENSE.share_of(sample)
    if is_body and dense > ENOUGH_DENSE_SHARE and SOFT_TISSUE.share_of(sample) < LEAST_SOFT_SHARE_OF_DENSE * dense:
        return "its soft tissue is not near 0, so it may have been offset, scaled or windowed"
    return None


def _window_warnings(sample: np.ndarray, low: float, high: float) -> tuple[str, ...]:
    """A window leaves a heap of voxels at its end. So does a drawn phantom, but that has few other values."""
    is_cut_above = high < WINDOW_TOP_BELOW_HU and np.mean(sample == high) > TOP_HEAP_SHARE
    is_cut_below = low > WINDOW_BOTTOM_ABOVE_HU and np.mean(sample == low) > BOTTOM_HEAP_SHARE
    is_noisy = np.mean(np.diff(sample, axis=2) != 0) > NOISY_SHARE
    if not (is_noisy and (is_cut_above or is_cut_below)):
        return ()
    return (
        f"The values are cut to a window, {low:g} to {high:g} HU: nodules may be missed, and their densities, types "
        "and calcification may be wrong. The original CT is better.",
    )


def as_hounsfield(values: np.ndarray, grid: Grid) -> tuple[np.ndarray, tuple[str, ...]]:
    """The values, `[z, y, x]`, as int16 or float32, with warnings; or an error, if they are not Hounsfield units."""
    if values.dtype.kind not in "iuf":
        raise ScanError(f"its voxels are {values.dtype}, not plain numbers. Give a CT in Hounsfield units.")
    values = _without_wrapped_padding(values)
    low = float(values.min())
    high = float(values.max())
    if not np.isfinite([low, high]).all():
        raise ScanError("it holds NaN or infinite values. Replace them, with -1024 (air) outside the body.")
    axial = grid.axial()
    field_mm = (axial.spacing * axial.shape)[1:]
    is_body = bool(field_mm.min() >= NARROWEST_BODY_MM)
    sample = _sample(values)
    if fault := _fault(sample, low, is_body):
        raise ScanError(
            f"its values ({low:g} to {high:g}) are not Hounsfield units, where air is -1000 and water 0; {fault}. "
            "Give the original CT."
        )
    warnings = _window_warnings(sample, low, high) if is_body else ()
    if values.dtype != np.int16:
        values = values.astype(np.float32, copy=False)
    return values, warnings
