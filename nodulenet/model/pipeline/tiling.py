"""Cutting a region into equal tiles whose results join without a seam."""

from typing import NamedTuple

import torch
from torch import Tensor

from nodulenet.model.pipeline.resample import LEAST_DYNAMIC_SIZE, unravel


class TilePlan(NamedTuple):
    """A grid of equal tiles. Positions and lengths are whole voxels."""

    region: Tensor  # [2, 3]: where all the tiles together start and end
    counts: Tensor  # [3]: tiles along each axis
    stride: Tensor  # [3]: from one tile's start to the next one's
    size: Tensor  # [3]


class Tile(NamedTuple):
    """One tile's start, and the part that it alone answers for. Each is `[3]`, in whole voxels."""

    start: Tensor
    own_start: Tensor
    own_end: Tensor


def _ceil_div(value: Tensor, divisor: Tensor) -> Tensor:
    return torch.div(value + divisor - 1, divisor, rounding_mode="trunc")


def plan_tiles(
    bounds: Tensor, largest: Tensor, alignment: int, halo: int, least_blocks: int = LEAST_DYNAMIC_SIZE
) -> TilePlan:
    """Covers `bounds[2, 3]` with tiles of at most `largest[3]`, and at least `least_blocks` alignments, all in voxels.

    Tiles start on multiples of `alignment` and overlap by twice `halo`, so where they are cut changes nothing.
    From `bounds[2, S, 3]` come S plans at once, for `one_plan` to pick from.
    """
    start = (bounds[0] / alignment).floor().long() * alignment
    end = (bounds[1] / alignment).ceil().long() * alignment
    length = (end - start).clamp(min=least_blocks * alignment)
    inner = (length - 2 * halo).clamp(min=1)
    longest_stride = ((largest - 2 * halo) // alignment).clamp(min=1) * alignment
    counts = _ceil_div(inner, longest_stride)
    stride = _ceil_div(inner, counts * alignment) * alignment
    size = torch.minimum(stride + 2 * halo, length)
    return TilePlan(torch.stack([start, start + length]), counts, stride, size)


def one_plan(plans: TilePlan, place: Tensor) -> TilePlan:
    """Of several, the one with the index `place[1]`."""
    counts, stride, size = [each.index_select(0, place)[0] for each in [plans.counts, plans.stride, plans.size]]
    return TilePlan(plans.region.index_select(1, place)[:, 0], counts, stride, size)


def locate_tile(index: Tensor, plan: TilePlan, halo: int) -> Tile:
    """The tile with this flat `index`, a scalar. `halo` is the plan's, in voxels."""
    region_start, region_end = plan.region.unbind(0)
    place = unravel(index, plan.counts)
    start = region_start + place * plan.stride
    own_start = torch.where(place == 0, region_start, start + halo)
    own_end = torch.where(place == plan.counts - 1, region_end, start + plan.stride + halo)
    return Tile(torch.minimum(start, region_end - plan.size), own_start, own_end)
