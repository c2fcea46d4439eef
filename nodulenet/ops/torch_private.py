"""Every private name of torch that nodulenet needs. tests/ops/test_torch_private.py checks what each must do."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_flatten_with_path", "tree_leaves", "tree_map_only", "tree_unflatten"]

Function = TypeVar("Function", bound=Callable[..., Any])


def not_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import the compiler at once and so cost every command a second."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def is_compiler_error(error: Exception) -> bool:
    """Whether `torch.compile` raised it, as it does without a C++ compiler."""
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def below_autograd() -> AbstractContextManager[object]:
    """Inside, an operator skips its registered autograd rule."""
    return torch._C._AutoDispatchBelowAutograd()


def is_transformed() -> bool:
    """Whether forward-mode autograd or a transform of `torch.func` is running. Those need plain PyTorch's rules."""
    if not torch.jit.is_scripting():
        return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return False


def cpu_has_bfloat16() -> bool:
    """Whether the processor computes in bfloat16, and does not emulate it."""
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_vnni() -> bool:
    """Whether the processor multiplies bytes with AVX-512 VNNI, and torch is allowed to use AVX-512."""
    return torch.cpu._is_vnni_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_runtime_check(node: torch.fx.Node) -> bool:
    """Whether it is one of the assertions about sizes and dtypes that `torch.export` adds to a graph."""
    return node.target in (torch.ops.aten._assert_tensor_metadata.default, torch.ops.aten._assert_scalar.default)


def assume_at_least(size: int, lowest: int) -> None:
    """Tells `torch.export` a lower bound of a size that depends on the data."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():  # The check imports sympy, which would cost eager mode a second.
            torch._check(size >= lowest)


def while_loop(
    condition: Callable[..., Tensor], body: Callable[..., Any], state: tuple[Tensor, ...], constants: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """As `torch.while_loop`, but given the tensors that the body uses. The public one traces it again to find them."""
    return torch.ops.higher_order.while_loop(condition, body, state, constants)
