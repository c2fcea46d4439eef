"""Whether values are Hounsfield units, judged by where air and soft tissue lie."""

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.core.scan import AIR_HU, Grid
from nodulenet.io import limits, plausibility

_SAMPLE_VOXELS = 200_000


def _sample(values: np.ndarray) -> np.ndarray:
    stride = max(1, round((values.size / _SAMPLE_VOXELS) ** (1 / 3)))
    return values[::stride, ::stride, ::stride]


def _without_wrapped_padding(values: np.ndarray) -> np.ndarray:
    """Padding far below air may overflow to one value as high as metal. It fills the corners, as no tissue does."""
    ends = [0, -1]
    corners = np.sort(values[np.ix_(ends, ends, ends)], axis=None)
    padding = corners[len(corners) // 2]
    fills_corners = np.count_nonzero(corners == padding) >= limits.FEWEST_PADDED_CORNERS
    if padding < limits.LOWEST_WRAPPED_HU or not fills_corners or values.min() > limits.HIGHEST_AIR_HU:
        return values
    air = values.dtype.type(AIR_HU)
    if padding > limits.HIGHEST_TISSUE_HU:  # Resampling may have smeared its edge.
        return np.where(values > limits.HIGHEST_TISSUE_HU, air, values)
    # Bone may have the same value, but not in every slice; and any axis may be that of the slices.
    is_padding = values == padding
    in_every_slice = [is_padding.all(axis, keepdims=True) for axis in range(3)]
    return np.where(max(in_every_slice, key=np.mean), air, values)


def _fault(sample: np.ndarray, low: float, is_body: bool) -> str | None:
    if plausibility.is_offset(sample, low):
        return "it seems to be offset by 1024"
    if plausibility.lacks_air(low, is_body):
        return "it has no air, so it may have been windowed or normalised"
    if is_body and plausibility.lacks_soft_tissue(sample):
        return "its soft tissue is not near 0, so it may have been offset, scaled or windowed"
    return None


def _window_warnings(sample: np.ndarray, low: float, high: float) -> tuple[str, ...]:
    if not plausibility.is_windowed(sample, low, high):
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
    is_body = bool(plausibility.is_body(axial.spacing * axial.shape))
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
