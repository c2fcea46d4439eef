"""The Fleischner Society's advice of 2017, for incidental nodules at an age of 35 or more."""

from collections.abc import Sequence
from enum import Enum

from nodulenet.core.nodule import Nodule
from nodulenet.followup.guidelines.history import Grade, Observation, interval_in_words, most_urgent

NAME = "Fleischner 2017"
NOT_JUDGED = (
    "the patient's risk",
    "whether it applies (not under 35, nor with screening, immunosuppression or a known cancer)",
    "airway nodules",
    "cysts",
    "fat",
    "popcorn and laminated calcification",
    "the juxtapleural exception",
)
NEXT_STEP: dict[str, str] = {}  # Its categories are the advice itself.


class Advice(Enum):
    """From the mildest to the most urgent."""

    NOTHING = "no routine follow-up"
    ENDED = "no further follow-up"
    SMALL_SOLID = "low risk: no routine follow-up; high risk: optional CT at 12 months"
    NON_SOLID = "CT at 6-12 months; then every 2 years up to 5"
    SOLID = "CT at 6-12 months; then at 18-24 months (optional at low risk)"
    SMALL_SUBSOLIDS = "CT at 3-6 months; optionally at 2 and 4 years"
    SOLIDS = "CT at 3-6 months; then at 18-24 months (optional at low risk)"
    SUBSOLIDS = "CT at 3-6 months; then by the most suspicious nodule"
    PART_SOLID = "CT at 3-6 months; then yearly for 5 years while unchanged with a core under 6 mm, else work-up"
    LARGE_SOLID = "consider CT at 3 months, PET/CT or tissue sampling"
    GROWN = "has grown: the table does not apply, consider work-up"
    WORK_UP = "work-up"
    TISSUE = "PET/CT, biopsy or resection"

    def for_row(self, row: str) -> Grade:
        """This advice, as given by that row."""
        return Grade(self.value, row, list(Advice).index(self))


CATEGORIES = tuple(advice.value for advice in Advice)
# For each band, the whole millimetres at which it starts.
_BANDS = {0: "under 6 mm", 6: "6 to 8 mm", 9: "over 8 mm"}
_TABLE = {
    "one solid": (Advice.SMALL_SOLID, Advice.SOLID, Advice.LARGE_SOLID),
    "several solid": (Advice.SMALL_SOLID, Advice.SOLIDS, Advice.SOLIDS),
    "one non-solid": (Advice.NOTHING, Advice.NON_SOLID, Advice.NON_SOLID),
    "one part-solid": (Advice.NOTHING, Advice.PART_SOLID, Advice.PART_SOLID),
    "several sub-solid": (Advice.SMALL_SUBSOLIDS, Advice.SUBSOLIDS, Advice.SUBSOLIDS),
}
_ROWS = {
    "one solid": "a solid nodule of",
    "several solid": "one of several solid nodules, of",
    "one non-solid": "a non-solid nodule of",
    "one part-solid": "a part-solid nodule of",
    "several sub-solid": "one of several sub-solid nodules, of",
}
_GROWTH_MM = 2
_SUSPECT_CORE_MM = 6
_LARGE_CORE_ABOVE_MM = 8
_PERSISTS_DAYS = 80
_SOLID_SCHEDULE_DAYS = 2 * 365
_SUBSOLID_SCHEDULE_DAYS = 5 * 365
_LIKELY = 0.5


def _millimetres(size: int) -> int:
    """From tenths, half up."""
    return (size + 5) // 10


def _is_growth(gain: int, then: Observation, now: Observation) -> bool:
    """The gain is rounded, and not the two sizes: 6.4 and 7.5 mm are not 2 mm apart."""
    return _millimetres(gain) >= _GROWTH_MM and gain > now.margin_to(then)


def _has_growing_core(then: Observation, now: Observation) -> bool:
    """By its longest diameter, which must not rest on a change of label alone."""
    is_measured = then.type == now.type or now.core_gain(then) > 0
    return is_measured and _is_growth(now.longest_core - then.longest_core, then, now)


def _beyond_the_table(history: Sequence[Observation]) -> Grade | None:
    *earlier, now = history
    subsolid = [then for then in earlier if then.type != "solid"]
    if any(_has_growing_core(then, now) for then in subsolid):
        return Advice.TISSUE.for_row("a solid component that has grown by 2 mm or more")
    core_mm = _millimetres(now.longest_core) if now.type == "part-solid" else 0
    if core_mm > _LARGE_CORE_ABOVE_MM:
        return Advice.TISSUE.for_row("a part-solid nodule with a solid component of over 8 mm")
    if core_mm >= _SUSPECT_CORE_MM and now.day - history[0].day >= _PERSISTS_DAYS:
        return Advice.WORK_UP.for_row("a persistent part-solid nodule with a solid component of 6 mm or more")
    if any(_is_growth(now.size - then.size, then, now) for then in earlier):
        return Advice.GROWN.for_row("a nodule that has grown by 2 mm or more")
    return None


def grade_nodule(history: Sequence[Observation], others: Sequence[Observation] = ()) -> Grade:
    """The advice for a nodule's last observation, beside the `others` of that scan."""
    if history[-1].is_calcified:
        return Advice.NOTHING.for_row("a nodule with a benign pattern of calcification")
    if urgent := _beyond_the_table(history):
        return urgent
    now = history[-1]
    is_solid = now.type == "solid"
    stable_days = 0 if now.gains_volume else now.day - history[0].day
    # It is a sub-solid nodule's longer schedule if it has ever been one.
    was_always_solid = all(observation.type == "solid" for observation in history)
    if stable_days >= (_SOLID_SCHEDULE_DAYS if was_always_solid else _SUBSOLID_SCHEDULE_DAYS):
        return Advice.ENDED.for_row(f"a {now.type} nodule that has been stable for {interval_in_words(stable_days)}")

    rows = [f"one {now.type}"]
    if any((other.type == "solid") == is_solid for other in others):
        # Its own row still holds where it is the stricter one.
        rows.insert(0, "several solid" if is_solid else "several sub-solid")
    band = sum(_millimetres(now.size) >= start for start in _BANDS) - 1
    size = list(_BANDS.values())[band]
    course = f", which has not grown in {interval_in_words(stable_days)}" if stable_days else ""
    if now.gains_volume:
        course = ", which has enlarged, but by under 2 mm"
    return most_urgent([_TABLE[row][band].for_row(f"{_ROWS[row]} {size}{course}") for row in rows])


def grade_exam(grades: Sequence[Grade], is_whole: bool) -> Grade:
    """The most suspicious nodule leads."""
    worst = most_urgent(grades) if grades else Advice.NOTHING.for_row("no nodule was found")
    if is_whole:
        return worst
    return Grade(
        f"incomplete; for what was searched, {worst.category}",
        f"part of the lungs was not searched; {worst.row}",
        worst.urgency,
    )


def offers(nodule: Nodule, grade: Grade) -> list[str]:
    """What a reader may find. The model's word alone changes no advice."""
    may_be_spiculated = (nodule.spiculated or 0) >= _LIKELY and not nodule.is_benignly_calcified
    return ["may be spiculated, which counts towards high risk"] if may_be_spiculated else []
