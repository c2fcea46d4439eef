"""The three heads: screening, false-positive reduction and masks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.config import ModelConfig
from nodulenet.findings import NODULE_TYPES
from nodulenet.model.backbone import EARLY_STRIDE, SCREENING_STRIDE
from nodulenet.model.norms import ChannelNorm
from nodulenet.model.recompute import Chain
from nodulenet.ops import ROIAlign3D, float_function, to_float32


def box_around(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def centres_of(boxes: Tensor) -> Tensor:
    return (boxes[..., :3] + boxes[..., 3:]) / 2


def sizes_of(boxes: Tensor) -> Tensor:
    return boxes[..., 3:] - boxes[..., :3]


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


def _block(in_width: int, width: int, config: ModelConfig, stride: int = 1) -> HeadBlock:
    return HeadBlock(nn.Conv3d(in_width, width, 3, stride, padding=1), config)


class ScreeningHead(nn.Module):
    """For each cell: a logit, the offset to the nodule's centre in cells, and its log size in pairs of cells."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stride = SCREENING_STRIDE
        self.hidden = Pointwise(width, width)
        self.output = Pointwise(width, 7)
        with torch.no_grad():  # Nodules are rare: starting there spares the first steps a huge loss.
            self.output.get_parameter("bias").zero_()[0] = -5

    def forward(self, features: Tensor) -> Tensor:
        return to_float32(self.output(torch.relu(self.hidden(features))))

    @float_function
    def decode(self, cells: Tensor, codes: Tensor) -> Tensor:
        """Boxes, from cell indices `[K, 3]` and the six channels after the logit."""
        codes = to_float32(codes)
        return box_around((cells + 0.5 + codes[:, :3]) * self.stride, codes[:, 3:].clamp(-2, 3).exp() * 2 * self.stride)

    @float_function
    def encode(self, cells: Tensor, boxes: Tensor) -> Tensor:
        offsets = centres_of(boxes) / self.stride - 0.5 - cells
        return torch.cat([offsets, (sizes_of(boxes) / (2 * self.stride)).log()], 1)


class TypeClassifier(nn.Module):
    """Reads the type from a nodule's size, and from how much of its core and of its whole is above each density.

    Sub-solid nodules are too few to learn features from, so one linear layer is all that is learnt.
    """

    levels: Tensor
    regions: Tensor

    def __init__(self, window_hu: tuple[float, float]) -> None:
        super().__init__()
        middle, half = sum(window_hu) / 2, (window_hu[1] - window_hu[0]) / 2
        self.pool = ROIAlign3D(8, 1.0, 1)
        self.softness = 60 / half
        self.register_buffer("levels", (torch.linspace(-750, 0, 6) - middle) / half)
        reach = torch.linspace(-7 / 8, 7 / 8, 8)
        regions = (torch.cartesian_prod(reach, reach, reach).norm(dim=1) < torch.tensor([[0.5], [0.9]])).float()
        self.register_buffer("regions", regions / regions.sum(1, keepdim=True))
        self.output = nn.Linear(len(self.regions) * len(self.levels) + 1, len(NODULE_TYPES))

    @float_function
    def forward(self, image: Tensor, rois: Tensor) -> Tensor:
        denser = torch.sigmoid((self.pool(image, rois).flatten(1)[:, :, None] - self.levels) / self.softness)
        shares = (self.regions @ denser).flatten(1)
        size = (sizes_of(rois[:, 1:]).clamp(min=1) / 8).log().mean(1, keepdim=True)
        # Spread over a few units, like any layer's input, or the weights would take the whole run to grow.
        return to_float32(self.output(torch.cat([4 * shares - 2, 3 * size], 1)))


class RoIHead(nn.Module):
    """Judges a candidate from the early map alone, so that its errors differ from screening's."""

    def __init__(self, early_width: int, config: ModelConfig) -> None:
        super().__init__()
        fine, middle, coarse = config.roi_widths
        self.stride = EARLY_STRIDE
        self.side = config.roi_size * EARLY_STRIDE
        self.pool = ROIAlign3D(config.roi_size, 1 / EARLY_STRIDE, 1)
        self.trunk = Chain(
            _block(early_width, fine, config),
            _block(fine, fine, config),
            _block(fine, middle, config, stride=2),
            _block(middle, middle, config),
            _block(middle, coarse, config, stride=2),
            HeadBlock(Pointwise(coarse, 2 * middle), config),
        )
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(2 * middle * (config.roi_size // 4) ** 3, 1)
        self.types = TypeClassifier(config.window_hu)

    def forward(self, early: Tensor, image: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        """A nodule logit `[K]` and type logits `[K, 3]`, for RoIs tight on the candidates."""
        # Whole cells around an ordinary nodule are pooled without blurring.
        centres = (centres_of(rois[:, 1:]) / self.stride).round() * self.stride
        sides = (sizes_of(rois[:, 1:]).amax(1, keepdim=True) * 1.4).clamp(min=self.side)
        pooled = self.pool(early, torch.cat([rois[:, :1], box_around(centres, sides)], 1))
        features = self.trunk(pooled).permute(0, 2, 3, 4, 1).flatten(1)
        return to_float32(self.output(self.dropout(features)))[:, 0], self.types(image, rois)


def with_margin(boxes: Tensor) -> Tensor:
    """The box that a mask is drawn in: wide enough for screening's errors of place and size."""
    return box_around(centres_of(boxes), sizes_of(boxes) * 1.25 + 3)


class MaskHead(nn.Module):
    """Upsamples a box's early features, joins them with the image, and draws the mask inside the box only."""

    def __init__(self, early_width: int, config: ModelConfig) -> None:
        super().__init__()
        width = config.mask_width
        self.pool_features = ROIAlign3D(config.mask_size // 2, 1 / EARLY_STRIDE, 1)
        self.pool_image = ROIAlign3D(config.mask_size, 1.0, 1)
        self.coarse = Chain(
            _block(early_width, 2 * width, config),
            _block(2 * width, 2 * width, config),
            _block(2 * width, 2 * width, config),
            HeadBlock(nn.ConvTranspose3d(2 * width, width, 2, stride=2), config),
        )
        self.image = nn.Conv3d(1, width, 3, padding=1)
        self.fine = Chain(_block(width, width, config))
        self.output = Pointwise(width, 1)

    def forward(self, early: Tensor, image: Tensor, rois: Tensor) -> Tensor:
        """Logits `[K, M, M, M]` over the RoIs."""
        joined = self.coarse(self.pool_features(early, rois)) + self.image(self.pool_image(image, rois))
        return to_float32(self.output(self.fine(joined)))[:, 0]
