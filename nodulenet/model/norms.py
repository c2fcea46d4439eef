"""LayerNorm over channels with a ReLU, from the implementation that the config names."""

from importlib import import_module

import torch
from torch import Tensor, nn

from nodulenet.core.errors import UsageError
from nodulenet.ops import FusedLayerNorm


def _apex_layer_norm(width: int) -> nn.Module:
    try:
        return import_module("apex.normalization").FusedLayerNorm(width)
    except Exception as error:  # PyPI's `apex` fails in many ways, and NVIDIA's without its CUDA extension.
        raise UsageError(
            f"model.layer_norm=apex needs NVIDIA's apex, which did not load ({type(error).__name__}: {error}). "
            "Build it with its CUDA extensions from https://github.com/NVIDIA/apex. The `apex` on PyPI is an "
            "unrelated package: uninstall that. Or set model.layer_norm=fused, which gives the same results."
        ) from error


class ChannelNorm(nn.Module):
    """In the channels-last format each voxel's channels are a row already, so nothing is copied."""

    def __init__(self, width: int, implementation: str) -> None:
        super().__init__()
        self.fused = implementation == "fused"
        if self.fused:
            self.norm: nn.Module = FusedLayerNorm(width, activation="relu")
        elif implementation == "apex":
            self.norm = _apex_layer_norm(width)
        else:
            self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        """Normalises and rectifies the channels of each voxel of `[N, C, D, H, W]`."""
        rows = self.norm(x.permute(0, 2, 3, 4, 1))
        if not self.fused:
            rows = torch.relu(rows)
        return rows.permute(0, 4, 1, 2, 3)
