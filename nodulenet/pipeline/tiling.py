"""Cutting a region into equal tiles whose results join without a seam."""

import torch
from torch import Tensor


def _ceil_div(value: Tensor, divisor: Tensor) -> Tensor:
    return torch.div(value + divisor - 1, divisor, rounding_mode="trunc")


def plan_tiles(bounds: Tensor, largest: Tensor, alignment: int, halo: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Covers `bounds[2, 3]`, in voxels. Returns the region, the tiles along each axis, their stride and their size.

    Tiles start on multiples of `alignment` and overlap by twice `halo`, so where they are cut changes nothing.
    """
    region = torch.stack([(bounds[0] / alignment).floor(), (bounds[1] / alignment).ceil()]).long() * alignment
    length = (region[1] - region[0]).clamp(min=2 * alignment)
    inner = (length - 2 * halo).clamp(min=1)
    counts = _ceil_div(inner, ((largest - 2 * halo) // alignment).clamp(min=1) * alignment)
    stride = _ceil_div(inner, counts * alignment) * alignment
    return torch.stack([region[0], region[0] + length]), counts, stride, torch.minimum(stride + 2 * halo, length)


def locate_tile(index: Tensor, plan: tuple[Tensor, Tensor, Tensor, Tensor], halo: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where a tile starts, and the part that it alone answers for: from, and up to."""
    region, counts, stride, size = plan
    place = torch.stack([index // (counts[1] * counts[2]), index // counts[2] % counts[1], index % counts[2]])
    start = region[0] + place * stride
    low = torch.where(place == 0, region[0], start + halo)
    high = torch.where(place == counts - 1, region[1], start + stride + halo)
    return torch.minimum(start, region[1] - size), low, high
