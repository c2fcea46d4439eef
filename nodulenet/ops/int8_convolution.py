"""A convolution of bytes, for inference on a CPU. It is faster than floats only with AVX-512 VNNI."""

import torch
from torch import Tensor, nn

LARGEST_BYTE = 255
CHANNEL_MULTIPLE = 16  # of the output
_LARGEST_WEIGHT = 127
_GROUP = 4  # bytes that the kernel multiplies at once


class Int8Conv3d(nn.Module):
    """A cubic convolution, an optional shortcut and a ReLU, on channels-last `uint8`.

    A channel's byte `b` stands for `unit * (b - zero)`. The output's zero is 0, and it saturates at 255.
    The padding is `(side - stride) / 2`, so each side is divided by the stride.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor
    shortcut: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor, stride: int, in_units: Tensor, units: Tensor, shortcut: bool, zero: int = 0
    ) -> None:
        """From a float `weight[C_out, C_in, S, S, S]` and `bias[C_out]`, with `in_units[C_in]` and `units[C_out]`."""
        super().__init__()
        self.stride = stride
        self.zero = zero
        taps = (weight * in_units[:, None, None, None]).permute(2, 3, 4, 1, 0).flatten(2, 3)
        weight_units = taps.abs().amax([0, 1, 2]).clamp(min=torch.finfo().tiny) / _LARGEST_WEIGHT
        steps = (taps / weight_units).round()
        self.register_buffer("weight", steps.unflatten(2, [-1, _GROUP]).transpose(3, 4).to(torch.int8).contiguous())
        self.register_buffer("scale", weight_units / units)
        # Folded into the weights, the shortcut would take most of their range.
        self.register_buffer("shortcut", in_units / units if shortcut else None)
        gain = steps.sum([0, 1, 2]) * self.scale + (0 if self.shortcut is None else self.shortcut)
        self.register_buffer("bias", bias / units - zero * gain)

    def forward(self, input: Tensor) -> Tensor:
        """`[N, C_in, D, H, W]` to `[N, C_out, D / stride, H / stride, W / stride]`."""
        return torch.ops.nodulenet.conv_int8(
            input, self.weight, self.scale, self.bias, self.shortcut, self.stride, self.zero
        )
