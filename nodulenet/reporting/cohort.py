"""The tables of a results folder, and `index.html`: all its scans at a glance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nodulenet import NOTICE
from nodulenet.base.errors import DataError, NoduleNetError, UsageError
from nodulenet.base.files import StrPath, locked, write_text
from nodulenet.core.output_kinds import INDEX, PREDICTIONS, STATUS, file_of
from nodulenet.core.result_folder import damaged, is_result, read_document
from nodulenet.io.tables import read_table
from nodulenet.reporting.csv_table import NODULE_COLUMNS, write_predictions, write_table
from nodulenet.reporting.pages import render

DONE = "done"
NO_NODULE = "no nodule"
NO_POINTS = "no points"
FAILED = "failed"
_STUDY_COLUMNS = (
    *("study_date", "study_uid", "series_uid", "frame_of_reference_uid", "maker", "kernel", "slice_step_mm"),
    *("run_time", "reference"),
)
_PATIENT_COLUMNS = ("patient_id", "patient_name")


@dataclass(frozen=True)
class Outcome:
    id: str
    source: str
    status: str
    messages: Sequence[str] = ()  # the error, or else warnings and notes
    nodules: Sequence[dict[str, Any]] = ()
    reused: bool = False
    error: Exception | None = field(default=None, compare=False)
    study: Mapping[str, Any] = field(default_factory=dict, compare=False)  # whose result it is, and when it was made
    warnings: int = 0  # so many of the first messages
    is_incomplete: bool = False  # It has its nodules, but lacks a file that was asked for.
    is_renamed: bool = False
    unmeasured: Sequence[dict[str, Any]] = ()
    assessment: Mapping[str, Any] | None = field(default=None, compare=False)

    @classmethod
    def of_document(cls, name: str, document: Mapping[str, Any]) -> "Outcome":
        nodules = [{key: value for key, value in record.items() if key != "mask"} for record in document["nodules"]]
        for record in nodules:
            if missing := {"center_mm", *NODULE_COLUMNS} - set(record):
                raise KeyError(min(missing))
        return cls(
            id=name,
            source=document["input"]["path"],
            status=DONE if nodules or document.get("unmeasured") else NO_NODULE,
            messages=[*document["warnings"], *document["notes"]],
            nodules=nodules,
            study={
                **document["input"],
                **(document.get("assessment") or {}),
                **{key: document.get(key) for key in ("run_time", "review")},
            },
            warnings=len(document["warnings"]),
            unmeasured=document.get("unmeasured", ()),
            assessment=document.get("assessment"),
        )

    @property
    def count(self) -> int | None:
        return None if self.status in (FAILED, NO_POINTS) else len(self.nodules)


def write_tables(folder: Path, outcomes: Sequence[Outcome], with_predictions: bool = True) -> None:
    is_identified = any(column in outcome.study for outcome in outcomes for column in _PATIENT_COLUMNS)
    columns = _STUDY_COLUMNS + _PATIENT_COLUMNS * is_identified
    columns += ("guideline", "category", "row", "notice") * any(outcome.assessment for outcome in outcomes)
    columns += ("review",) * any(outcome.study.get("review") for outcome in outcomes)
    rows = [(o.id, o.status, o.count, o.source, " ".join(o.messages), *map(o.study.get, columns)) for o in outcomes]
    # Readers that ignore punctuation, as ours does, would take `series_uid` for the first column.
    names = ["series_instance_uid" if column == "series_uid" else column for column in columns]
    write_table(folder / STATUS, ("seriesuid", "status", "nodules", "input", "messages", *names), rows)
    # With every scan failed, a table of no rows would read as "no nodule", and would replace an earlier run's.
    if with_predictions and any(outcome.status != FAILED for outcome in outcomes):
        write_predictions(
            folder / PREDICTIONS, {outcome.id: [*outcome.nodules, *outcome.unmeasured] for outcome in outcomes}
        )


def read_outcome(folder: Path) -> Outcome:
    """A result that cannot be read is a failed one."""
    try:
        try:
            return Outcome.of_document(folder.name, read_document(folder))
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(folder, error) from error
    except NoduleNetError as error:
        return Outcome(folder.name, "", FAILED, [str(error)], error=error)


def listed_failures(path: Path) -> list[Outcome]:
    """A scan that failed has no folder, so only the last table knows of it."""
    rows = read_table(path, ("seriesuid", "status")) if path.exists() else []
    return [
        Outcome(row.text("seriesuid"), row.cells.get("input", ""), FAILED, [row.cells.get("messages", "")])
        for row in rows
        if row.text("status") == FAILED
    ]


def index_row(outcome: Outcome, link: str | None) -> dict[str, Any]:
    return {
        "id": outcome.id,
        "link": link,
        "patient": " ".join(filter(None, map(outcome.study.get, _PATIENT_COLUMNS))),
        "date": outcome.study.get("study_date"),
        "status": outcome.status,
        "nodules": outcome.count,
        "largest": max((nodule["diameter_mm"] for nodule in outcome.nodules), default=None),
        "best": max((nodule["probability"] for nodule in outcome.nodules), default=None),
        "category": outcome.study.get("category"),
        "maker": outcome.study.get("maker"),
        "step": outcome.study.get("slice_step_mm"),
        "warnings": " ".join(outcome.messages[: None if outcome.status == FAILED else outcome.warnings]),
    }


def _link_to_report(folder: Path, name: str) -> str | None:
    return (
        f"./{quote(name, errors='surrogateescape')}/{file_of('html')}"
        if (folder / name / file_of("html")).exists()
        else None
    )


def collect(folder: StrPath) -> list[Outcome]:
    """Writes both tables and `index.html` for every result in a folder, whichever command put it there."""
    folder = Path(folder)
    if not folder.is_dir():
        raise UsageError(f"{folder}: there is no such folder. Give the one that results were written to.")
    with locked(folder):
        found = {outcome.id: outcome for outcome in listed_failures(folder / STATUS)}
        for path in folder.iterdir():
            if is_result(path):
                outcome = read_outcome(path)
                if outcome.status != FAILED or path.name not in found:  # The table has the first cause.
                    found[path.name] = outcome
        if not found:
            raise DataError(f"{folder}: it holds no results. Give the folder that has one for each scan.")
        outcomes = [found[name] for name in sorted(found)]
        write_tables(folder, outcomes)
        rows = [index_row(outcome, _link_to_report(folder, outcome.id)) for outcome in outcomes]
        write_text(folder / INDEX, render("index.html", rows=rows, notice=NOTICE))
    return outcomes
