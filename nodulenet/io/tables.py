"""Tables as people save them: any delimiter, encoding, letter case and column order, with titles and blank rows."""

import codecs
import csv
import io
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from nodulenet.errors import DataError
from nodulenet.io.volumes import volume_suffix

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-")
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
        return self.cells.get(_plain(column), "").lower() not in _MISSING

    def text(self, column: str) -> str:
        value = self.cells.get(_plain(column), "")
        if not value:
            raise self.error(f"'{column}' is empty. Fill it in, or remove the row.")
        return value[1:] if value.startswith("'") and as_text_cell(value[1:]) == value else value

    def number(self, column: str) -> float:
        value = self.text(column).lstrip("'").replace("\N{MINUS SIGN}", "-")
        number = float(value.replace(",", ".")) if _NUMBER.fullmatch(value) else math.nan
        if not math.isfinite(number):
            raise self.error(f"'{column}' is '{value}'. Write a plain number, with no unit or thousands separator.")
        return number

    def integer(self, column: str) -> int:
        number = self.number(column)
        if not number.is_integer():
            raise self.error(f"'{column}' is {number}. Write a whole number.")
        return int(number)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _decode(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: the table cannot be read ({error.strerror}). Check the path.") from error
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{path}: this is a workbook or an archive. Save the table as CSV.")
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:4]:
        encodings = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8", "cp1252"]
    for encoding in encodings:
        try:
            return raw.decode(encoding).replace("\ufeff", "").rstrip("\x1a\0")
        except UnicodeDecodeError:
            continue
    raise DataError(f"{path}: this is not text in a known encoding. Save it as CSV in UTF-8.")


def _records(path: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(reader.line_num, [cell.strip().strip("\0") for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Look for a stray quote.") from error
    return [(line, cells) for line, cells in records if any(cells)]


def _find_header(path: Path, text: str, columns: tuple[str, ...]) -> tuple[str, int, list[str]]:
    """The delimiter, line and names of the line that has the most of the columns."""
    wanted = {_plain(column) for column in columns}
    lines = io.StringIO(text[:20_000], newline=None).readlines()[:50] or [""]
    options = [
        (
            delimiter,
            number,
            [_plain(cell) for cell in next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])],
        )
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t| "
    ]
    return max(options, key=lambda option: len(wanted & set(option[2])))


def _rows(path: Path, text: str, columns: tuple[str, ...]) -> list[Row]:
    delimiter, header_line, names = _find_header(path, text, columns)
    if missing := [column for column in columns if _plain(column) not in names]:
        raise DataError(
            f"{path}, line {header_line}: no column named {', '.join(missing)}. It needs {', '.join(columns)}."
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise DataError(f"{path}, line {header_line}: two columns are named '{twice[0]}'. Remove one.")
    rows = []
    for line, cells in _records(path, text, delimiter):
        is_header = [_plain(cell) for cell in cells] == names if _plain(cells[0]) == names[0] else False
        if line <= header_line or is_header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        rows.append(Row(path, line - sum(cell.count("\n") for cell in cells), dict(zip(names, cells))))
        if any("\n" in cell and cell.count(delimiter) >= len(columns) - 1 for cell in cells):
            raise rows[-1].error("a quote opens here, and takes in the rows after it. Close it, or remove it.")
        if cells[0].lower().rstrip(":") in _SUMMARIES:
            raise rows[-1].error(f"'{cells[0]}' looks like a spreadsheet's summary, not a scan. Remove the row.")
        if any(cells[len(names) :]):
            raise rows[-1].error(
                f"{len(cells)} values under {len(names)} columns. Quote any value that holds '{delimiter}'."
            )
    return rows


def read_table(path: Path, columns: tuple[str, ...]) -> list[Row]:
    """The rows of a table that has at least `columns`. Every cell stays text until it is asked for as a number."""
    return _rows(path, _decode(path), columns)


def read_ids(path: Path, where: tuple[str, str] | None = None) -> list[str]:
    """A table's `seriesuid` column, or a bare list with an id on each line. `where` is a column and its value."""
    text = _decode(path)
    if "seriesuid" not in _find_header(path, text, ("seriesuid",))[2]:
        text = "seriesuid,\n" + re.sub(r"[;\t]+$", "", text, flags=re.MULTILINE)
    rows = [row for row in _rows(path, text, ("seriesuid",)) if where is None or row.cells.get(where[0]) == where[1]]
    return list(dict.fromkeys(row.text("seriesuid") for row in rows))


def nearly_known(ids: Iterable[str], known: Collection[str]) -> list[str]:
    """Unknown ids that would be known but for letter case, a file's suffix, or the zeros that spreadsheets drop."""

    def bare(name: str) -> str:
        name = name.casefold()
        return name.removesuffix(volume_suffix(Path(name)) or ".zip").lstrip("0")

    bare_known = set(map(bare, known))
    return [name for name in ids if name not in known and bare(name) in bare_known]
