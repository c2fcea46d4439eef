"""Finding the lungs, on a coarse grid and with tensor operations alone, so that exports carry the filter too."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.pipeline.loops import repeat_in_graph
from nodulenet.pipeline.resample import extent_of, resample_nearest, size_from


def _box_sum(values: Tensor, radius: int) -> Tensor:
    for axis in range(3):
        padding = [0, 0] * (2 - axis) + [radius + 1, radius]
        running = F.pad(values, padding).cumsum(axis)
        values = running.narrow(axis, 2 * radius + 1, values.size(axis)) - running.narrow(axis, 0, values.size(axis))
    return values


def _sides_enclosed(dense: Tensor) -> Tensor:
    """From how many of left, right, front and back a cell is hidden by tissue thicker than a table's shell."""
    tissue = (_box_sum(dense, 1) >= 17).float()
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


class LungFinder(nn.Module):
    """Seeds are thick, enclosed, and denser than plain air, which rules out bowel gas and the table."""

    def __init__(self) -> None:
        super().__init__()
        self.cell_mm = 5.0
        self.margin_mm = 10.0  # A nodule on the pleura or at a hilum is not air, but has air this near.
        self.smallest_lungs_mm3 = 250e3
        self.narrowest_chest_mm = 120.0
        self.growth_steps = 20

    def forward(self, hu: Tensor, spacing: Tensor) -> Tensor:
        """A mask of cells of `cell_mm`; all false if the volume holds no lungs, or is a crop."""
        extent = extent_of(hu) * spacing
        cells = (extent / self.cell_mm).ceil().long().clamp(min=2)
        size = [size_from(cells[axis], 2) for axis in range(3)]
        # Whole numbers keep the sums exact, so that every runtime finds the same cells.
        coarse = resample_nearest(hu, self.cell_mm / spacing, size).float().clamp(min=-1024.0).round()
        air = (coarse < -400).float()
        nearby = _box_sum(air, 2)
        density = _box_sum(coarse * air, 2)
        sides = _sides_enclosed((coarse > -300).float())  # Not all four: a narrow field of view cuts the chest wall.
        seeds = ((nearby >= 85) & (density > -970 * nearby) & (sides >= 3)).float() * air
        lungs = seeds * (_box_sum(seeds, 3) >= 220)  # Bowel and hollows of the skin make only small clumps of seeds.
        lungs = _grown(lungs, air * (sides >= 2), self.growth_steps)
        is_chest = (lungs.sum() * self.cell_mm**3 >= self.smallest_lungs_mm3) & (
            extent[1:].min() >= self.narrowest_chest_mm
        )
        return (lungs > 0) & is_chest

    def searched(self, lungs: Tensor) -> Tensor:
        """The lungs, or everything if there are none."""
        return lungs | (lungs.sum() == 0)

    def bounds(self, cells: Tensor) -> Tensor:
        """The box around a mask's cells, with the margin, in millimetres: `[2, 3]`."""
        edges: list[Tensor] = []
        for axis in range(3):
            filled = cells.float().sum([(axis + 1) % 3, (axis + 2) % 3]) > 0
            running = filled.long().cumsum(0)
            edges.append(torch.stack([(running == 0).sum(), (running < running[-1]).sum() + 1]))
        low, high = (torch.stack(edges, 1) * self.cell_mm).unbind(0)
        return torch.stack([low - self.margin_mm, high + self.margin_mm])

    def count_table(self, cells: Tensor) -> Tensor:
        """Running counts, from which `touches` reads any box's count in eight lookups."""
        return F.pad(cells.long(), [1, 0, 1, 0, 1, 0]).cumsum(0).cumsum(1).cumsum(2)

    def touches(self, table: Tensor, boxes_mm: Tensor) -> Tensor:
        """Whether each box is within the margin of a counted cell."""
        last = extent_of(table) - 1
        low = torch.minimum(((boxes_mm[:, :3] - self.margin_mm) / self.cell_mm).round().clamp(min=0), last).long()
        high = torch.minimum(((boxes_mm[:, 3:] + self.margin_mm) / self.cell_mm).round().clamp(min=0), last).long()
        z, y, x = torch.stack([low, high], 2).unbind(1)
        corners = table[z[:, :, None, None], y[:, None, :, None], x[:, None, None, :]]
        for _ in range(3):
            corners = corners[..., 1] - corners[..., 0]
        return corners > 0
