"""Turning validation results into probabilities and operating points."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from nodulenet.core.config import Calibration, Config, DataConfig, InferenceConfig
from nodulenet.core.errors import DataError, UsageError
from nodulenet.core.files import StrPath
from nodulenet.core.ranks import Ranks
from nodulenet.evaluation.froc import MISSED, RATES, Froc
from nodulenet.evaluation.summary import ALL_SEEN, SEEN_KEY, seen_warnings, summarise
from nodulenet.io.datasets import read_dataset
from nodulenet.io.marks import Prediction
from nodulenet.model.nodulenet import NoduleNet
from nodulenet.model.pipeline.windows import full_window
from nodulenet.training.cache import TrainingCache
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.dataset import PatchDataset
from nodulenet.training.search import froc_of, predict_cases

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


def can_calibrate(froc: Froc) -> bool:
    """Whether the curve rests on enough whole scans and nodules for its thresholds to mean something."""
    nodules = sum(len(outcome.nodule_scores) for outcome in froc.outcomes)
    chests = sum(outcome.is_whole for outcome in froc.outcomes)
    return chests >= FEWEST_CHESTS and nodules >= FEWEST_NODULES


def calibration_for(froc: Froc, model: NoduleNet, false_positives: float) -> Calibration:
    """From the curve of a model's raw scores. With too few scans, its own calibration is better than a new one."""
    own = model.card.calibration
    if own.thresholds and not can_calibrate(froc):
        return own
    return _fitted(froc, false_positives).model_copy(update={"has_masks": own.has_masks, "has_types": own.has_types})


def with_window(model: NoduleNet, patch_size: int) -> InferenceConfig:
    """The model's settings, with no more context for a proposal than training ever showed."""
    inference = model.card.inference
    window = inference.window or min(full_window(model.card.model, model.backbone), patch_size)
    return inference.model_copy(update={"window": window})


def _cases_in(data: DataConfig, spacing_mm: float) -> list[CachedCase]:
    dataset = read_dataset(data)
    cases, errors = TrainingCache(data.cache, spacing_mm).cases(dataset.records, lambda: None)
    if problems := [*dataset.problems, *map(str, errors.values())]:
        raise DataError(f"{data.root}: {' '.join(problems)}")
    return list(cases.values())


def calibrate(
    model: NoduleNet, data: PatchDataset | Config | DataConfig | StrPath, false_positives: float = 1
) -> dict[str, Any]:
    """Fits a model's probabilities and thresholds on labelled scans, in place, as `nodulenet train` does.

    Scans that the model has learnt from are left out. With under three fully labelled whole scans or 20 nodules, an
    earlier calibration is kept; if there is none, every result of the model warns that its thresholds mean little.

    Args:
        model: The trained model, on any device.
        data: The `PatchDataset` or the config that it was trained on, whose validation split is then used. Or other
            labelled scans, as a `DataConfig` or a folder, which are all used.
        false_positives: How many the default threshold is to give in a scan: 0.125, 0.25, 0.5, 1, 2, 4 or 8.

    Returns:
        The model's figures on those scans, with the keys of `evaluation.json`.
    """
    if false_positives not in RATES:
        raise UsageError(f"Thresholds are fitted for {RATES} false positives a scan, not {false_positives}.")
    seen = set(model.stored().card.cases_seen)
    if isinstance(data, PatchDataset | Config):
        patches = PatchDataset(data) if isinstance(data, Config) else data
        seen |= {case.reference for case in patches.data.train}
        model.card = model.card.model_copy(update={"inference": with_window(model, patches.config.train.patch_size)})
        held_out = patches.data.held_out
    else:
        held_out = _cases_in(
            data if isinstance(data, DataConfig) else DataConfig(root=Path(data)), model.card.model.spacing_mm
        )
    cases = [case for case in held_out if case.reference not in seen]
    if not cases:
        raise DataError(f"There is nothing to calibrate on: {ALL_SEEN}")
    ranks = Ranks(model.labels_seen.device)
    marks, metrics = predict_cases(model.pipeline(is_calibrated=False), cases, model.card.outputs, ranks)
    calibration = calibration_for(froc_of(cases, marks), model, false_positives)
    model.card = model.card.model_copy(update={"calibration": calibration, "cases_seen": tuple(sorted(seen))})
    left_out = [case.id for case in held_out if case.reference in seen]
    summary = summarise(froc_of(cases, [calibrated(found, calibration) for found in marks]))
    return summary | {"warnings": seen_warnings(left_out), "metrics": metrics, SEEN_KEY: left_out}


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
