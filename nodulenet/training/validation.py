"""Scoring weights on the validation cases, and saying honestly what that shows."""

from nodulenet.core.config import Calibration
from nodulenet.core.words import counted
from nodulenet.evaluation.froc import Froc
from nodulenet.evaluation.summary import difference_in_words, paired_difference


def _at_threshold(froc: Froc, calibration: Calibration) -> str:
    threshold = calibration.default_threshold
    found = sum(int((outcome.nodule_scores >= threshold).sum()) for outcome in froc.outcomes)
    false = sum(int((outcome.false_scores >= threshold).sum()) for outcome in froc.outcomes)
    return f"{found} of {counted(froc.nodules, 'nodule')}, with {counted(false, 'false positive')}"


def old_against_new(old: Froc, old_calibration: Calibration, new: Froc, calibration: Calibration) -> list[str]:
    """Lines that compare the starting model with the new one. The curves' scores must be calibrated."""
    before = _at_threshold(old, old_calibration)
    after = _at_threshold(new, calibration)
    return [
        f"Before and after training, on the same cases: {difference_in_words(paired_difference(old, new))}",
        f"At the default threshold, the starting model found {before}. The new one finds {after}.",
    ]
