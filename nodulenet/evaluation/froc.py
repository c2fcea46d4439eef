"""The FROC curve and its mean, the CPM, by the rules of the LUNA16 challenge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nodulenet.io.marks import Annotation, Prediction

RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # false positives per scan
MAX_MARKS = 100  # a scan
MISSED = -np.inf  # as a score

_BOOTSTRAP_SAMPLES = 1000
_BOOTSTRAP_SEED = 0  # fixed, so that two curves over the same scans get the same samples


@dataclass(frozen=True)
class ScanOutcome:
    """How one scan's marks fared against its nodules."""

    nodule_scores: np.ndarray  # each nodule's best mark, or MISSED
    diameters: np.ndarray  # each nodule's, in millimetres
    false_scores: np.ndarray
    marks: int
    on_excluded: int
    doubles: int  # marks on a nodule beyond its first
    is_whole: bool = True  # A crop has nodules to find, but says nothing of false positives per scan.


class Curve(NamedTuple):
    """The points of a FROC curve, from the strictest threshold to the loosest."""

    rates: np.ndarray  # false positives per scan
    sensitivities: np.ndarray


def hits(marks: Sequence[Prediction], findings: Sequence[Annotation]) -> np.ndarray:
    """`[marks, findings]`: whether the mark is strictly within the finding's radius."""
    points = np.reshape([mark.center_mm for mark in marks], (-1, 3))
    centres = np.reshape([finding.center_mm for finding in findings], (-1, 3))
    radii = np.array([finding.diameter_mm / 2 for finding in findings])
    return ((points[:, None] - centres) ** 2).sum(2) < radii**2


def match_scan(
    marks: Sequence[Prediction], nodules: Sequence[Annotation], excluded: Sequence[Annotation], is_whole: bool = True
) -> ScanOutcome:
    """Sorts a scan's best `MAX_MARKS` marks into hits, marks on excluded findings, and false ones."""
    if len(marks) > MAX_MARKS:
        cut = sorted((mark.probability for mark in marks), reverse=True)[MAX_MARKS]
        marks = [mark for mark in marks if mark.probability > cut]
    scores = np.array([mark.probability for mark in marks])
    on_nodule = hits(marks, nodules)
    on_excluded = hits(marks, excluded).any(1) & ~on_nodule.any(1)
    return ScanOutcome(
        nodule_scores=np.where(on_nodule, scores[:, None], MISSED).max(0, initial=MISSED),
        diameters=np.array([nodule.diameter_mm for nodule in nodules]),
        false_scores=scores[~on_nodule.any(1) & ~on_excluded],
        marks=len(marks),
        on_excluded=int(on_excluded.sum()),
        doubles=int((on_nodule.sum(0) - 1).clip(0).sum()),
        is_whole=is_whole,
    )


class Froc:
    """The curve of some scans. Marks are sorted once, so that a bootstrap sample only reweights them."""

    def __init__(self, outcomes: Sequence[ScanOutcome]) -> None:
        self.outcomes = list(outcomes)
        self._whole = np.array([outcome.is_whole for outcome in outcomes])
        if not self._whole.any():  # With nothing but crops, their false marks are all there is to count.
            self._whole[:] = True
        self._nodules = np.array([len(outcome.nodule_scores) for outcome in outcomes])
        true = [outcome.nodule_scores[outcome.nodule_scores > MISSED] for outcome in outcomes]
        false = [outcome.false_scores if whole else np.zeros(0) for outcome, whole in zip(outcomes, self._whole)]
        scans = np.arange(len(outcomes))
        true_scans = np.repeat(scans, [len(part) for part in true])
        false_scans = np.repeat(scans, [len(part) for part in false])
        scores = np.concatenate(true + false)
        order = np.argsort(-scores, kind="stable")
        self._scan = np.concatenate([true_scans, false_scans])[order]
        self._is_true = order < len(true_scans)
        self._last_of_tie = np.flatnonzero(np.diff(scores[order], append=MISSED))
        self.scores = scores[order][self._last_of_tie]
        self.true_positives = int(self._is_true.sum())
        self.false_positives = len(scores) - self.true_positives
        self.nodules = int(self._nodules.sum())
        self.false_negatives = self.nodules - self.true_positives

    def curve(self, weights: np.ndarray | None = None) -> Curve:
        """First with no marks, then down to each of `scores`. `weights[scans]` say how often each scan counts."""
        weights = np.ones(len(self.outcomes)) if weights is None else weights
        mark_weights = weights[self._scan]
        true = np.cumsum(np.where(self._is_true, mark_weights, 0))[self._last_of_tie]
        false = np.cumsum(np.where(self._is_true, 0, mark_weights))[self._last_of_tie]
        whole_scans = max(weights[self._whole].sum(), 1)
        nodules = max(weights @ self._nodules, 1)
        return Curve(rates=np.append(0, false / whole_scans), sensitivities=np.append(0, true / nodules))

    def sensitivities(
        self, rates: Sequence[float] | np.ndarray = RATES, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """`[rates]`: the share of nodules found at each number of false positives per scan."""
        curve = self.curve(weights)
        return np.interp(rates, curve.rates, curve.sensitivities)

    @property
    def cpm(self) -> float:
        """The competition performance metric: the mean sensitivity at `RATES`."""
        return float(self.sensitivities().mean())

    def thresholds(self) -> list[float | None]:
        """For each rate, the lowest score at which the marks that reach it stay within the rate; None if none does."""
        rate_at_score = self.curve().rates[1:]
        counts = np.searchsorted(rate_at_score, RATES, side="right")
        return [float(self.scores[count - 1]) if count else None for count in counts]

    def bootstrap(self, rates: Sequence[float] | np.ndarray = RATES, samples: int = _BOOTSTRAP_SAMPLES) -> np.ndarray:
        """`[samples, rates]`: sensitivities for scans drawn with replacement, whole scans and crops apart."""
        rng = np.random.default_rng(_BOOTSTRAP_SEED)
        weights = np.zeros((samples, len(self.outcomes)))
        for group in (self._whole, ~self._whole):
            if count := group.sum():
                weights[:, group] = rng.multinomial(count, np.full(count, 1 / count), samples)
        return np.array([self.sensitivities(rates, sample) for sample in weights])
