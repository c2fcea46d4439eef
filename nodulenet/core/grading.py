"""Which findings are graded. The others are shown, but get no category, risk or change."""

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule

# No false mark of the validation scans scores this much; docs/followup.md gives the figures.
DEFAULT_GRADING_THRESHOLD = 0.2


def grading_threshold_of(findings: Findings) -> float:
    """The lowest probability that is graded."""
    return DEFAULT_GRADING_THRESHOLD if findings.grading_threshold is None else findings.grading_threshold


def is_gradable(nodule: Nodule, findings: Findings) -> bool:
    """Whether its score reaches the grading threshold, or a reader has accepted it."""
    return nodule.is_confirmed or nodule.probability >= grading_threshold_of(findings)
