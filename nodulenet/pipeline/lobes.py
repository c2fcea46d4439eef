"""Dividing the lungs into lobes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.model.lobe_net import LobeNet
from nodulenet.model.lung_net import CELL_MM
from nodulenet.pipeline.lungs import eight_point_means, scanned_cells
from nodulenet.pipeline.region import SearchRegion


class LobeSegmenter(nn.Module):
    """Runs the lobes' network on the box around the lungs."""

    def __init__(self, network: LobeNet) -> None:
        super().__init__()
        self.network = network
        self.region = SearchRegion(CELL_MM, 4 * CELL_MM, True)

    def forward(self, hu: Tensor, spacing: Tensor, lungs: Tensor) -> Tensor:
        """`[3, D, H, W]`: the probability of the upper, the middle and the lower lobe in each cell of `lungs`."""
        size = list(lungs.shape[1:])
        scanned = scanned_cells(hu, spacing, size)
        image = self.network.normalise(eight_point_means(hu, CELL_MM / spacing, size), lungs.sum(0), scanned)
        low, high = (self.region.bounds(self.region(lungs)) / CELL_MM).long().tolist()
        block = self.network.alignment
        sides = [-(-(stop - start) // block) * block for start, stop in zip(low, high)]
        # Negative amounts cut, so this takes the box out and, negated, puts it back.
        padding = [part for axis in (2, 1, 0) for part in (-low[axis], low[axis] + sides[axis] - size[axis])]
        box = F.pad(
            F.pad(image, [*padding[:4], 0, 0], value=self.network.not_lung),
            [0, 0, 0, 0, *padding[4:]],
            value=self.network.unscanned,
        )
        return F.pad(torch.softmax(self.network(box[None])[0].contiguous(), 0), [-part for part in padding])
