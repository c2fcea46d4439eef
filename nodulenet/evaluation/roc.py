"""The ROC curve of some scores, and the area under it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Roc(NamedTuple):
    """Its points, from the strictest threshold to the loosest."""

    false_shares: np.ndarray
    true_shares: np.ndarray

    @property
    def area(self) -> float:
        """The chance that a positive outscores a negative, with a tie as half."""
        return float(np.diff(self.false_shares) @ (self.true_shares[1:] + self.true_shares[:-1]) / 2)


def roc_of(scores: ArrayLike, is_positive: ArrayLike) -> Roc | None:
    """None unless there are both positives and negatives."""
    scores = np.asarray(scores, float)
    is_positive = np.asarray(is_positive, bool)
    if is_positive.all() or not is_positive.any():
        return None
    thresholds = np.unique(scores)[::-1]

    def shares_from(own: np.ndarray) -> np.ndarray:
        return np.append(0, 1 - np.searchsorted(np.sort(own), thresholds) / len(own))

    return Roc(shares_from(scores[~is_positive]), shares_from(scores[is_positive]))
