"""Sampling a volume on another grid with the same axes, one axis at a time. Beyond its border, the edge repeats."""

import torch
from torch import Tensor


def size_from(value: Tensor, at_least: int) -> int:
    """A size that depends on a tensor's value, in a form that TorchScript, `torch.export` and ONNX all take."""
    size = torch.jit.annotate(int, value.item())
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():  # The check imports sympy, which would cost eager mode a second.
            torch._check(size >= at_least)
    return size


def extent_of(volume: Tensor) -> Tensor:
    """The volume's shape as a float tensor. Unlike `torch.tensor(volume.shape)`, it stays dynamic in an export."""
    sides = [torch.full([1], volume.size(axis), dtype=torch.float32, device=volume.device) for axis in range(3)]
    return torch.cat(sides)


def _centres(start: Tensor, step: Tensor, count: int) -> Tensor:
    return (torch.arange(count, dtype=torch.float32, device=start.device) + start + 0.5) * step


def resample(volume: Tensor, start: Tensor, step: Tensor, size: list[int]) -> Tensor:
    """Linear samples, as float32, of `size` new voxels from voxel `start` on; each is `step` old voxels long."""
    for axis in range(3):
        last = volume.size(axis) - 1
        position = (_centres(start[axis], step[axis], size[axis]) - 0.5).clamp(0, last)
        low = position.floor()
        shape = [size[axis] if other == axis else 1 for other in range(3)]
        below = volume.index_select(axis, low.long()).float()
        above = volume.index_select(axis, (low + 1).clamp(max=last).long()).float()
        volume = below.lerp_(above, (position - low).view(shape))
    return volume


def resample_nearest(volume: Tensor, step: Tensor, size: list[int]) -> Tensor:
    for axis in range(3):
        position = _centres(torch.zeros_like(step[axis]), step[axis], size[axis])
        volume = volume.index_select(axis, position.clamp(max=volume.size(axis) - 1).long())
    return volume
