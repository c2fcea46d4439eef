"""LUNA16-style tables of marks: annotations, findings to ignore, and predictions."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from nodulenet.findings import NODULE_TYPES, Point
from nodulenet.io.tables import Row, read_table

POSITION_COLUMNS = ("seriesuid", "coordX", "coordY", "coordZ")
UNKNOWN_DIAMETER_MM = 10.0


@dataclass(frozen=True)
class Annotation:
    center_mm: Point
    diameter_mm: float
    label: int | None = None  # its value in an instance mask
    type: str | None = None

    @property
    def place(self) -> str:
        return "({:.1f}, {:.1f}, {:.1f}) mm".format(*self.center_mm)


@dataclass(frozen=True)
class Prediction:
    center_mm: Point
    probability: float


def type_of_texture(texture: float) -> str:
    """From LIDC's texture rating: 1 is non-solid and 5 solid."""
    return "non-solid" if texture <= 2 else "part-solid" if texture < 4 else "solid"


def _centre(row: Row) -> Point:
    return row.number("coordX"), row.number("coordY"), row.number("coordZ")


def _type(row: Row) -> str | None:
    if row.has("texture"):
        return type_of_texture(row.number("texture"))
    named = row.text("type").lower() if row.has("type") else None
    if named is not None and named not in NODULE_TYPES:
        raise row.error(f"'type' is '{named}'. Write {', '.join(NODULE_TYPES)} or nothing, or rename the column.")
    return named


def read_annotations(path: Path, excluded: bool = False, with_types: bool = False) -> dict[str, list[Annotation]]:
    """By case id. Only findings to ignore may have an unknown diameter, written as -1."""
    cases = defaultdict(list)
    for row in read_table(path, (*POSITION_COLUMNS, "diameter_mm")):
        diameter = row.number("diameter_mm")
        if diameter <= 0 and not excluded:
            raise row.error(f"'diameter_mm' is {diameter:g}. A nodule needs a positive diameter.")
        label = row.integer("label") if row.has("label") else None
        kind = _type(row) if with_types else None
        annotation = Annotation(_centre(row), diameter if diameter > 0 else UNKNOWN_DIAMETER_MM, label, kind)
        cases[row.text("seriesuid")].append(annotation)
    return dict(cases)


def read_predictions(path: Path) -> dict[str, list[Prediction]]:
    cases = defaultdict(list)
    for row in read_table(path, (*POSITION_COLUMNS, "probability")):
        cases[row.text("seriesuid")].append(Prediction(_centre(row), row.number("probability")))
    return dict(cases)
