"""Grading a scan's findings by a guideline."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from types import ModuleType
from typing import Any

from nodulenet import NOTICE
from nodulenet.assessment import fleischner, lung_rads
from nodulenet.assessment.history import Sighting
from nodulenet.base.errors import UsageError
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule

GUIDELINES = {"lung-rads": lung_rads, "fleischner": fleischner}


def guideline_named(name: str) -> ModuleType:
    if name not in GUIDELINES:
        raise UsageError(f"There is no guideline '{name}'. Choose from {', '.join(GUIDELINES)}.")
    return GUIDELINES[name]


def graded(findings: Findings, guideline: str, histories: Mapping[str, Sequence[Sighting]] | None = None) -> Findings:
    """With a category for each nodule and for the exam. `histories`, by id, end with the nodule as it is here."""
    rules = guideline_named(guideline)
    known = {nodule.id: (histories or {}).get(nodule.id) or [Sighting.of(nodule)] for nodule in findings}
    grades = [
        rules.grade_nodule(known[nodule.id], [history[-1] for id, history in known.items() if id != nodule.id])
        for nodule in findings
    ]
    exam = rules.grade_exam(grades, bool(findings.lungs_wholly_searched) and not findings.unmeasured)
    assessment = {
        "guideline": guideline,
        "name": rules.NAME,
        "category": exam.category,
        "row": exam.row,
        "next_step": rules.NEXT_STEP.get(exam.category),
        "for_the_reader": [
            f"Nodule {nodule.label} {text}."
            for nodule, grade in zip(findings, grades)
            for text in (*rules.offers(nodule, grade), *_assumptions(nodule))
        ],
        "not_judged": list(rules.NOT_JUDGED),
        "notice": NOTICE,
        "histories": {id: [asdict(sighting) for sighting in history] for id, history in known.items()},
    }
    nodules = [
        replace(nodule, category=grade.category, category_row=grade.row) for nodule, grade in zip(findings, grades)
    ]
    return replace(findings, nodules=tuple(nodules), assessment=assessment)


def graded_with_faint(
    findings: Findings, faint: Sequence[Nodule], guideline: str, histories: Mapping[str, Sequence[Sighting]]
) -> Findings:
    """`faint` nodules are known from another scan, and scored under the threshold here. They count, and come last."""
    exam = graded(findings.with_nodules([*findings, *faint]), guideline, histories)
    assert exam.assessment is not None
    remarks = [
        f"Nodule {nodule.label}, of {nodule.mean_diameter_mm} mm on slice {nodule.slice_number}, is not among the "
        "findings: it scored under the threshold, and was measured where another scan shows it."
        for nodule in faint
    ]
    added = {"for_the_reader": remarks + exam.assessment["for_the_reader"], "faint": [each.record() for each in faint]}
    return replace(exam, assessment={**exam.assessment, **added})


def regraded(findings: Findings, assessment: Mapping[str, Any]) -> Findings:
    """Edited findings, by the guideline of an earlier assessment and with what that knew of each nodule's past."""
    first_free = 1 + max((nodule.label for nodule in findings), default=0)
    records = enumerate(assessment.get("faint", ()), first_free)
    faint = [Nodule.from_record(record | {"label": label}) for label, record in records]
    histories = {}
    for nodule in (nodule for nodule in (*findings, *faint) if nodule.id in assessment["histories"]):
        *past, last = (Sighting(**sighting) for sighting in assessment["histories"][nodule.id])
        histories[nodule.id] = [*past, Sighting.of(nodule, last.day, last.is_new, last.gains_volume)]
    exam = graded_with_faint(findings, faint, assessment["guideline"], histories)
    return replace(exam, nodules=exam.nodules[: len(findings)])


def _assumptions(nodule: Nodule) -> list[str]:
    if nodule.type is None:
        return ["has no type, and was graded as solid"]
    if nodule.type == "part-solid" and nodule.solid_diameter_mm is None:
        return ["has no measured solid component, and was graded as if all of it were one"]
    return []
