"""The backbone and its three heads."""

import torch
from torch import Tensor, nn

from nodulenet.config import ModelConfig
from nodulenet.model.backbone import Backbone, Block, UNet
from nodulenet.model.heads import MaskHead, RoIHead, ScreeningHead, with_margin
from nodulenet.model.recompute import set_recompute_segment


def _backbone(config: ModelConfig) -> Backbone:
    if config.backbone == "unet":
        return UNet(config.widths, config.depths, config.decoder_depth)
    from nodulenet.model.graph_backbone import GraphBackbone

    return GraphBackbone(config.backbone)


class NoduleNet(nn.Module):
    """Volumes are `[N, 1, D, H, W]`, with sides that are multiples of `backbone.alignment`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.low_hu, self.high_hu = config.window_hu
        self.backbone = _backbone(config)
        self.screening = ScreeningHead(self.backbone.screening_width)
        self.roi_head = RoIHead(self.backbone.early_width, config)
        self.mask_head = MaskHead(self.backbone.early_width, config)
        set_recompute_segment(self, config.recompute_segment)
        self._use_channels_last()

    def _use_channels_last(self) -> None:
        for parameter in self.parameters():
            if parameter.dim() == 5:
                parameter.data = parameter.data.to(memory_format=torch.channels_last_3d)

    def normalise(self, hu: Tensor) -> Tensor:
        """HU `[N, D, H, W]` to the network's input, from -1 to 1."""
        image = (hu.clamp(self.low_hu, self.high_hu) - (self.low_hu + self.high_hu) / 2).mul_(
            2 / (self.high_hu - self.low_hu)
        )
        # With one channel, only the strides tell the convolutions to use the channels-last format.
        return image.unsqueeze(4).permute(0, 4, 1, 2, 3)

    def forward(self, hu: Tensor, rois: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Every head's logits for given candidates: the screening map, then nodule, type and mask for each RoI."""
        image = self.normalise(hu)
        early, features = self.backbone(image)
        logits, types = self.roi_head(early, image, rois)
        masks = self.mask_head(early, image, torch.cat([rois[:, :1], with_margin(rois[:, 1:])], 1))
        return self.screening(features), logits, types, masks

    def fold(self) -> "NoduleNet":
        """Makes this an inference-only network, with the backbone's norms inside its convolutions."""
        self.eval()
        for module in list(self.modules()):
            if isinstance(module, Block):
                module.fold()
        self._use_channels_last()
        return self.requires_grad_(False)
