"""What `read_scan` refuses or warns of, asked of tensors. TorchScript reads other modules' numbers as constants."""

import torch
from torch import Tensor, nn

from nodulenet.io import checks, hounsfield
from nodulenet.pipeline.cells import values_at_centres
from nodulenet.pipeline.resample import extent_of


def is_plausible_affine(affine: Tensor, shape: Tensor) -> Tensor:
    """One bool, of an `affine[4, 4]` in millimetres. A NaN fails every comparison."""
    steps = affine[:3, :3].t()
    is_not_transposed = (affine[3, :3] == 0).all()
    spacing = steps.square().sum(1).sqrt()
    axes = steps / spacing[:, None]
    cosines = (axes * axes.roll(1, 0)).sum(1).abs()
    is_usual = (spacing >= checks.MIN_SPACING_MM) & (spacing <= checks.MAX_SPACING_MM)
    is_usual = is_usual & (spacing * shape <= checks.MAX_EXTENT_MM) & (cosines <= checks.MAX_AXIS_COSINE)
    fits_a_bore = (spacing * shape).prod() <= checks.MAX_VOLUME_LITRES * checks.MM3_IN_A_LITRE
    return (is_usual & affine[:3, 3].isfinite()).all() & fits_a_bore & is_not_transposed


def is_placeholder(affine: Tensor) -> Tensor:
    """One bool: whether an `affine[4, 4]` has voxels of 1 mm at the origin, as if it was never set."""
    return (affine.abs() == torch.eye(4, device=affine.device)).all()


def has_impossible_extent(shape: Tensor, spacing: Tensor) -> Tensor:
    """One bool, of an axial volume's `shape[3]` and `spacing[3]`."""
    extent = shape * spacing
    field_mm = extent[1:].max()
    is_no_crop = (shape[1:].min() >= checks.WHOLE_SLICE_PIXELS) | (spacing[1:].max() < checks.FINEST_PIXEL_MM)
    is_tiny = (field_mm < checks.NARROWEST_FIELD_MM) & is_no_crop
    return is_tiny | (field_mm > checks.WIDEST_FIELD_MM) | (extent[0] > checks.TALLEST_MM)


def has_thick_slices(spacing: Tensor) -> Tensor:
    """One bool, of `spacing[3]` in millimetres."""
    return spacing.max() > checks.THICK_SLICE_MM + checks.SPACING_ROUNDING_MM


def _share(holds: Tensor, among: Tensor) -> Tensor:
    return (holds & among).float().sum() / among.float().sum().clamp(min=1)


def _is_within(sample: Tensor, band: list[float]) -> Tensor:
    return (sample > band[0]) & (sample < band[1])


class ValueCheck(nn.Module):
    """Judges a lattice of a volume's values."""

    def __init__(self) -> None:
        super().__init__()
        self.lattice = [58, 58, 58]
        self.lung = list(map(float, hounsfield.LUNG))
        self.soft_tissue = list(map(float, hounsfield.SOFT_TISSUE))
        self.raised_tissue = list(map(float, hounsfield.RAISED_TISSUE))
        self.dense_from_hu = hounsfield.DENSE.low

    def forward(self, hu: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor]:
        """Two bools, of an axial `hu[D, H, W]`: whether it is not in Hounsfield units, and is cut to a window."""
        extent = extent_of(hu)
        sample = values_at_centres(hu, extent / self.lattice[0], hu.new_empty(self.lattice))
        low = hu.min()
        is_body = (extent * spacing)[1:].min() >= hounsfield.NARROWEST_BODY_MM
        has_no_air = (low > hounsfield.HIGHEST_AIR_HU) | (is_body & (low > hounsfield.HIGHEST_AIR_AROUND_BODY_HU))
        dense = (sample > self.dense_from_hu).float().mean()
        soft = _is_within(sample, self.soft_tissue).float().mean()
        lacks_tissue = (dense > hounsfield.ENOUGH_DENSE_SHARE) & (soft < hounsfield.LEAST_SOFT_SHARE_OF_DENSE * dense)
        is_wrong = self._is_offset(sample, low) | has_no_air | (is_body & lacks_tissue) | self._is_wrapped(sample)
        return is_wrong | ~hu.sum().isfinite(), is_body & self._is_windowed(sample, low, hu.max())

    def _is_offset(self, sample: Tensor, low: Tensor) -> Tensor:
        unpadded = sample > low
        raised = _share(_is_within(sample, self.raised_tissue), unpadded)
        lung = _share(_is_within(sample, self.lung), unpadded)
        is_raised = (raised > hounsfield.RAISED_TISSUE_SHARE) & (raised > hounsfield.RAISED_TISSUE_OVER_LUNG * lung)
        is_high = (
            100 * _share(sample > hounsfield.RAISED_TISSUE_ABOVE_HU, unpadded) > 100 - hounsfield.TISSUE_PERCENTILE
        )
        is_low = 100 * _share(sample < hounsfield.LOWERED_TISSUE_BELOW_HU, unpadded) > hounsfield.TISSUE_PERCENTILE
        is_lowered = 100 * _share(sample < hounsfield.LOWERED_AIR_BELOW_HU, unpadded) > hounsfield.AIR_PERCENTILE
        return is_raised | (is_high & (low > hounsfield.HIGHEST_AIR_HU)) | (is_low & is_lowered)

    def _is_wrapped(self, sample: Tensor) -> Tensor:
        """Padding that has overflowed, which only `read_scan` mends."""
        last = self.lattice[0] - 1
        corners = sample[::last, ::last, ::last]
        return (corners >= hounsfield.LOWEST_WRAPPED_HU).float().sum() >= hounsfield.FEWEST_PADDED_CORNERS

    def _is_windowed(self, sample: Tensor, low: Tensor, high: Tensor) -> Tensor:
        has_top_heap = (sample == high).float().mean() > hounsfield.TOP_HEAP_SHARE
        has_bottom_heap = (sample == low).float().mean() > hounsfield.BOTTOM_HEAP_SHARE
        is_cut_above = has_top_heap & (high < hounsfield.WINDOW_TOP_BELOW_HU)
        is_cut_below = has_bottom_heap & (low > hounsfield.WINDOW_BOTTOM_ABOVE_HU)
        is_noisy = (sample[:, :, 1:] != sample[:, :, :-1]).float().mean() > hounsfield.NOISY_SHARE
        return is_noisy & (is_cut_above | is_cut_below)
