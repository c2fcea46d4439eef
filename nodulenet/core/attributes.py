"""How an attribute of a nodule is declared. `Nodule`'s fields are the table; every output reads it from there."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, get_type_hints

OWN_SCHEME = "99NODULENET"  # for what the standard's tables have no code for
_LONGEST_CODE_VALUE = 16
_LONGEST_CODE_MEANING = 64


class Code(NamedTuple):
    """A DICOM coded concept."""

    value: str
    scheme: str
    meaning: str


class Unit(NamedTuple):
    """As pages write it, and as DICOM codes it. A value is multiplied by `scale` to be in it."""

    symbol: str
    code: Code
    scale: float = 1


MM = Unit(" mm", Code("mm", "UCUM", "millimeter"))
MM3 = Unit(" mm³", Code("mm3", "UCUM", "cubic millimeter"))
HU = Unit(" HU", Code("[hnsf'U]", "UCUM", "Hounsfield unit"))
SHARE = Unit("%", Code("%", "UCUM", "Percent"), scale=100)
NO_UNIT = Unit("", Code("1", "UCUM", "no units"))


def own_code(value: str, meaning: str) -> Code:
    """A code of this product's own scheme, cut to the lengths that DICOM allows."""
    return Code(value[:_LONGEST_CODE_VALUE], OWN_SCHEME, meaning[:_LONGEST_CODE_MEANING])


@dataclass(frozen=True)
class Attribute:
    """One thing that is said of a nodule. Each is a key of the JSON and a column of the tables."""

    label: str
    unit: Unit | None = None  # None for text
    digits: int = 1  # on pages, after scaling
    code: Code | None = None  # With one, it is in the SR.
    method: Code | None = None
    value_codes: Mapping[str, Code] = field(default_factory=dict, hash=False)
    is_shown: bool = False  # in the pages' table and in the viewer
    is_occasional: bool = False  # Its column exists only where some nodule has a value.
    name: str = ""  # It and the type come from the field that it annotates.
    type: Any = None

    def in_words(self, value: Any) -> str:
        """A value as pages show it, with its unit."""
        if value is None:
            return "–"  # noqa: RUF001
        if self.unit is None:
            return str(value)
        shown = round(value * self.unit.scale, self.digits) + 0.0
        step = 10.0**-self.digits
        if self.unit is SHARE and not step <= shown <= self.unit.scale - step:  # No estimate is a certainty.
            return f"<{step:g}%" if shown < step else f">{self.unit.scale - step:g}%"
        return f"{shown:.{self.digits}f}{self.unit.symbol}"


def attributes_of(record: type) -> dict[str, Attribute]:
    """The table of a dataclass whose fields are annotated with attributes, by name and in their order."""
    hints = get_type_hints(record, include_extras=True)
    table = {}
    for name in (each.name for each in fields(record)):
        for attribute in getattr(hints[name], "__metadata__", ()):
            table[name] = replace(attribute, name=name, type=hints[name].__origin__)
    return table


def learnt_attribute(name: str, value: float | str) -> Attribute:
    """The attribute of an output that a user's model has learnt."""
    unit = None if isinstance(value, str) else NO_UNIT
    return Attribute(name, unit, digits=2, code=own_code(name, name), is_shown=True, name=name, type=type(value))
