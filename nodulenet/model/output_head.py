"""The head that gives a nodule's type, and whatever else a model declares."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import ModelConfig
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.boxes import roi_boxes, sizes_of
from nodulenet.model.heads import RESOLUTION_WIDTH, HeadBlock, head_block
from nodulenet.model.recompute import BlockSequence
from nodulenet.ops import ROIAlign3D, float_function, to_float32

# Weights are trained on features that are made with these numbers: to change one is to need a new model.
_SOFTNESS_HU = 60  # over which a voxel passes from under a level to over it
_BOX_CELLS = 8  # a side
_BOX_LEVELS_HU = (-750, -600, -450, -300, -150, 0)
_BOX_RADII = (0.5, 0.9)  # of the core and of the whole, as shares of half the box
_OUTLINE_LEVELS_HU = (-850, -700, -550, -400, -250, -100, 50, 200, 350, 500)
_OUTLINE_REGIONS = 3  # core, body and rim


class _Densities(nn.Module):
    """How much of each region is denser than each of some levels."""

    levels: Tensor

    def __init__(self, levels_hu: Sequence[int], window_hu: tuple[float, float]) -> None:
        super().__init__()
        middle = sum(window_hu) / 2
        half = (window_hu[1] - window_hu[0]) / 2
        self.softness = _SOFTNESS_HU / half
        self.share_spread = 4  # Shares span a few units around zero, or weights would take long to grow.
        self.register_buffer("levels", (torch.tensor(levels_hu).float() - middle) / half, persistent=False)

    def forward(self, pooled: Tensor, regions: Tensor) -> Tensor:
        """`[K, R * levels]`, from an image's V cells for each RoI and `regions[..., R, V]`, whose weights sum to 1."""
        denser = torch.sigmoid((pooled.flatten(1)[:, :, None] - self.levels) / self.softness)
        shares = (regions @ denser).flatten(1)
        return self.share_spread * shares - self.share_spread / 2


class _BoxFeatures(nn.Module):
    """A nodule's size, and the densities of its box's core and of the whole of it."""

    regions: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.pool = ROIAlign3D(_BOX_CELLS, spatial_scale=1.0, sampling_ratio=1)
        self.densities = _Densities(_BOX_LEVELS_HU, config.window_hu)
        self.typical_side_voxels = 8
        self.size_gain = 3
        outermost = 1 - 1 / _BOX_CELLS
        centres = torch.linspace(-outermost, outermost, _BOX_CELLS)
        radii = torch.cartesian_prod(centres, centres, centres).norm(dim=1)
        regions = (radii < torch.tensor(_BOX_RADII)[:, None]).float()
        self.register_buffer("regions", regions / regions.sum(1, keepdim=True), persistent=False)
        self.width = len(_BOX_RADII) * len(_BOX_LEVELS_HU) + 1  # and the size

    @float_function
    def forward(self, image: Tensor, rois: Tensor) -> Tensor:
        """`[K, width]`, for tight `rois[K, 7]` in voxels of `image[N, 1, D, H, W]`."""
        sides = sizes_of(roi_boxes(rois)).clamp(min=1)
        log_size = (sides / self.typical_side_voxels).log().mean(1, keepdim=True)
        return torch.cat([self.densities(self.pool(image, rois), self.regions), self.size_gain * log_size], 1)


class _OutlineFeatures(nn.Module):
    """Learnt from the densities within and around the mask, and from what the mask head saw.

    Labelled nodules are few, so this is small.
    """

    def __init__(self, box_width: int, config: ModelConfig) -> None:
        super().__init__()
        width = config.output_width
        self.pool = ROIAlign3D(config.mask_size, spatial_scale=1.0, sampling_ratio=1)
        self.densities = _Densities(_OUTLINE_LEVELS_HU, config.window_hu)
        self.core_power = 6  # leaves only the cells whose neighbours are in the mask too
        self.least_weight = 1e-12  # so that an empty region can be divided by its sum
        self.densest_gain = 4
        self.densest_offset = 5
        self.margin = BlockSequence(
            HeadBlock(nn.Conv3d(config.mask_width, width, kernel_size=2, stride=2), config),
            head_block(width, width, config, stride=2),
        )
        self.dropout = nn.Dropout(config.dropout)
        measured_width = _OUTLINE_REGIONS * len(_OUTLINE_LEVELS_HU) + 1  # and the densest cell
        self.hidden = nn.Linear(box_width + measured_width + RESOLUTION_WIDTH + width, width)

    @float_function
    def _measured(self, image: Tensor, rois: Tensor, masks: Tensor) -> Tensor:
        pooled = self.pool(image, rois)[:, 0]
        masks = to_float32(masks)
        blurred = F.avg_pool3d(masks[:, None], kernel_size=3, stride=1, padding=1)[:, 0]
        core = blurred**self.core_power
        body = masks**2
        rim = blurred * (1 - masks) ** 2
        regions = torch.stack([core, body, rim], 1).flatten(2) + self.least_weight
        densities = self.densities(pooled, regions / regions.sum(2, keepdim=True))
        above_air = pooled + 1  # The image runs from -1 to 1.
        densest = (above_air * masks).flatten(1).amax(1, keepdim=True)
        return torch.cat([densities, self.densest_gain * densest - self.densest_offset], 1)

    def forward(
        self, box: Tensor, image: Tensor, rois: Tensor, masks: Tensor, seen: Tensor, resolution: Tensor
    ) -> Tensor:
        """`[K, output_width]`, from the box's features `[K, box_width]` and what `OutputHead` is given."""
        learnt = self.dropout(to_float32(self.margin(seen)).mean([2, 3, 4]))
        features = torch.cat([box, self._measured(image, rois, masks), resolution, learnt], 1)
        return to_float32(torch.relu(self.hidden(features)))


class OutputHead(nn.Module):
    """Each output is one linear layer on features that all of them share."""

    def __init__(self, config: ModelConfig, outputs: Sequence[Output]) -> None:
        super().__init__()
        self.box = _BoxFeatures(config)
        self.outlines = nn.ModuleList()  # of one or none, which TorchScript can loop over
        if config.output_width:
            self.outlines.append(_OutlineFeatures(self.box.width, config))
        self.layers = nn.ModuleList(nn.Linear(self.box.width + config.output_width, each.width) for each in outputs)

    def forward(
        self, image: Tensor, tight: Tensor, wide: Tensor, masks: Tensor, seen: Tensor, resolution: Tensor
    ) -> Tensor:
        """All outputs' channels side by side, `[K, C]`, for RoIs `[K, 7]` in voxels of `image[N, 1, D, H, W]`.

        `masks[K, M, M, M]` and the mask head's features, `seen`, span the `wide` RoIs.
        """
        features = self.box(image, tight)
        for outline in self.outlines:
            features = torch.cat([features, outline(features, image, wide, masks, seen, resolution)], 1)
        return self._channels(features)

    @float_function
    def _channels(self, features: Tensor) -> Tensor:
        channels: list[Tensor] = []
        for layer in self.layers:
            channels.append(layer(features))
        return torch.cat(channels, 1)
