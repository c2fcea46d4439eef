"""Tables as people save them: any delimiter, encoding, letter case and column order, with titles and blank rows."""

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

from nodulenet.base.errors import DataError
from nodulenet.io.volumes import volume_suffix

Aliases = Mapping[str, str]
NO_ALIASES: Aliases = MappingProxyType({})
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-")
YES_OR_NO = {"yes": 1.0, "true": 1.0, "1": 1.0, "no": 0.0, "false": 0.0, "0": 0.0}
_SUMMARIES = ("total", "sum", "mean", "average")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text_cell(text: str) -> str:
    """Keeps a spreadsheet from running text as a formula. `Row.text` undoes this."""
    return f"'{text}" if text.lstrip("' ").startswith(_FORMULA_STARTS) else text


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, cause: str) -> DataError:
        return DataError(f"{self.path}, line {self.line}: {cause}")

    def has(self, column: str) -> bool:
        return self.cells.get(plain_name(column), "").lower() not in _MISSING

    def text(self, column: str) -> str:
        value = self.cells.get(plain_name(column), "")
        if not value:
            raise self.error(f"'{column}' is empty. Fill it in, or remove the row.")
        return value[1:] if value.startswith("'") and as_text_cell(value[1:]) == value else value

    def _as_number(self, column: str) -> float:
        value = self.text(column).lstrip("'").replace("\N{MINUS SIGN}", "-")
        return float(value.replace(",", ".")) if _NUMBER.fullmatch(value) else math.nan

    def is_number(self, column: str) -> bool:
        return math.isfinite(self._as_number(column))

    def number(self, column: str) -> float:
        if not self.is_number(column):
            advice = "Write a plain number, with no unit or thousands separator."
            raise self.error(f"'{column}' is '{self.text(column)}'. {advice}")
        return self._as_number(column)

    def yes_or_no(self, column: str) -> bool:
        if self.text(column).lower() not in YES_OR_NO:
            raise self.error(f"'{column}' is '{self.text(column)}'. Write yes or no.")
        return bool(YES_OR_NO[self.text(column).lower()])

    def integer(self, column: str) -> int:
        number = self.number(column)
        if not number.is_integer():
            raise self.error(f"'{column}' is {number}. Write a whole number.")
        return int(number)


@lru_cache
def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _decode(path: Path) -> str:
    from charset_normalizer import from_bytes

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: the table cannot be read ({error.strerror}). Check the path.") from error
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{path}: this is a workbook or an archive. Save the table as CSV.")
    text = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False).best()
    if text is None:
        raise DataError(f"{path}: this is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    return str(text).replace("\ufeff", "").rstrip("\x1a\0")


def _records(path: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(reader.line_num, [cell.strip().strip("\0") for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Look for a stray quote.") from error
    return [(line, cells) for line, cells in records if any(cells)]


def _sources(column: str, names: list[str], aliases: Aliases) -> list[str]:
    """The names in a header that stand for a column: those that the user gave for it, or else its own."""
    given = {plain_name(ours): theirs for ours, theirs in aliases.items()}.get(plain_name(column), column)
    options = ([plain_name(part) for part in given.split("+")], [plain_name(column)])
    return next((option for option in options if set(option) <= set(names)), [])


def _find_header(text: str, columns: tuple[str, ...], aliases: Aliases) -> tuple[str, int, list[str]]:
    """The delimiter, line and names of the line that has the most of the columns."""
    options = []
    for number, line in enumerate(io.StringIO(text[:20_000], newline=None).readlines()[:50] or [""], 1):
        for delimiter in ",;\t| ":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            options.append((delimiter, number, [plain_name(cell) for cell in cells]))
    return max(options, key=lambda option: sum(bool(_sources(column, option[2], aliases)) for column in columns))


def _with_aliases(row: Row, sources: Mapping[str, list[str]]) -> Row:
    """A column with several sources, such as a box's sides, is their mean."""
    cells = dict(row.cells)
    for column, names in sources.items():
        cells[column] = row.cells.get(names[0], "") if len(names) == 1 else str(fmean(map(row.number, names)))
    return replace(row, cells=cells)


def _is_summary(row: Row, first: str, known: Collection[str]) -> bool:
    """A spreadsheet's last row; unless a scan has that name, or the row says more in words, as our own tables do."""
    if first.lower().rstrip(":") not in _SUMMARIES or first in known:
        return False
    return len(row.cells) > 1 and sum(row.has(name) and not row.is_number(name) for name in row.cells) == 1


def _rows(path: Path, text: str, columns: tuple[str, ...], aliases: Aliases, known: Collection[str]) -> list[Row]:
    delimiter, header_line, names = _find_header(text, columns, aliases)
    if missing := [column for column in columns if not _sources(column, names, aliases)]:
        raise DataError(
            f"{path}, line {header_line}: no column named {', '.join(missing)}. It needs {', '.join(columns)}. "
            "Rename its columns, or say which is which.",
            flags="--columns, or data.columns in a config",
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise DataError(f"{path}, line {header_line}: two columns are named '{twice[0]}'. Remove one.")
    sources = {plain_name(column): found for column in aliases if (found := _sources(column, names, aliases))}
    rows = []
    for line, cells in _records(path, text, delimiter):
        is_header = plain_name(cells[0]) == names[0] and [plain_name(cell) for cell in cells] == names
        if line <= header_line or is_header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        row = Row(path, line - sum(cell.count("\n") for cell in cells), dict(zip(names, cells)))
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
    path: Path, columns: tuple[str, ...], aliases: Aliases = NO_ALIASES, known: Collection[str] = ()
) -> list[Row]:
    """The rows of a table that has at least `columns`. Every cell stays text until it is asked for as a number.

    `aliases` give the table's own name for a column, and `known` the ids of scans.
    """
    return _rows(path, _decode(path), columns, aliases, known)


def read_ids(path: Path, where: tuple[str, str] | None = None, aliases: Aliases = NO_ALIASES) -> list[str]:
    """A table's `seriesuid` column, or a bare list with an id on each line. `where` is a column and its value."""
    text = _decode(path)
    if not _sources("seriesuid", _find_header(text, ("seriesuid",), aliases)[2], aliases):
        text = "seriesuid\n" + re.sub(r"[,;\t]+(?=\r?$)", "", text, flags=re.MULTILINE)
    rows = _rows(path, text, ("seriesuid",), aliases, ())
    return list(
        dict.fromkeys(row.text("seriesuid") for row in rows if not where or row.cells.get(where[0]) == where[1])
    )


def nearly_known(ids: Iterable[str], known: Collection[str]) -> list[str]:
    """Unknown ids that would be known but for letter case, a file's suffix, or the zeros that spreadsheets drop."""

    def bare(name: str) -> str:
        name = name.casefold()
        return name.removesuffix(volume_suffix(Path(name)) or ".zip").lstrip("0")

    bare_known = set(map(bare, known))
    return [name for name in ids if name not in known and bare(name) in bare_known]
