"""Intervals that hold 95%, also of few nodules."""

import math

import numpy as np
from numpy.typing import ArrayLike

_SDS = 1.959964
_PERCENTILES = (2.5, 97.5)


def wilson(shares: ArrayLike, count: int) -> np.ndarray:
    """`[..., 2]`: Wilson's interval for each share of `count` trials. Four of four gives 0.51 to 1."""
    shares = np.asarray(shares, float)
    pull = _SDS**2 / max(count, 1)
    middle = (shares + pull / 2) / (1 + pull)
    margin = np.sqrt(shares * (1 - shares) * pull + pull**2 / 4) / (1 + pull)
    return np.stack([middle - margin, middle + margin], -1).clip(0, 1).round(12)


def of_sensitivity(samples: np.ndarray, sensitivities: ArrayLike, nodules: int) -> np.ndarray:
    """`[..., 2]`: that of bootstrap `samples[N, ...]`, but no narrower than so few nodules allow.

    Resampling scans in which every nodule was found can never give a miss.
    """
    low, high = np.percentile(samples, _PERCENTILES, axis=0)
    least = wilson(sensitivities, nodules)
    return np.stack([np.minimum(low, least[..., 0]), np.maximum(high, least[..., 1])], -1)


def p_value(samples: np.ndarray, difference: float, nodules: int) -> float:
    """The two-sided p-value of no difference, from bootstrap `samples[N]`.

    It is the level at which the interval of `of_difference` would just reach zero, so the two always agree.
    """
    beyond_zero = min(np.sum(samples <= 0), np.sum(samples >= 0))
    of_bootstrap = 2 * (beyond_zero + 1) / (len(samples) + 1)
    size = abs(difference)
    of_few_nodules = math.erfc(math.sqrt(nodules * size / (1 - size) / 2)) if size < 1 else 0.0
    return float(min(max(of_bootstrap, of_few_nodules), 1))


def of_difference(samples: np.ndarray, difference: float, nodules: int) -> np.ndarray:
    """`[2]`: that of bootstrap `samples[N]`, but allowing for as many exceptions as so few nodules could hide."""
    low, high = np.percentile(samples, _PERCENTILES)
    unseen_share = wilson(0.0, nodules)[1]
    return np.array([min(low, difference - unseen_share), max(high, difference + unseen_share)]).clip(-1, 1)
