"""Running the detector over cached cases, and scoring its marks."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from nodulenet.core.ranks import Ranks
from nodulenet.evaluation.froc import RATES, Froc, ScanOutcome, hits, match_scan
from nodulenet.inference.detector import Detector
from nodulenet.io.marks import Prediction
from nodulenet.model.model_file import StoredModel
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.metrics import Measured, measured, metrics_of

# Outlining every faint candidate would take most of the time, so each of these thresholds is tried in turn.
_RAW_LOGITS_TRIED = (-0.5, -2.0, -3.5)


def outcome_of(case: CachedCase, marks: list[Prediction]) -> ScanOutcome:
    """In a partly labelled case, a mark in the lungs that hits no listed nodule is not known to be false."""
    centres_mm = np.reshape([mark.center_mm for mark in marks], (-1, 3))
    is_unknown = case.is_unlabelled(case.grid.to_voxels(centres_mm)) & ~hits(marks, case.nodules).any(1)
    counted = [mark for mark, unknown in zip(marks, is_unknown) if not unknown]
    return match_scan(counted, case.nodules, case.ignored, case.counts_false_marks)


def froc_of(cases: Sequence[CachedCase], marks: Sequence[list[Prediction]]) -> Froc:
    """The curve of some cases, from a list of marks for each."""
    return Froc([outcome_of(case, found) for case, found in zip(cases, marks)])


class Predicted(NamedTuple):
    """What a model makes of some cases."""

    marks: list[list[Prediction]]  # each case's, in millimetres
    measured: list[Measured]  # the nodules that it finds
    metrics: dict[str, float]  # of those
    threshold: float  # the lowest score that was kept


def predict_cases(model: StoredModel, cases: list[CachedCase], ranks: Ranks) -> Predicted:
    """Runs what `predict` runs, on the scans as they are stored. The ranks share the work, and all get the result.

    The threshold is just low enough for the whole FROC curve.
    """
    detector = Detector(model, ranks.device)

    def predict(case: CachedCase, threshold: float) -> tuple[list[Prediction], list[Measured]]:
        findings = detector(case.record.read_scan(), threshold)
        marks = [Prediction(found.center_mm, found.probability) for found in findings]
        pairs = zip(case.nodules, hits(marks, case.nodules).T)  # Marks come best first.
        return marks, [
            measured(case, nodule, findings[int(on.argmax())], findings.grid) for nodule, on in pairs if on.any()
        ]

    calibration = model.card.calibration
    whole = [case for case in cases if case.counts_false_marks] or cases
    for raw_logit in _RAW_LOGITS_TRIED:
        threshold = float(expit(calibration.slope * raw_logit + calibration.intercept))
        results = ranks.map(partial(predict, threshold=threshold), whole)
        outcomes = [outcome_of(case, marks) for case, (marks, _) in zip(whole, results)]
        if sum(len(each.false_scores) for each in outcomes) > max(RATES) * len(whole):
            break
    by_id = {case.id: result for case, result in zip(whole, results)}
    crops = [case for case in cases if case.id not in by_id]
    by_id |= {case.id: result for case, result in zip(crops, ranks.map(partial(predict, threshold=threshold), crops))}
    predicted = [by_id[case.id] for case in cases]
    found = [each for _, own in predicted for each in own]
    return Predicted([marks for marks, _ in predicted], found, metrics_of(found, model.card.outputs), threshold)
