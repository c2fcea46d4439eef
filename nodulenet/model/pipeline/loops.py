"""Loops that `torch.export` can follow, though their length is unknown."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nodulenet.ops.torch_private import tree_flatten, tree_unflatten, while_loop


class _LoopBody(nn.Module):
    """A function that uses the weights of `owner`, as a module, so that they can be passed in."""

    def __init__(self, function: Callable[..., Tensor], owner: nn.Module | None) -> None:
        super().__init__()
        self.function = function
        self.owner = owner

    def __call__(self, *arguments: Any) -> Tensor:
        return self.function(*arguments)


def inline_submodules(module: nn.Module) -> None:
    """Prepares a module for `torch.export`: each submodule's call becomes a plain call of its `forward`.

    The tracer of a loop's body intercepts `nn.Module.__call__`, and fails on modules that it does not own.
    """
    for child in module.modules():
        if child is not module:
            kind = type(child)
            child.__class__ = type(kind.__name__, (kind,), {"__call__": kind.forward})


def repeat_in_graph(
    count: Tensor, body: Callable[..., Tensor], constants: Sequence[Any], state: Tensor, owner: nn.Module | None = None
) -> Tensor:
    """`state = body(*constants, index, state)` for each index below `count`. It may use the weights of `owner`."""
    if torch.compiler.is_dynamo_compiling():
        return torch.while_loop(
            lambda index, _: index < count,
            lambda index, state: (index + 1, body(*constants, index, state)),
            (torch.zeros_like(count), state),
        )[1]
    module = _LoopBody(body, owner)
    weights = dict(module.named_parameters()) | dict(module.named_buffers())
    flat, structure = tree_flatten((tuple(constants), weights))

    def step(index: Tensor, state: Tensor, count: Tensor, *given: Tensor) -> tuple[Tensor, Tensor]:
        own_constants, own_weights = tree_unflatten(given, structure)
        return index + 1, torch.func.functional_call(module, own_weights, (*own_constants, index, state))

    def goes_on(index: Tensor, state: Tensor, count: Tensor, *given: Tensor) -> Tensor:
        return index < count

    _, final = while_loop(goes_on, step, (torch.zeros_like(count), state), (count, *flat))
    return final


class RowMap(nn.Module):
    """Gives a row of `width` for each of some rows, a batch at a time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        # A CPU is fastest with what stays in its cache.
        self.cpu_batch = 4
        self.gpu_batch = 64
        self.graph_batch = 1  # An exported graph's batches are all full, so the last repeats its last row.

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        """The results `[B, width]` for one batch of `rows[B, C]`."""
        raise NotImplementedError

    def forward(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        """The results `[K, width]` for `rows[K, C]`, in `volume[D, H, W]` with `spacing[3]` in millimetres."""
        results = spacing.new_zeros(rows.size(0), self.width)
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():
                count = torch.ones_like(rows[:, 0], dtype=torch.long).sum()
                batches = (count + self.graph_batch - 1) // self.graph_batch
                return repeat_in_graph(batches, self._with_batch, (volume, spacing, rows, count), results, self)
        batch = self.cpu_batch if volume.is_cpu else self.gpu_batch
        for first in range(0, rows.size(0), batch):
            results[first : first + batch] = self.map(volume, spacing, rows[first : first + batch])
        return results

    def _with_batch(
        self, volume: Tensor, spacing: Tensor, rows: Tensor, count: Tensor, index: Tensor, results: Tensor
    ) -> Tensor:
        places = torch.arange(self.graph_batch, device=rows.device) + index * self.graph_batch
        places = torch.minimum(places, count - 1)
        return results.index_put([places], self.map(volume, spacing, rows.index_select(0, places)))
