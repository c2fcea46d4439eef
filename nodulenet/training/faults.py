"""Looking inside a network: gradient taps by name, and the layer where values stop being finite."""

import difflib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nodulenet.base.errors import UsageError
from nodulenet.ops import debug_fn


def tap_modules(network: nn.Module, names: tuple[str, ...], rank: int) -> None:
    modules = dict(network.named_modules())
    for name in names:
        if name not in modules:
            nearest = difflib.get_close_matches(name, modules, 1, 0)[0]
            raise UsageError(f"train.tap: the network has no module '{name}'; did you mean '{nearest}'?")
        modules[name].register_forward_hook(
            lambda module, inputs, output, name=name: tree_map_only(Tensor, lambda x: debug_fn(x, rank, name), output)
        )


def _is_finite(values: Any) -> bool:
    return all(value.isfinite().all() for value in tree_leaves(values) if isinstance(value, Tensor))


def first_fault(network: nn.Module, loss: Callable[[], Tensor]) -> str | None:
    """Runs `loss` forward and backward, and says where the first non-finite value appears."""
    faults = []

    def watch(name: str, module: nn.Module) -> Any:
        def check(module: nn.Module, inputs: Any, output: Any) -> None:
            if not _is_finite(output):
                faults.append(f"the {'output' if _is_finite(inputs) else 'input'} of {name}")
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(
                    lambda grad: None if _is_finite(grad) else faults.append(f"the gradient at {name}")
                )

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
