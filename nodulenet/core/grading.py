"""Which findings are believed enough to be graded. The others are shown, and conclude nothing."""

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule

# No false mark of the validation scans scores this much; docs/followup.md gives the figures.
DEFAULT_GRADING_THRESHOLD = 0.2


def grading_threshold_of(findings: Findings) -> float:
    """The lowest probability that is graded."""
    return DEFAULT_GRADING_THRESHOLD if findings.grading_threshold is None else findings.grading_threshold


def is_gradable(nodule: Nodule, findings: Findings) -> bool:
    """By its score, or by a reader's word."""
    return nodule.is_confirmed or nodule.probability >= grading_threshold_of(findings)
