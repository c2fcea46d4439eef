"""What guidelines know of a nodule: its sizes, scan by scan. Sizes are whole tenths of a millimetre."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nodulenet.core.densities import can_be_non_solid, has_ground_glass
from nodulenet.core.nodule import NODULE_TYPES, Nodule
from nodulenet.core.words import counted

THICK_FROM_MM = 3.5  # Slices this far apart blur solid tissue into ground glass.
_ROUNDING_SLACK = 1e-6
_CORE_ERROR = 15  # as Lung-RADS has it for any diameter


def tenths(millimetres: float) -> int:
    """Half up, as guidelines round; Python's own `round` goes to the even digit."""
    return math.floor(10 * millimetres + 0.5 + _ROUNDING_SLACK)


def _type_for_grading(nodule: Nodule) -> str:
    """Its type, or a more solid one if the densities contradict it. A reader's choice stands."""
    if nodule.type is None or nodule.has_chosen_type:
        return nodule.type or "solid"
    sizes = nodule.diameter_mm, nodule.core_mm
    if nodule.type == "non-solid" and can_be_non_solid(*sizes):
        return "non-solid"
    return "part-solid" if nodule.type != "solid" and has_ground_glass(*sizes) else "solid"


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
    measured_core: int | None = None  # what is as dense as soft tissue, whatever the type
    has_chosen_type: bool = False  # by a reader
    is_calcified: bool = False  # in a benign pattern

    @classmethod
    def of(cls, nodule: Nodule) -> "Observation":
        """A nodule of unknown type counts as solid."""
        return cls("solid", 0).showing(nodule)

    def showing(self, nodule: Nodule) -> "Observation":
        """The same occasion, with the type and the sizes of this outline."""
        size = (tenths(nodule.long_axis_mm) + tenths(nodule.short_axis_mm) + 1) // 2
        kind = _type_for_grading(nodule)
        lengths = {"solid": nodule.long_axis_mm, "part-solid": nodule.solid_long_axis_mm or 0, "non-solid": 0}
        shown = replace(
            self,
            size=size,
            measured_core=min(tenths(nodule.core_mm), size),
            has_chosen_type=nodule.has_chosen_type,
            is_calcified=nodule.is_benignly_calcified,
        )
        return replace(shown.typed(kind), core_length=tenths(lengths[kind]))

    def typed(self, kind: str) -> "Observation":
        """With the solid component that it has as a nodule of that type."""
        core = {"solid": self.size, "part-solid": self.dense_part, "non-solid": 0}[kind]
        return replace(self, type=kind, core=core, core_length=0)

    @property
    def dense_part(self) -> int:
        """`measured_core`, which the histories of versions before 0.4 lack."""
        return self.core if self.measured_core is None else self.measured_core

    def core_gain(self, then: "Observation") -> int:
        """The growth of the solid component, as far as the measured core bears it out."""
        return min(self.core - then.core, self.dense_part - then.dense_part)

    def has_new_core(self, then: "Observation") -> bool:
        """Whether it had no solid component, and the measured core has since grown by more than its error."""
        return then.core == 0 and self.core_gain(then) > max(_CORE_ERROR, self.margin_to(then))

    @property
    def longest_core(self) -> int:
        """No shape is shorter than the sphere of its volume."""
        return max(self.core, self.core_length)

    def margin_to(self, other: "Observation") -> int:
        """The difference in size that the two scans' protocols alone may make."""
        return 0 if self.protocol == other.protocol else round(math.hypot(self.error, other.error))


def _has_changed_type(then: Observation, now: Observation) -> bool:
    """Whether its type differs, and the measured core has changed that way by more than its error."""
    if then.type == now.type or then.is_type_unsure or now.is_type_unsure:
        return False
    gain = now.dense_part - then.dense_part * now.size / max(then.size, 1)  # over its earlier share of the whole
    is_more_solid = NODULE_TYPES.index(now.type) < NODULE_TYPES.index(then.type)
    return (gain if is_more_solid else -gain) > max(_CORE_ERROR, now.margin_to(then))


def _with_one_type(run: Sequence[Observation]) -> list[Observation]:
    """The type is the last that a reader chose, or else the first from thin slices."""
    chosen = [each for each in reversed(run) if each.has_chosen_type]
    trusted = [*chosen, *(each for each in run if not each.is_type_unsure), run[0]][0]

    def typed(each: Observation) -> Observation:
        if each.is_type_unsure:  # Thick slices blur a core, so it keeps its share of the whole.
            each = replace(each, measured_core=round(trusted.dense_part * each.size / max(trusted.size, 1)))
        scale = each.typed(trusted.type).core / max(trusted.core, 1)
        return replace(each.typed(trusted.type), core_length=round(trusted.core_length * scale))

    return [each if each.type == trusted.type else typed(each) for each in run]


def with_steady_types(history: Sequence[Observation]) -> list[Observation]:
    """A change of label is not a change in the nodule: its type changes only where its measured core does."""
    runs = [[history[0]]]
    for now in history[1:]:
        steady = _with_one_type(runs[-1])
        first_sure = next((each for each in steady if not each.is_type_unsure), steady[0])
        if _has_changed_type(first_sure, now):
            runs.append([])
        runs[-1].append(now)
    return [each for run in runs for each in _with_one_type(run)]


def millimetres_in_words(size: int) -> str:
    """Such as "6.2 mm", from tenths."""
    return f"{size / 10:g} mm"


def interval_in_words(days: int) -> str:
    """In days, or from two months on in months."""
    return counted(days, "day") if days < 60 else counted(round(days / 30.44), "month")


@dataclass(frozen=True)
class Grade:
    """What a guideline says of a nodule or of an exam."""

    category: str
    row: str  # why: the row of the guideline's table, as a phrase
    urgency: int  # Higher is more urgent, within one guideline.


def most_urgent(grades: Sequence[Grade]) -> Grade:
    """Of equally urgent ones, the first."""
    return max(grades, key=lambda grade: grade.urgency)
