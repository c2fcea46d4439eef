"""Activation recomputation: trading time in the backward pass for memory."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nodulenet.ops.torch_private import not_compiled


class _FrozenStatistics:
    """Gives each replay scratch copies of the buffers, so that BatchNorm counts a batch once."""

    def __init__(self, segment: nn.Module) -> None:
        self.segment = segment

    def __enter__(self) -> None:
        self.buffers = [
            (module, name, buffer)
            for module in self.segment.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        for module, name, buffer in self.buffers:
            setattr(module, name, buffer.clone())

    def __exit__(self, *exception: object) -> None:
        for module, name, buffer in self.buffers:
            setattr(module, name, buffer)


@not_compiled  # The compiler cannot follow the context.
def _recomputed(segment: nn.Module, x: Tensor) -> Tensor:
    return checkpoint(segment, x, use_reentrant=False, context_fn=lambda: (nullcontext(), _FrozenStatistics(segment)))


class BlockSequence(nn.Module):
    """Blocks in a row. With `segment` s > 0, only every s-th block's input is kept for the backward pass."""

    def __init__(self, *blocks: nn.Module, segment: int = 0) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.segment = segment

    def forward(self, x: Tensor) -> Tensor:
        """Passes `x[N, C, D, H, W]` through each block in turn."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self.segment > 0 and torch.is_grad_enabled():
                return self._forward_in_segments(x)
        for block in self.blocks:
            x = block(x)
        return x

    @torch.jit.unused
    def _forward_in_segments(self, x: Tensor) -> Tensor:
        blocks = list(self.blocks)
        for first in range(0, len(blocks), self.segment):
            x = _recomputed(nn.Sequential(*blocks[first : first + self.segment]), x)
        return x


def set_recompute_segment(module: nn.Module, segment: int) -> None:
    """Sets `segment`, in blocks, of every `BlockSequence` within `module`; 0 turns recomputation off."""
    for child in module.modules():
        if isinstance(child, BlockSequence):
            child.segment = segment
