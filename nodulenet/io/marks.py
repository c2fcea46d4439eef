"""LUNA16-style tables of marks: annotations, findings to ignore, and predictions."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nodulenet.core.nodule import NODULE_TYPES, Point
from nodulenet.io.columns import plain_name
from nodulenet.io.tables import NO_ALIASES, YES_OR_NO, Aliases, Row, read_table

POSITION_COLUMNS = ("seriesuid", "coordX", "coordY", "coordZ")
UNKNOWN_DIAMETER_MM = 10.0
UNLABELLED = 2**16 - 1  # Among instance labels, a voxel that may be lesion or background.
_TYPE_NAMES = {
    "solid": "solid",
    **dict.fromkeys(("partsolid", "partlysolid", "semisolid", "psn"), "part-solid"),
    **dict.fromkeys(("nonsolid", "groundglass", "puregroundglass", "ggo", "ggn"), "non-solid"),
}
_SIZE_NAMES = re.compile("diam|radius|size|width|^[wd]$")
# On LIDC's scales, averaged over readers. Texture 1 is non-solid and 5 solid; calcification 6 is none.
_NON_SOLID_UP_TO_TEXTURE = 2
_SOLID_FROM_TEXTURE = 4
_CALCIFIED_BELOW_RATING = 5.5
_SPICULATED_FROM_RATING = 3


@dataclass(frozen=True)
class Annotation:
    """A finding that a table marks. Its centre is x, y, z in LPS millimetres."""

    center_mm: Point
    diameter_mm: float
    label: int | None = None  # its value in an instance mask
    # What outputs can learn, by `plain_name`: the table's other columns, or the readers' ratings.
    values: Mapping[str, float | str] = field(default_factory=dict, hash=False)
    has_size: bool = True  # If not, its diameter is a stand-in.

    @property
    def type(self) -> str | None:
        """Solid, part-solid or non-solid; None if that is not known."""
        return str(self.values["type"]) if "type" in self.values else None

    @property
    def place(self) -> str:
        """The centre, as messages give it."""
        return "({:.1f}, {:.1f}, {:.1f}) mm".format(*self.center_mm)


@dataclass(frozen=True)
class Prediction:
    """A finding that a detector marks. Its centre is x, y, z in LPS millimetres."""

    center_mm: Point
    probability: float


def type_named(text: str) -> str | None:
    """The nodule type that a cell or a class name spells, if it spells one."""
    return _TYPE_NAMES.get(plain_name(text))


def _type_of(texture: float) -> str:
    if texture <= _NON_SOLID_UP_TO_TEXTURE:
        return "non-solid"
    if texture < _SOLID_FROM_TEXTURE:
        return "part-solid"
    return "solid"


def with_derived_values(ratings: Mapping[str, float | str]) -> dict[str, float | str]:
    """Adds what follows from LIDC's ratings: `type`, and `calcified` and `spiculated` as 0 or 1."""
    values = dict(ratings)
    texture = ratings.get("texture")
    if isinstance(texture, float):
        values["type"] = _type_of(texture)
    calcification = ratings.get("calcification")
    if isinstance(calcification, float):
        values.setdefault("calcified", float(calcification < _CALCIFIED_BELOW_RATING))
    spiculation = ratings.get("spiculation")
    if isinstance(spiculation, float):
        values.setdefault("spiculated", float(spiculation >= _SPICULATED_FROM_RATING))
    return values


def _centre(row: Row) -> Point:
    return row.number("coordX"), row.number("coordY"), row.number("coordZ")


def _value(row: Row, column: str) -> float | str:
    if column == "texture" or row.is_number(column):
        return row.number(column)
    text = row.text(column)
    return (type_named(text) or text) if column == "type" else YES_OR_NO.get(text.lower(), text)


def other_values(row: Row, columns: Collection[str]) -> dict[str, float | str]:
    """A row's cells but those of `columns`, as numbers where they are numbers, or yes or no."""
    known = set(map(plain_name, columns))
    return {name: _value(row, name) for name in row.cells if name not in known and row.has(name)}


def _values(row: Row) -> dict[str, float | str]:
    values = with_derived_values(other_values(row, (*POSITION_COLUMNS, "label")))
    if "type" in values and values["type"] not in NODULE_TYPES:
        raise row.error(f"'type' is '{values['type']}'. Write {', '.join(NODULE_TYPES)} or nothing, or rename it.")
    return values


def read_annotations(
    path: Path,
    excluded: bool = False,
    with_values: bool = False,
    aliases: Aliases = NO_ALIASES,
    known: Collection[str] = (),
) -> dict[str, list[Annotation]]:
    """A table's annotations by case id; `with_values` keeps its other columns too.

    Only findings to ignore, `excluded`, may have an unknown diameter, written as -1. A table may have no diameters.
    """
    cases = defaultdict(list)
    optional = ("label", "type", "texture") if with_values else ()
    rows = read_table(path, POSITION_COLUMNS, aliases, known, optional)
    # A column that may be a size under another name must not pass for none.
    has_sizes = any(_SIZE_NAMES.search(name) for row in rows[:1] for name in row.cells) or "diameter_mm" in aliases
    for row in read_table(path, (*POSITION_COLUMNS, "diameter_mm"), aliases, known, optional) if has_sizes else rows:
        diameter = row.number("diameter_mm") if has_sizes else UNKNOWN_DIAMETER_MM
        if diameter <= 0 and not excluded:
            raise row.error(f"'diameter_mm' is {diameter:g}. A nodule needs a positive diameter.")
        if diameter <= 0:
            diameter = UNKNOWN_DIAMETER_MM
        label = row.integer("label") if row.has("label") else None
        values = _values(row) if with_values else {}
        annotation = Annotation(_centre(row), diameter, label, values, has_sizes)
        cases[row.text("seriesuid")].append(annotation)
    return dict(cases)


def read_predictions(
    path: Path, aliases: Aliases = NO_ALIASES, known: Collection[str] = ()
) -> dict[str, list[Prediction]]:
    """A table's predictions by case id. `aliases` and `known` are as in `read_table`."""
    cases = defaultdict(list)
    for row in read_table(path, (*POSITION_COLUMNS, "probability"), aliases, known):
        cases[row.text("seriesuid")].append(Prediction(_centre(row), row.number("probability")))
    return dict(cases)


def read_point_columns(path: Path, aliases: Aliases = NO_ALIASES) -> dict[str, list[dict[str, str]]]:
    """For each of `read_points`'s positions, the table's other cells as they are written, by their columns' names."""
    sources = {plain_name(part) for column in POSITION_COLUMNS for part in aliases.get(column, column).split("+")}
    cases = defaultdict(list)
    for row in read_table(path, POSITION_COLUMNS, aliases):
        cells = {title: row.cells.get(name, "") for name, title in row.titles.items() if name and name not in sources}
        cases[row.text("seriesuid")].append(cells)
    return dict(cases)


def read_points(path: Path, aliases: Aliases = NO_ALIASES) -> dict[str, list[Point]]:
    """A table's positions by case id, as x, y, z in LPS millimetres."""
    cases = defaultdict(list)
    for row in read_table(path, POSITION_COLUMNS, aliases):
        cases[row.text("seriesuid")].append(_centre(row))
    return dict(cases)
