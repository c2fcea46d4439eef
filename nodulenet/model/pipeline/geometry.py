"""`Grid.axial` for tensors: from an array and its affine as nibabel gives them, to the detector's order."""

from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nodulenet.io import plausibility
from nodulenet.model.pipeline.resample import extent_of, size_from


class AxialLayout(NamedTuple):
    """The axial volume's axes z, y, x, within the given array and in the world."""

    axes: Tensor  # [3]: the array's axis that each is
    shape: Tensor  # [3]
    strides: Tensor  # [3]: in the flattened array; negative where it runs the other way
    first: Tensor  # the first voxel's place in the flattened array
    origin: Tensor  # [3]: the first voxel's centre, in LPS millimetres
    steps: Tensor  # [3, 3]: from a voxel to the next along each, likewise
    is_stand_in: Tensor  # The affine is implausible, or a placeholder itself.


def to_world(layout: AxialLayout, voxels: Tensor) -> Tensor:
    """LPS millimetres `[K, 3]`, from places in the axial volume, where voxel `i` spans `[i, i + 1)`."""
    return layout.origin + ((voxels - 0.5)[:, :, None] * layout.steps).sum(1)


def voxel_volume(layout: AxialLayout) -> Tensor:
    """In cubic millimetres; on a sheared grid, less than the spacings' product."""
    z, y, x = layout.steps.unbind(0)
    face = y.roll(-1, 0) * x.roll(1, 0) - y.roll(1, 0) * x.roll(-1, 0)
    return (z * face).sum().abs()


def flat_indices(layout: AxialLayout, low: Tensor, size: list[int]) -> Tensor:
    """`size`: where the axial voxels from `low[3]` on lie in the flattened array. Past the border, the edge repeats."""
    z, y, x = [
        torch.minimum(torch.arange(size[axis], device=low.device) + low[axis], layout.shape[axis] - 1)
        * layout.strides[axis]
        for axis in range(3)
    ]
    return (z + layout.first).int()[:, None, None] + y.int()[:, None] + x.int()


def _gathered(voxels: Tensor, layout: AxialLayout) -> Tensor:
    """The axial volume, picked voxel by voxel. In Fortran's order, those of a usual scan lie side by side."""
    counts = extent_of(voxels).long()
    strides = torch.stack([torch.ones_like(counts[0]), counts[0], counts[0] * counts[1]]).index_select(0, layout.axes)
    is_flipped = layout.strides < 0
    first = ((layout.shape - 1) * strides * is_flipped).sum()
    in_fortran_order = layout._replace(strides=torch.where(is_flipped, -strides, strides), first=first)
    size = [size_from(layout.shape[axis], 2) for axis in range(3)]
    indices = flat_indices(in_fortran_order, torch.zeros_like(layout.shape), size)
    return voxels.permute(2, 1, 0).flatten().index_select(0, indices.flatten()).view(size)


def _is_plausible_affine(affine: Tensor, shape: Tensor) -> Tensor:
    steps = affine[:3, :3].t()
    spacing = plausibility.spacing_of(steps)
    is_not_transposed = (affine[3, :3] == 0).all()
    has_size = plausibility.has_plausible_spacing(spacing) & plausibility.fits_a_scanner(spacing * shape)
    return is_not_transposed & has_size & plausibility.is_finite(affine) & plausibility.is_nearly_perpendicular(steps)


class Reorient(nn.Module):
    """Turns an array to the nearest axial order, with no resampling."""

    orders: Tensor
    to_lps: Tensor

    def __init__(self) -> None:
        super().__init__()
        # From the last axis on, so that a tie goes as it does in `Grid`.
        self.register_buffer("orders", torch.tensor(list(permutations([2, 1, 0]))))
        self.register_buffer("to_lps", torch.tensor([-1.0, -1.0, 1.0]))

    def layout(self, voxels: Tensor, affine: Tensor) -> AxialLayout:
        """Of `voxels[I, J, K]`, whose `affine[4, 4]` leads to RAS millimetres."""
        affine = affine.to(voxels.device, torch.float32)
        sides = extent_of(voxels)
        is_plausible = _is_plausible_affine(affine, sides)
        steps = torch.where(is_plausible, affine[:3, :3].t(), torch.eye(3, device=voxels.device)) * self.to_lps
        origin = torch.where(is_plausible, affine[:3, 3], 0.0) * self.to_lps
        along = (steps / steps.square().sum(1, keepdim=True).sqrt()).flip(1)
        cosines = along.gather(0, self.orders)
        best = cosines.abs().sum(1).argmax(0, keepdim=True)
        axes = self.orders.index_select(0, best)[0]
        is_flipped = cosines.index_select(0, best)[0] < 0
        counts = sides.long()
        strides = torch.stack([counts[1] * counts[2], counts[2], torch.ones_like(counts[2])]).index_select(0, axes)
        shape = counts.index_select(0, axes)
        steps = steps.index_select(0, axes)
        start = (shape - 1) * is_flipped
        signs = 1 - 2 * is_flipped.long()
        origin = origin + (start[:, None] * steps).sum(0)
        is_stand_in = ~is_plausible | plausibility.is_placeholder(affine[:3, :3], affine[:3, 3])
        return AxialLayout(
            axes, shape, strides * signs, (start * strides).sum(), origin, steps * signs[:, None], is_stand_in
        )

    def forward(self, voxels: Tensor, layout: AxialLayout) -> Tensor:
        """The axial volume `[D, H, W]`, in float32."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():  # A graph cannot choose its transposition.
                return _gathered(voxels, layout)
        axes: list[int] = layout.axes.tolist()
        flips: list[int] = (layout.strides < 0).nonzero()[:, 0].tolist()
        volume = voxels.permute(axes).to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        return volume.flip(flips) if len(flips) > 0 else volume
