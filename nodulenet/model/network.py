"""The backbone and its heads."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from nodulenet.core.config import ModelConfig, is_import_path
from nodulenet.core.errors import UsageError
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.model.backbone import Backbone, UNet, use_channels_last
from nodulenet.model.boxes import rois_with_margin
from nodulenet.model.heads import MaskHead, ProposalHead, RoIHead
from nodulenet.model.output_head import OutputHead
from nodulenet.model.recompute import set_recompute_segment

Base = TypeVar("Base")


class FeatureMaps(NamedTuple):
    """What the dense pass makes of volumes `[N, D, H, W]`."""

    image: Tensor  # [N, 1, D, H, W], the network's input
    early: Tensor  # [N, C, D / 2, H / 2, W / 2]
    proposal_map: Tensor  # [N, 7, D / 4, H / 4, W / 4]


class MaskPredictions(NamedTuple):
    """What the network says of each of K nodules."""

    mask_logits: Tensor  # [K, M, M, M], over the RoI with its margin
    channels: Tensor  # [K, C], those of all outputs side by side


def import_subclass(import_path: str, base: type[Base]) -> type[Base]:
    """The user's class at `module:Class`. Raises `UsageError` unless it is a subclass of `base`."""
    try:
        kind = resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"The class {import_path} cannot be imported ({error}). Is it on PYTHONPATH?") from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UsageError(f"{import_path} is no subclass of {base.__module__}.{base.__name__}.")
    return kind


def _users_backbone(import_path: str) -> Backbone:
    backbone = import_subclass(import_path, Backbone)()
    if missing := [name for name in Backbone.__annotations__ if not hasattr(backbone, name)]:
        raise UsageError(f"The backbone {import_path} must set {', '.join(missing)}.")
    return backbone


def _backbone(config: ModelConfig) -> Backbone:
    if config.backbone == "unet":
        return UNet(config.widths, config.depths, config.decoder_depth)
    if is_import_path(config.backbone):
        return _users_backbone(str(config.backbone))
    from nodulenet.model.graph_backbone import GraphBackbone

    return GraphBackbone(config.backbone)


class DetectionNetwork(nn.Module):
    """The backbone and the heads, which is all that TorchScript sees. `NoduleNet` adds training and prediction.

    The sides of its volumes are multiples of `backbone.alignment`.
    """

    def __init__(self, config: ModelConfig, outputs: Sequence[Output] = (TYPE,)) -> None:
        super().__init__()
        self.low_hu, self.high_hu = config.window_hu
        self.backbone = _backbone(config)
        self.proposal_head = ProposalHead(self.backbone.screening_width, config)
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

    def feature_maps(self, hu: Tensor, resolution: Tensor) -> FeatureMaps:
        """The dense pass over `hu[N, D, H, W]`, with `resolution[N, 2]`."""
        image = self.normalise(hu)
        maps = self.backbone(image)
        return FeatureMaps(image, maps.early, self.proposal_head(maps.features, resolution))

    def outline(self, early: Tensor, image: Tensor, rois: Tensor, resolution: Tensor) -> MaskPredictions:
        """Masks and outputs for `rois[K, 7]` tight on nodules, in voxels, with `resolution[K, 2]`."""
        wide = rois_with_margin(rois)
        drawn = self.mask_head(early, image, wide, resolution)
        masks = drawn.logits.detach().sigmoid()
        return MaskPredictions(drawn.logits, self.output_head(image, rois, wide, masks, drawn.features, resolution))
