"""The three heads: proposals, false-positive reduction and masks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import ModelConfig
from nodulenet.model.backbone import EARLY_STRIDE, PROPOSAL_STRIDE
from nodulenet.model.boxes import as_rois, box_around, centres_of, roi_boxes, roi_images, sizes_of
from nodulenet.model.norms import ChannelNorm
from nodulenet.model.recompute import BlockSequence
from nodulenet.ops import ROIAlign3D, float_function, to_float32
from nodulenet.ops.convolution import PaddedConv3d

RESOLUTION_WIDTH = 2  # the columns of `resolution_features`
ROI_CONTEXT_SCALE = 1.4  # The RoI head sees at least this many times a candidate's longest side.
_PROPOSAL_CHANNELS = 7  # a logit, then a box's code
_INITIAL_LOGIT = -5  # Nodules are rare: starting here spares the first steps a huge loss.
_TRUNK_STRIDE = 4  # of the RoI head's two strided blocks together


class Pointwise(nn.Conv3d):
    """A 1x1x1 convolution as a matrix product. On one thread, torch's own is slow and leaves channels-last."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__(in_width, width, kernel_size=1)

    def forward(self, input: Tensor) -> Tensor:
        """`[N, in_width, D, H, W]` to `[N, width, D, H, W]`."""
        rows = F.linear(input.permute(0, 2, 3, 4, 1), self.weight.flatten(1), self.bias)
        return rows.permute(0, 4, 1, 2, 3)


class HeadBlock(nn.Module):
    """Convolution, LayerNorm and ReLU, with a shortcut where the shape allows one."""

    def __init__(self, conv: nn.Conv3d | nn.ConvTranspose3d, config: ModelConfig) -> None:
        super().__init__()
        self.conv = conv
        self.norm = ChannelNorm(conv.out_channels, config.layer_norm)
        self.shortcut = conv.stride[0] == 1 and conv.in_channels == conv.out_channels

    def forward(self, x: Tensor) -> Tensor:
        """`[K, C, d, h, w]` to the convolution's width and stride."""
        y = self.norm(self.conv(x))
        return y + x if self.shortcut else y


def head_block(in_width: int, width: int, config: ModelConfig, stride: int = 1) -> HeadBlock:
    """A `HeadBlock` around a padded 3x3x3 convolution."""
    return HeadBlock(PaddedConv3d(in_width, width, stride), config)


def resolution_features(zoom: Tensor, slice_voxels: Tensor) -> Tensor:
    """`[N, 2]`: how far images are zoomed out, and how many of their voxels a slice is thick. Both are logarithms."""
    return torch.stack([zoom, slice_voxels.clamp(min=1)], 1).log()


def slice_voxels_of(resolution: Tensor) -> Tensor:
    """`[N]`: how many voxels a slice is thick, and at least 1, from `resolution[N, 2]`."""
    return resolution[:, 1].exp()


class ResolutionBias(nn.Module):
    """Conditions a head on the resolution: zoomed out, the aorta looks like a nodule; thick slices swell one."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        if config.condition_on_resolution:
            self.weight = nn.Parameter(torch.zeros(RESOLUTION_WIDTH, width))
        else:
            self.register_buffer("weight", torch.zeros(RESOLUTION_WIDTH, width), persistent=False)

    def forward(self, features: Tensor, resolution: Tensor) -> Tensor:
        """`features[N, C, D, H, W]`, with a bias on each channel that is learnt from `resolution[N, 2]`."""
        return features + self.bias_for(resolution, features.dtype)

    def bias_for(self, resolution: Tensor, dtype: torch.dtype) -> Tensor:
        """`[N, C, 1, 1, 1]`."""
        return (resolution @ self.weight).to(dtype)[:, :, None, None, None]


class ProposalHead(nn.Module):
    """For each cell: a logit, the offset to the nodule's centre in cells, and its log size in pairs of cells."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        self.stride = PROPOSAL_STRIDE
        self.unit_size_voxels = 2 * PROPOSAL_STRIDE
        self.lowest_log_size = -2
        self.highest_log_size = 3
        self.resolution = ResolutionBias(width, config)
        self.hidden = Pointwise(width, width)
        self.output = Pointwise(width, _PROPOSAL_CHANNELS)
        with torch.no_grad():
            bias = self.output.get_parameter("bias")
            bias.zero_()
            bias[0] = _INITIAL_LOGIT

    def forward(self, features: Tensor, resolution: Tensor) -> Tensor:
        """The proposal map `[N, 7, D, H, W]` in float32, from `features[N, C, D, H, W]` and `resolution[N, 2]`."""
        hidden = self.hidden(features)
        bias = self.resolution.bias_for(resolution, hidden.dtype)
        hidden = hidden + bias if hidden.requires_grad else hidden.add_(bias)  # A tile's map is slow to copy.
        return to_float32(self.output(torch.relu_(hidden)))

    @float_function
    def decode(self, cells: Tensor, codes: Tensor) -> Tensor:
        """Boxes `[K, 6]` in voxels, from cell indices `[K, 3]` and the six channels after the logit."""
        codes = to_float32(codes)
        offsets = codes[:, :3]
        log_sizes = codes[:, 3:].clamp(self.lowest_log_size, self.highest_log_size)
        return box_around((cells + 0.5 + offsets) * self.stride, log_sizes.exp() * self.unit_size_voxels)

    @float_function
    def encode(self, cells: Tensor, boxes: Tensor) -> Tensor:
        """The codes `[K, 6]` that cells `[K, 3]` should give for boxes `[K, 6]` in voxels. `decode` undoes it."""
        offsets = centres_of(boxes) / self.stride - 0.5 - cells
        log_sizes = (sizes_of(boxes) / self.unit_size_voxels).log()
        return torch.cat([offsets, log_sizes], 1)


def objectness_logits(proposal_map: Tensor) -> Tensor:
    """The logits `[N, D, H, W]` of a proposal map `[N, 7, D, H, W]`."""
    return proposal_map[:, 0]


def box_deltas(proposal_map: Tensor) -> Tensor:
    """The boxes' codes `[N, D, H, W, 6]` of a proposal map `[N, 7, D, H, W]`."""
    return proposal_map[:, 1:].permute(0, 2, 3, 4, 1)


class RoIHead(nn.Module):
    """Scores a candidate from the early map alone, so that its errors differ from the proposal head's."""

    def __init__(self, early_width: int, config: ModelConfig) -> None:
        super().__init__()
        fine, middle, coarse = config.roi_widths
        self.stride = EARLY_STRIDE
        self.least_side_voxels = config.roi_size * EARLY_STRIDE
        self.context_scale = ROI_CONTEXT_SCALE
        self.pool = ROIAlign3D(config.roi_size, spatial_scale=1 / EARLY_STRIDE, sampling_ratio=1)
        self.trunk = BlockSequence(
            head_block(early_width, fine, config),
            *(head_block(fine, fine, config) for _ in range(config.roi_depths[0])),
            head_block(fine, middle, config, stride=2),
            *(head_block(middle, middle, config) for _ in range(config.roi_depths[1])),
            head_block(middle, coarse, config, stride=2),
            HeadBlock(Pointwise(coarse, 2 * middle), config),
        )
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(2 * middle * (config.roi_size // _TRUNK_STRIDE) ** 3, 1)
        self.resolution = ResolutionBias(early_width, config)

    def forward(self, early: Tensor, rois: Tensor, resolution: Tensor) -> Tensor:
        """A nodule logit `[K]`, for `rois[K, 7]` tight on the candidates, in voxels, and `resolution[K, 2]`."""
        features = self.features(early, rois, resolution).permute(0, 2, 3, 4, 1).flatten(1)
        return to_float32(self.output(self.dropout(features)))[:, 0]

    def features(self, early: Tensor, rois: Tensor, resolution: Tensor) -> Tensor:
        """The last feature map `[K, C, d, h, w]`, which the logit is read from."""
        boxes = roi_boxes(rois)
        # Whole cells around an ordinary nodule are pooled without blurring.
        centres = (centres_of(boxes) / self.stride).round() * self.stride
        sides = (sizes_of(boxes).amax(1, keepdim=True) * self.context_scale).clamp(min=self.least_side_voxels)
        pooled = self.pool(early, as_rois(roi_images(rois), box_around(centres, sides)))
        return self.trunk(self.resolution(pooled, resolution))


class MaskHeadOutput(NamedTuple):
    """What the mask head gives for each RoI, on a grid of M cells a side that spans it."""

    logits: Tensor  # [K, M, M, M]
    features: Tensor  # [K, mask_width, M, M, M], which the logits are read from


class MaskHead(nn.Module):
    """Upsamples a box's early features, joins them with the image, and draws the mask inside the box only."""

    def __init__(self, early_width: int, config: ModelConfig) -> None:
        super().__init__()
        width = config.mask_width
        self.pool_features = ROIAlign3D(config.mask_size // 2, spatial_scale=1 / EARLY_STRIDE, sampling_ratio=1)
        self.pool_image = ROIAlign3D(config.mask_size, spatial_scale=1.0, sampling_ratio=1)
        self.coarse = BlockSequence(
            head_block(early_width, 2 * width, config),
            head_block(2 * width, 2 * width, config),
            head_block(2 * width, 2 * width, config),
            HeadBlock(nn.ConvTranspose3d(2 * width, width, kernel_size=2, stride=2), config),
        )
        self.image = nn.Conv3d(1, width, kernel_size=3, padding=1)
        self.fine = BlockSequence(head_block(width, width, config))
        self.output = Pointwise(width, 1)
        self.resolution = ResolutionBias(early_width, config)
        self.fine_resolution = ResolutionBias(width, config)

    def forward(self, early: Tensor, image: Tensor, rois: Tensor, resolution: Tensor) -> MaskHeadOutput:
        """Masks over `rois[K, 7]`, in voxels, from `image[N, 1, D, H, W]`, its early map and `resolution[K, 2]`."""
        upsampled = self.coarse(self.resolution(self.pool_features(early, rois), resolution))
        detail = self.image(self.pool_image(image, rois))
        features = self.fine(self.fine_resolution(upsampled + detail, resolution))
        return MaskHeadOutput(to_float32(self.output(features))[:, 0], features)
