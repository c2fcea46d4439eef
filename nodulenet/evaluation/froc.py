"""The FROC curve and its mean, the CPM, by the rules of the LUNA16 challenge."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nodulenet.io.marks import Annotation, Prediction

RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
MAX_MARKS = 100
MISSED = -np.inf


@dataclass(frozen=True)
class ScanOutcome:
    nodule_scores: np.ndarray  # each nodule's best mark, or MISSED
    diameters: np.ndarray
    false_scores: np.ndarray
    marks: int
    on_excluded: int
    doubles: int
    is_whole: bool = True  # A crop has nodules to find, but says nothing of false positives a scan.


def hits(marks: Sequence[Prediction], findings: Sequence[Annotation]) -> np.ndarray:
    """`[marks, findings]`: whether the mark is strictly within the finding's radius."""
    points, centres = (np.reshape([item.center_mm for item in items], (-1, 3)) for items in (marks, findings))
    radii = np.array([finding.diameter_mm / 2 for finding in findings])
    return ((points[:, None] - centres) ** 2).sum(2) < radii**2


def match_scan(
    marks: Sequence[Prediction], nodules: Sequence[Annotation], excluded: Sequence[Annotation], is_whole: bool = True
) -> ScanOutcome:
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
        self._whole |= not self._whole.any()
        self._nodules = np.array([len(outcome.nodule_scores) for outcome in outcomes])
        true = [outcome.nodule_scores[outcome.nodule_scores > MISSED] for outcome in outcomes]
        false = [outcome.false_scores[: None if whole else 0] for outcome, whole in zip(outcomes, self._whole)]
        lengths = [len(part) for part in true + false]
        scores = np.concatenate(true + false)
        order = np.argsort(-scores, kind="stable")
        self._scan = np.repeat(np.tile(np.arange(len(outcomes)), 2), lengths)[order]
        self._is_true = np.repeat(np.repeat([True, False], len(outcomes)), lengths)[order]
        self._last_of_tie = np.flatnonzero(np.diff(scores[order], append=MISSED))
        self.scores = scores[order][self._last_of_tie]
        self.true_positives = int(self._is_true.sum())
        self.false_positives = len(scores) - self.true_positives
        self.false_negatives = int(self._nodules.sum()) - self.true_positives

    def curve(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """False positives a scan and sensitivity: first with no marks, then down to each of `scores`."""
        weights = np.ones(len(self.outcomes)) if weights is None else weights
        false, true = (
            np.cumsum(weights[self._scan] * kind)[self._last_of_tie] for kind in (~self._is_true, self._is_true)
        )
        return np.append(0, false / max(weights @ self._whole, 1)), np.append(0, true / max(weights @ self._nodules, 1))

    def sensitivities(
        self, rates: Sequence[float] | np.ndarray = RATES, weights: np.ndarray | None = None
    ) -> np.ndarray:
        return np.interp(rates, *self.curve(weights))

    @property
    def cpm(self) -> float:
        return float(self.sensitivities().mean())

    def thresholds(self) -> list[float | None]:
        """For each rate, the lowest score at which the marks that reach it stay within the rate; None if none does."""
        counts = np.searchsorted(self.curve()[0][1:], RATES, side="right")
        return [float(self.scores[count - 1]) if count else None for count in counts]

    def bootstrap(self, rates: Sequence[float] | np.ndarray = RATES, samples: int = 1000) -> np.ndarray:
        """`[samples, rates]`: sensitivities for scans drawn with replacement, whole scans and crops apart."""
        rng = np.random.default_rng(0)
        weights = np.zeros((samples, len(self.outcomes)))
        for group in (self._whole, ~self._whole):
            if group.any():
                weights[:, group] = rng.multinomial(group.sum(), np.full(group.sum(), 1 / group.sum()), samples)
        return np.array([self.sensitivities(rates, sample) for sample in weights])
