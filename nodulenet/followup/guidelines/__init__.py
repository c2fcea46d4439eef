"""Grading a scan's findings by a guideline."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from types import ModuleType

from nodulenet.core.about import NOTICE
from nodulenet.core.brock import with_risks
from nodulenet.core.calcification import INDETERMINATE
from nodulenet.core.errors import UsageError
from nodulenet.core.findings import Findings
from nodulenet.core.grading import grading_threshold_of, is_gradable
from nodulenet.core.nodule import NODULE_TYPES, Nodule
from nodulenet.followup.guidelines import fleischner, lung_rads
from nodulenet.followup.guidelines.history import Grade, Observation, most_urgent, with_steady_types

# Each has NAME, CATEGORIES, NOT_JUDGED, NEXT_STEP, grade_nodule, grade_exam and offers.
GUIDELINES = {"lung-rads": lung_rads, "fleischner": fleischner}
Histories = Mapping[str, Sequence[Observation]]
_LIKELY = 0.5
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
    previously_graded: Collection[str] = (),
) -> Findings:
    """Grades a scan's findings by a guideline.

    Args:
        findings: One scan's findings.
        guideline: `lung-rads` or `fleischner`. With None, only the Brock risks are computed.
        histories: By a nodule's id, its observations so far, ending with this scan's.
        faint: Nodules that an earlier scan shows, and that scored under the threshold here. They count for the exam.
        previously_graded: The ids of nodules that were graded in an earlier scan, and so are graded whatever they score
            here.

    Returns:
        New findings, with each graded nodule's risk and category, and the exam's `assessment`.
    """
    findings = with_risks(findings.with_nodules(findings), previously_graded)
    if guideline is None:
        return findings
    rules = guideline_named(guideline)
    nodules = [*findings, *faint]
    given = {nodule.id: (histories or {}).get(nodule.id) or [Observation.of(nodule)] for nodule in nodules}
    known = {id: with_steady_types(history) for id, history in given.items()}
    gradable = [nodule for nodule in nodules if nodule.id in previously_graded or is_gradable(nodule, findings)]
    doubtful = [nodule for nodule in findings if not nodule.is_graded]
    is_whole = bool(findings.lungs_wholly_searched) and not findings.unmeasured

    grades = _grades(rules, gradable, known)
    # Of equally urgent nodules, the exam names one that has changed, or else the largest.
    in_turn = sorted(gradable, key=lambda nodule: (not _has_changed(known[nodule.id]), -nodule.mean_diameter_mm))
    named = [replace(grades[each.id], row=f"nodule {each.label} is {grades[each.id].row}") for each in in_turn]
    exam = rules.grade_exam(named, is_whole)
    if doubtful:
        exam = replace(exam, row=exam.row.replace("no nodule was found", "no finding is sure enough to be graded"))
    remarks = [] if is_whole else [_INCOMPLETE]
    would_raise = []
    for nodule in doubtful:
        with_it = _grades(rules, [*gradable, nodule], known)
        if (raised := rules.grade_exam(list(with_it.values()), is_whole)).urgency > exam.urgency:
            category = (
                most_urgent(list(with_it.values())).category if raised.category == exam.category else raised.category
            )
            would_raise.append(nodule.label)
            remarks.append(
                f"Doubtful finding {nodule.label}, of {nodule.mean_diameter_mm} mm, has a probability of "
                f"{nodule.probability:.2f}. If it is a nodule, it would raise the category to {category}."
            )
    remarks += [_on_faint(nodule) for nodule in faint if nodule.id in grades]
    for nodule in gradable:
        said = [
            *rules.offers(nodule, grades[nodule.id]),
            *_on_calcium(nodule, known[nodule.id]),
            *_assumptions(nodule, known[nodule.id][-1]),
        ]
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
        "histories": {id: [asdict(observation) for observation in history] for id, history in given.items()},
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
            *past, last = (Observation(**observation) for observation in stored[nodule.id])
            histories[nodule.id] = [*past, last.showing(nodule)]
    return histories


def urgency_of(nodule: Nodule, findings: Findings) -> int:
    """The rank of its category within the findings' guideline, from 0 for the mildest or for none."""
    categories = GUIDELINES[findings.assessment["guideline"]].CATEGORIES if findings.assessment else ()
    return categories.index(nodule.category) if nodule.category in categories else 0


def _has_changed(history: Sequence[Observation]) -> bool:
    return history[-1].is_new or history[-1].gains_volume


def _grades(rules: ModuleType, nodules: Sequence[Nodule], known: Histories) -> dict[str, Grade]:
    latest = {nodule.id: known[nodule.id][-1] for nodule in nodules}
    # The rules for multiple nodules need only one other nodule of each type.
    counted = [id for id in latest if not latest[id].is_calcified]
    other_ids = [id for kind in NODULE_TYPES for id in [id for id in counted if latest[id].type == kind][:2]]
    return {id: rules.grade_nodule(known[id], [latest[other] for other in other_ids if other != id]) for id in latest}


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


def _on_calcium(nodule: Nodule, history: Sequence[Observation]) -> list[str]:
    if nodule.is_benignly_calcified:
        return ["is calcified, but is new or growing, which a granuloma seldom is"] if _has_changed(history) else []
    if nodule.calcification == INDETERMINATE or (nodule.calcification is None and (nodule.calcified or 0) >= _LIKELY):
        return ["may contain calcium, but no benign pattern was measured"]
    return []


def _assumptions(nodule: Nodule, graded_as: Observation) -> list[str]:
    if nodule.type is None:
        return [f"has no type, and was graded as {graded_as.type}"]
    if graded_as.type == nodule.type:
        return []
    if graded_as.type == Observation.of(nodule).type:
        return [f"is typed {nodule.type}, but was graded as {graded_as.type} because of its density"]
    reason = "thick slices blur a solid component" if graded_as.is_type_unsure else "its measured core has not changed"
    return [f"is typed {nodule.type} here, but was graded as {graded_as.type}, as in another scan, since {reason}"]
