"""Finding the lungs by their air. Model files of format 1 have no segmenter, and were calibrated with this."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.pipeline.loops import repeat_in_graph
from nodulenet.pipeline.region import NARROWEST_CHEST_MM, box_sum
from nodulenet.pipeline.resample import extent_of, resample_nearest, size_from


def _sides_enclosed(dense: Tensor) -> Tensor:
    """From how many of left, right, front and back a cell is hidden by tissue thicker than a table's shell."""
    tissue = (box_sum(dense, 1) >= 17).float()
    count = torch.zeros_like(tissue)
    for axis in range(1, 3):
        before = tissue.cumsum(axis)
        count = count + (before > 0).float() + (tissue.sum(axis, keepdim=True) - before > 0).float()
    return count


def _grow(within: Tensor, step: Tensor, region: Tensor) -> Tensor:
    padded = F.pad(region, [1, 1, 1, 1, 1, 1])
    z = padded[2:, 1:-1, 1:-1] + padded[:-2, 1:-1, 1:-1]
    y = padded[1:-1, 2:, 1:-1] + padded[1:-1, :-2, 1:-1]
    x = padded[1:-1, 1:-1, 2:] + padded[1:-1, 1:-1, :-2]
    return torch.minimum(within, region + z + y + x)


def _grown(region: Tensor, within: Tensor, steps: int) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():
            return repeat_in_graph(torch.full([], steps), partial(_grow, within), region)
    for step in torch.arange(steps).unbind(0):
        region = _grow(within, step, region)
    return region


class AirLungs(nn.Module):
    """Seeds are thick, enclosed, and denser than plain air, which rules out bowel gas and the table."""

    def __init__(self) -> None:
        super().__init__()
        self.cell_mm = 5.0
        self.margin_mm = 10.0  # A nodule on the pleura or at a hilum is not air, but has air this near.
        self.smallest_lungs_mm3 = 250e3
        self.narrowest_chest_mm = NARROWEST_CHEST_MM
        self.growth_steps = 20

    def forward(self, hu: Tensor, spacing: Tensor) -> Tensor:
        """`[1, D, H, W]`: both lungs, in cells of `cell_mm`; all zero if the volume holds none, or is a crop."""
        extent = extent_of(hu) * spacing
        cells = (extent / self.cell_mm).ceil().long().clamp(min=2)
        size = [size_from(cells[axis], 2) for axis in range(3)]
        # Whole numbers keep the sums exact, so that every runtime finds the same cells.
        coarse = resample_nearest(hu, self.cell_mm / spacing, size).float().clamp(min=-1024.0).round()
        air = (coarse < -400).float()
        nearby = box_sum(air, 2)
        density = box_sum(coarse * air, 2)
        sides = _sides_enclosed((coarse > -300).float())  # Not all four: a narrow field of view cuts the chest wall.
        seeds = ((nearby >= 85) & (density > -970 * nearby) & (sides >= 3)).float() * air
        lungs = seeds * (box_sum(seeds, 3) >= 220)  # Bowel and hollows of the skin make only small clumps of seeds.
        lungs = _grown(lungs, air * (sides >= 2), self.growth_steps)
        is_chest = (lungs.sum() * self.cell_mm**3 >= self.smallest_lungs_mm3) & (
            extent[1:].min() >= self.narrowest_chest_mm
        )
        return ((lungs > 0) & is_chest).float()[None]
