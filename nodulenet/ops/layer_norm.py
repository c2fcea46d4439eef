"""LayerNorm with a fused activation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.ops import library
from nodulenet.ops.amp import to_float32
from nodulenet.ops.rules import EagerLayerNorm
from nodulenet.ops.torch_private import is_transformed


def activation_code(activation: str | None) -> int:
    """The value of `Activation` in csrc/common/layer_norm.h."""
    if activation is None:
        return 0
    names = ["relu", "silu", "gelu"]
    if activation not in names:
        raise ValueError(f"activation must be None, 'relu', 'silu' or 'gelu', not '{activation}'")
    return names.index(activation) + 1


def _rows(input: Tensor, shape: list[int]) -> Tensor:
    """The input with its normalised dimensions as one."""
    if not torch.jit.is_tracing():
        if not input.is_floating_point():
            raise TypeError(f"input must be floating point, not {input.dtype}")
        if len(shape) == 0 or list(input.shape[-len(shape) :]) != shape:
            raise ValueError(f"normalized_shape {shape} is not the end of the input's shape {list(input.shape)}")
    return input.flatten(-len(shape))


def _flat(parameter: Tensor | None, rows: Tensor, name: str) -> Tensor | None:
    if parameter is None:
        return None
    if not torch.jit.is_tracing() and parameter.numel() != rows.size(-1):
        raise ValueError(f"{name} has {parameter.numel()} elements, but {rows.size(-1)} are normalised together")
    return parameter.flatten()


def _fallback(rows: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: str | None) -> Tensor:
    wide = to_float32(rows)
    result = F.layer_norm(
        wide - wide[..., :1].detach(),  # as the kernels do, for a large mean
        [rows.size(-1)],
        None if weight is None else weight.to(wide.dtype),
        None if bias is None else bias.to(wide.dtype),
        eps,
    )
    if activation is None:
        return result.to(rows.dtype)
    if activation == "relu":
        result = F.relu(result)
    elif activation == "silu":
        result = F.silu(result)
    elif activation == "gelu":
        result = F.gelu(result)
    return result.to(rows.dtype)


def _compiled(rows: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, code: int, keep: bool) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
            return EagerLayerNorm.apply(rows, weight, bias, eps, code, keep)
    result, _offset, _rstd = torch.ops.nodulenet.layer_norm_forward(rows, weight, bias, eps, code, keep)
    return result


def _tracks_gradient(tensors: list[Tensor | None]) -> bool:
    tracked = False
    for tensor in tensors:
        if tensor is not None:
            tracked = tracked or tensor.requires_grad
    # A trace must not depend on the grad mode that it was made in.
    return torch.jit.is_tracing() or (tracked and torch.is_grad_enabled())


def layernorm(
    input: Tensor,
    ln_weight: Tensor | None,
    ln_bias: Tensor | None,
    normalized_shape: int | list[int] | None = None,
    output: Tensor | None = None,
    training: bool | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
) -> Tensor:
    """Normalises the last dimensions of `input`. Statistics are float32 or wider; the result has the input's dtype.

    Args:
        ln_weight: The scale, in the shape `normalized_shape` or flat, or None.
        ln_bias: The bias, likewise.
        normalized_shape: An int or a tuple. The default is the weight's or bias's shape, or else the last dimension.
        output: A buffer to fill and return. It is written directly, or by a copy when gradients are needed.
        training: Whether to keep each row's statistics for the backward pass. With None, the grad mode decides.
        activation: "relu", "silu" or "gelu", which is applied to the result.

    Returns:
        A tensor of the input's shape and dtype.

    Examples:
        >>> layernorm(torch.tensor([1.0, 3.0]), None, None, eps=0.0, activation="relu")
        tensor([0., 1.])
    """
    if isinstance(normalized_shape, int):
        shape = [normalized_shape]
    elif normalized_shape is not None:
        shape = list(normalized_shape)
    elif ln_weight is not None:
        shape = list(ln_weight.shape)
    else:
        shape = list(input.shape[-1:] if ln_bias is None else ln_bias.shape)
    rows = _rows(input, shape)
    code = activation_code(activation)
    weight = _flat(ln_weight, rows, "ln_weight")
    bias = _flat(ln_bias, rows, "ln_bias")
    if output is not None and not torch.jit.is_tracing():  # noqa: SIM102
        if output.shape != input.shape or output.dtype != input.dtype or output.device != input.device:
            raise ValueError("output must have the input's shape, dtype and device")

    tracked = _tracks_gradient([input, weight, bias, output])
    if library.CPU and (input.is_cpu or (library.CUDA and input.is_cuda)) and not is_transformed():
        if output is not None and not tracked and output.is_contiguous():
            torch.ops.nodulenet.layer_norm_into(output.view_as(rows), rows, weight, bias, eps, code)
            if not torch.jit.is_scripting():  # noqa: SIM102
                if not torch.compiler.is_compiling():  # so that autograd notices if it had saved the old values
                    torch.autograd.graph.increment_version(output)
            return output
        if output is not None and tracked:
            rows = rows.clone()  # Backward needs the input, which the buffer may share memory with.
        keep = tracked if training is None else training
        result = _compiled(rows, weight, bias, eps, code, keep)
    else:
        result = _fallback(rows, weight, bias, eps, activation)
    if len(shape) > 1:
        result = result.reshape_as(input)
    return result if output is None else output.copy_(result)


class FusedLayerNorm(library.OpModule):
    """A drop-in for `apex.normalization.FusedLayerNorm`, with the state dict of that and of `nn.LayerNorm`.

    `memory_efficient` is accepted and changes nothing: backward always reads the input, since rebuilding it
    from the output fails wherever a weight is zero or an activation is fused.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        activation_code(activation)  # refuses an unknown one
        if not isinstance(normalized_shape, Sequence):
            normalized_shape = (normalized_shape,)
        self.normalized_shape = tuple(normalized_shape)
        self.eps = float(eps)
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        self.activation = activation
        self.weight = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
        self.bias = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the weight to one and the bias to zero."""
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        """Normalises `[..., *normalized_shape]`, keeping its shape and dtype."""
        shape = list(self.normalized_shape)
        if self.fallback:
            rows = _rows(input, shape)
            weight = _flat(self.weight, rows, "weight")
            bias = _flat(self.bias, rows, "bias")
            return _fallback(rows, weight, bias, self.eps, self.activation).reshape_as(input)
        return layernorm(input, self.weight, self.bias, shape, eps=self.eps, activation=self.activation)

    def extra_repr(self) -> str:
        """The settings, as `print(module)` shows them."""
        fused = f", activation={self.activation!r}" if self.activation else ""
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}{fused}"
