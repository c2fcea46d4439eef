"""`predictions.csv`: a valid LUNA16 submission, with a further column for each attribute."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from nodulenet.core.about import NOTICE
from nodulenet.core.files import write_text
from nodulenet.core.nodule import ATTRIBUTES
from nodulenet.io.columns import plain_name
from nodulenet.io.csv_writer import rows_text
from nodulenet.io.marks import POSITION_COLUMNS
from nodulenet.reporting.result import Result

# Programs may count on the order of released columns. An attribute that is in neither list follows them.
_FIRST_COLUMNS = (
    *("probability", "diameter_mm", "label", "type", "volume_mm3", "long_axis_mm", "short_axis_mm"),
    *("mean_diameter_mm", "mean_hu", "min_hu", "max_hu", "lung", "slice_number"),
    *("calcified", "spiculated", "solid_diameter_mm", "pleura_mm", "id", "exact_volume_mm3"),
)
_FIRST_OCCASIONAL_COLUMNS = ("remark", "category", "category_row", "notice", "review")
Records = Sequence[Mapping[str, Any]]


def _cells(record: Mapping[str, Any]) -> dict[str, Any]:
    cells = {"probability": 0.0, "outputs": {}, "given": {}, **record.get("outputs", {}), **record}
    return cells | {"notice": NOTICE if record.get("category") else None}


def _as_given(cell: str | None) -> str | Decimal | None:
    """A negative number is no formula, and must stay a number."""
    return Decimal(cell) if cell and re.fullmatch(r"-\d+(\.\d+)?", cell) else cell


def _in_order(records: Records) -> Records:
    """Points that have no nodule take their place among those that have."""
    return sorted(records, key=lambda record: record["label"]) if any("remark" in r for r in records) else records


def _columns(rows: Records) -> list[str]:
    learnt = [name for cells in rows for name in cells["outputs"]]
    columns = dict.fromkeys([*_FIRST_COLUMNS, *learnt, *_FIRST_OCCASIONAL_COLUMNS, *ATTRIBUTES])
    occasional = {*_FIRST_OCCASIONAL_COLUMNS, *(name for name, each in ATTRIBUTES.items() if each.is_occasional)}
    return [name for name in columns if name not in occasional or any(cells.get(name) for cells in rows)]


def predictions_text(scans: Mapping[str, Records]) -> str:
    """`scans` holds each scan's nodules, and points without one, as `nodules.json` has them."""
    found = [(name, _cells(record)) for name, records in scans.items() for record in _in_order(records)]
    columns = _columns([cells for _, cells in found])
    given = list(dict.fromkeys(column for _, cells in found for column in cells["given"]))
    ours = set(map(plain_name, (*POSITION_COLUMNS, *columns)))
    titles = [f"given_{column}" if plain_name(column) in ours else column for column in given]
    rows = [
        (name, *cells["center_mm"], *map(cells.get, columns), *(_as_given(cells["given"].get(each)) for each in given))
        for name, cells in found
    ]
    return rows_text([(*POSITION_COLUMNS, *columns, *titles), *rows])


def write_csv(result: Result, path: Path) -> None:
    """The table of one scan alone."""
    document = result.findings.document()
    write_text(path, predictions_text({result.findings.scan_id: document["nodules"] + document["unmeasured"]}))
