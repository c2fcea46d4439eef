"""Tables as people save them: in UTF-8, with any delimiter, letter case and column order, titles and blank rows."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from types import MappingProxyType
from typing import NamedTuple

from nodulenet.core.errors import DataError
from nodulenet.io.volumes import volume_suffix

Aliases = Mapping[str, str]
NO_ALIASES: Aliases = MappingProxyType({})
_HOW_TO_SAVE = 'Save the table as "CSV UTF-8".'
_USUAL_NAMES = {"seriesuid": "seriesinstanceuid"}  # as in LUNA25
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-")
YES_OR_NO = {"yes": 1.0, "true": 1.0, "1": 1.0, "no": 0.0, "false": 0.0, "0": 0.0}
_SUMMARIES = ("total", "sum", "mean", "average")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_DELIMITERS = ",;\t| "
# How far into a table its header may be.
_HEADER_WITHIN_CHARACTERS = 20_000
_HEADER_WITHIN_LINES = 50


class _Header(NamedTuple):
    delimiter: str
    line: int  # from 1
    names: list[str]  # by `plain_name`
    titles: list[str]  # as they are written


class _Record(NamedTuple):
    last_line: int  # A quoted cell may span several.
    cells: list[str]


def as_text_cell(text: str) -> str:
    """Keeps a spreadsheet from running text as a formula. `Row.text` undoes this."""
    is_formula = text.lstrip("' ").startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text


@dataclass(frozen=True)
class Row:
    """A row's cells by `plain_name`. A cell that is not what was asked for is a `DataError` that names its line."""

    path: Path
    line: int
    cells: dict[str, str]
    titles: Mapping[str, str]  # the columns' names as they are written

    def error(self, cause: str) -> DataError:
        """An error to raise, with the file and line before its cause."""
        return DataError(f"{self.path}, line {self.line}: {cause}")

    def has(self, column: str) -> bool:
        """Whether the cell holds a value: it is neither empty nor a word such as `NA`."""
        return self.cells.get(plain_name(column), "").lower() not in _MISSING

    def text(self, column: str) -> str:
        """The cell's text, which must not be empty."""
        value = self.cells.get(plain_name(column), "")
        if not value:
            raise self.error(f"'{column}' is empty. Fill it in, or remove the row.")
        unescaped = value.removeprefix("'")
        return unescaped if as_text_cell(unescaped) == value else value

    def _as_number(self, column: str) -> float:
        value = self.text(column).lstrip("'").replace("\N{MINUS SIGN}", "-")
        return float(value.replace(",", ".")) if _NUMBER.fullmatch(value) else math.nan

    def is_number(self, column: str) -> bool:
        """Whether the cell, which must not be empty, holds a finite number."""
        return math.isfinite(self._as_number(column))

    def number(self, column: str) -> float:
        """The cell as a finite number. A comma is a decimal mark."""
        if not self.is_number(column):
            advice = "Write a plain number, with no unit or thousands separator."
            raise self.error(f"'{column}' is '{self.text(column)}'. {advice}")
        return self._as_number(column)

    def yes_or_no(self, column: str) -> bool:
        """The cell as one of the words in `YES_OR_NO`."""
        if self.text(column).lower() not in YES_OR_NO:
            raise self.error(f"'{column}' is '{self.text(column)}'. Write yes or no.")
        return bool(YES_OR_NO[self.text(column).lower()])

    def integer(self, column: str) -> int:
        """The cell as a whole number."""
        number = self.number(column)
        if not number.is_integer():
            raise self.error(f"'{column}' is {number}. Write a whole number.")
        return int(number)


@lru_cache
def plain_name(name: str) -> str:
    """A column's name as names are compared: its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", name).lower()


def _decode(path: Path) -> str:
    try:
        text = path.read_bytes().decode("utf-8")
    except OSError as error:
        raise DataError(f"{path}: the table cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: this is not text in UTF-8. {_HOW_TO_SAVE}") from error
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text:
        raise DataError(f"{path}: this is not text in UTF-8. {_HOW_TO_SAVE}")
    return text


def _records(path: Path, text: str, delimiter: str) -> list[_Record]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [_Record(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Look for a stray quote.") from error
    return [record for record in records if any(record.cells)]


def _sources(column: str, names: list[str], aliases: Aliases) -> list[str]:
    """The names in a header that stand for a column: those that the user gave for it, or else its own."""
    plain_aliases = {plain_name(ours): theirs for ours, theirs in aliases.items()}
    own = plain_name(column)
    given = [plain_name(part) for part in plain_aliases.get(own, column).split("+")]
    if all(name in names for name in given):
        return given
    return [name for name in (own, _USUAL_NAMES.get(own)) if name in names][:1]


def _find_header(text: str, columns: tuple[str, ...], aliases: Aliases) -> _Header:
    """The first line and delimiter that give the most of the columns."""

    def columns_found(header: _Header) -> int:
        return len([column for column in columns if _sources(column, header.names, aliases)])

    lines = io.StringIO(text[:_HEADER_WITHIN_CHARACTERS], newline=None).readlines()[:_HEADER_WITHIN_LINES]
    options = []
    for number, line in enumerate(lines or [""], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            options.append(_Header(delimiter, number, list(map(plain_name, cells)), [cell.strip() for cell in cells]))
    return max(options, key=columns_found)


def _with_aliases(row: Row, sources: Mapping[str, list[str]]) -> Row:
    """A column with several sources, such as a box's sides, is their mean."""
    cells = dict(row.cells)
    for column, names in sources.items():
        if len(names) == 1:
            cells[column] = row.cells.get(names[0], "")
        else:
            cells[column] = str(fmean(row.number(name) for name in names))
    return replace(row, cells=cells)


def _is_summary(row: Row, first: str, known: Collection[str]) -> bool:
    """A spreadsheet's last row; unless a scan has that name, or the row says more in words, as our own tables do."""
    if first.lower().rstrip(":") not in _SUMMARIES or first in known:
        return False
    in_words = [name for name in row.cells if row.has(name) and not row.is_number(name)]
    return len(row.cells) > 1 and len(in_words) == 1


def _check_header(path: Path, header: _Header, columns: tuple[str, ...], aliases: Aliases) -> None:
    if missing := [column for column in columns if not _sources(column, header.names, aliases)]:
        raise DataError(
            f"{path}, line {header.line}: no column named {', '.join(missing)}. It needs {', '.join(columns)}. "
            "Rename its columns, or say which is which.",
            flags="--columns, or data.columns in a config",
        )
    if twice := [name for name in header.names if name and header.names.count(name) > 1]:
        raise DataError(f"{path}, line {header.line}: two columns are named '{twice[0]}'. Remove one.")


def _rows(
    path: Path, text: str, columns: tuple[str, ...], aliases: Aliases, known: Collection[str], added_lines: int = 0
) -> list[Row]:
    """`added_lines` were put before the file's own, and do not count in messages."""
    header = _find_header(text, columns, aliases)
    _check_header(path, header, columns, aliases)
    delimiter = header.delimiter
    names = header.names
    sources = {
        plain_name(column): found for column in (*aliases, *columns) if (found := _sources(column, names, aliases))
    }
    titles = dict(zip(names, header.titles))
    rows = []
    for last_line, cells in _records(path, text, delimiter):
        repeats_header = plain_name(cells[0]) == names[0] and [plain_name(cell) for cell in cells] == names
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if last_line <= header.line or repeats_header or is_comment:
            continue
        first_line = last_line - sum(cell.count("\n") for cell in cells)
        row = Row(path, first_line - added_lines, dict(zip(names, cells)), titles)
        if any("\n" in cell and cell.count(delimiter) >= len(columns) - 1 for cell in cells):
            raise row.error("a quote opens here, and takes in the rows after it. Close it, or remove it.")
        if _is_summary(row, cells[0], known):
            raise row.error(f"'{cells[0]}' looks like a spreadsheet's summary, not a scan. Remove the row.")
        if any(cells[len(names) :]):
            raise row.error(
                f"{len(cells)} values under {len(names)} columns. Quote any value that holds '{delimiter}'."
            )
        rows.append(_with_aliases(row, sources))
    return rows


def read_table(
    path: Path,
    columns: tuple[str, ...],
    aliases: Aliases = NO_ALIASES,
    known: Collection[str] = (),
    one_of: tuple[str, ...] = (),
) -> list[Row]:
    """The rows of a table that has at least `columns`. Every cell stays text until it is asked for as a number.

    `aliases` give the table's own name for a column, and `known` the ids of scans. It needs `one_of` these too.
    """
    text = _decode(path)
    if one_of:
        names = _find_header(text, one_of, aliases).names
        columns += (next((column for column in one_of if _sources(column, names, aliases)), one_of[0]),)
    return _rows(path, text, columns, aliases, known)


def read_ids(path: Path, where: tuple[str, str] | None = None, aliases: Aliases = NO_ALIASES) -> list[str]:
    """A table's `seriesuid` column, or a bare list with an id on each line. `where` is a column and its value."""
    text = _decode(path)
    columns = ("seriesuid",)
    header = _find_header(text, columns, aliases)
    added_lines = 0
    if not _sources("seriesuid", header.names, aliases):
        added_lines = 1
        without_end_delimiters = re.sub(r"[,;\t]+(?=\r?$)", "", text, flags=re.MULTILINE)
        text = f"seriesuid\n{without_end_delimiters}"
    rows = _rows(path, text, columns, aliases, known=(), added_lines=added_lines)
    if where:
        column, value = where
        rows = [row for row in rows if row.cells.get(column) == value]
    return list(dict.fromkeys(row.text("seriesuid") for row in rows))


def nearly_known(ids: Iterable[str], known: Collection[str]) -> list[str]:
    """Unknown ids that would be known but for letter case, a file's suffix, or the zeros that spreadsheets drop."""

    def bare(name: str) -> str:
        name = name.casefold()
        suffix = volume_suffix(Path(name)) or ".zip"
        return name.removesuffix(suffix).lstrip("0")

    bare_known = set(map(bare, known))
    return [name for name in ids if name not in known and bare(name) in bare_known]
