"""`predictions.csv`: a valid LUNA16 submission, with measurements in further columns."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nodulenet import NOTICE
from nodulenet.base.files import write_text
from nodulenet.io.marks import POSITION_COLUMNS, Prediction
from nodulenet.io.tables import as_text_cell
from nodulenet.reporting.result import Result

NODULE_COLUMNS = (
    *("probability", "diameter_mm", "label", "type", "volume_mm3", "long_axis_mm", "short_axis_mm"),
    *("mean_diameter_mm", "mean_hu", "min_hu", "max_hu", "lung", "slice_number"),
)
# Empty for a result of the first release.
_LATER_COLUMNS = ("calcified", "spiculated", "solid_diameter_mm", "pleura_mm", "id", "exact_volume_mm3")
_OCCASIONAL_COLUMNS = ("remark", "category", "category_row", "notice", "review")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([as_text_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in [header, *rows])
    write_text(path, text.getvalue())


def write_marks(path: Path, marks: Mapping[str, Sequence[Prediction]]) -> None:
    rows = [(name, *mark.center_mm, mark.probability) for name, found in marks.items() for mark in found]
    write_table(path, (*POSITION_COLUMNS, "probability"), rows)


def write_predictions(path: Path, scans: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """`scans` holds each scan's nodules, and points without one, as `nodules.json` has them."""
    found = [(name, _cells(record)) for name, records in scans.items() for record in _in_order(records)]
    columns: tuple[str, ...] = NODULE_COLUMNS + _LATER_COLUMNS
    columns += tuple(dict.fromkeys(column for _, cells in found for column in cells["outputs"]))
    columns += tuple(column for column in _OCCASIONAL_COLUMNS if any(cells.get(column) for _, cells in found))
    write_table(
        path,
        POSITION_COLUMNS + columns,
        [(name, *cells["center_mm"], *map(cells.get, columns)) for name, cells in found],
    )


def _in_order(records: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """Points that have no nodule take their place among those that have."""
    return sorted(records, key=lambda record: record["label"]) if any("remark" in r for r in records) else records


def _cells(record: Mapping[str, Any]) -> dict[str, Any]:
    cells = {"probability": 0.0, "outputs": {}, **record, **record.get("outputs", {})}
    return cells | {"notice": NOTICE if record.get("category") else None}


def write_csv(result: Result, path: Path) -> None:
    document = result.findings.document()
    write_predictions(path, {result.findings.scan_id: document["nodules"] + document["unmeasured"]})
