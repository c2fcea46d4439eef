"""Fitting scores, thresholds, sizes and outputs to what an uncalibrated model said of labelled cases."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logit

from nodulenet.core.config import OutputCalibration, SizeCalibration
from nodulenet.core.nodule import NODULE_TYPES, TYPE_PROBABILITIES
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.evaluation.froc import MISSED, RATES, Froc
from nodulenet.io.marks import Annotation
from nodulenet.training.labels import label_of
from nodulenet.training.metrics import Measured, labelled_pairs

GRADED_FALSE_POSITIVES = 0.2  # a scan

_LOWEST_SCORE = 1e-12
_HIGHEST_SCORE = 1 - 1e-7
_SCALE_LIMITS = (0.1, 10)
_INTERCEPT_PULL = 0.02  # against 1 for the slope
_FEWEST_IN_TAIL = 10  # false marks
_FEWEST_OF_A_CLASS = 3
_LEAST_REPORTED = 5e-5  # Probabilities of outputs are rounded to twice this.
_SIZE_PERCENTILES = (5, 95)
_LARGEST_SIZE_ERROR = 0.35  # in log diameter; a worse outline is of something else


def _logits(scores: np.ndarray) -> np.ndarray:
    return logit(np.clip(scores, _LOWEST_SCORE, _HIGHEST_SCORE))


def _false_logits(froc: Froc) -> tuple[np.ndarray, int]:
    """Those of the whole scans, highest first, and how many such scans there are."""
    whole = [outcome for outcome in froc.outcomes if outcome.is_whole] or froc.outcomes
    return np.sort(_logits(np.concatenate([outcome.false_scores for outcome in whole])))[::-1], len(whole)


def fit_scores(froc: Froc) -> tuple[float, float]:
    """The slope and the intercept of Platt scaling.

    Nodules in crops count too, but only to the weight of those in whole scans. A weak pull towards no change keeps a
    small or perfectly separated set from running away.
    """
    whole = [outcome for outcome in froc.outcomes if outcome.is_whole] or froc.outcomes
    nodules = np.concatenate([outcome.nodule_scores for outcome in froc.outcomes])
    true_weight = max(sum(len(outcome.nodule_scores) for outcome in whole), 1) / max(len(nodules), 1)
    true = _logits(nodules[nodules > MISSED])
    false, _ = _false_logits(froc)

    def cost(line: np.ndarray) -> float:
        slope, intercept = line
        missed = np.logaddexp(0, -(slope * true + intercept))
        raised = np.logaddexp(0, slope * false + intercept)
        return true_weight * missed.sum() + raised.sum() + (slope - 1) ** 2 + _INTERCEPT_PULL * intercept**2

    slope, intercept = minimize(cost, [1.0, 0.0], bounds=[_SCALE_LIMITS, (None, None)]).x
    return float(slope), float(intercept)


def fit_thresholds(froc: Froc, lowest: float) -> dict[float, float]:
    """For each rate, the score halfway between the last false mark that it allows and the first that it does not.

    The marks were cut off at `lowest`.
    """
    false, scans = _false_logits(froc)
    false = np.append(false, _logits(np.array(lowest)))
    return dict(zip(RATES, expit(np.interp(np.array(RATES) * scans, np.arange(len(false)) + 0.5, false)).tolist()))


def grading_logit(froc: Froc) -> float | None:
    """The logit that `GRADED_FALSE_POSITIVES` false marks of a scan exceed. None if there are too few to tell.

    A few scans have hardly a mark that high, so an exponential tail is fitted to their highest logits.
    """
    false, scans = _false_logits(froc)
    allowed = GRADED_FALSE_POSITIVES * scans
    count = max(_FEWEST_IN_TAIL, math.ceil(allowed))
    if len(false) <= count:
        return None
    return float(false[count] + (false[:count].mean() - false[count]) * math.log(count / allowed))


def fit_sizes(found: Sequence[Measured]) -> SizeCalibration:
    """A line through the errors in log diameter, if it lowers the mean error. There must be some nodules.

    As in a Bland-Altman plot it runs along the mean of both diameters, since the readers' vary too.
    """
    said, true = np.log([(each.found.diameter_mm, each.nodule.diameter_mm) for each in found]).T
    is_same = np.abs(true - said) < _LARGEST_SIZE_ERROR
    ends = np.percentile(said, _SIZE_PERCENTILES)
    if is_same.mean() < 0.5 or ends[0] == ends[1]:
        return SizeCalibration()
    line = np.polynomial.Polynomial.fit((said + true)[is_same] / 2, (true - said)[is_same], 1)
    corrected = said + line(said.clip(*ends))
    if np.abs(np.exp(corrected) - np.exp(true)).mean() >= np.abs(np.exp(said) - np.exp(true)).mean():
        return SizeCalibration()
    return SizeCalibration(diameters_mm=np.exp(ends).tolist(), factors=np.exp(line(ends)).tolist())


def _fit_logits(logits: np.ndarray, classes: np.ndarray, prevalence: np.ndarray) -> np.ndarray | None:
    """A temperature's inverse, then a bias for each class, for `logits[N, C]` of nodules whose `classes[N]` are known.

    Each class is weighted to its `prevalence[C]`, which a small validation set shows badly.
    """
    counts = np.bincount(classes, minlength=len(prevalence))
    if (counts >= _FEWEST_OF_A_CLASS).sum() < 2:
        return None
    weights = (prevalence / prevalence.sum() * len(classes) / counts.clip(1))[classes]

    def cost(fit: np.ndarray) -> float:
        right = log_softmax(fit[0] * logits + fit[1:], 1)[np.arange(len(classes)), classes]
        return -(weights * right).sum() + (fit[0] - 1) ** 2 + 0.1 * (fit[1:] ** 2).sum()

    return minimize(cost, [1, *np.zeros(len(prevalence))], bounds=[_SCALE_LIMITS, *[(None, None)] * len(prevalence)]).x


def fit_output(output: Output, found: Sequence[Measured], nodules: Sequence[Annotation]) -> OutputCalibration | None:
    """Of the type or a probability, to its prevalence among `nodules`. None for other outputs, or too few labels."""
    counts = Counter(label_of(nodule, output.name) for nodule in nodules)
    if output == TYPE:
        typed = [each for each in found if each.nodule.type and each.found.type]
        said = np.reshape([[getattr(each.found, name) for name in TYPE_PROBABILITIES] for each in typed], (-1, 3))
        classes = np.array([NODULE_TYPES.index(each.nodule.type) for each in typed], int)
        # Where the densities rule out the readers' type, the nearest that they allow is the right answer.
        distances = np.abs(np.arange(len(NODULE_TYPES)) - classes[:, None] - 0.1)
        classes = np.where(said > 0, distances, np.inf).argmin(1)
        prevalence = np.array([counts[name] for name in NODULE_TYPES])
    elif output.kind == "probability":
        yes, true = np.reshape(labelled_pairs(found, output), (-1, 2)).T
        said = np.column_stack([1 - yes, yes])
        classes = true.round().astype(int)
        prevalence = np.array([counts[0], counts[1]])
    else:
        return None
    fit = _fit_logits(np.log(said.clip(_LEAST_REPORTED)), classes, prevalence)
    if fit is None:
        return None
    return OutputCalibration(scale=fit[0], biases=tuple(fit[1:]) if output == TYPE else (fit[2] - fit[1],))
