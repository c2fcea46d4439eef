"""A small U-Net that tells a lung's lobes apart, from the lungs' shape and the gaps between their vessels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.model.backbone import UNet, UpStage
from nodulenet.model.heads import Pointwise

UPPER, MIDDLE, LOWER = 0, 1, 2


class LobeNet(nn.Module):
    """Logits `[N, 3, D, H, W]` for the upper, middle and lower lobe, on the lung segmenter's cells.

    It sees nothing outside the lungs, since few chests would teach it the wrong things there.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet((16, 24, 40, 56), (1, 1, 2, 1), 1)
        self.to_half = UpStage(24, 16, 1)
        self.output = Pointwise(16, 3)
        self.alignment = self.unet.alignment
        self.not_lung = -1.5
        self.unscanned = -2.5  # so that a lung that the scan cuts off differs from one that ends
        self.densest_air_hu = -600.0
        self.vessel_hu = 120.0  # how much a small vessel raises its cell

    def normalise(self, hu: Tensor, lung: Tensor, scanned: Tensor) -> Tensor:
        """From each cell's HU and share of lung, `[D, H, W]`, to the network's input."""
        aerated = lung * (hu < self.densest_air_hu)
        usual_hu = (hu * aerated).sum() / (aerated.sum() + 1)
        vessels = torch.tanh((hu - usual_hu) / self.vessel_hu)
        return (lung * vessels + (1 - lung) * self.not_lung).masked_fill(~scanned, self.unscanned)

    def forward(self, image: Tensor) -> Tensor:
        """`image` is `[N, D, H, W]`, with sides that are multiples of `alignment`."""
        early, features = self.unet(image.unsqueeze(4).permute(0, 4, 1, 2, 3))
        logits = self.output(self.to_half(features, early)).float().contiguous()
        return F.interpolate(logits, scale_factor=2.0, mode="trilinear", align_corners=False)
