"""A table's file as rows of text cells: UTF-8 text with any delimiter, or an Excel workbook."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from nodulenet.core.errors import DataError, listing

_HOW_TO_SAVE = 'Save the table as "CSV UTF-8", or as .xlsx.'
_LARGEST_MIB = 256
_LARGEST_WORKBOOK_MIB = 64  # unpacked
_MOST_WORKBOOK_CELLS = 2_000_000
_DELIMITERS = ",;\t| "
# How far into a table its header may be.
_HEADER_WITHIN_CHARACTERS = 20_000
_HEADER_WITHIN_ROWS = 50


class Line(NamedTuple):
    """A row that is not blank."""

    number: int  # of its first line, from 1; a quoted cell may span several
    cells: list[str]


class Sheet(NamedTuple):
    """A file's rows, and which of them is most like a header."""

    lines: list[Line]
    header: int  # an index into `lines`
    delimiter: str = ""  # none in a workbook


Fit = Callable[[list[str]], int]  # how many wanted columns a row names


def _best_row(lines: Iterable[Line], fit: Fit) -> tuple[int, int]:
    """The best fit among the first rows, and the index of the first row that has it."""
    fits = [fit(line.cells) for line in islice(lines, _HEADER_WITHIN_ROWS)] or [0]
    return max(fits), fits.index(max(fits))


def _text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            limit = _LARGEST_MIB * 2**20
            if path.stat().st_size > limit or len(content := file.read(limit + 1)) > limit:  # A pipe has no size.
                raise DataError(f"{path}: it is larger than {_LARGEST_MIB} MiB, the limit for a table. Check the path.")
        text = content.decode("utf-8").replace("\ufeff", "").rstrip("\x1a\0")
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: this is not text in UTF-8. {_HOW_TO_SAVE}") from error
    if "\0" in text:
        raise DataError(f"{path}: this is not text in UTF-8. {_HOW_TO_SAVE}")
    return text


def _lines(path: Path, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {number}: {error}. Look for a stray quote.") from error


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """In prose, a space follows a comma; in a row, it seldom does."""
    later_lines = cell.split("\n")[1:]
    return any(len(re.findall(f"{re.escape(delimiter)}(?! )", line)) >= max(width - 1, 1) for line in later_lines)


def _read_text(path: Path, fit: Fit) -> Sheet:
    text = _text(path)
    start = text[:_HEADER_WITHIN_CHARACTERS]
    delimiter = max(_DELIMITERS, key=lambda each: _best_row(_lines(path, start, each), fit)[0])
    *lines, end = _lines(path, f"{text}\nend", delimiter)  # An open quote takes in this last row too.
    _, header = _best_row(lines, fit)
    swallowing = [
        line
        for line in lines
        if any("\n" in cell and _holds_rows(cell, delimiter, len(lines[header].cells)) for cell in line.cells)
    ]
    if swallowing or end.cells != ["end"]:
        number = [*swallowing, end][0].number
        raise DataError(f"{path}, line {number}: a quote opens here, and is never closed. Close it, or remove it.")
    return Sheet([Line(number, [cell.strip() for cell in cells]) for number, cells in lines], header, delimiter)


def _cell_text(cell: Any) -> str:
    """As it is shown, where that matters: an id may be a number with a format that adds zeros."""
    value = int(cell.value) if isinstance(cell.value, float) and cell.value.is_integer() else cell.value
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return f"{value:0{len(cell.number_format)}}"
    return "" if value is None else str(value).strip()


def _worksheet_lines(path: Path, values: Any, formulas: Any) -> list[Line]:
    if values.max_row * values.max_column > _MOST_WORKBOOK_CELLS:
        raise DataError(
            f"{path}: the sheet '{values.title}' spans over {_MOST_WORKBOOK_CELLS:,} cells. Save it as CSV."
        )
    for value, formula in zip(chain(*values.rows), chain(*formulas.rows)):
        if formula.data_type == "f" and value.value is None and value.data_type == "n":
            raise DataError(f"{path}: the formula in {formula.coordinate} has no value yet. Open the file and save it.")
    rows = [list(map(_cell_text, row)) for row in values.rows]
    for merged in values.merged_cells.ranges:  # such as a patient's id beside all the patient's scans
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return [Line(number, cells[values.min_column - 1 :]) for number, cells in enumerate(rows, 1) if any(cells)]


def _read_workbook(path: Path, fit: Fit) -> Sheet:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _LARGEST_WORKBOOK_MIB * 2**20:
                raise DataError(f"{path}: it unpacks to more than {_LARGEST_WORKBOOK_MIB} MiB. Save the table as CSV.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of features, such as drop-down lists, that it would not write back
            values, formulas = (openpyxl.load_workbook(path, data_only=only) for only in (True, False))
    except (DataError, OSError):
        raise
    except Exception as error:  # The libraries raise whatever the broken bytes lead to.
        raise DataError(
            f"{path}: it is not a readable workbook, or has a password ({error}). {_HOW_TO_SAVE}"
        ) from error
    shown = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
    sheets = {sheet.title: _worksheet_lines(path, sheet, formulas[sheet.title]) for sheet in shown}
    fits = {title: _best_row(lines, fit) for title, lines in sheets.items() if lines}
    best = [title for title in fits if fits[title][0] == max(fits.values())[0]]
    if len(best) > 1 and fits[best[0]][0]:
        raise DataError(f"{path}: the sheets {listing(best)} could each be the table. Save the right one on its own.")
    return Sheet(sheets[best[0]], fits[best[0]][1]) if best else Sheet([], 0)


def read_sheet(path: Path, fit: Fit) -> Sheet:
    """With the delimiter, or of the worksheet, whose header fits best."""
    try:
        return (_read_workbook if path.suffix.lower() in (".xlsx", ".xlsm") else _read_text)(path, fit)
    except OSError as error:
        raise DataError(f"{path}: the table cannot be read ({error.strerror}). Check the path.") from error
