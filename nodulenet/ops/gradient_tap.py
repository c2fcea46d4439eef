"""A tap that reports the gradient flowing through a tensor."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return int(os.environ.get("RANK", "0"))


def debug_fn(
    x: Tensor,
    debug_rank: int = 0,
    print_info: str | None = None,
    extra_info: Any = None,
    callback: Callable[[Tensor], object] | None = None,
) -> Tensor:
    """Returns `x` unchanged, and prints a line about its gradient in the backward pass.

    Args:
        debug_rank: the rank that reports; all do if it is negative.
        print_info: a label for the line.
        extra_info: any values to print with it.
        callback: called with the gradient after the line, for instance `lambda grad: breakpoint()`.

    Returns:
        `x`.
    """
    rank = _rank()
    has_gradient = x.requires_grad and torch.is_grad_enabled()
    is_reporting_rank = debug_rank < 0 or debug_rank == rank
    if not (has_gradient and is_reporting_rank):
        return x

    def report(grad: Tensor | None) -> None:
        if grad is None:
            return
        values = grad.detach().to("cpu", torch.float64)
        line = (
            f"[rank {rank}] gradient of {print_info or 'tensor'}: shape={tuple(grad.shape)} device={grad.device} "
            f"sum={values.sum():.6g} norm={values.norm():.6g} non_finite={int((~values.isfinite()).sum())}"
        )
        if extra_info is not None:
            line += f" extra={extra_info}"
        print(line, flush=True)
        if callback is not None:
            callback(grad)

    # A hook stays with the value as it is now, whatever is later done in place. It goes on a copy: on a leaf
    # it would outlive this pass, and an in-place change of a view would drop it.
    tapped = x.clone() if x.is_leaf or x._is_view() else x
    tapped.register_hook(report)
    return tapped
