"""The backbone and its heads."""

from collections.abc import Sequence

from torch import Tensor, nn

from nodulenet.core.config import ModelConfig
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.model.backbone import Backbone, UNet, use_channels_last
from nodulenet.model.boxes import as_rois, with_margin
from nodulenet.model.heads import MaskHead, RoIHead, ScreeningHead
from nodulenet.model.output_head import OutputHead
from nodulenet.model.recompute import set_recompute_segment


def _backbone(config: ModelConfig) -> Backbone:
    if config.backbone == "unet":
        return UNet(config.widths, config.depths, config.decoder_depth)
    from nodulenet.model.graph_backbone import GraphBackbone

    return GraphBackbone(config.backbone)


class NoduleNet(nn.Module):
    """Volumes are `[N, 1, D, H, W]`, with sides that are multiples of `backbone.alignment`."""

    def __init__(self, config: ModelConfig, outputs: Sequence[Output] = (TYPE,)) -> None:
        super().__init__()
        self.low_hu, self.high_hu = config.window_hu
        self.backbone = _backbone(config)
        self.screening = ScreeningHead(self.backbone.screening_width, config)
        self.roi_head = RoIHead(self.backbone.early_width, config)
        self.output_head = OutputHead(config, outputs)
        self.mask_head = MaskHead(self.backbone.early_width, config)
        set_recompute_segment(self, config.recompute_segment)
        use_channels_last(self)

    def normalise(self, hu: Tensor) -> Tensor:
        """HU `[N, D, H, W]` to the network's input, from -1 to 1."""
        middle = (self.low_hu + self.high_hu) / 2
        half_range = (self.high_hu - self.low_hu) / 2
        image = hu.clamp(self.low_hu, self.high_hu).sub_(middle).mul_(1 / half_range)
        # With one channel, only the strides tell the convolutions to use the channels-last format.
        return image.unsqueeze(4).permute(0, 4, 1, 2, 3)

    def look(self, hu: Tensor, grain: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The dense pass: the network's input, the early map and the screening map."""
        image = self.normalise(hu)
        early, features = self.backbone(image)
        return image, early, self.screening(features, grain)

    def outline(self, early: Tensor, image: Tensor, rois: Tensor, grain: Tensor) -> tuple[Tensor, Tensor]:
        """For RoIs tight on nodules: mask logits over each one's margin, and all outputs' channels side by side."""
        wide = as_rois(rois[:, 0], with_margin(rois[:, 1:]))
        masks, features = self.mask_head(early, image, wide, grain)
        return masks, self.output_head(image, rois, wide, masks.detach().sigmoid(), features, grain)
