"""Sampling a volume on another grid with the same axes, one axis at a time. Beyond its border, the edge repeats."""

import torch
from torch import Tensor

from nodulenet.ops import float_function, library
from nodulenet.ops.torch_private import assume_at_least

LEAST_DYNAMIC_SIZE = 2  # `torch.export` treats sizes of 0 and 1 as special cases.


def size_from(value: Tensor, at_least: int) -> int:
    """A size that depends on a tensor's value, in a form that TorchScript, `torch.export` and ONNX all take."""
    size = torch.jit.annotate(int, value.item())
    assume_at_least(size, at_least)
    return size


def extent_of(volume: Tensor) -> Tensor:
    """The volume's shape as a float tensor. Unlike `torch.tensor(volume.shape)`, it stays dynamic in an export."""
    sides = [torch.full([1], volume.size(axis), dtype=torch.float32, device=volume.device) for axis in range(3)]
    return torch.cat(sides)


def unravel(flat: Tensor, sides: Tensor) -> Tensor:
    """The z, y, x indices `[..., 3]` of the `flat[...]` indices into a grid of `sides[3]`."""
    z = flat // (sides[1] * sides[2])
    y = flat // sides[2] % sides[1]
    x = flat % sides[2]
    return torch.stack([z, y, x], flat.dim())


def _centres(start: Tensor, step: Tensor, count: int) -> Tensor:
    return (torch.arange(count, dtype=torch.float32, device=start.device) + start + 0.5) * step


def _window_positions(starts: Tensor, steps: Tensor, side: int) -> Tensor:
    """`[K, 3, side]`, where voxel `i`'s value lies at `i`."""
    return _centres(starts[:, :, None], steps[:, :, None], side) - 0.5


def _part(volume: Tensor, axis: int, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """At least the voxels from `first` to `last` along the axis, and the index at which they begin."""
    length = size_from((last - first).long() + 1, at_least=1)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():  # A view would need bounds that a .pt2 file cannot store.
            if axis == 2:  # Only whole lines are quick to copy.
                return volume, torch.zeros_like(first)
            return volume.index_select(axis, torch.arange(length, device=volume.device) + first.long()), first
    return volume.narrow(axis, int(first), length), first


@float_function
def resample(
    volume: Tensor, start: Tensor, step: Tensor, size: list[int], dtype: torch.dtype = torch.float32
) -> Tensor:
    """Linear samples of `size` new voxels from voxel `start` on; each is `step` old voxels long.

    Only the part that is sampled is touched. A dense matrix product is several times faster than gathering.
    """
    weights: list[Tensor] = []
    for axis in range(3):
        position = (_centres(start[axis], step[axis], size[axis]) - 0.5).clamp(0, volume.size(axis) - 1)
        volume, first = _part(volume, axis, position[0].floor(), position[-1].ceil())
        cells = torch.arange(volume.size(axis), dtype=torch.float32, device=start.device) + first
        weights.append((1 - (position[:, None] - cells).abs()).clamp(min=0).to(volume.device, dtype, non_blocking=True))
    along_z, along_y, along_x = weights
    planes = along_y @ (volume.to(dtype) @ along_x.t())
    return (along_z @ planes.flatten(1)).view(size)


def resample_nearest(volume: Tensor, step: Tensor, size: list[int]) -> Tensor:
    """`size` new voxels, each `step[3]` old voxels long, with the value at its centre."""
    for axis in range(3):
        position = _centres(torch.zeros_like(step[axis]), step[axis], size[axis])
        volume = volume.index_select(axis, position.clamp(max=volume.size(axis) - 1).long())
    return volume


@float_function
def cut_windows(volume: Tensor, starts: Tensor, steps: Tensor, side: int) -> Tensor:
    """`resample` for many cubes at once, `[K, side, side, side]`. No size depends on a value, so a GPU never waits."""
    last = extent_of(volume)[:, None] - 1
    positions = torch.minimum(_window_positions(starts, steps, side).nan_to_num(0.0).clamp(min=0), last)
    before = positions.floor()
    z, y, x = torch.cat([before, torch.minimum(before + 1, last)], 2).long().unbind(1)
    rows = (z[:, :, None] * volume.size(1) + y[:, None, :]) * volume.size(2)
    indices = rows[:, :, :, None] + x[:, None, None, :]
    values = volume.flatten().index_select(0, indices.flatten()).view_as(indices).float()
    for axis in range(3):
        low, high = values.chunk(2, axis + 1)
        shares = (positions - before)[:, axis].unflatten(1, [side if other == axis else 1 for other in range(3)])
        values = low + (high - low) * shares
    return values


@float_function
def evenly_blurred(windows: Tensor, starts: Tensor, steps: Tensor) -> Tensor:
    """Cubes `[K, S, S, S]` as `cut_windows` gives them, with a blur that no longer depends on where the voxels lie.

    Linear interpolation blurs most halfway between two voxels, and not at all on one. A size would follow that.
    """
    usual_variance = 1 / 6  # that of linear interpolation on average, in the window's voxels squared
    most_sharpening = 1 / 12  # More would turn the kinks between thick slices into ridges.
    side = windows.size(1)
    positions = _window_positions(starts, steps, side)
    phases = positions - positions.floor()
    variances = phases * (1 - phases) / steps[:, :, None].square()
    missing = (usual_variance - variances).clamp(min=-most_sharpening)
    indices = torch.arange(side, device=windows.device)
    for axis in range(3):
        before = windows.index_select(axis + 1, (indices - 1).clamp(min=0))
        after = windows.index_select(axis + 1, (indices + 1).clamp(max=side - 1))
        weights = missing[:, axis].unflatten(1, [side if other == axis else 1 for other in range(3)])
        windows = windows + weights * ((before + after) / 2 - windows)
    return windows


class Sampler(library.OpModule):
    """`resample` and `cut_windows`, by a compiled kernel on a CPU. It reads only the voxels that it needs."""

    def forward(self, volume: Tensor, start: Tensor, step: Tensor, size: list[int], dtype: torch.dtype) -> Tensor:
        """`size` new voxels of `volume[D, H, W]`, from new voxel `start[3]` on; each is `step[3]` old voxels long."""
        if library.CPU and not self.fallback:  # noqa: SIM102
            if self._suits_kernel(volume):
                z, y, x = [_centres(start[axis], step[axis], size[axis])[None] - 0.5 for axis in range(3)]
                return torch.ops.nodulenet.sample_grids(volume, z, y, x)[0].to(dtype)
        return resample(volume, start, step, size, dtype)

    def windows(self, volume: Tensor, starts: Tensor, steps: Tensor, side: int) -> Tensor:
        """Cubes `[K, side, side, side]` in float32, one for each row of `starts[K, 3]` and `steps[K, 3]`."""
        if library.CPU and not self.fallback:  # noqa: SIM102
            if self._suits_kernel(volume):
                z, y, x = _window_positions(starts, steps, side).unbind(1)
                return torch.ops.nodulenet.sample_grids(volume, z, y, x)
        return cut_windows(volume, starts, steps, side)

    def _suits_kernel(self, volume: Tensor) -> bool:
        return volume.is_cpu and volume.dtype in [torch.int16, torch.float32] and not volume.requires_grad
