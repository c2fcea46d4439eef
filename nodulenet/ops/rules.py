"""The shape (fake tensor) and autograd rules of the compiled operators, whose signatures are in csrc/schemas.cpp."""

from typing import Any

import torch
from torch import Tensor

from nodulenet.ops.torch_private import below_autograd

_OPS = torch.ops.nodulenet


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _volume(like: Tensor, shape: tuple[int, ...], channels_last: bool) -> Tensor:
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _only_for_first(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    """What a backward pass returns when no other argument has a gradient."""
    return gradient, *(None for _ in ctx.needs_input_grad[1:])


def _pooled_shape(input: Tensor, rois: Tensor, spatial_scale: float, d: int, h: int, w: int, *_: Any) -> Tensor:
    channels = input.shape[1]
    channels_last = channels > 1 and input.stride(1) == 1
    return _volume(input, (rois.shape[0], channels, d, h, w), channels_last)


def _spread_shape(grad: Tensor, rois: Tensor, spatial_scale: float, d: int, h: int, w: int, *rest: Any) -> Tensor:
    batch, channels, depth, height, width, *_ = rest
    return _volume(grad, (batch, channels, depth, height, width), channels_last=True)


def _keep_for_spreading(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, rois, scale, d, h, w, ratio, aligned = inputs
    ctx.save_for_backward(rois)
    ctx.arguments = (scale, d, h, w, *input.shape, ratio, aligned)


def _spread(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _only_for_first(ctx, _OPS.roi_align_3d_backward(grad, *ctx.saved_tensors, *ctx.arguments, deterministic))


def _keep_for_pooling(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _grad, rois, scale, d, h, w, *_input_shape, ratio, aligned, _deterministic = inputs
    ctx.save_for_backward(rois)
    ctx.arguments = (scale, d, h, w, ratio, aligned)


def _pool(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """ROIAlign is linear, so the gradient of its backward pass is its forward pass."""
    return _only_for_first(ctx, _OPS.roi_align_3d_forward(grad, *ctx.saved_tensors, *ctx.arguments))


def _normalised_shapes(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: int, training: bool
) -> tuple[Tensor, ...]:
    rows = input.numel() // input.shape[-1] if training else 0
    offset = input.new_empty(rows, dtype=_wide(input))
    rstd = input.new_empty(rows, dtype=_wide(input))
    return input.new_empty(input.shape), offset, rstd


def _gradient_shapes(grad: Tensor, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, for_input, for_parameters = arguments
    width = input.shape[-1] if for_parameters else 0
    input_grad = input.new_empty(input.shape if for_input else (0,))
    weight_grad = input.new_empty(width, dtype=_wide(input))
    bias_grad = input.new_empty(width, dtype=_wide(input))
    return input_grad, weight_grad, bias_grad


def _keep_statistics(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    input, weight, bias, ctx.eps, ctx.activation, ctx.training = inputs
    _, offset, rstd = output
    ctx.save_for_backward(input, weight, bias, offset, rstd)
    ctx.mark_non_differentiable(offset, rstd)
    ctx.set_materialize_grads(False)


def _norm_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return _only_for_first(ctx, None)
    return _gradients_from(ctx, grad, ctx.saved_tensors)


def _gradients_from(ctx: Any, grad: Tensor, saved: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    input, weight, bias, offset, rstd = saved
    if not ctx.training:  # The inference forward kept no statistics, but its gradient must still be right.
        _, offset, rstd = _OPS.layer_norm_forward(input, weight, bias, ctx.eps, ctx.activation, training=True)
    for_input, for_weight, for_bias, *_ = ctx.needs_input_grad
    input_grad, weight_grad, bias_grad = _OPS.layer_norm_backward.default(
        grad, input, weight, bias, offset, rstd, ctx.activation, for_input, for_weight or for_bias
    )
    return (
        input_grad if for_input else None,
        weight_grad if for_weight else None,
        bias_grad if for_bias else None,
        None,  # eps
        None,  # activation
        None,  # training
    )


class EagerLayerNorm(torch.autograd.Function):
    """The same rule, for when no graph is recorded. The registered one's dispatch costs more than a small kernel."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        """Takes the arguments of `layer_norm_forward`, and gives the normalised rows `[..., C]` alone."""
        with below_autograd():
            result, offset, rstd = _OPS.layer_norm_forward.default(*inputs)
        input, weight, bias, ctx.eps, ctx.activation, ctx.training = inputs
        ctx.save_for_backward(input, weight, bias, offset, rstd)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """From the result's gradient `[..., C]` to those of the input, the weight and the bias."""
        (grad,) = grads
        saved = ctx.saved_tensors  # This may recompute them, which needs autograd.
        if torch.is_grad_enabled():  # so that a second derivative is refused, and not zero
            return _gradients_from(ctx, grad, saved)
        with below_autograd():
            return _gradients_from(ctx, grad, saved)


def _convolved_shape(input: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
    return _volume(input, (input.shape[0], bias.shape[0], *input.shape[2:]), channels_last=True)


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _, relu = inputs
    ctx.save_for_backward(input, weight, output if relu else None)


def _convolved(input: Tensor, weight: Tensor) -> Tensor:
    return _OPS.conv_3x3x3(input, weight, input.new_zeros(weight.shape[4]), False)


def _input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """A convolution with the mirrored weights, whose channels swap their roles."""
    return _convolved(grad, weight.flip(0, 1, 2).transpose(3, 4))


def _convolution_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, rectified = ctx.saved_tensors
    for_input, for_weight, for_bias, _ = ctx.needs_input_grad
    if rectified is not None:
        grad = grad * (rectified > 0)
    return (
        _input_gradient(grad, weight) if for_input else None,
        _OPS.conv_3x3x3_weight_gradient(input, grad) if for_weight else None,
        grad.sum([0, 2, 3, 4]) if for_bias else None,
        None,
    )


def _weight_shape(input: Tensor, grad: Tensor) -> Tensor:
    return input.new_empty(3, 3, 3, input.shape[1], grad.shape[1])


def _keep_factors(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _factor_gradients(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight's gradient is linear in the input and in the output's gradient, so theirs are convolutions."""
    input, grad = ctx.saved_tensors
    return _input_gradient(grad, weight), _convolved(input, weight)


def _kept_shape(sorted_boxes: Tensor, iou_threshold: float) -> Tensor:
    return sorted_boxes.new_empty(sorted_boxes.shape[0], dtype=torch.bool)


def _bytes_shape(
    input: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, shortcut: Tensor | None, stride: int, zero: int
) -> Tensor:
    shape = (input.shape[0], scale.shape[0], *(side // stride for side in input.shape[2:]))
    return torch.empty(shape, dtype=torch.uint8, device=input.device, memory_format=torch.channels_last_3d)


def _sampled_shape(volume: Tensor, z: Tensor, y: Tensor, x: Tensor) -> Tensor:
    grids, depth = z.shape
    return z.new_empty(grids, depth, y.shape[1], x.shape[1])


def _no_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("the fused LayerNorm has no second derivative; use `use_fallback_ops(module)`")


def register() -> None:
    """Gives torch the rules. Call it once, after the CPU library has loaded."""
    fake = torch.library.register_fake
    autograd = torch.library.register_autograd
    fake("nodulenet::roi_align_3d_forward", _pooled_shape)
    fake("nodulenet::roi_align_3d_backward", _spread_shape)
    fake("nodulenet::layer_norm_forward", _normalised_shapes)
    fake("nodulenet::layer_norm_into", lambda *_: None)
    fake("nodulenet::layer_norm_backward", _gradient_shapes)
    fake("nodulenet::nms_3d", _kept_shape)
    fake("nodulenet::conv_3x3x3", _convolved_shape)
    fake("nodulenet::conv_3x3x3_weight_gradient", _weight_shape)
    fake("nodulenet::conv_int8", _bytes_shape)
    fake("nodulenet::sample_grids", _sampled_shape)
    autograd("nodulenet::roi_align_3d_forward", _spread, setup_context=_keep_for_spreading)
    autograd("nodulenet::roi_align_3d_backward", _pool, setup_context=_keep_for_pooling)
    autograd("nodulenet::layer_norm_forward", _norm_gradients, setup_context=_keep_statistics)
    autograd("nodulenet::conv_3x3x3", _convolution_gradients, setup_context=_keep_operands)
    autograd("nodulenet::conv_3x3x3_weight_gradient", _factor_gradients, setup_context=_keep_factors)
    autograd("nodulenet::layer_norm_backward", _no_second_derivative)
