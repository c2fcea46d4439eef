"""The sentences that several outputs share, and the order in which they show findings."""

from nodulenet.core.about import NOTICE
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule

_LEADS_FROM_MM = 15  # Whatever it scores, something this large must be looked at.


def by_importance(findings: Findings) -> list[Nodule]:
    """The largest first; but small findings that are not graded, and would raise no category, come last."""
    would_raise = (findings.assessment or {}).get("would_raise", ())

    def rank(nodule: Nodule) -> tuple[bool, float]:
        matters = nodule.is_graded is not False or nodule.label in would_raise
        return not (matters or nodule.mean_diameter_mm >= _LEADS_FROM_MM), -nodule.mean_diameter_mm

    return sorted(findings, key=rank)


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
        remarks.append(f"Category: {nodule.category} ({nodule.category_row}). {NOTICE}")
    elif nodule.is_graded is False:
        remarks.append("Not graded: the model doubts that it is a nodule.")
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
        remarks.append(f"Not judged: {'; '.join(exam['not_judged'])}.")
    return [*remarks, *filter(None, [emphysema_in_words(findings)])]
