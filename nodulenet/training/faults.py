"""Looking inside a network: gradient taps by name, and the layer where values stop being finite."""

import difflib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from nodulenet.core.errors import UsageError
from nodulenet.ops import debug_fn
from nodulenet.ops.torch_private import tree_leaves, tree_map_only


def _tapped(name: str, rank: int, module: nn.Module, inputs: Any, output: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: debug_fn(tensor, rank, name), output)


def tap_modules(network: nn.Module, names: tuple[str, ...], rank: int) -> None:
    """Makes `rank` print the gradient at the output of each named module; every rank, if it is negative."""
    modules = dict(network.named_modules())
    for name in names:
        if name not in modules:
            nearest = difflib.get_close_matches(name, modules, n=1, cutoff=0)[0]
            raise UsageError(f"train.tap: the network has no module '{name}'; did you mean '{nearest}'?")
        modules[name].register_forward_hook(partial(_tapped, name, rank))


def _is_finite(values: Any) -> bool:
    return all(value.isfinite().all() for value in tree_leaves(values) if isinstance(value, Tensor))


def first_fault(network: nn.Module, loss: Callable[[], Tensor]) -> str | None:
    """Runs `loss` forward and backward, and says where the first non-finite value appears."""
    faults = []

    def watch(name: str, module: nn.Module) -> Any:
        def check_gradient(gradient: Tensor) -> None:
            if not _is_finite(gradient):
                faults.append(f"the gradient at {name}")

        def check(module: nn.Module, inputs: Any, output: Any) -> None:
            if not _is_finite(output):
                side = "output" if _is_finite(inputs) else "input"
                faults.append(f"the {side} of {name}")
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(check_gradient)

        return module.register_forward_hook(check)

    hooks = [watch(name, module) for name, module in network.named_modules() if not list(module.children())]
    try:
        value = loss()
        if not _is_finite(value):
            faults.append("the loss")
        value.backward()
    finally:
        for hook in hooks:
            hook.remove()
    faults += [
        f"the gradient of {name}" for name, parameter in network.named_parameters() if not _is_finite(parameter.grad)
    ]
    return faults[0] if faults else None
