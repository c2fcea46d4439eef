"""The three heads: screening, false-positive reduction and masks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import ModelConfig
from nodulenet.model.backbone import EARLY_STRIDE, SCREENING_STRIDE
from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.model.norms import ChannelNorm
from nodulenet.model.recompute import BlockSequence
from nodulenet.ops import ROIAlign3D, float_function, to_float32


class Pointwise(nn.Conv3d):
    """A 1x1x1 convolution as a matrix product. On one thread, torch's own is slow and leaves channels-last."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__(in_width, width, 1)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.permute(0, 2, 3, 4, 1), self.weight.flatten(1), self.bias).permute(0, 4, 1, 2, 3)


class HeadBlock(nn.Module):
    def __init__(self, conv: nn.Conv3d | nn.ConvTranspose3d, config: ModelConfig) -> None:
        super().__init__()
        self.conv = conv
        self.norm = ChannelNorm(conv.out_channels, config.layer_norm)
        self.shortcut = conv.stride[0] == 1 and conv.in_channels == conv.out_channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x))
        return y + x if self.shortcut else y


def head_block(in_width: int, width: int, config: ModelConfig, stride: int = 1) -> HeadBlock:
    return HeadBlock(nn.Conv3d(in_width, width, 3, stride, padding=1), config)


def grain_of(zoom: Tensor, slice_voxels: Tensor) -> Tensor:
    """`[N, 2]`: how far images are zoomed out, and how many of their voxels a slice is thick. Zero is fine grain."""
    return torch.stack([zoom, slice_voxels.clamp(min=1)], 1).log()


class GrainBias(nn.Module):
    """Tells a head an image's grain: from afar the aorta looks like a nodule, and thick slices swell what is small."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        if config.knows_grain:
            self.weight = nn.Parameter(torch.zeros(2, width))
        else:
            self.register_buffer("weight", torch.zeros(2, width), persistent=False)

    def forward(self, features: Tensor, grain: Tensor) -> Tensor:
        return features + (grain @ self.weight).to(features.dtype)[:, :, None, None, None]


class ScreeningHead(nn.Module):
    """For each cell: a logit, the offset to the nodule's centre in cells, and its log size in pairs of cells."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        self.stride = SCREENING_STRIDE
        self.grain = GrainBias(width, config)
        self.hidden = Pointwise(width, width)
        self.output = Pointwise(width, 7)
        with torch.no_grad():  # Nodules are rare: starting there spares the first steps a huge loss.
            self.output.get_parameter("bias").zero_()[0] = -5

    def forward(self, features: Tensor, grain: Tensor) -> Tensor:
        return to_float32(self.output(torch.relu_(self.grain(self.hidden(features), grain))))

    @float_function
    def decode(self, cells: Tensor, codes: Tensor) -> Tensor:
        """Boxes, from cell indices `[K, 3]` and the six channels after the logit."""
        codes = to_float32(codes)
        return box_around((cells + 0.5 + codes[:, :3]) * self.stride, codes[:, 3:].clamp(-2, 3).exp() * 2 * self.stride)

    @float_function
    def encode(self, cells: Tensor, boxes: Tensor) -> Tensor:
        offsets = centres_of(boxes) / self.stride - 0.5 - cells
        return torch.cat([offsets, (sizes_of(boxes) / (2 * self.stride)).log()], 1)


class RoIHead(nn.Module):
    """Judges a candidate from the early map alone, so that its errors differ from screening's."""

    def __init__(self, early_width: int, config: ModelConfig) -> None:
        super().__init__()
        fine, middle, coarse = config.roi_widths
        self.stride = EARLY_STRIDE
        self.side = config.roi_size * EARLY_STRIDE
        self.pool = ROIAlign3D(config.roi_size, 1 / EARLY_STRIDE, 1)
        self.trunk = BlockSequence(
            head_block(early_width, fine, config),
            head_block(fine, fine, config),
            head_block(fine, middle, config, stride=2),
            head_block(middle, middle, config),
            head_block(middle, coarse, config, stride=2),
            HeadBlock(Pointwise(coarse, 2 * middle), config),
        )
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(2 * middle * (config.roi_size // 4) ** 3, 1)
        self.grain = GrainBias(early_width, config)

    def forward(self, early: Tensor, rois: Tensor, grain: Tensor) -> Tensor:
        """A nodule logit `[K]`, for RoIs tight on the candidates. `grain` has a row for each RoI."""
        # Whole cells around an ordinary nodule are pooled without blurring.
        centres = (centres_of(rois[:, 1:]) / self.stride).round() * self.stride
        sides = (sizes_of(rois[:, 1:]).amax(1, keepdim=True) * 1.4).clamp(min=self.side)
        pooled = self.pool(early, torch.cat([rois[:, :1], box_around(centres, sides)], 1))
        features = self.trunk(self.grain(pooled, grain)).permute(0, 2, 3, 4, 1).flatten(1)
        return to_float32(self.output(self.dropout(features)))[:, 0]


class MaskHead(nn.Module):
    """Upsamples a box's early features, joins them with the image, and draws the mask inside the box only."""

    def __init__(self, early_width: int, config: ModelConfig) -> None:
        super().__init__()
        width = config.mask_width
        self.pool_features = ROIAlign3D(config.mask_size // 2, 1 / EARLY_STRIDE, 1)
        self.pool_image = ROIAlign3D(config.mask_size, 1.0, 1)
        self.coarse = BlockSequence(
            head_block(early_width, 2 * width, config),
            head_block(2 * width, 2 * width, config),
            head_block(2 * width, 2 * width, config),
            HeadBlock(nn.ConvTranspose3d(2 * width, width, 2, stride=2), config),
        )
        self.image = nn.Conv3d(1, width, 3, padding=1)
        self.fine = BlockSequence(head_block(width, width, config))
        self.output = Pointwise(width, 1)
        self.grain = GrainBias(early_width, config)
        self.fine_grain = GrainBias(width, config)

    def forward(self, early: Tensor, image: Tensor, rois: Tensor, grain: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[K, M, M, M]` over the RoIs, and the features that they are read from."""
        upsampled = self.coarse(self.grain(self.pool_features(early, rois), grain))
        features = self.fine(self.fine_grain(upsampled + self.image(self.pool_image(image, rois)), grain))
        return to_float32(self.output(features))[:, 0], features
