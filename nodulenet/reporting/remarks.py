"""The sentences that several outputs share, and the order in which they show findings."""

from collections.abc import Sequence

from nodulenet.core.about import NOTICE
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.followup.growth import Change
from nodulenet.followup.guidelines import urgency_of

_LEADS_FROM_MM = 15  # Whatever it scores, something this large must be looked at.


def has_changed(nodule: Nodule) -> bool:
    """Whether it is growing or new."""
    return (nodule.change or "").startswith((Change.GROWING, Change.NEW))


def by_importance(findings: Findings) -> list[Nodule]:
    """By category, then by change, then by size. Calcified nodules and small doubtful findings come last."""
    would_raise = (findings.assessment or {}).get("would_raise", ())
    highest = max((urgency_of(nodule, findings) for nodule in findings), default=0)

    def rank(nodule: Nodule) -> tuple[bool, bool, int, bool, float]:
        is_doubtful = nodule.is_graded is False
        must_be_seen = nodule.label in would_raise or nodule.mean_diameter_mm >= _LEADS_FROM_MM
        urgency = highest if is_doubtful and must_be_seen else urgency_of(nodule, findings)
        is_minor = is_doubtful and not must_be_seen
        return is_minor, nodule.is_benignly_calcified, -urgency, not has_changed(nodule), -nodule.mean_diameter_mm

    return sorted(findings, key=rank)


def by_need_to_show(ordered: Sequence[Nodule]) -> list[Nodule]:
    """Where there is room for only some of `by_importance`: the first, then what has changed, then the others."""
    return [*ordered[:1], *sorted(ordered[1:], key=lambda nodule: not has_changed(nodule))]


def headline(findings: Findings) -> str:
    """How many were found. It never says "no nodule" of lungs that were not wholly searched."""
    if len(findings):
        return f"Nodules found: {len(findings)}"
    if findings.lungs_wholly_searched is False and findings.searched_ml:
        return "Incomplete: nothing found in the part searched"
    return "No nodule was found"


def remarks_on(nodule: Nodule) -> list[str]:
    """What was concluded of a nodule, in sentences."""
    remarks = []
    if nodule.category:
        remarks.append(f"Category: {nodule.category}, as {nodule.category_row}. {NOTICE}")
    elif nodule.is_graded is False:
        remarks.append("Doubtful finding, which is not graded.")
    if nodule.change:
        remarks.append(f"Change: {nodule.change}")
    if nodule.brock_risk is not None:
        remarks.append(f"Brock risk {nodule.brock_risk:.1%}, from: {nodule.brock_inputs}")
    if nodule.review:
        remarks.append(nodule.review)
    return remarks


def emphysema_in_words(findings: Findings) -> str | None:
    """Both lungs' figures, with what makes them unreliable."""
    measured = findings.emphysema
    if not measured or measured["percent"] is None:
        return None
    share = f"{measured['percent']:.1f}% of the lungs is under -950 HU"
    return " ".join([f"Emphysema: {share}; 15th percentile {measured['percentile_15_hu']:.0f} HU.", *measured["notes"]])


def remarks_on_exam(findings: Findings) -> list[str]:
    """What was concluded of the whole scan, in sentences."""
    remarks = [*filter(None, [findings.review]), *findings.comparison]
    if exam := findings.assessment:
        remarks += [f"{exam['name']}: {exam['category']} ({exam['row']}). {NOTICE}", *exam["for_the_reader"]]
        remarks.append(f"Not assessed: {'; '.join(exam['not_judged'])}.")
    return [*remarks, *filter(None, [emphysema_in_words(findings)])]
