"""Keeping a function in full precision under `torch.autocast`."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from nodulenet.ops.torch_private import tree_map_only

P = ParamSpec("P")
R = TypeVar("R")


def to_float32(tensor: Tensor) -> Tensor:
    """Widens a half-precision tensor.

    Args:
        tensor: Of any dtype.

    Returns:
        It in float32 if it was float16 or bfloat16, and otherwise itself.
    """
    return tensor.float() if tensor.dtype == torch.float16 or tensor.dtype == torch.bfloat16 else tensor


def _without_autocast(devices: tuple[str, ...], call: Callable[[], R]) -> R:
    if not devices:
        return call()
    # Entering a context only where autocast is on keeps exported graphs free of autocast nodes.
    if not torch.is_autocast_enabled(devices[0]):
        return _without_autocast(devices[1:], call)
    with torch.autocast(devices[0], enabled=False):
        return _without_autocast(devices[1:], call)


def _call_in_float32(function: Callable[..., R], args: Any, kwargs: Any) -> R:
    args, kwargs = tree_map_only(Tensor, to_float32, (args, kwargs))
    return _without_autocast(("cpu", "cuda"), lambda: function(*args, **kwargs))


def float_function(function: Callable[P, R]) -> Callable[P, R]:
    """Runs `function` with autocast off and its half-precision arguments, nested too, in float32.

    TorchScript drops decorators, so a function that will be scripted also calls `to_float32` in its body.

    Args:
        function: Any function of tensors.

    Returns:
        The wrapped function.

    Examples:
        >>> float_function(torch.matmul)(torch.ones(2, 2).half(), torch.ones(2, 2).half()).dtype
        torch.float32
    """
    # The wrapper is given other globals below, so it must find these in its closure.
    _call = _call_in_float32
    _wrapped = function

    def wrapper(*args: Any, **kwargs: Any) -> R:
        return _call(_wrapped, args, kwargs)

    # TorchScript compiles the wrapped source, but looks its names up in the wrapper's globals.
    scope = getattr(function, "__globals__", globals())
    rehomed: Any = FunctionType(wrapper.__code__, scope, closure=wrapper.__closure__)
    rehomed.__prepare_scriptable__ = lambda: function
    return functools.wraps(function)(rehomed)
