"""What guidelines know of a nodule: its sizes, scan by scan. Sizes are whole tenths of a millimetre."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nodulenet.core.nodule import Nodule

THICK_FROM_MM = 3.5  # Slices this far apart blur solid tissue into ground glass.
_ROUNDING_SLACK = 1e-6


def tenths(millimetres: float) -> int:
    """Half up, as guidelines round; Python's own `round` goes to the even digit."""
    return math.floor(10 * millimetres + 0.5 + _ROUNDING_SLACK)


@dataclass(frozen=True)
class Observation:
    """A nodule in one scan."""

    type: str
    size: int  # the mean of the long and the short axis
    core: int = 0  # the solid component, as a sphere of its volume
    day: int = 0
    is_new: bool = False  # It was looked for in the scan before, and was not there.
    gains_volume: bool = False  # beyond noise, over the observations before
    core_length: int = 0  # the solid component's longest diameter, where that is known
    is_type_unsure: bool = False  # It rests on thick slices, and no reader has confirmed it.
    protocol: str = ""  # Observations with the same one were scanned and reconstructed alike.
    error: int = 0  # how far another protocol may move its size, at 95%

    @classmethod
    def of(cls, nodule: Nodule) -> "Observation":
        """A nodule of unknown type counts as solid, and one with an unknown core as all core."""
        return cls("solid", 0).showing(nodule)

    def showing(self, nodule: Nodule) -> "Observation":
        """The same occasion, with the type and the sizes of this outline."""
        size = (tenths(nodule.long_axis_mm) + tenths(nodule.short_axis_mm) + 1) // 2
        kind = nodule.type or "solid"
        if kind == "non-solid":
            return replace(self, type=kind, size=size, core=0, core_length=0)
        if kind == "solid" or nodule.solid_diameter_mm is None:
            return replace(self, type=kind, size=size, core=size, core_length=tenths(nodule.long_axis_mm))
        core = min(tenths(nodule.solid_diameter_mm), size)
        return replace(self, type=kind, size=size, core=core, core_length=tenths(nodule.solid_long_axis_mm or 0))

    @property
    def longest_core(self) -> int:
        """No shape is shorter than the sphere of its volume."""
        return max(self.core, self.core_length)

    def margin_to(self, other: "Observation") -> int:
        """The difference in size that the two scans' protocols alone may make."""
        return 0 if self.protocol == other.protocol else round(math.hypot(self.error, other.error))


def with_steady_types(history: Sequence[Observation]) -> list[Observation]:
    """A type from thick slices is replaced by the last sure one before it, or else by the first after it."""
    first_sure = next((observation for observation in history if not observation.is_type_unsure), history[0])
    steady = []
    trusted = first_sure
    for observation in history:
        if not observation.is_type_unsure:
            trusted = observation
        steady.append(observation if observation.type == trusted.type else _typed_like(observation, trusted))
    return steady


def _typed_like(observation: Observation, trusted: Observation) -> Observation:
    """Its core keeps its share of the whole, so that a nodule that has grown still shows it."""
    scale = observation.size / max(trusted.size, 1)
    core = round(trusted.core * scale)
    return replace(observation, type=trusted.type, core=core, core_length=round(trusted.core_length * scale))


@dataclass(frozen=True)
class Grade:
    """What a guideline says of a nodule or of an exam."""

    category: str
    row: str  # of the guideline's table, in words
    urgency: int  # Higher is more urgent, within one guideline.


def most_urgent(grades: Sequence[Grade]) -> Grade:
    """Of equally urgent ones, the first."""
    return max(grades, key=lambda grade: grade.urgency)
