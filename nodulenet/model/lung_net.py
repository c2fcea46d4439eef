"""A small U-Net that tells the left lung, the right lung and the rest apart, on a coarse grid."""

import torch
from torch import Tensor, nn

from nodulenet.model.backbone import Block, UNet, UpStage
from nodulenet.model.heads import Pointwise

CELL_MM = 4.0
# The output's channels; the first is all that is not lung.
LEFT = 1
RIGHT = 2


class LungNet(nn.Module):
    """Logits `[N, 3, D, H, W]` from images whose sides are multiples of `alignment`."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet((16, 32, 48), (1, 2, 2), 1)
        self.to_half = UpStage(32, 16, 1)
        self.to_full = Block(nn.ConvTranspose3d(16, 8, 2, stride=2, bias=False))
        self.density = nn.Linear(1, 8)  # A cell's own value says where in a coarser cell the edge lies.
        self.output = Pointwise(8, 3)
        self.alignment = self.unet.alignment
        self.low_hu = -1024.0
        self.high_hu = 500.0
        self.middle_hu = -400.0
        self.spread_hu = 500.0
        self.unscanned = -2.0  # Darker than air, so that a lung that the scan cuts off differs from one that ends.

    def normalise(self, hu: Tensor) -> Tensor:
        """From HU to the network's input."""
        return (hu.clamp(self.low_hu, self.high_hu) - self.middle_hu) / self.spread_hu

    def forward(self, image: Tensor) -> Tensor:
        """`image` is `[N, D, H, W]`."""
        rows = image.unsqueeze(4)
        early, features = self.unet(rows.permute(0, 4, 1, 2, 3))
        context = self.to_full(self.to_half(features, early))
        return self.output(torch.relu(context + self.density(rows).permute(0, 4, 1, 2, 3)))
