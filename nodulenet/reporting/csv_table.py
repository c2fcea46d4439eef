"""`predictions.csv`: a valid LUNA16 submission, with measurements in further columns."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nodulenet.files import write_text
from nodulenet.io.marks import POSITION_COLUMNS, Prediction
from nodulenet.io.tables import as_text_cell
from nodulenet.reporting.result import Result

NODULE_COLUMNS = (
    *("probability", "diameter_mm", "label", "type", "volume_mm3", "long_axis_mm", "short_axis_mm"),
    *("mean_diameter_mm", "mean_hu", "min_hu", "max_hu", "lung", "slice_number"),
)
# Empty for a result of the first release.
_LATER_COLUMNS = ("calcified", "spiculated", "solid_diameter_mm", "pleura_mm", "id", "exact_volume_mm3")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([as_text_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in [header, *rows])
    write_text(path, text.getvalue())


def write_marks(path: Path, marks: Mapping[str, Sequence[Prediction]]) -> None:
    rows = [(name, *mark.center_mm, mark.probability) for name, found in marks.items() for mark in found]
    write_table(path, (*POSITION_COLUMNS, "probability"), rows)


def write_predictions(path: Path, scans: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """`scans` holds each scan's nodules as `nodules.json` has them."""
    found = [(name, nodule, nodule.get("outputs", {})) for name, nodules in scans.items() for nodule in nodules]
    columns = NODULE_COLUMNS + _LATER_COLUMNS
    learnt = tuple(dict.fromkeys(column for _, _, outputs in found for column in outputs))
    rows = [
        (name, *nodule["center_mm"], *map(nodule.get, columns), *map(outputs.get, learnt))
        for name, nodule, outputs in found
    ]
    write_table(path, POSITION_COLUMNS + columns + learnt, rows)


def write_csv(result: Result, path: Path) -> None:
    write_predictions(path, {result.findings.scan_id: [nodule.record() for nodule in result.findings]})
