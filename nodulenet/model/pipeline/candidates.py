"""The proposal head's candidates, as rows of one tensor, since that is what an exported loop can carry.

Only these functions know the order of the columns.
"""

import torch
from torch import Tensor

CANDIDATE_COLUMNS = 7


def as_candidates(logits: Tensor, boxes_mm: Tensor) -> Tensor:
    """Candidates `[K, 7]`, from the proposal head's `logits[K]` and tight `boxes_mm[K, 6]`."""
    return torch.cat([logits[:, None], boxes_mm], 1)


def candidate_logits(candidates: Tensor) -> Tensor:
    """The proposal head's logits `[K]` of `candidates[K, 7]`."""
    return candidates[:, 0]


def candidate_boxes(candidates: Tensor) -> Tensor:
    """The tight boxes `[K, 6]` of `candidates[K, 7]`, in millimetres."""
    return candidates[:, 1:]


def combined_logits(candidates: Tensor, roi_logits: Tensor, proposal_weight: float) -> Tensor:
    """Uncalibrated logits `[K]`, from the proposal head's and the second stage's `roi_logits[K]`."""
    return proposal_weight * candidate_logits(candidates) + (1 - proposal_weight) * roi_logits
