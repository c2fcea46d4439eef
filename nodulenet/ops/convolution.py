"""A faster 3x3x3 convolution in float32 on a CPU. Everywhere else it is PyTorch's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.ops import library
from nodulenet.ops.torch_private import is_transformed

_CHANNEL_MULTIPLE = 8  # The kernel works on this many channels at once.


def _has_kernel(conv: nn.Conv3d) -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and conv.kernel_size == (3, 3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1, 1)
        and conv.groups == 1
        and conv.padding_mode == "zeros"
        and conv.in_channels % _CHANNEL_MULTIPLE == 0
        and conv.out_channels % _CHANNEL_MULTIPLE == 0
    )


def _is_float32_on_cpu(input: Tensor, weight: Tensor) -> bool:
    return input.is_cpu and input.dtype == torch.float32 and weight.dtype == torch.float32


class PaddedConv3d(nn.Conv3d, library.OpModule):
    """A 3x3x3 `nn.Conv3d` with padding 1, that learns with the compiled kernel once it is channels-last."""

    def __init__(self, in_width: int, width: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__(in_width, width, kernel_size=3, stride=stride, padding=1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        """`[N, C_in, D, H, W]` to `[N, C_out, D / stride, H / stride, W / stride]`."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self._takes_kernel(input):
                bias = input.new_zeros(self.out_channels) if self.bias is None else self.bias
                return torch.ops.nodulenet.conv_3x3x3(input, self.weight.permute(2, 3, 4, 1, 0), bias, False)
        return self._conv_forward(input, self.weight, self.bias)

    @torch.jit.unused
    def _takes_kernel(self, input: Tensor) -> bool:
        is_in_graph = torch.jit.is_tracing() or torch.compiler.is_compiling() or isinstance(input, torch.fx.Proxy)
        if is_in_graph or is_transformed() or input.dim() != 5:
            return False
        if not self.weight.is_contiguous(memory_format=torch.channels_last_3d):  # as the kernel's output is
            return False
        is_float32 = _is_float32_on_cpu(input, self.weight) and not torch.is_autocast_enabled("cpu")
        return library.CPU and not self.fallback and is_float32 and _has_kernel(self)


def suits_winograd(conv: nn.Module) -> bool:
    """Whether `conv` is a plain 3x3x3 convolution with a bias, that the compiled kernel can run on this CPU."""
    return (type(conv) is nn.Conv3d or type(conv) is PaddedConv3d) and _has_kernel(conv) and conv.bias is not None


class WinogradConv3d(library.OpModule):
    """For inference, also in TorchScript: stands in for a convolution that `suits_winograd`, and a ReLU after it."""

    def __init__(self, conv: nn.Module, relu: bool) -> None:
        super().__init__()
        self.weight = conv.get_parameter("weight")
        self.bias = conv.get_parameter("bias")
        self.relu = relu
        self.fallback = isinstance(conv, library.OpModule) and conv.fallback

    def forward(self, input: Tensor) -> Tensor:
        """`[N, C_in, D, H, W]` to `[N, C_out, D, H, W]`."""
        if library.CPU and not self.fallback:  # noqa: SIM102
            if _is_float32_on_cpu(input, self.weight):
                return torch.ops.nodulenet.conv_3x3x3(input, self.weight.permute(2, 3, 4, 1, 0), self.bias, self.relu)
        output = F.conv3d(input, self.weight, self.bias, padding=1)
        return torch.relu_(output) if self.relu else output
