"""Whether a volume's geometry and values are plausible for a chest CT.

`read_scan` asks this of numpy arrays, and the exports ask it of tensors, so the functions use only what both kinds of
array have. Each returns one boolean. A NaN fails every comparison.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nodulenet.io import limits

if TYPE_CHECKING:  # TorchScript knows this name by itself, and reading a scan must not need torch.
    Tensor = Any


def spacing_of(steps: Tensor) -> Tensor:
    """`[3]`: the lengths of `steps[3, 3]`, which has a row for each axis."""
    return (steps * steps).sum(1) ** 0.5


def is_finite(values: Tensor) -> Tensor:
    """Whether all values are."""
    return (abs(values) < limits.INFINITY).all()


def has_plausible_spacing(spacing: Tensor) -> Tensor:
    """Of `spacing[3]` in millimetres."""
    return ((spacing >= limits.MIN_SPACING_MM) & (spacing <= limits.MAX_SPACING_MM)).all()


def fits_a_scanner(extent: Tensor) -> Tensor:
    """Of a volume's `extent[3]` in millimetres."""
    return (extent <= limits.MAX_EXTENT_MM).all() & (extent.prod() <= limits.MAX_VOLUME_LITRES * limits.MM3_IN_A_LITRE)


def is_nearly_perpendicular(steps: Tensor) -> Tensor:
    """Of the axes `steps[3, 3]`."""
    axes = steps / spacing_of(steps)[:, None]
    cosines = (axes[:, None] * axes[None]).sum(2)
    return (abs(cosines) <= limits.MAX_AXIS_COSINE).sum() == 6  # all but the diagonal


def is_placeholder(steps: Tensor, origin: Tensor) -> Tensor:
    """Whether a grid has voxels of 1 mm along x, y and z at the origin, as if its geometry was never set."""
    is_diagonal = (abs(steps[0, 0]) == 1) & (abs(steps[1, 1]) == 1) & (abs(steps[2, 2]) == 1)
    return is_diagonal & (abs(steps).sum() == 3) & (origin == 0).all()


def has_thick_slices(spacing: Tensor) -> Tensor:
    """Of `spacing[3]` in millimetres."""
    return spacing.max() > limits.THICK_SLICE_MM


def has_impossible_extent(shape: Tensor, spacing: Tensor) -> Tensor:
    """Of an axial volume's `shape[3]` and `spacing[3]`."""
    extent = shape * spacing
    field_mm = extent[1:].max()
    is_no_crop = (shape[1:].min() >= limits.WHOLE_SLICE_PIXELS) | (spacing[1:].max() < limits.FINEST_PIXEL_MM)
    is_tiny = (field_mm < limits.NARROWEST_FIELD_MM) & is_no_crop
    return is_tiny | (field_mm > limits.WIDEST_FIELD_MM) | (extent[0] > limits.TALLEST_MM)


def is_body(extent: Tensor) -> Tensor:
    """Whether an axial volume of `extent[3]` in millimetres is wider than a crop."""
    return extent[1:].min() >= limits.NARROWEST_BODY_MM


def _count(chosen: Tensor) -> Tensor:
    return (chosen * 1.0).sum()


def _share(chosen: Tensor) -> Tensor:
    return (chosen * 1.0).mean()


def is_offset(sample: Tensor, low: Tensor) -> Tensor:
    """Whether 1024 seems to have been added to Hounsfield units, or taken from them. `low` is the volume's minimum."""
    counted = (sample > low) | (sample.max() == low)  # A scanner pads with one constant, which may pass for air.
    total = _count(counted)
    raised = _count(counted & (sample > limits.RAISED_TISSUE_FROM_HU) & (sample < limits.RAISED_TISSUE_TO_HU))
    lung = _count(counted & (sample > limits.LUNG_FROM_HU) & (sample < limits.LUNG_TO_HU))
    is_raised = (raised > limits.RAISED_TISSUE_SHARE * total) & (raised > limits.RAISED_TISSUE_OVER_LUNG * lung)
    is_high = _count(counted & (sample > limits.RAISED_TISSUE_ABOVE_HU)) > (1 - limits.TISSUE_QUANTILE) * total
    is_tissue_low = _count(counted & (sample < limits.LOWERED_TISSUE_BELOW_HU)) > limits.TISSUE_QUANTILE * total
    is_air_low = _count(counted & (sample < limits.LOWERED_AIR_BELOW_HU)) > limits.AIR_QUANTILE * total
    return is_raised | (is_high & (low > limits.HIGHEST_AIR_HU)) | (is_tissue_low & is_air_low)


def lacks_air(low: Tensor, is_whole_body: Tensor) -> Tensor:
    """Of a volume whose minimum is `low`."""
    return (low > limits.HIGHEST_AIR_HU) | (is_whole_body & (low > limits.HIGHEST_AIR_AROUND_BODY_HU))


def lacks_soft_tissue(sample: Tensor) -> Tensor:
    """Whether too little of what is dense in a body lies near 0 HU."""
    dense = _share(sample > limits.DENSE_FROM_HU)
    soft = _share((sample > -limits.SOFT_TISSUE_WITHIN_HU) & (sample < limits.SOFT_TISSUE_WITHIN_HU))
    return (dense > limits.ENOUGH_DENSE_SHARE) & (soft < limits.LEAST_SOFT_SHARE_OF_DENSE * dense)


def is_windowed(sample: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A window leaves a heap of voxels at its end. So does a drawn phantom, but that has few other values."""
    is_cut_above = (high < limits.WINDOW_TOP_BELOW_HU) & (_share(sample == high) > limits.TOP_HEAP_SHARE)
    is_cut_below = (low > limits.WINDOW_BOTTOM_ABOVE_HU) & (_share(sample == low) > limits.BOTTOM_HEAP_SHARE)
    is_noisy = _share(sample[:, :, 1:] != sample[:, :, :-1]) > limits.NOISY_SHARE
    return is_noisy & (is_cut_above | is_cut_below)
