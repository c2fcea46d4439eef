"""Statistics of masks on the lungs' coarse cells, in forms that every export can express. Masks are floats, 0 or 1."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nodulenet.model.pipeline.resample import extent_of, size_from


def indices_along(cells: Tensor, axis: int) -> Tensor:
    """0, 1, 2 and so on as floats, as many as `cells` is long along the axis."""
    return torch.arange(cells.size(axis), dtype=torch.float32, device=cells.device)


def place_below(counts: Tensor, share: float) -> Tensor:
    """The index below which that share of a profile's `counts[N]` lies."""
    return (counts.cumsum(0) <= (share * (counts.sum() - 1)).floor()).float().sum()


def quantile_among(values: Tensor, is_counted: Tensor, share: float) -> Tensor:
    """That of the `values` that the bools `is_counted` choose, interpolated as numpy does; 0 if they choose none."""
    ranked, _ = torch.sort(values.masked_fill(~is_counted, math.inf).flatten(), stable=True, dim=0)
    rank = share * (is_counted.float().sum() - 1)
    weights = (1 - (indices_along(ranked, 0) - rank).abs()).clamp(min=0)
    return (ranked.masked_fill(ranked == math.inf, 0.0) * weights).sum()


def widened(cells: Tensor) -> Tensor:
    """`cells[D, H, W]`, with one more to every side."""
    wide = F.pad(cells, [1, 1, 1, 1, 1, 1])
    wide = wide[:-2] + wide[1:-1] + wide[2:]
    wide = wide[:, :-2] + wide[:, 1:-1] + wide[:, 2:]
    return (wide[:, :, :-2] + wide[:, :, 1:-1] + wide[:, :, 2:]).clamp(max=1)


def within_scan(shares: Tensor, extent_mm: Tensor, cell_mm: float) -> Tensor:
    """`shares[C, D, H, W]`, cut to the cells of `Grid.isotropic`, but to no fewer than two a side."""
    counts = torch.minimum((extent_mm / cell_mm).round(), extent_of(shares[0])).clamp(min=2).long().cpu()
    for axis in range(3):
        shares = shares.index_select(axis + 1, torch.arange(size_from(counts[axis], 2), device=shares.device))
    return shares


def values_at_centres(hu: Tensor, step: Tensor, cells: Tensor) -> Tensor:
    """The voxel of `hu[D, H, W]` at the centre of each of `cells[D', H', W']`, which are `step[3]` voxels long."""
    z, y, x = [
        ((indices_along(cells, axis) + 0.5) * step[axis]).clamp(max=hu.size(axis) - 1).long() for axis in range(3)
    ]
    lines = hu.flatten(0, 1).index_select(0, (z[:, None] * hu.size(1) + y).flatten())
    return lines.index_select(1, x).float().view_as(cells)
