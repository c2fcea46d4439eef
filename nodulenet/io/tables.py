"""Tables as people save them: in any letter case and column order, with titles and blank rows."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from pathlib import Path
from statistics import fmean
from types import MappingProxyType

from nodulenet.core.errors import DataError
from nodulenet.io.columns import own_names, plain_name, resembles
from nodulenet.io.sheets import Line, Sheet, read_sheet
from nodulenet.io.volumes import volume_suffix

Aliases = Mapping[str, str]
NO_ALIASES: Aliases = MappingProxyType({})
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-", "?", "unknown", "unk", "not known")
YES_OR_NO = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}
_SUMMARIES = ("total", "sum", "mean", "average")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
        """The cell as one of the words in `YES_OR_NO`, or as 1 or 0."""
        value = YES_OR_NO.get(self.text(column).lower(), self._as_number(column))
        if value not in (0, 1):
            raise self.error(f"'{column}' is '{self.text(column)}'. Write yes or no.")
        return bool(value)

    def integer(self, column: str) -> int:
        """The cell as a whole number."""
        number = self.number(column)
        if not number.is_integer():
            raise self.error(f"'{column}' is {number}. Write a whole number.")
        return int(number)


def _sources(column: str, names: list[str], aliases: Aliases) -> list[str]:
    """The names in a header that stand for a column: those that the user gave for it, or else its own."""
    plain_aliases = {plain_name(ours): theirs for ours, theirs in aliases.items()}
    own = plain_name(column)
    given = [plain_name(part) for part in plain_aliases.get(own, column).split("+")]
    if all(name in names for name in given):
        return given
    return [own] if own in names else []


def _names(titles: list[str], columns: Collection[str], aliases: Aliases) -> list[str]:
    """A header's names. What the user has said of a column comes before what its name suggests."""
    names = list(map(plain_name, titles))
    claimed = {name for column in aliases for name in _sources(column, names, aliases)}
    unmapped = [column for column in columns if not _sources(column, names, aliases)]
    return [name if name in claimed else own for name, own in zip(names, own_names(titles, unmapped))]


def _sheet(path: Path, columns: tuple[str, ...], aliases: Aliases) -> Sheet:
    def fit(cells: list[str]) -> int:
        names = _names(cells, columns, aliases)
        return sum(bool(_sources(column, names, aliases)) for column in columns)

    return read_sheet(path, fit)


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


def _checked_names(
    path: Path, header: Line, columns: tuple[str, ...], optional: tuple[str, ...], aliases: Aliases
) -> list[str]:
    names = _names(header.cells, columns + optional, aliases)
    place = f"{path}, line {header.number}"
    if missing := [column for column in columns if not _sources(column, names, aliases)]:
        raise DataError(
            f"{place}: no column named {', '.join(missing)}. It needs {', '.join(columns)}. "
            "Rename its columns, or say which is which.",
            flags="--columns, or data.columns in a config",
        )
    if twice := [title for title, name in zip(header.cells, names) if name and names.count(name) > 1]:
        raise DataError(f"{place}: two columns mean the same: '{twice[0]}' and '{twice[1]}'. Remove one.")
    used = {name for column in (*columns, *optional, *aliases) for name in _sources(column, names, aliases)}
    others = [title for title, name in zip(header.cells, names) if name not in used]
    for column, title in product(optional, others):
        if not _sources(column, names, aliases) and resembles(title, column):
            raise DataError(
                f"{place}: the column '{title}' may or may not mean '{column}'. If it does, rename it to that; "
                f"if not, add an empty column '{column}'."
            )
    return names


def _rows(
    path: Path,
    sheet: Sheet,
    columns: tuple[str, ...],
    optional: tuple[str, ...],
    aliases: Aliases,
    known: Collection[str],
) -> list[Row]:
    header, *lines = sheet.lines[sheet.header :] or [Line(1, [""])]
    names = _checked_names(path, header, columns, optional, aliases)
    sources = {plain_name(column): found for column in aliases if (found := _sources(column, names, aliases))}
    titles = dict(zip(names, header.cells))
    rows = []
    for number, cells in lines:
        repeats_header = all(
            plain_name(cell) == plain_name(title) for cell, title in zip_longest(cells, header.cells, fillvalue="")
        )
        if repeats_header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        row = Row(path, number, dict(zip(names, cells)), titles)
        if _is_summary(row, cells[0], known):
            raise row.error(f"'{cells[0]}' looks like a spreadsheet's summary, not a scan. Remove the row.")
        if any(cells[len(names) :]):
            advice = f"Quote any value that holds '{sheet.delimiter}'." if sheet.delimiter else "Add a header."
            raise row.error(f"{len(cells)} values under {len(names)} columns. {advice}")
        rows.append(_with_aliases(row, sources))
    return rows


def read_table(
    path: Path,
    columns: tuple[str, ...],
    aliases: Aliases = NO_ALIASES,
    known: Collection[str] = (),
    optional: tuple[str, ...] = (),
) -> list[Row]:
    """The rows of a table that has at least `columns`. Every cell stays text until it is asked for as a number.

    `aliases` give the table's own name for a column, and `known` the ids of scans. A header that only resembles one of
    the `optional` columns is refused, since that column would otherwise be dropped without a word.
    """
    return _rows(path, _sheet(path, columns or optional, aliases), columns, optional, aliases, known)


def read_ids(path: Path, where: tuple[str, str] | None = None, aliases: Aliases = NO_ALIASES) -> list[str]:
    """A table's `seriesuid` column, or a bare list with an id on each line. `where` is a column and its value."""
    columns = ("seriesuid",)
    sheet = _sheet(path, columns, aliases)
    if not sheet.lines or not _sources("seriesuid", _names(sheet.lines[sheet.header].cells, columns, aliases), aliases):
        lines = [Line(number, [cells[0].rstrip(";"), *cells[1:]]) for number, cells in sheet.lines]
        sheet = Sheet([Line(0, list(columns)), *(line for line in lines if any(line.cells))], 0, sheet.delimiter)
    rows = _rows(path, sheet, columns, (), aliases, known=())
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
