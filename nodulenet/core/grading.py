"""Which findings are graded. The others are shown, but get no category, risk or change."""

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule

_DEFAULT_THRESHOLD = 0.2  # for findings that carry none of their model's


def grading_threshold_of(findings: Findings) -> float:
    """The lowest probability that is graded."""
    return _DEFAULT_THRESHOLD if findings.grading_threshold is None else findings.grading_threshold


def is_gradable(nodule: Nodule, findings: Findings) -> bool:
    """Whether its score reaches the grading threshold, or a reader has accepted it."""
    return nodule.is_confirmed or nodule.probability >= grading_threshold_of(findings)
