"""What guidelines know of a nodule: its sizes, scan by scan. Sizes are whole tenths of a millimetre."""

import math
from dataclasses import dataclass

from nodulenet.core.nodule import Nodule


def tenths(millimetres: float) -> int:
    """Half up, as guidelines round; Python's own `round` goes to the even digit."""
    return math.floor(10 * millimetres + 0.5 + 1e-6)


@dataclass(frozen=True)
class Sighting:
    type: str
    size: int  # the mean of the long and the short axis
    core: int = 0  # the solid component
    day: int = 0
    is_new: bool = False  # It was looked for in the scan before, and was not there.
    gains_volume: bool = False  # beyond noise, since the sighting before

    @classmethod
    def of(cls, nodule: Nodule, day: int = 0, is_new: bool = False, gains_volume: bool = False) -> "Sighting":
        """A nodule of unknown type counts as solid, and one with an unknown core as all core."""
        size = (tenths(nodule.long_axis_mm) + tenths(nodule.short_axis_mm) + 1) // 2
        kind = nodule.type or "solid"
        solid_mm = nodule.solid_diameter_mm
        core = {"solid": size, "non-solid": 0}.get(kind, size if solid_mm is None else min(tenths(solid_mm), size))
        return cls(kind, size, core, day, is_new, gains_volume)


@dataclass(frozen=True)
class Grade:
    category: str
    row: str  # of the guideline's table, in words
    urgency: int
