"""Finding the left and the right lung, with all that lies inside their outline."""

import torch
from torch import Tensor, nn

from nodulenet.model.lung_net import CELL_MM, LungNet
from nodulenet.model.pipeline.region import NARROWEST_CHEST_MM, box_sum
from nodulenet.model.pipeline.resample import extent_of, size_from
from nodulenet.ops import float_function


def _quarter_points(first: Tensor, cells: int, step: Tensor, voxels: int) -> list[Tensor]:
    starts = torch.arange(cells, dtype=torch.float32, device=step.device) + first
    return [((starts + part) * step).clamp(0, voxels - 1).long() for part in [0.25, 0.75]]


def eight_point_means(hu: Tensor, first: Tensor, step: Tensor, size: list[int], air_hu: float = -1024.0) -> Tensor:
    """Cells of `step[3]` voxels from cell `first[3]` on, each from two voxels along each axis. None is below air."""
    slices, rows, columns = [_quarter_points(first[axis], size[axis], step[axis], hu.size(axis)) for axis in range(3)]
    lines = step.new_zeros(size[0] * size[1], hu.size(2))
    for z in slices:
        for y in rows:  # Whole lines are quick to pick.
            lines += (
                hu.flatten(0, 1).index_select(0, (z[:, None] * hu.size(1) + y).flatten()).float().clamp_(min=air_hu)
            )
    return (lines.index_select(1, columns[0]) + lines.index_select(1, columns[1])).view(size) / 8


def scanned_cells(hu: Tensor, spacing: Tensor, size: list[int], cell_mm: float = CELL_MM) -> Tensor:
    """`size`: which cells begin inside the volume, by a millimetre."""
    extent = extent_of(hu) * spacing
    z, y, x = [torch.arange(size[axis], device=hu.device) * cell_mm < extent[axis] - 1 for axis in range(3)]
    return z[:, None, None] & y[:, None] & x


class LungSegmenter(nn.Module):
    """Runs the lungs' network on a whole volume."""

    def __init__(self, network: LungNet) -> None:
        super().__init__()
        self.network = network
        self.dtype = torch.float32
        self.cell_mm = CELL_MM
        self.margin_mm = 6.0  # A nodule on the pleura or at a hilum may lie just outside the outline.
        self.smallest_lungs_mm3 = 20e3
        self.speck_reach = 3  # Lung has `speck_cells` of its own within so many cells.
        self.speck_cells = 12
        self.narrowest_chest_mm = NARROWEST_CHEST_MM

    @float_function
    def forward(self, hu: Tensor, spacing: Tensor) -> Tensor:
        """`[2, D, H, W]`: the left and the right lung's share of each cell; all zero in a crop, or with no lungs."""
        extent = extent_of(hu) * spacing
        block = self.network.alignment
        blocks = (extent / (self.cell_mm * block)).ceil().long().clamp(min=2).cpu()
        size = [size_from(blocks[axis], 2) * block for axis in range(3)]
        coarse = eight_point_means(hu, torch.zeros_like(spacing), self.cell_mm / spacing, size)[None]

        scanned = scanned_cells(hu, spacing, size)
        logits = self.network(
            self.network.normalise(coarse).masked_fill(~scanned, self.network.unscanned).to(self.dtype)
        )
        shares = logits[0].float().contiguous().softmax(0)[1:] * scanned
        # A speck that is far from any lung would only widen the search.
        shares = shares * (box_sum((shares.sum(0) > 0.5).float(), self.speck_reach) >= self.speck_cells)
        is_large = shares.sum() * self.cell_mm**3 >= self.smallest_lungs_mm3
        return shares * (is_large & (extent[1:].min() >= self.narrowest_chest_mm))
