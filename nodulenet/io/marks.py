"""LUNA16-style tables of marks: annotations, findings to ignore, and predictions."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nodulenet.core.nodule import NODULE_TYPES, Point
from nodulenet.io.tables import NO_ALIASES, YES_OR_NO, Aliases, Row, plain_name, read_table

POSITION_COLUMNS = ("seriesuid", "coordX", "coordY", "coordZ")
UNKNOWN_DIAMETER_MM = 10.0


@dataclass(frozen=True)
class Annotation:
    center_mm: Point
    diameter_mm: float
    label: int | None = None  # its value in an instance mask
    # What outputs can learn, by `plain_name`: the table's other columns, or the readers' ratings.
    values: Mapping[str, float | str] = field(default_factory=dict, hash=False)

    @property
    def type(self) -> str | None:
        return str(self.values["type"]) if "type" in self.values else None

    @property
    def place(self) -> str:
        return "({:.1f}, {:.1f}, {:.1f}) mm".format(*self.center_mm)


@dataclass(frozen=True)
class Prediction:
    center_mm: Point
    probability: float


def with_derived_values(ratings: Mapping[str, float | str]) -> dict[str, float | str]:
    """Adds what follows from LIDC's ratings. Texture 1 is non-solid and 5 solid; calcification 6 is none."""
    texture, calcification, spiculation = (ratings.get(name) for name in ("texture", "calcification", "spiculation"))
    values = dict(ratings)
    if isinstance(texture, float):
        values["type"] = "non-solid" if texture <= 2 else "part-solid" if texture < 4 else "solid"
    if isinstance(calcification, float):
        values.setdefault("calcified", float(calcification < 5.5))
    if isinstance(spiculation, float):
        values.setdefault("spiculated", float(spiculation >= 3))
    return values


def _centre(row: Row) -> Point:
    return row.number("coordX"), row.number("coordY"), row.number("coordZ")


def _value(row: Row, column: str) -> float | str:
    if column == "texture" or row.is_number(column):
        return row.number(column)
    text = row.text(column)
    return text.lower() if column == "type" else YES_OR_NO.get(text.lower(), text)


def _values(row: Row) -> dict[str, float | str]:
    known = {plain_name(column) for column in (*POSITION_COLUMNS, "label")}
    values = with_derived_values({name: _value(row, name) for name in row.cells if name not in known and row.has(name)})
    if values.get("type", NODULE_TYPES[0]) not in NODULE_TYPES:
        raise row.error(f"'type' is '{values['type']}'. Write {', '.join(NODULE_TYPES)} or nothing, or rename it.")
    return values


def read_annotations(
    path: Path,
    excluded: bool = False,
    with_values: bool = False,
    aliases: Aliases = NO_ALIASES,
    known: Collection[str] = (),
) -> dict[str, list[Annotation]]:
    """By case id. Only findings to ignore may have an unknown diameter, written as -1."""
    cases = defaultdict(list)
    for row in read_table(path, (*POSITION_COLUMNS, "diameter_mm"), aliases, known):
        diameter = row.number("diameter_mm")
        if diameter <= 0 and not excluded:
            raise row.error(f"'diameter_mm' is {diameter:g}. A nodule needs a positive diameter.")
        label = row.integer("label") if row.has("label") else None
        values = _values(row) if with_values else {}
        annotation = Annotation(_centre(row), diameter if diameter > 0 else UNKNOWN_DIAMETER_MM, label, values)
        cases[row.text("seriesuid")].append(annotation)
    return dict(cases)


def read_predictions(
    path: Path, aliases: Aliases = NO_ALIASES, known: Collection[str] = ()
) -> dict[str, list[Prediction]]:
    cases = defaultdict(list)
    for row in read_table(path, (*POSITION_COLUMNS, "probability"), aliases, known):
        cases[row.text("seriesuid")].append(Prediction(_centre(row), row.number("probability")))
    return dict(cases)


def read_points(path: Path, aliases: Aliases = NO_ALIASES) -> dict[str, list[Point]]:
    cases = defaultdict(list)
    for row in read_table(path, POSITION_COLUMNS, aliases):
        cases[row.text("seriesuid")].append(_centre(row))
    return dict(cases)
