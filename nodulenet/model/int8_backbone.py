"""The U-Net on bytes, for the proposal stage on a CPU.

Each channel's range follows from its BatchNorm, so no data is needed, and a result still does not depend on its tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from nodulenet.core.errors import ModelError, UsageError
from nodulenet.model.backbone import Backbone, BackboneMaps, Block, UNet, UpStage
from nodulenet.model.recompute import BlockSequence
from nodulenet.ops.int8_convolution import CHANNEL_MULTIPLE, LARGEST_BYTE, Int8Conv3d

# A channel's range reaches so far above its mean. Less clips lesions, which are its outliers; more rounds coarsely.
_RANGE_SDS = 12.0
_IMAGE_ZERO = 128
_IMAGE_STEPS = 127  # from 0 to 1


def suits_int8(backbone: Backbone) -> bool:
    """Whether it is the built-in U-Net, with widths that the kernel takes."""
    convolutions = [module for module in backbone.modules() if isinstance(module, nn.Conv3d | nn.ConvTranspose3d)]
    return type(backbone) is UNet and not any(conv.out_channels % CHANNEL_MULTIPLE for conv in convolutions)


def _check_fit(unet: Backbone) -> None:
    if not suits_int8(unet):
        raise UsageError(
            f"int8 needs the built-in U-Net, with widths in multiples of {CHANNEL_MULTIPLE}. Use the precision auto."
        )
    if not all(values.isfinite().all() for values in unet.state_dict().values()):  # Bytes would hide that.
        raise ModelError("The model has weights that are not finite. Use another.")


class _Spread(NamedTuple):
    """How each channel of a map is distributed, as far as BatchNorm tells. Each is `[C]`."""

    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, block: Block, before: "_Spread | None" = None) -> "_Spread":
        own = cls(block.norm.get_parameter("bias").clamp(min=0), block.norm.get_parameter("weight").square())
        return own.plus(before) if before and block.shortcut else own

    def plus(self, other: "_Spread") -> "_Spread":
        return _Spread(self.mean + other.mean, self.variance + other.variance)

    @property
    def units(self) -> Tensor:
        highest = self.mean + _RANGE_SDS * self.variance.sqrt()
        return highest.clamp(min=torch.finfo().eps) / LARGEST_BYTE


def _fused(block: Block) -> tuple[Tensor, Tensor]:
    conv = block.conv
    norm = block.norm
    assert isinstance(conv, nn.Conv3d | nn.ConvTranspose3d) and isinstance(norm, nn.BatchNorm3d)
    assert norm.running_mean is not None and norm.running_var is not None
    statistics = (norm.running_mean, norm.running_var, norm.eps)
    return fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias, conv.transposed)


def _blocks(sequence: nn.Module) -> list[Block]:
    return [module for module in sequence.modules() if isinstance(module, Block)]


def _spreads(sequence: BlockSequence, before: _Spread | None = None) -> list[_Spread]:
    """After each block."""
    spreads = []
    for block in _blocks(sequence):
        before = _Spread.of(block, before)
        spreads.append(before)
    return spreads


def _on_bytes(sequence: BlockSequence, units: list[Tensor], zero: int = 0) -> nn.Sequential:
    """`units` are those of the input, whose zero is `zero`, and of each block's output."""
    layers = nn.Sequential()
    for block, in_units, own_units in zip(_blocks(sequence), units, units[1:]):
        assert isinstance(block.conv, nn.Conv3d)
        layers.append(Int8Conv3d(*_fused(block), block.conv.stride[0], in_units, own_units, block.shortcut, zero))
        zero = 0
    return layers


class _Int8UpStage(nn.Module):
    """The skipped map comes in the units of the sum, `joined`, so that bytes can be added."""

    def __init__(self, stage: UpStage, coarse_units: Tensor, joined: _Spread) -> None:
        super().__init__()
        weight, bias = _fused(*_blocks(stage.up))
        # A coarse cell's eight fine ones are channels at first.
        pointwise = weight.permute(2, 3, 4, 1, 0).flatten(0, 3)[:, :, None, None, None]
        self.up = Int8Conv3d(pointwise, bias.repeat(8), 1, coarse_units, joined.units.repeat(8), shortcut=False)
        units = [spread.units for spread in (joined, *_spreads(stage.refine, joined))]
        self.refine = _on_bytes(stage.refine, units)
        self.units = units[-1]

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        by_corner = self.up(coarse).permute(0, 2, 3, 4, 1).unflatten(4, [2, 2, 2, -1])
        fine = by_corner.permute(0, 7, 1, 4, 2, 5, 3, 6)
        joined = LARGEST_BYTE - skip  # the room that is left, since bytes wrap around
        by_cell = joined.view(fine.shape)
        torch.minimum(by_cell, fine, out=by_cell)
        return self.refine(joined.add_(skip))


class Int8UNet(Backbone):
    """Stands in for a `UNet` whose norms are not folded."""

    @torch.no_grad()
    def __init__(self, unet: Backbone) -> None:
        super().__init__()
        _check_fit(unet)
        assert isinstance(unet, UNet)
        stages = [unet.stem, *(stage for stage in unet.encoder if isinstance(stage, BlockSequence))]
        ups = [stage for stage in unet.decoder if isinstance(stage, UpStage)]
        spreads = [_spreads(stage) for stage in stages]
        for up, level in zip(ups, reversed(spreads[:-1])):
            level[-1] = level[-1].plus(*_spreads(up.up))

        units = torch.full([1], 1 / _IMAGE_STEPS)
        self.stages = nn.ModuleList()
        for stage, level in zip(stages, spreads):
            zero = _IMAGE_ZERO if stage is unet.stem else 0
            self.stages.append(_on_bytes(stage, [units, *(spread.units for spread in level)], zero))
            units = level[-1].units
        self.decoder = nn.ModuleList()
        for up, level in zip(ups, reversed(spreads[:-1])):
            quantised = _Int8UpStage(up, units, level[-1])
            self.decoder.append(quantised)
            units = quantised.units
        self.early_units = spreads[0][-1].units[:, None, None, None]
        self.feature_units = units[:, None, None, None]

    def _stem(self, image: Tensor) -> Tensor:
        rounded = torch.add(torch.tensor(_IMAGE_ZERO + 0.5), image, alpha=_IMAGE_STEPS).to(torch.uint8)
        return self.stages[0](rounded)

    def early(self, image: Tensor) -> Tensor:
        """As the `UNet`'s, of an `image[N, 1, D, H, W]` from -1 to 1."""
        return self._stem(image).float().mul_(self.early_units)

    def forward(self, image: Tensor) -> BackboneMaps:
        """As the `UNet`'s; but the early map stays in bytes, since the proposal stage has no use for it."""
        early = self._stem(image)
        x = early
        skips = []
        for stage in self.stages[1:]:
            x = stage(x)
            skips.append(x)
        skips.pop()
        for stage in self.decoder:
            x = stage(x, skips.pop())
        return BackboneMaps(early, x.float().mul_(self.feature_units))
