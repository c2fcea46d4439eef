"""The residual 3D U-Net. Its norms are BatchNorm, which does not depend on a volume's extent at inference."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from nodulenet.model.recompute import BlockSequence
from nodulenet.ops.convolution import PaddedConv3d, WinogradConv3d, suits_winograd

EARLY_STRIDE = 2
PROPOSAL_STRIDE = 4
_STEM_REACH_VOXELS = 1  # The first kernel overhangs its cell by this much.
Network = TypeVar("Network", bound=nn.Module)


def round_up(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `value`."""
    return value + -value % multiple


class BackboneMaps(NamedTuple):
    """What a backbone makes of images `[N, 1, D, H, W]`."""

    early: Tensor  # [N, early_width, D / 2, H / 2, W / 2]
    features: Tensor  # [N, screening_width, D / 4, H / 4, W / 4]


class Backbone(nn.Module):
    """Maps an image to an early map at stride 2, and a proposal map at stride 4."""

    early_width: int
    screening_width: int
    alignment: int  # An input's sides, and the shift between two tiles, are multiples of this.
    halo: int  # The proposal head's peaks are exact this many voxels from a tile's border.
    early_reach: int  # A cell of the early map sees this many voxels beyond its own.

    def early(self, image: Tensor) -> Tensor:
        """The early map `[N, early_width, D / 2, H / 2, W / 2]` alone, from `image[N, 1, D, H, W]`."""
        raise NotImplementedError


class Block(nn.Module):
    """Convolution, norm and ReLU, with a shortcut where the shape allows one."""

    def __init__(self, conv: nn.Conv3d | nn.ConvTranspose3d) -> None:
        super().__init__()
        self.conv: nn.Module = conv
        self.norm: nn.Module = nn.BatchNorm3d(conv.out_channels)
        self.activation: nn.Module = nn.ReLU(inplace=True)
        self.shortcut = conv.stride[0] == 1 and conv.in_channels == conv.out_channels

    def forward(self, x: Tensor) -> Tensor:
        """`[N, C, D, H, W]` to the convolution's width and stride."""
        y = self.norm(self.conv(x))
        return self.activation(y + x if self.shortcut else y)

    @torch.no_grad()
    def fold(self) -> None:
        """Moves the norm and the shortcut into the convolution, for inference."""
        if not isinstance(self.norm, nn.BatchNorm3d):
            return
        is_transposed = isinstance(self.conv, nn.ConvTranspose3d)
        conv = fuse_conv_bn_eval(self.conv, self.norm, is_transposed)  # type: ignore[type-var]
        if self.shortcut:
            central_taps = conv.get_parameter("weight")[:, :, 1, 1, 1]
            central_taps.diagonal().add_(1)
        self.conv = conv
        self.norm = nn.Identity()
        self.shortcut = False
        if suits_winograd(conv):
            self.conv = WinogradConv3d(conv, relu=True)
            self.activation = nn.Identity()


def use_channels_last(network: nn.Module) -> None:
    """Stores the weights of 3D convolutions channels-last, in place, which makes their outputs so too."""
    for parameter in network.parameters():
        if parameter.dim() == 5:
            parameter.data = parameter.data.to(memory_format=torch.channels_last_3d)


def fold_norms(network: Network) -> Network:
    """Makes a network inference-only, with its blocks' norms inside their convolutions, and faster convolutions."""
    for module in list(network.eval().modules()):
        if isinstance(module, Block):
            module.fold()
        for name, child in module.named_children():
            if suits_winograd(child):
                setattr(module, name, WinogradConv3d(child, relu=False))
    use_channels_last(network)
    return network.requires_grad_(False)


def _residual_blocks(width: int, count: int) -> list[Block]:
    return [Block(PaddedConv3d(width, width, bias=False)) for _ in range(count)]


class UpStage(nn.Module):
    """One step of the decoder: doubles the resolution, adds the encoder's map, and refines the sum."""

    def __init__(self, coarse_width: int, width: int, depth: int) -> None:
        super().__init__()
        self.up = BlockSequence(Block(nn.ConvTranspose3d(coarse_width, width, kernel_size=2, stride=2, bias=False)))
        self.refine = BlockSequence(*_residual_blocks(width, depth))

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        """`coarse[N, coarse_width, D, H, W]` and `skip[N, width, 2D, 2H, 2W]` to the shape of `skip`."""
        return self.refine(self.up(coarse) + skip)


def _stride_at(level: int) -> int:
    """Voxels a side of a cell, where level 0 is the stem."""
    return EARLY_STRIDE * 2**level


def _proposal_reach(depths: tuple[int, ...], decoder_depth: int) -> int:
    """How many voxels beyond its own a peak of the proposal map depends on."""
    reach = PROPOSAL_STRIDE  # A peak is compared with its neighbours.
    for level in range(1, len(depths) - 1):
        reach += decoder_depth * _stride_at(level)
        reach = round_up(reach, _stride_at(level + 1))  # Upsampling reads whole coarser cells.
    for level, depth in enumerate(depths):
        reach += depth * _stride_at(level)
    return reach + _STEM_REACH_VOXELS


class UNet(Backbone):
    """Strided kernels are even, so each cell is centred on the voxels that it stands for, as ROIAlign assumes."""

    def __init__(self, widths: tuple[int, ...], depths: tuple[int, ...], decoder_depth: int) -> None:
        super().__init__()
        first = Block(nn.Conv3d(1, widths[0], kernel_size=4, stride=2, padding=1, bias=False))
        self.stem = BlockSequence(first, *_residual_blocks(widths[0], depths[0]))
        self.encoder = nn.ModuleList(
            BlockSequence(
                Block(nn.Conv3d(finer, width, kernel_size=2, stride=2, bias=False)), *_residual_blocks(width, depth)
            )
            for finer, width, depth in zip(widths, widths[1:], depths[1:])
        )
        levels = range(1, len(widths) - 1)
        self.decoder = nn.ModuleList(UpStage(widths[i + 1], widths[i], decoder_depth) for i in reversed(levels))
        self.early_width = widths[0]
        self.screening_width = widths[1]
        self.early_reach = _STEM_REACH_VOXELS + EARLY_STRIDE * depths[0]
        self.alignment = _stride_at(len(widths) - 1)
        self.halo = round_up(_proposal_reach(depths, decoder_depth), self.alignment)

    def early(self, image: Tensor) -> Tensor:
        """The stem's map `[N, early_width, D / 2, H / 2, W / 2]`, from `image[N, 1, D, H, W]`."""
        return self.stem(image)

    def forward(self, image: Tensor) -> BackboneMaps:
        """Both maps of `image[N, 1, D, H, W]`."""
        early = self.stem(image)
        x = early
        skips: list[Tensor] = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        skips.pop()  # The coarsest map is the decoder's input.
        for stage in self.decoder:
            x = stage(x, skips.pop())
        return BackboneMaps(early, x)
