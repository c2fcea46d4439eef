"""Turning validation results into probabilities and operating points."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from nodulenet.core.config import Calibration
from nodulenet.evaluation.froc import MISSED, RATES, Froc
from nodulenet.io.marks import Prediction
from nodulenet.training.cached_case import CachedCase

FEWEST_CHESTS = 3
FEWEST_NODULES = 20

_LOWEST_SCORE = 1e-12
_HIGHEST_SCORE = 1 - 1e-7
_SLOPE_LIMITS = (0.1, 10)
_INTERCEPT_PULL = 0.02  # against 1 for the slope


def _logits(scores: np.ndarray) -> np.ndarray:
    return logit(np.clip(scores, _LOWEST_SCORE, _HIGHEST_SCORE))


def _fit(true: np.ndarray, true_weight: float, false: np.ndarray) -> tuple[float, float]:
    """Platt scaling. A weak pull towards no change keeps a small or perfectly separated set from running away."""

    def cost(line: np.ndarray) -> float:
        slope, intercept = line
        missed = np.logaddexp(0, -(slope * true + intercept))
        raised = np.logaddexp(0, slope * false + intercept)
        return true_weight * missed.sum() + raised.sum() + (slope - 1) ** 2 + _INTERCEPT_PULL * intercept**2

    no_change = [1.0, 0.0]
    slope, intercept = minimize(cost, no_change, bounds=[_SLOPE_LIMITS, (None, None)]).x
    return float(slope), float(intercept)


def has_masks(cases: list[CachedCase]) -> bool:
    """Whether any nodule has an outline to learn from."""
    return any(nodule.label is not None for case in cases for nodule in case.nodules)


def can_calibrate(froc: Froc) -> bool:
    """Whether the curve rests on enough whole scans and nodules for its thresholds to mean something."""
    nodules = sum(len(outcome.nodule_scores) for outcome in froc.outcomes)
    chests = sum(outcome.is_whole for outcome in froc.outcomes)
    return chests >= FEWEST_CHESTS and nodules >= FEWEST_NODULES


def calibration_for(
    froc: Froc, training_cases: list[CachedCase], start: Calibration | None, false_positives: float
) -> Calibration:
    """With too little to validate on, a starting model's calibration is better than a new one."""
    fitted = start if start and not can_calibrate(froc) else _fitted(froc, false_positives)
    kinds = {nodule.type for case in training_cases for nodule in case.nodules} - {None}
    learnt = {
        "has_masks": has_masks(training_cases) or bool(start and start.has_masks),
        "has_types": len(kinds) > 1 or bool(start and start.has_types),
    }
    return fitted.model_copy(update=learnt)


def _fitted(froc: Froc, false_positives: float) -> Calibration:
    """False marks come from whole scans. Nodules in crops count too, but only to the weight of those in whole scans."""
    whole = [outcome for outcome in froc.outcomes if outcome.is_whole] or froc.outcomes
    nodules = np.concatenate([outcome.nodule_scores for outcome in froc.outcomes])
    false_scores = np.concatenate([outcome.false_scores for outcome in whole])
    false = np.sort(_logits(false_scores))[::-1]
    nodules_in_whole = sum(len(outcome.nodule_scores) for outcome in whole)
    true_weight = max(nodules_in_whole, 1) / max(len(nodules), 1)
    slope, intercept = _fit(_logits(nodules[nodules > MISSED]), true_weight, false)

    # Halfway between the last false mark that a rate allows and the first that it does not.
    ranks = np.array(RATES) * len(whole)
    cuts = np.interp(ranks, np.arange(len(false)) + 0.5, false) if len(false) else np.zeros(len(RATES))
    thresholds = dict(zip(RATES, expit(slope * cuts + intercept).tolist()))
    return Calibration(
        slope=slope,
        intercept=intercept,
        thresholds=thresholds,
        default_threshold=thresholds[false_positives],
        is_reliable=can_calibrate(froc),
    )


def calibrated(marks: list[Prediction], calibration: Calibration) -> list[Prediction]:
    """The same marks, with their raw scores turned into probabilities."""
    logits = _logits(np.array([mark.probability for mark in marks]))
    scores = expit(calibration.slope * logits + calibration.intercept)
    return [Prediction(mark.center_mm, score) for mark, score in zip(marks, scores.tolist())]
