"""Finding the left and the right lung, with all that lies inside their outline."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.model.lung_net import CELL_MM, LungNet
from nodulenet.ops import float_function
from nodulenet.pipeline.region import NARROWEST_CHEST_MM, box_sum
from nodulenet.pipeline.resample import extent_of, resample_nearest, size_from


class LungSegmenter(nn.Module):
    def __init__(self, network: LungNet) -> None:
        super().__init__()
        self.network = network
        self.cell_mm = CELL_MM
        self.margin_mm = 6.0  # A nodule on the pleura or at a hilum may lie just outside the outline.
        self.smallest_lungs_mm3 = 20e3
        self.narrowest_chest_mm = NARROWEST_CHEST_MM

    @float_function
    def forward(self, hu: Tensor, spacing: Tensor) -> Tensor:
        """`[2, D, H, W]`: the left and the right lung's share of each cell; all zero in a crop, or with no lungs."""
        extent, block = extent_of(hu) * spacing, self.network.alignment
        blocks = (extent / (self.cell_mm * block)).ceil().long().clamp(min=2)
        size = [size_from(blocks[axis], 2) * block for axis in range(3)]
        fine = resample_nearest(hu, self.cell_mm / 2 / spacing, [2 * side for side in size])
        coarse = F.avg_pool3d(fine.float().clamp_(min=-1024.0)[None, None], 2)[:, 0]

        z, y, x = [torch.arange(size[axis], device=hu.device) * self.cell_mm < extent[axis] - 1 for axis in range(3)]
        scanned = z[:, None, None] & y[:, None] & x
        logits = self.network(self.network.normalise(coarse).masked_fill(~scanned, self.network.unscanned))
        shares = logits[0].contiguous().softmax(0)[1:] * scanned
        # A speck that is far from any lung would only widen the search.
        shares = shares * (box_sum((shares.sum(0) > 0.5).float(), 3) >= 12)
        is_large = shares.sum() * self.cell_mm**3 >= self.smallest_lungs_mm3
        return shares * (is_large & (extent[1:].min() >= self.narrowest_chest_mm))
