"""Dividing the lungs into lobes."""

import torch
from torch import Tensor, nn

from nodulenet.model.lobe_net import LobeNet
from nodulenet.model.lung_net import CELL_MM
from nodulenet.pipeline.lungs import eight_point_means, scanned_cells
from nodulenet.pipeline.region import SearchRegion
from nodulenet.pipeline.resample import LEAST_DYNAMIC_SIZE, size_from


def _part(cells: Tensor, axis: int, first: Tensor, length: int, beyond: float) -> Tensor:
    """`length` of the `cells[C, D, H, W]` along one axis of the volume, from `first` on; those past it are `beyond`."""
    wanted = torch.arange(length, device=cells.device) + first
    nearest = wanted.clamp(0, cells.size(axis + 1) - 1)
    is_beyond = (wanted != nearest).view([-1 if other == axis else 1 for other in range(3)])
    return cells.index_select(axis + 1, nearest).masked_fill(is_beyond, beyond)


class LobeSegmenter(nn.Module):
    """Runs the lobes' network on the box around the lungs."""

    def __init__(self, network: LobeNet) -> None:
        super().__init__()
        self.network = network
        self.cell_mm = CELL_MM
        self.least_blocks = LEAST_DYNAMIC_SIZE
        self.region = SearchRegion(CELL_MM, 4 * CELL_MM, True)

    def forward(self, hu: Tensor, spacing: Tensor, lungs: Tensor) -> Tensor:
        """`[3, D, H, W]`: the probability of the upper, the middle and the lower lobe in each cell of `lungs`."""
        size = [lungs.size(1), lungs.size(2), lungs.size(3)]
        means = eight_point_means(hu, self.cell_mm / spacing, size)
        image = self.network.normalise(means, lungs.sum(0), scanned_cells(hu, spacing, size))[None]
        low, high = (self.region.bounds(self.region(lungs)) / self.cell_mm).unbind(0)
        block = self.network.alignment
        blocks = ((high - low) / block).ceil().clamp(min=self.least_blocks).long().cpu()
        first = low.long()
        for axis in [2, 1, 0]:
            beyond = self.network.unscanned if axis == 0 else self.network.not_lung
            image = _part(image, axis, first[axis], size_from(blocks[axis], self.least_blocks) * block, beyond)
        heights = torch.softmax(self.network(image)[0].contiguous(), 0)
        for axis in [2, 1, 0]:
            heights = _part(heights, axis, -first[axis], size[axis], 0.0)
        return heights
