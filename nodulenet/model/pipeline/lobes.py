"""Dividing the lungs into lobes."""

import torch
from torch import Tensor, nn

from nodulenet.model.lobe_net import LobeNet
from nodulenet.model.lung_net import CELL_MM
from nodulenet.model.pipeline.cells import indices_along
from nodulenet.model.pipeline.lungs import eight_point_means
from nodulenet.model.pipeline.region import SearchRegion
from nodulenet.model.pipeline.resample import LEAST_DYNAMIC_SIZE, extent_of, size_from


def _part(cells: Tensor, axis: int, first: Tensor, length: int) -> Tensor:
    """`length` of the `cells[C, D, H, W]` along one axis of the volume, from `first` on; those past it are 0."""
    wanted = torch.arange(length, device=cells.device) + first
    nearest = wanted.clamp(0, cells.size(axis + 1) - 1)
    is_beyond = (wanted != nearest).view([-1 if other == axis else 1 for other in range(3)])
    return cells.index_select(axis + 1, nearest).masked_fill_(is_beyond, 0.0)


class LobeSegmenter(nn.Module):
    """Runs the lobes' network on the box around the lungs."""

    def __init__(self, network: LobeNet) -> None:
        super().__init__()
        self.network = network
        self.dtype = torch.float32
        self.cell_mm = CELL_MM
        self.least_blocks = LEAST_DYNAMIC_SIZE
        self.region = SearchRegion(CELL_MM, 4 * CELL_MM, True)

    def use_precision(self, dtype: torch.dtype) -> None:
        """That of its network."""
        self.network.to(dtype)
        self.dtype = dtype

    def forward(self, hu: Tensor, spacing: Tensor, lungs: Tensor) -> Tensor:
        """`[3, D, H, W]`: the probability of the upper, the middle and the lower lobe in each cell of `lungs`."""
        low, high = (self.region.bounds(self.region(lungs)) / self.cell_mm).unbind(0)
        block = self.network.alignment
        blocks = ((high - low) / block).ceil().clamp(min=self.least_blocks).long().cpu()
        size = [size_from(blocks[axis], self.least_blocks) * block for axis in range(3)]
        first = low.long()
        lung = lungs.sum(0, keepdim=True)
        for axis in range(3):
            lung = _part(lung, axis, first[axis], size[axis])
        # Above and below the scan, the lungs may go on.
        starts_mm = (indices_along(lung, 1) + low[0]) * self.cell_mm
        is_scanned = (starts_mm >= 0) & (starts_mm < extent_of(hu)[0] * spacing[0] - 1)
        means = eight_point_means(hu, low, self.cell_mm / spacing, size)
        image = self.network.normalise(means, lung[0], is_scanned[:, None, None])
        heights = torch.softmax(self.network(image[None].to(self.dtype))[0], 0)
        for axis in [2, 1, 0]:
            heights = _part(heights, axis, -first[axis], lungs.size(axis + 1))
        return heights
