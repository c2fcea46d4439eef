"""Grading a scan's findings by a guideline."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from types import ModuleType

from nodulenet import NOTICE
from nodulenet.assessment import fleischner, lung_rads
from nodulenet.assessment.brock import with_risks
from nodulenet.assessment.credence import grading_threshold_of, is_credible
from nodulenet.assessment.history import Grade, Sighting, most_urgent, with_steady_types
from nodulenet.base.errors import UsageError
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule

# Each has NAME, NOT_JUDGED, NEXT_STEP, grade_nodule, grade_exam and offers.
GUIDELINES = {"lung-rads": lung_rads, "fleischner": fleischner}
Histories = Mapping[str, Sequence[Sighting]]
_INCOMPLETE = "The scan is incomplete: part of the lungs was not searched, and may hold more."


def guideline_named(name: str) -> ModuleType:
    """Its module."""
    if name not in GUIDELINES:
        raise UsageError(f"There is no guideline '{name}'. Choose from {', '.join(GUIDELINES)}.")
    return GUIDELINES[name]


def graded(
    findings: Findings,
    guideline: str | None,
    histories: Histories | None = None,
    faint: Sequence[Nodule] = (),
    vouched: Collection[str] = (),
) -> Findings:
    """With each credible nodule's risk and, by a guideline, its category and the exam's.

    Args:
        histories: by id; each ends with the nodule as it is here.
        faint: nodules that an earlier scan shows, and that scored under the threshold here. They count for the exam.
        vouched: the ids of nodules that are credible in an earlier scan, whatever they score here.
    """
    findings = with_risks(findings.with_nodules(findings), vouched)
    if guideline is None:
        return findings
    rules = guideline_named(guideline)
    nodules = [*findings, *faint]
    given = {nodule.id: (histories or {}).get(nodule.id) or [Sighting.of(nodule)] for nodule in nodules}
    known = {id: with_steady_types(history) for id, history in given.items()}
    credible = [nodule for nodule in nodules if nodule.id in vouched or is_credible(nodule, findings)]
    doubtful = [nodule for nodule in findings if not nodule.is_graded]
    is_whole = bool(findings.lungs_wholly_searched) and not findings.unmeasured

    grades = _grades(rules, credible, known)
    exam = rules.grade_exam(list(grades.values()), is_whole)
    if doubtful:
        exam = replace(exam, row=exam.row.replace("no nodule was found", "no finding is sure enough to be graded"))
    remarks = [] if is_whole else [_INCOMPLETE]
    would_raise = []
    for nodule in doubtful:
        with_it = _grades(rules, [*credible, nodule], known)
        if (raised := rules.grade_exam(list(with_it.values()), is_whole)).urgency > exam.urgency:
            category = (
                most_urgent(list(with_it.values())).category if raised.category == exam.category else raised.category
            )
            would_raise.append(nodule.label)
            remarks.append(
                f"Finding {nodule.label}, of {nodule.mean_diameter_mm} mm, is not graded, since its probability is "
                f"{nodule.probability:.2f}. If it is a nodule, it would raise the category to {category}."
            )
    remarks += [_on_faint(nodule) for nodule in faint if nodule.id in grades]
    for nodule in credible:
        said = [*rules.offers(nodule, grades[nodule.id]), *_assumptions(nodule, known[nodule.id][-1])]
        remarks += [f"Nodule {nodule.label} {text}." for text in said]

    assessment = {
        "guideline": guideline,
        "name": rules.NAME,
        "category": exam.category,
        "row": exam.row,
        "next_step": rules.NEXT_STEP.get(exam.category),
        "for_the_reader": remarks,
        "not_judged": list(rules.NOT_JUDGED),
        "notice": NOTICE,
        "histories": {id: [asdict(sighting) for sighting in history] for id, history in given.items()},
        "faint": [_with_grade(nodule, grades, findings).record() for nodule in faint],
        "is_incomplete": not is_whole,
        "would_raise": would_raise,
    }
    nodules = [_with_grade(nodule, grades, findings) for nodule in findings]
    return replace(findings, nodules=tuple(nodules), assessment=assessment)


def histories_after_editing(nodules: Sequence[Nodule], stored: Mapping[str, Sequence[Mapping]]) -> Histories:
    """The histories that an assessment `stored`, ending with the nodules as they are now."""
    histories = {}
    for nodule in nodules:
        if nodule.id in stored:
            *past, last = (Sighting(**sighting) for sighting in stored[nodule.id])
            histories[nodule.id] = [*past, last.showing(nodule)]
    return histories


def _grades(rules: ModuleType, nodules: Sequence[Nodule], known: Histories) -> dict[str, Grade]:
    latest = {nodule.id: known[nodule.id][-1] for nodule in nodules}
    # One other of each type says all that a guideline asks of a nodule's company.
    by_type = {kind: [id for id in latest if latest[id].type == kind][:2] for kind in {s.type for s in latest.values()}}
    company = [id for ids in by_type.values() for id in ids]
    return {id: rules.grade_nodule(known[id], [latest[other] for other in company if other != id]) for id in latest}


def _with_grade(nodule: Nodule, grades: Mapping[str, Grade], findings: Findings) -> Nodule:
    if grade := grades.get(nodule.id):
        return replace(nodule, category=grade.category, category_row=grade.row)
    reason = f"not graded: its probability is under {grading_threshold_of(findings):g}"
    return replace(nodule, category=None, category_row=reason)


def _on_faint(nodule: Nodule) -> str:
    return (
        f"Nodule {nodule.label}, of {nodule.mean_diameter_mm} mm on slice {nodule.slice_number}, is not among the "
        "findings: it scored under the threshold, and was measured where an earlier scan shows it."
    )


def _assumptions(nodule: Nodule, graded_as: Sighting) -> list[str]:
    if nodule.type is None:
        return ["has no type, and was graded as solid"]
    if graded_as.type != nodule.type:
        return [f"looks {nodule.type} on these thick slices, and was graded as {graded_as.type}, as it was before"]
    if nodule.type == "part-solid" and nodule.solid_diameter_mm is None:
        return ["has no measured solid component, and was graded as if all of it were one"]
    return []
