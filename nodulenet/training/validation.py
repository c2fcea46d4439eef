"""Scoring weights on the validation cases, and saying honestly what that shows."""

from collections.abc import Sequence

from nodulenet.core.config import Calibration
from nodulenet.evaluation.froc import Froc
from nodulenet.evaluation.summary import difference_in_words, paired_difference
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.calibration import FEWEST_CHESTS, FEWEST_NODULES, can_calibrate


def _at_threshold(froc: Froc, calibration: Calibration) -> str:
    threshold = calibration.default_threshold
    found = sum(int((outcome.nodule_scores >= threshold).sum()) for outcome in froc.outcomes)
    false = sum(int((outcome.false_scores >= threshold).sum()) for outcome in froc.outcomes)
    return f"{found} of {froc.nodules} nodules and {false} false positives"


def old_against_new(old: Froc, old_calibration: Calibration, new: Froc, calibration: Calibration) -> list[str]:
    """Lines that compare the starting model with the new one. The curves' scores must be calibrated."""
    before = _at_threshold(old, old_calibration)
    after = _at_threshold(new, calibration)
    return [
        f"Starting model against new, on the same cases: {difference_in_words(paired_difference(old, new))}",
        f"At their default thresholds: {before}; now {after}.",
    ]


def caveats(cases: Sequence[CachedCase], calibration: Calibration) -> list[str]:
    """A line of warning if the validation cases are too few to go by; else none."""
    if can_calibrate(cases):
        return []
    scant = f"under {FEWEST_CHESTS} fully labelled whole scans or under {FEWEST_NODULES} nodules"
    kept = "the starting model's calibration was kept"
    void = "the model's thresholds are unreliable"
    return [f"Validation has {scant}, so its CPM is unreliable, and {kept if calibration.is_reliable else void}."]
