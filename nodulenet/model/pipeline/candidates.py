"""The proposal head's candidates, as rows of one tensor, since that is what an exported loop can carry.

Only these functions know the order of the columns.
"""

import torch
from torch import Tensor

CANDIDATE_COLUMNS = 8


def as_candidates(logits: Tensor, boxes_mm: Tensor, scale: int = 0) -> Tensor:
    """Candidates `[K, 8]`, from the proposal head's `logits[K]` and tight `boxes_mm[K, 6]` at one `scale`."""
    return torch.cat([logits[:, None], boxes_mm, torch.full_like(logits[:, None], scale)], 1)


def candidate_logits(candidates: Tensor) -> Tensor:
    """The proposal head's logits `[K]` of `candidates[K, 8]`."""
    return candidates[:, 0]


def candidate_boxes(candidates: Tensor) -> Tensor:
    """The tight boxes `[K, 6]` of `candidates[K, 8]`, in millimetres."""
    return candidates[:, 1:7]


def candidate_scales(candidates: Tensor) -> Tensor:
    """`[K]`: the index of the scale at which each of `candidates[K, 8]` was found."""
    return candidates[:, 7].long()
