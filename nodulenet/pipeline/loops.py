"""Loops that `torch.export` can follow, though their length is unknown."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def repeat_in_graph(count: Tensor, body: Callable[[Tensor, Tensor], Tensor], state: Tensor) -> Tensor:
    """`state = body(index, state)` for each index below `count`."""
    _, final = torch.while_loop(
        lambda index, _: index < count,
        lambda index, state: (index + 1, body(index, state)),
        (torch.zeros_like(count), state),
    )
    return final


class RowMap(nn.Module):
    """Gives a row of `width` for each of some rows, a batch at a time. An exported graph takes them one by one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        # A CPU is fastest with what stays in its cache.
        self.cpu_batch = 4
        self.gpu_batch = 64

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        """The results `[B, width]` for one batch of `rows[B, C]`."""
        raise NotImplementedError

    def forward(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        """The results `[K, width]` for `rows[K, C]`, in `volume[D, H, W]` with `spacing[3]` in millimetres."""
        results = spacing.new_zeros(rows.size(0), self.width)
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():
                count = torch.ones_like(rows[:, 0], dtype=torch.long).sum()
                return repeat_in_graph(count, partial(self._with_row, volume, spacing, rows), results)
        batch = self.cpu_batch if volume.is_cpu else self.gpu_batch
        for first in range(0, rows.size(0), batch):
            results[first : first + batch] = self.map(volume, spacing, rows[first : first + batch])
        return results

    def _with_row(self, volume: Tensor, spacing: Tensor, rows: Tensor, index: Tensor, results: Tensor) -> Tensor:
        row = rows.index_select(0, index[None])
        return results.index_put([index[None]], self.map(volume, spacing, row))
