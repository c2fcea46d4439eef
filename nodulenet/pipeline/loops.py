"""The loop driver for `torch.export`, which cannot follow a Python loop of unknown length."""

from collections.abc import Callable

import torch
from torch import Tensor


def repeat_in_graph(count: Tensor, body: Callable[[Tensor, Tensor], Tensor], state: Tensor) -> Tensor:
    """`state = body(index, state)` for each index below `count`."""
    return torch.while_loop(
        lambda index, _: index < count,
        lambda index, state: (index + 1, body(index, state)),
        (torch.zeros_like(count), state),
    )[1]
