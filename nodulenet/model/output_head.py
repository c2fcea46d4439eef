"""The head that gives a nodule's type, and whatever else a model declares."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import ModelConfig
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.boxes import sizes_of
from nodulenet.model.heads import HeadBlock, head_block
from nodulenet.model.recompute import BlockSequence
from nodulenet.ops import ROIAlign3D, float_function, to_float32


class _Densities(nn.Module):
    """How much of each region is denser than each of some levels."""

    levels: Tensor

    def __init__(self, levels_hu: Tensor, window_hu: tuple[float, float]) -> None:
        super().__init__()
        middle = sum(window_hu) / 2
        half = (window_hu[1] - window_hu[0]) / 2
        self.softness = 60 / half
        self.register_buffer("levels", (levels_hu - middle) / half, persistent=False)

    def forward(self, pooled: Tensor, regions: Tensor) -> Tensor:
        """A region's weights sum to 1. Shares are spread over a few units, or weights would take long to grow."""
        denser = torch.sigmoid((pooled.flatten(1)[:, :, None] - self.levels) / self.softness)
        return 4 * (regions @ denser).flatten(1) - 2


class _BoxFeatures(nn.Module):
    """A nodule's size, and the densities of its box's core and of the whole of it."""

    regions: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.pool = ROIAlign3D(8, 1.0, 1)
        self.densities = _Densities(torch.linspace(-750, 0, 6), config.window_hu)
        reach = torch.linspace(-7 / 8, 7 / 8, 8)
        regions = (torch.cartesian_prod(reach, reach, reach).norm(dim=1) < torch.tensor([[0.5], [0.9]])).float()
        self.register_buffer("regions", regions / regions.sum(1, keepdim=True), persistent=False)
        self.width = len(self.regions) * len(self.densities.levels) + 1

    @float_function
    def forward(self, image: Tensor, rois: Tensor) -> Tensor:
        size = (sizes_of(rois[:, 1:]).clamp(min=1) / 8).log().mean(1, keepdim=True)
        return torch.cat([self.densities(self.pool(image, rois), self.regions), 3 * size], 1)


class _OutlineFeatures(nn.Module):
    """Learnt from the densities within and around the mask, and from what the mask head saw.

    Labelled nodules are few, so this is small.
    """

    def __init__(self, box_width: int, config: ModelConfig) -> None:
        super().__init__()
        width = config.output_width
        self.pool = ROIAlign3D(config.mask_size, 1.0, 1)
        self.densities = _Densities(torch.linspace(-850, 500, 10), config.window_hu)
        self.margin = BlockSequence(
            HeadBlock(nn.Conv3d(config.mask_width, width, 2, stride=2), config), head_block(width, width, config, 2)
        )
        self.dropout = nn.Dropout(config.dropout)
        self.hidden = nn.Linear(box_width + 3 * len(self.densities.levels) + 1 + 2 + width, width)

    @float_function
    def _measured(self, image: Tensor, rois: Tensor, masks: Tensor) -> Tensor:
        pooled = self.pool(image, rois)[:, 0]
        masks = to_float32(masks)
        blurred = F.avg_pool3d(masks[:, None], 3, 1, 1)[:, 0]
        regions = torch.stack([blurred**6, masks**2, blurred * (1 - masks) ** 2], 1).flatten(2) + 1e-12
        densest = ((pooled + 1) * masks).flatten(1).amax(1, keepdim=True)
        return torch.cat([self.densities(pooled, regions / regions.sum(2, keepdim=True)), 4 * densest - 5], 1)

    def forward(self, box: Tensor, image: Tensor, rois: Tensor, masks: Tensor, seen: Tensor, grain: Tensor) -> Tensor:
        learnt = self.dropout(to_float32(self.margin(seen)).mean([2, 3, 4]))
        return to_float32(
            torch.relu(self.hidden(torch.cat([box, self._measured(image, rois, masks), grain, learnt], 1)))
        )


class OutputHead(nn.Module):
    """Each output is one linear layer on features that all of them share."""

    def __init__(self, config: ModelConfig, outputs: Sequence[Output]) -> None:
        super().__init__()
        self.box = _BoxFeatures(config)
        self.outlines = nn.ModuleList([_OutlineFeatures(self.box.width, config)] if config.output_width else [])
        self.layers = nn.ModuleList(nn.Linear(self.box.width + config.output_width, each.width) for each in outputs)

    def forward(self, image: Tensor, tight: Tensor, wide: Tensor, masks: Tensor, seen: Tensor, grain: Tensor) -> Tensor:
        """`masks` and the mask head's features, `seen`, span the `wide` RoIs."""
        features = self.box(image, tight)
        for outline in self.outlines:
            features = torch.cat([features, outline(features, image, wide, masks, seen, grain)], 1)
        return self._channels(features)

    @float_function
    def _channels(self, features: Tensor) -> Tensor:
        channels: list[Tensor] = []
        for layer in self.layers:
            channels.append(layer(features))
        return torch.cat(channels, 1)
