"""The pool of mined false candidates, which checkpoints hold as one tensor with a row for each."""

from typing import NamedTuple

import torch
from torch import Tensor

EMPTY_POOL = torch.zeros(0, 6, dtype=torch.float64)
NO_MISSES = torch.zeros(0)


class PoolColumns(NamedTuple):
    """A pool's columns by name. Lengths are in the case's voxels."""

    cases: Tensor  # [n]: indices into the training cases
    centres: Tensor  # [n, 3]
    sizes: Tensor  # [n]: each box's longest side
    weights: Tensor  # [n]: in proportion to how often each is shown

    @classmethod
    def of(cls, pool: Tensor) -> "PoolColumns":
        """Views of `pool[n, 6]`."""
        return cls(cases=pool[:, 0], centres=pool[:, 1:4], sizes=pool[:, 4], weights=pool[:, 5])

    def rows(self) -> Tensor:
        """The pool `[n, 6]`."""
        return torch.column_stack(list(self)).double()
