"""Fitting a model's post-processing and calibration on validation cases, and scoring the result."""

import heapq
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import expit

from nodulenet.core.config import Calibration, Config, DataConfig, InferenceConfig
from nodulenet.core.errors import DataError, UsageError
from nodulenet.core.files import StrPath
from nodulenet.core.ranks import Ranks
from nodulenet.evaluation.froc import MISSED, RATES
from nodulenet.evaluation.summary import ALL_SEEN, SEEN_KEY, seen_warnings, summarise
from nodulenet.io.datasets import read_dataset
from nodulenet.model.model_file import StoredModel
from nodulenet.model.nodulenet import NoduleNet
from nodulenet.model.pipeline.windows import full_window
from nodulenet.training.cache import TrainingCache
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.dataset import PatchDataset
from nodulenet.training.fitting import fit_output, fit_scores, fit_sizes, fit_thresholds, grading_logit
from nodulenet.training.search import Predicted, froc_of, predict_cases

FEWEST_CHESTS = 3
FEWEST_NODULES = 20

_HIGHEST_GRADING_THRESHOLD = 0.5  # What is more likely than not is always graded.
_MOST_MASSES = 10  # of the training cases, to judge merging on


def can_calibrate(cases: Sequence[CachedCase]) -> bool:
    """Whether there are enough whole scans and nodules for thresholds to mean something."""
    chests = sum(case.counts_false_marks for case in cases)
    return chests >= FEWEST_CHESTS and sum(len(case.nodules) for case in cases) >= FEWEST_NODULES


class Validated(NamedTuple):
    """A calibrated model, and what `predict` gives with it."""

    model: StoredModel
    predicted: Predicted


def _with(model: StoredModel, **sections: dict[str, Any]) -> StoredModel:
    """With other values in sections of its card. Its content and its checksum are then stale."""
    changed = {name: getattr(model.card, name).model_copy(update=values) for name, values in sections.items()}
    return replace(model, card=model.card.model_copy(update=changed))


def _fitted(raw: Predicted, model: StoredModel, cases: list[CachedCase], others: list[CachedCase]) -> dict[str, Any]:
    """The calibration's fields, but for the thresholds."""
    froc = froc_of(cases, raw.marks)
    slope, intercept = fit_scores(froc)
    fields: dict[str, Any] = {"slope": slope, "intercept": intercept, "is_reliable": can_calibrate(cases)}
    if can_calibrate(cases) and (grading := grading_logit(froc)) is not None:
        threshold = min(round(float(expit(slope * grading + intercept)), 3), _HIGHEST_GRADING_THRESHOLD)
        fields |= {"grading_threshold": threshold, "merge_threshold": threshold}
    sized = [each for each in raw.measured if each.dice is not None]
    if len(sized) >= FEWEST_NODULES and model.card.calibration.has_masks:
        fields["size"] = fit_sizes(sized)
    nodules = [nodule for case in cases + others for nodule in case.nodules]
    fits = {output.name: fit_output(output, raw.measured, nodules) for output in model.card.outputs}
    return fields | {"outputs": {name: fit for name, fit in fits.items() if fit}}


def validated(
    model: StoredModel, cases: list[CachedCase], others: list[CachedCase], false_positives: float, ranks: Ranks
) -> Validated:
    """Fits the calibration on `cases`, and then predicts them with it. `others` add to the labels' prevalences.

    With too few cases, a model's own calibration is better than a new one.
    """
    own = model.card.calibration
    if own.thresholds and not can_calibrate(cases):
        return Validated(model, predict_cases(model, cases, ranks))
    model = _with(model, calibration=dict(Calibration(has_masks=own.has_masks, has_types=own.has_types)))
    model = _with(model, calibration=_fitted(predict_cases(model, cases, ranks), model, cases, others))
    return _with_thresholds(Validated(model, predict_cases(model, cases, ranks)), cases, false_positives)


def _with_thresholds(result: Validated, cases: list[CachedCase], false_positives: float) -> Validated:
    calibration = result.model.card.calibration
    thresholds = fit_thresholds(froc_of(cases, result.predicted.marks), result.predicted.threshold)
    # A finding that would be graded must be reported.
    default = min(thresholds[false_positives], calibration.grading_threshold if calibration.is_reliable else 1)
    fields = {"thresholds": thresholds, "default_threshold": default}
    return result._replace(model=_with(result.model, calibration=fields))


def _errors(result: Validated, cases: list[CachedCase], masses: list[CachedCase], ranks: Ranks) -> int:
    """Missed nodules, false marks and second marks on a nodule, among the graded findings.

    `result` holds the marks of `cases`. Those of `masses` are predicted here.
    """
    threshold = result.model.card.calibration.grading_threshold
    found = result.predicted.marks + (predict_cases(result.model, masses, ranks).marks if masses else [])
    graded = [[mark for mark in marks if mark.probability >= threshold] for marks in found]
    outcomes = froc_of(cases + masses, graded).outcomes
    return sum(int((each.nodule_scores == MISSED).sum()) + len(each.false_scores) + each.doubles for each in outcomes)


def _largest_mm(case: CachedCase) -> float:
    return max((nodule.diameter_mm for nodule in case.nodules), default=0)


def with_useful_merging(
    result: Validated, cases: list[CachedCase], others: list[CachedCase], false_positives: float, ranks: Ranks
) -> Validated:
    """As in nnU-Net, this post-processing is kept only if there are more errors without it.

    It is masses that get found in parts, so those of `others` count too if they are larger than any in `cases`.
    """
    if not can_calibrate(cases) or not result.model.card.inference.merge_parts:
        return result
    largest_mm = max(map(_largest_mm, cases))
    masses = heapq.nlargest(_MOST_MASSES, (case for case in others if _largest_mm(case) > largest_mm), _largest_mm)
    model = _with(result.model, inference={"merge_parts": False})
    without = _with_thresholds(Validated(model, predict_cases(model, cases, ranks)), cases, false_positives)
    return min(without, result, key=lambda each: _errors(each, cases, masses, ranks))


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


def caveats(cases: Sequence[CachedCase], calibration: Calibration) -> list[str]:
    """A line of warning if the validation cases are too few to go by; else none."""
    if can_calibrate(cases):
        return []
    scant = f"under {FEWEST_CHESTS} fully labelled whole scans or under {FEWEST_NODULES} nodules"
    kept = "the starting model's calibration was kept"
    void = "the model's thresholds are unreliable"
    return [f"Validation has {scant}, so its CPM is unreliable, and {kept if calibration.is_reliable else void}."]


def calibrate(
    model: NoduleNet, data: PatchDataset | Config | DataConfig | StrPath, false_positives: float = 1
) -> dict[str, Any]:
    """Fits a model's calibration and post-processing on labelled scans, in place, as `nodulenet train` does.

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
        raise UsageError(f"Thresholds are fitted for {RATES} false positives per scan, not {false_positives}.")
    seen = set(model.stored().card.cases_seen)
    others = []
    if isinstance(data, PatchDataset | Config):
        patches = PatchDataset(data) if isinstance(data, Config) else data
        seen |= {case.reference for case in patches.data.train}
        model.card = model.card.model_copy(update={"inference": with_window(model, patches.config.train.patch_size)})
        held_out = patches.data.held_out
        others = patches.data.train
    else:
        held_out = _cases_in(
            data if isinstance(data, DataConfig) else DataConfig(root=Path(data)), model.card.model.spacing_mm
        )
    cases = [case for case in held_out if case.reference not in seen]
    if not cases:
        raise DataError(f"There is nothing to calibrate on: {ALL_SEEN}")
    ranks = Ranks(model.labels_seen.device)
    result = validated(model.stored(), cases, others, false_positives, ranks)
    result = with_useful_merging(result, cases, others, false_positives, ranks)
    model.card = result.model.card.model_copy(update={"cases_seen": tuple(sorted(seen))})
    left_out = [case.id for case in held_out if case.reference in seen]
    summary = summarise(froc_of(cases, result.predicted.marks))
    for caveat in caveats(cases, model.card.calibration):
        warnings.warn(caveat, stacklevel=2)
    return summary | {"warnings": seen_warnings(left_out), "metrics": result.predicted.metrics, SEEN_KEY: left_out}
