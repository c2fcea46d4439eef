"""A faster 3x3x3 convolution for inference in float32 on a CPU. Everywhere else it is PyTorch's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.ops import library

_CHANNEL_MULTIPLE = 8  # The kernel works on this many channels at once.


def suits_winograd(conv: nn.Module) -> bool:
    """Whether `conv` is a plain 3x3x3 convolution that the compiled kernel can run on this CPU."""
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and type(conv) is nn.Conv3d
        and conv.kernel_size == (3, 3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1, 1)
        and conv.groups == 1
        and conv.padding_mode == "zeros"
        and conv.in_channels % _CHANNEL_MULTIPLE == 0
        and conv.out_channels % _CHANNEL_MULTIPLE == 0
        and conv.bias is not None
    )


class WinogradConv3d(library.OpModule):
    """Stands in for a convolution that `suits_winograd`, and for a ReLU after it."""

    def __init__(self, conv: nn.Module, relu: bool) -> None:
        super().__init__()
        self.weight = conv.get_parameter("weight")
        self.bias = conv.get_parameter("bias")
        self.relu = relu

    def forward(self, input: Tensor) -> Tensor:
        """`[N, C_in, D, H, W]` to `[N, C_out, D, H, W]`."""
        if library.CPU and not self.fallback:  # noqa: SIM102
            if input.is_cpu and self._is_float32_inference(input):
                return torch.ops.nodulenet.conv_3x3x3(input, self.weight.permute(2, 3, 4, 1, 0), self.bias, self.relu)
        output = F.conv3d(input, self.weight, self.bias, padding=1)
        return torch.relu_(output) if self.relu else output

    def _is_float32_inference(self, input: Tensor) -> bool:
        needs_gradient = input.requires_grad or self.weight.requires_grad or self.bias.requires_grad
        return input.dtype == torch.float32 and self.weight.dtype == torch.float32 and not needs_gradient
