"""Finding the lungs by their air. Model files of format 1 have no segmenter, and were calibrated with this."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.model.pipeline.loops import repeat_in_graph
from nodulenet.model.pipeline.region import NARROWEST_CHEST_MM, box_sum
from nodulenet.model.pipeline.resample import LEAST_DYNAMIC_SIZE, extent_of, resample_nearest, size_from


def _sides_enclosed(dense: Tensor) -> Tensor:
    """From how many of left, right, front and back a cell is hidden by tissue thicker than a table's shell."""
    least_dense_cells = 17  # of the 27 around a cell
    tissue = (box_sum(dense, radius=1) >= least_dense_cells).float()
    count = torch.zeros_like(tissue)
    for axis in range(1, 3):
        before = tissue.cumsum(axis)
        after = tissue.sum(axis, keepdim=True) - before
        count = count + (before > 0).float() + (after > 0).float()
    return count


def _grow(within: Tensor, step: Tensor, region: Tensor) -> Tensor:
    """Adds the cells of `within` that share a face with `region`. `step` is the loop's index."""
    padded = F.pad(region, [1, 1, 1, 1, 1, 1])
    z = padded[2:, 1:-1, 1:-1] + padded[:-2, 1:-1, 1:-1]
    y = padded[1:-1, 2:, 1:-1] + padded[1:-1, :-2, 1:-1]
    x = padded[1:-1, 1:-1, 2:] + padded[1:-1, 1:-1, :-2]
    return torch.minimum(within, region + z + y + x)


def _grown(region: Tensor, within: Tensor, steps: int) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():
            return repeat_in_graph(torch.full([], steps), _grow, (within,), region)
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
        self.least_cells = LEAST_DYNAMIC_SIZE
        self.lowest_hu = -1024.0
        self.air_below_hu = -400
        self.tissue_above_hu = -300
        self.seed_radius_cells = 2
        self.least_seed_air_cells = 85  # of the 125 within that radius
        self.seed_above_hu = -970  # the mean of that air
        self.least_seed_sides = 3  # Not all four: a narrow field of view cuts the chest wall.
        self.least_lung_sides = 2
        self.clump_radius_cells = 3
        self.least_clump_seeds = 220  # of 343. Bowel and hollows of the skin make only small clumps of seeds.

    def forward(self, hu: Tensor, spacing: Tensor) -> Tensor:
        """`[1, D, H, W]`: both lungs, in cells of `cell_mm`; all zero if the volume holds none, or is a crop."""
        extent = extent_of(hu) * spacing
        cells = (extent / self.cell_mm).ceil().long().clamp(min=self.least_cells)
        size = [size_from(cells[axis], self.least_cells) for axis in range(3)]
        # Whole numbers keep the sums exact, so that every runtime finds the same cells.
        coarse = resample_nearest(hu, self.cell_mm / spacing, size).float().clamp(min=self.lowest_hu).round()
        air = (coarse < self.air_below_hu).float()
        sides = _sides_enclosed((coarse > self.tissue_above_hu).float())
        lungs = _grown(self._seeds(coarse, air, sides), air * (sides >= self.least_lung_sides), self.growth_steps)
        is_large = lungs.sum() * self.cell_mm**3 >= self.smallest_lungs_mm3
        is_wide = extent[1:].min() >= self.narrowest_chest_mm
        return ((lungs > 0) & (is_large & is_wide)).float()[None]

    def _seeds(self, coarse_hu: Tensor, air: Tensor, sides: Tensor) -> Tensor:
        air_cells = box_sum(air, self.seed_radius_cells)
        summed_hu = box_sum(coarse_hu * air, self.seed_radius_cells)
        is_thick = air_cells >= self.least_seed_air_cells
        is_denser_than_air = summed_hu > self.seed_above_hu * air_cells
        is_enclosed = sides >= self.least_seed_sides
        seeds = (is_thick & is_denser_than_air & is_enclosed).float() * air
        return seeds * (box_sum(seeds, self.clump_radius_cells) >= self.least_clump_seeds)
