"""The tables of a results folder, and `index.html`: all its scans at a glance."""

from collections.abc import Mapping, Sequence
from typing import Any

from nodulenet.core.about import NOTICE
from nodulenet.io.csv_writer import rows_text
from nodulenet.reporting.csv_table import predictions_text
from nodulenet.reporting.outcome import Outcome, Status
from nodulenet.reporting.pages import render

_STUDY_COLUMNS = (
    *("study_date", "study_uid", "series_uid", "frame_of_reference_uid", "maker", "kernel", "slice_step_mm"),
    *("run_time", "reference"),
)
_PATIENT_COLUMNS = ("patient_id", "patient_name")
_ASSESSMENT_COLUMNS = ("guideline", "category", "row", "notice")


def status_text(outcomes: Sequence[Outcome]) -> str:
    """`status.csv`: a row for each scan."""
    columns = list(_STUDY_COLUMNS)
    if any(column in outcome.study for outcome in outcomes for column in _PATIENT_COLUMNS):
        columns += _PATIENT_COLUMNS
    if any(outcome.assessment for outcome in outcomes):
        columns += _ASSESSMENT_COLUMNS
    if any(outcome.study.get("review") for outcome in outcomes):
        columns.append("review")
    # Readers that ignore punctuation, as ours does, would take `series_uid` for the first column.
    names = ["series_instance_uid" if column == "series_uid" else column for column in columns]
    rows: list[Sequence[Any]] = [("seriesuid", "status", "nodules", "input", "messages", *names)]
    for each in outcomes:
        known = {**each.study, **(each.assessment or {})}
        rows.append((each.id, each.status, each.count, each.source, " ".join(each.messages), *map(known.get, columns)))
    return rows_text(rows)


def nodules_text(outcomes: Sequence[Outcome]) -> str:
    """`predictions.csv`: a row for each finding."""
    return predictions_text({outcome.id: [*outcome.nodules, *outcome.unmeasured] for outcome in outcomes})


def patient_of(study: Mapping[str, Any]) -> str:
    """The patient's id and name, where the results hold them."""
    return " ".join(filter(None, map(study.get, _PATIENT_COLUMNS))).replace("^", " ").strip()


def index_row(outcome: Outcome) -> dict[str, Any]:
    """What the index and the worklist show of a scan."""
    graded = [nodule for nodule in outcome.nodules if nodule.get("is_graded") is not False]
    category = outcome.assessment["category"] if outcome.assessment else None
    warnings = outcome.messages if outcome.status == Status.FAILED else outcome.messages[: outcome.warnings]
    return {
        "id": outcome.id,
        "reference": outcome.study.get("reference"),
        "patient": patient_of(outcome.study),
        "accession": outcome.study.get("accession_number"),
        "date": outcome.study.get("study_date"),
        "status": outcome.status,
        "nodules": outcome.count,
        "largest": max((nodule["mean_diameter_mm"] for nodule in outcome.nodules), default=None),
        "graded": max((nodule["mean_diameter_mm"] for nodule in graded), default=None),
        "best": max((nodule["probability"] for nodule in outcome.nodules), default=None),
        "category": category,
        "maker": outcome.study.get("maker"),
        "step": outcome.study.get("slice_step_mm"),
        "warnings": " ".join(warnings),
    }


def index_text(rows: Sequence[dict[str, Any]], followup: str | None) -> str:
    """`index.html`, from what `index_row` gives, and each row's `link`. `followup` is that page's address."""
    return render("index.html", rows=rows, followup=followup, notice=NOTICE)
