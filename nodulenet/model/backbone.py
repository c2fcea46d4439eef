"""The residual 3D U-Net. Its norms are BatchNorm, which does not depend on a volume's extent at inference."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from nodulenet.model.recompute import BlockSequence
from nodulenet.ops.convolution import WinogradConv3d, suits_winograd

EARLY_STRIDE = 2
SCREENING_STRIDE = 4
Network = TypeVar("Network", bound=nn.Module)


class Backbone(nn.Module):
    """Maps an image to an early map at stride 2, and a screening map at stride 4."""

    early_width: int
    screening_width: int
    alignment: int  # An input's sides, and the shift between two tiles, are multiples of this.
    halo: int  # Screening's peaks are exact this many voxels from a tile's border.
    early_reach: int  # A cell of the early map sees this many voxels beyond its own.

    def early(self, image: Tensor) -> Tensor:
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
        y = self.norm(self.conv(x))
        return self.activation(y + x if self.shortcut else y)

    @torch.no_grad()
    def fold(self) -> None:
        """Moves the norm and the shortcut into the convolution, for inference."""
        if not isinstance(self.norm, nn.BatchNorm3d):
            return
        conv = fuse_conv_bn_eval(self.conv, self.norm, isinstance(self.conv, nn.ConvTranspose3d))  # type: ignore[type-var]
        if self.shortcut:
            conv.get_parameter("weight")[:, :, 1, 1, 1].diagonal().add_(1)
        self.conv = conv
        self.norm = nn.Identity()
        self.shortcut = False
        if suits_winograd(conv):
            self.conv = WinogradConv3d(conv, relu=True)
            self.activation = nn.Identity()


def use_channels_last(network: nn.Module) -> None:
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
    return [Block(nn.Conv3d(width, width, 3, padding=1, bias=False)) for _ in range(count)]


class UpStage(nn.Module):
    def __init__(self, coarse_width: int, width: int, depth: int) -> None:
        super().__init__()
        self.up = BlockSequence(Block(nn.ConvTranspose3d(coarse_width, width, 2, stride=2, bias=False)))
        self.refine = BlockSequence(*_residual_blocks(width, depth))

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.refine(self.up(coarse) + skip)


class UNet(Backbone):
    """Strided kernels are even, so each cell is centred on the voxels that it stands for, as ROIAlign assumes."""

    def __init__(self, widths: tuple[int, ...], depths: tuple[int, ...], decoder_depth: int) -> None:
        super().__init__()
        first = Block(nn.Conv3d(1, widths[0], 4, stride=2, padding=1, bias=False))
        self.stem = BlockSequence(first, *_residual_blocks(widths[0], depths[0]))
        self.encoder = nn.ModuleList(
            BlockSequence(Block(nn.Conv3d(finer, width, 2, stride=2, bias=False)), *_residual_blocks(width, depth))
            for finer, width, depth in zip(widths, widths[1:], depths[1:])
        )
        levels = range(1, len(widths) - 1)
        self.decoder = nn.ModuleList(UpStage(widths[i + 1], widths[i], decoder_depth) for i in reversed(levels))
        self.early_width, self.screening_width = widths[:2]
        self.early_reach = 1 + EARLY_STRIDE * depths[0]
        self.alignment = 2 ** len(widths)

        reach = SCREENING_STRIDE  # A peak is compared with its neighbours.
        for stride in (2 ** (level + 1) for level in levels):
            reach += decoder_depth * stride
            reach += -reach % (2 * stride)
        reach += 1 + sum(depth * 2 ** (level + 1) for level, depth in enumerate(depths))
        self.halo = reach + -reach % self.alignment

    def early(self, image: Tensor) -> Tensor:
        return self.stem(image)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        early = x = self.stem(image)
        skips: list[Tensor] = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        for level, stage in enumerate(self.decoder):
            x = stage(x, skips[len(skips) - 2 - level])
        return early, x
