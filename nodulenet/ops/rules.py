"""The shape (fake tensor) and autograd rules of the compiled operators."""

from typing import Any

import torch
from torch import Tensor

_OPS = torch.ops.nodulenet


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _volume(like: Tensor, shape: tuple[int, ...], channels_last: bool) -> Tensor:
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _pooled_shape(input: Tensor, rois: Tensor, spatial_scale: float, d: int, h: int, w: int, *_: Any) -> Tensor:
    return _volume(input, (rois.shape[0], input.shape[1], d, h, w), input.shape[1] > 1 and input.stride(1) == 1)


def _spread_shape(grad: Tensor, rois: Tensor, spatial_scale: float, *sizes: Any) -> Tensor:
    return _volume(grad, sizes[3:8], channels_last=True)


def _keep_for_spreading(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, rois, scale, d, h, w, ratio, aligned = inputs
    ctx.save_for_backward(rois)
    ctx.arguments = (scale, d, h, w, *input.shape, ratio, aligned)


def _spread(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _OPS.roi_align_3d_backward(grad, *ctx.saved_tensors, *ctx.arguments, deterministic), *[None] * 7


def _keep_for_pooling(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.arguments = (*inputs[2:6], *inputs[11:13])


def _pool(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """ROIAlign is linear, so the gradient of its backward pass is its forward pass."""
    return _OPS.roi_align_3d_forward(grad, *ctx.saved_tensors, *ctx.arguments), *[None] * 13


def _normalised_shapes(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: int, training: bool
) -> tuple[Tensor, ...]:
    rows = input.numel() // input.shape[-1] if training else 0
    return input.new_empty(input.shape), *(input.new_empty(rows, dtype=_wide(input)) for _ in range(2))


def _gradient_shapes(grad: Tensor, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    for_input, for_parameters = arguments[-2:]
    width = input.shape[-1] if for_parameters else 0
    parameters = (input.new_empty(width, dtype=_wide(input)) for _ in range(2))
    return input.new_empty(input.shape if for_input else (0,)), *parameters


def _keep_statistics(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.eps, ctx.activation, ctx.training = inputs[3:]
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _norm_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    return (None,) * 6 if grad is None else _gradients_from(ctx, grad, ctx.saved_tensors)


def _gradients_from(ctx: Any, grad: Tensor, saved: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    input, weight, bias, offset, rstd = saved
    if not ctx.training:  # The inference forward kept no statistics, but its gradient must still be right.
        offset, rstd = _OPS.layer_norm_forward(input, weight, bias, ctx.eps, ctx.activation, True)[1:]
    needed = ctx.needs_input_grad[:3]
    grads = _OPS.layer_norm_backward.default(
        grad, input, weight, bias, offset, rstd, ctx.activation, needed[0], any(needed[1:])
    )
    return *(grad if wanted else None for grad, wanted in zip(grads, needed)), None, None, None


class EagerLayerNorm(torch.autograd.Function):
    """The same rule, for when no graph is recorded. The registered one's dispatch costs more than a small kernel."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            result, offset, rstd = _OPS.layer_norm_forward.default(*inputs)
        ctx.eps, ctx.activation, ctx.training = inputs[3:]
        ctx.save_for_backward(*inputs[:3], offset, rstd)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # This may recompute them, which needs autograd.
        if torch.is_grad_enabled():  # so that a second derivative is refused, and not zero
            return _gradients_from(ctx, grads[0], saved)
        with torch._C._AutoDispatchBelowAutograd():
            return _gradients_from(ctx, grads[0], saved)


def _convolved_shape(input: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
    return _volume(input, (input.shape[0], bias.shape[0], *input.shape[2:]), channels_last=True)


def _no_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("the fused LayerNorm has no second derivative; use `use_fallback_ops(module)`")


def register() -> None:
    fake = torch.library.register_fake
    autograd = torch.library.register_autograd
    fake("nodulenet::roi_align_3d_forward", _pooled_shape)
    fake("nodulenet::roi_align_3d_backward", _spread_shape)
    fake("nodulenet::layer_norm_forward", _normalised_shapes)
    fake("nodulenet::layer_norm_into", lambda *_: None)
    fake("nodulenet::layer_norm_backward", _gradient_shapes)
    fake("nodulenet::nms_3d", lambda boxes, _: boxes.new_empty(boxes.shape[0], dtype=torch.bool))
    fake("nodulenet::conv_3x3x3", _convolved_shape)
    fake("nodulenet::sample_grids", lambda _, z, y, x: z.new_empty(*z.shape, y.shape[1], x.shape[1]))
    autograd("nodulenet::roi_align_3d_forward", _spread, setup_context=_keep_for_spreading)
    autograd("nodulenet::roi_align_3d_backward", _pool, setup_context=_keep_for_pooling)
    autograd("nodulenet::layer_norm_forward", _norm_gradients, setup_context=_keep_statistics)
    autograd("nodulenet::layer_norm_backward", _no_second_derivative)
