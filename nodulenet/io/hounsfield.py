"""Whether values are Hounsfield units, judged by where air and soft tissue lie."""

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.core.scan import AIR_HU, Grid

_NARROWEST_BODY_MM = 120
_HIGHEST_TISSUE_HU = 4000


def _sample(values: np.ndarray) -> np.ndarray:
    stride = max(1, round((values.size / 2e5) ** (1 / 3)))
    return values[::stride, ::stride, ::stride]


def _share(sample: np.ndarray, low: float, high: float) -> float:
    return float(np.mean((sample > low) & (sample < high)))


def _without_wrapped_padding(values: np.ndarray) -> np.ndarray:
    """Padding far below air may overflow to one value as high as metal. It fills the corners, as no tissue does."""
    corners = np.sort(values[np.ix_(*[[0, -1]] * 3)], None)
    padding = corners[4]
    if padding < 500 or np.count_nonzero(corners == padding) < 6 or values.min() > -300:
        return values
    if padding > _HIGHEST_TISSUE_HU:  # Resampling may have smeared its edge.
        return np.where(values > _HIGHEST_TISSUE_HU, values.dtype.type(AIR_HU), values)
    in_every_slice = max(((values == padding).all(axis, keepdims=True) for axis in range(3)), key=np.mean)
    return np.where(in_every_slice, values.dtype.type(AIR_HU), values)


def _fault(sample: np.ndarray, low: float, is_body: bool) -> str | None:
    # A scanner pads with one constant, which may pass for air.
    unpadded = sample[sample > low] if np.any(sample > low) else sample
    lung = _share(unpadded, -980, -400)
    raised_tissue = _share(unpadded, 850, 1200)
    if raised_tissue > max(0.05, 2 * lung) or (low > -300 and np.percentile(unpadded, 90) > 700):
        return "it seems to be offset by 1024"
    if np.percentile(unpadded, 90) < -700 and np.percentile(unpadded, 25) < -1200:
        return "it seems to be offset by 1024"
    if low > (-700 if is_body else -300):
        return "it has no air, so it may have been windowed or normalised"
    dense = _share(sample, -450, np.inf)
    if is_body and dense > 0.05 and _share(sample, -170, 170) < 0.3 * dense:
        return "its soft tissue is not near 0, so it may have been offset, scaled or windowed"
    return None


def _window_warnings(sample: np.ndarray, low: float, high: float) -> tuple[str, ...]:
    """A window leaves a heap of voxels at its end. So does a drawn phantom, but that has few other values."""
    is_cut_above = high < 1000 and np.mean(sample == high) > 0.002
    is_cut_below = low > -940 and np.mean(sample == low) > 0.1
    is_noisy = np.mean(np.diff(sample, axis=2) != 0) > 0.2
    if not (is_noisy and (is_cut_above or is_cut_below)):
        return ()
    return (
        f"The values are cut to a window, {low:g} to {high:g} HU: nodules may be missed, and their densities, types "
        "and calcification may be wrong. The original CT is better.",
    )


def as_hounsfield(values: np.ndarray, grid: Grid) -> tuple[np.ndarray, tuple[str, ...]]:
    """The values as int16 or float32, with warnings; or an error, if they are not Hounsfield units."""
    if values.dtype.kind not in "iuf":
        raise ScanError(f"its voxels are {values.dtype}, not plain numbers. Give a CT in Hounsfield units.")
    values = _without_wrapped_padding(values)
    low = float(values.min())
    high = float(values.max())
    if not np.isfinite([low, high]).all():
        raise ScanError("it holds NaN or infinite values. Replace them, with -1024 (air) outside the body.")
    axial = grid.axial()
    sample = _sample(values)
    is_body = bool((axial.spacing * axial.shape)[1:].min() >= _NARROWEST_BODY_MM)
    if fault := _fault(sample, low, is_body):
        raise ScanError(
            f"its values ({low:g} to {high:g}) are not Hounsfield units, where air is -1000 and water 0; {fault}. "
            "Give the original CT."
        )
    warnings = _window_warnings(sample, low, high) if is_body else ()
    return values if values.dtype == np.int16 else values.astype(np.float32, copy=False), warnings
