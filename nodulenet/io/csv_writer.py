"""Writing CSV tables."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nodulenet.core.files import write_text
from nodulenet.io.marks import POSITION_COLUMNS, Prediction
from nodulenet.io.tables import as_text_cell


def rows_text(rows: Iterable[Sequence[Any]]) -> str:
    """As CSV, in which no text is run as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([as_text_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A CSV file in UTF-8."""
    write_text(path, rows_text([header, *rows]))


def write_marks(path: Path, marks: Mapping[str, Sequence[Prediction]]) -> None:
    """A LUNA16 submission and no more, from each scan's marks."""
    rows = [(name, *mark.center_mm, mark.probability) for name, found in marks.items() for mark in found]
    write_table(path, (*POSITION_COLUMNS, "probability"), rows)
