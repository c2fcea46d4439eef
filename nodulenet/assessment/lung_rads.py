"""Lung-RADS v2022, for screening CT."""

from collections.abc import Sequence
from itertools import pairwise

from nodulenet.assessment.history import Grade, Sighting
from nodulenet.core.nodule import Nodule

NAME = "Lung-RADS v2022"
NOT_JUDGED = (
    "airway nodules",
    "cysts",
    "fat",
    "benign patterns of calcification",
    "the juxtapleural exception",
    "signs of infection",
    "further signs of cancer (4X)",
)
_ORDER = ("1", "2", "3", "4A", "4B")
NEXT_STEP = {
    "0": "compare with earlier scans, or complete the examination",
    **dict.fromkeys(("1", "2"), "screening CT in 12 months"),
    "3": "CT in 6 months",
    "4A": "CT in 3 months",
    "4B": "diagnostic work-up",
}
# For each row, the size in tenths of a millimetre from which each category holds.
_TABLE = {
    "solid, baseline": ((0, "2"), (60, "3"), (80, "4A"), (150, "4B")),
    "solid, new": ((0, "2"), (40, "3"), (60, "4A"), (80, "4B")),
    "solid, growing": ((0, "4A"), (80, "4B")),
    "part-solid, baseline, solid component": ((0, "3"), (60, "4A"), (80, "4B")),
    "part-solid, new or growing solid component": ((0, "4A"), (40, "4B")),
    "non-solid, baseline or new": ((0, "2"), (300, "3")),
}
_SMALL_PART_SOLID = 60
_GROWTH = 15
_YEAR_DAYS = 366
_STEPS_DOWN = {"4A": ("3", 80), "3": ("2", 170)}  # after about 3 and 6 months


def _grade(category: str, row: str) -> Grade:
    return Grade(category, row, _ORDER.index(category))


def _from_table(row: str, size: int) -> Grade:
    bands = _TABLE[row]
    index = max(index for index, (start, _) in enumerate(bands) if size >= start)
    limits = [f"{bands[index][0] / 10:g} mm or more"] * (index > 0)
    limits += [f"under {start / 10:g} mm" for start, _ in bands[index + 1 : index + 2]]
    return _grade(bands[index][1], f"{row}: {', '.join(limits)}")


def _at_baseline(now: Sighting) -> Grade:
    if now.type != "part-solid":
        return _from_table("solid, baseline" if now.type == "solid" else "non-solid, baseline or new", now.size)
    if now.size < _SMALL_PART_SOLID:
        return _grade("2", "part-solid, baseline: under 6 mm")
    return _from_table("part-solid, baseline, solid component", now.core)


def _when_new(now: Sighting) -> Grade:
    if now.type != "part-solid":
        return _from_table("solid, new" if now.type == "solid" else "non-solid, baseline or new", now.size)
    if now.size < _SMALL_PART_SOLID:
        return _grade("3", "part-solid, new: under 6 mm (the row for a new solid component, 4A or more, fits too)")
    return _from_table("part-solid, new or growing solid component", now.core)


def _grows(gain: int, days: int) -> bool:
    """By more than 1.5 mm within 12 months; or over a longer time, as fast."""
    return gain * _YEAR_DAYS > _GROWTH * max(days, _YEAR_DAYS)


def _when_growing(history: Sequence[Sighting]) -> Grade | None:
    *earlier, now = history
    whole = any(_grows(now.size - then.size, now.day - then.day) for then in earlier)
    subsolid = [then for then in earlier if not now.type == then.type == "solid"]
    core = earlier[-1].core == 0 < now.core or any(
        _grows(now.core - then.core, now.day - then.day) for then in subsolid
    )
    if now.type == "non-solid":
        if whole and now.size >= 300:
            return _grade("3", "non-solid, growing, 30 mm or more: there is no such row, so as at baseline")
        return _grade("2", "non-solid, growing: under 30 mm") if whole else None
    if core:  # also if it has become solid all through
        return _from_table("part-solid, new or growing solid component", now.core)
    if now.type == "solid" and whole:
        return _from_table("solid, growing", now.size)
    if len(history) > 2 and now.size - history[0].size > _GROWTH:
        return _grade("4B", f"{now.type}, slow growth over several screens")
    return None


def _when_not_growing(before: Sighting, now: Sighting, held: Grade, held_days: int) -> Grade:
    by_size = _at_baseline(now)
    if by_size.urgency > max(_at_baseline(before).urgency, held.urgency - 1):
        how = "enlarged" if now.size > before.size or now.core > before.core else "by its type, it has come"
        return _grade(by_size.category, f"{how} into a higher band; {by_size.row}")
    lower, wait = _STEPS_DOWN.get(held.category, (held.category, 0))
    if now.type == "non-solid" and before.type == "non-solid" and held_days >= wait:
        return _grade("2", "non-solid, stable or slowly growing")
    if now.gains_volume or now.size - before.size > _GROWTH:
        return _grade(held.category, f"larger, but by no row of growth: it stays {held.category}")
    if lower == held.category or held_days < wait:
        return _grade(held.category, f"no growth of over 1.5 mm in 12 months: it stays {held.category}")
    return _grade(lower, f"{held.category}, unchanged or smaller after {held_days} days")


def grade_nodule(history: Sequence[Sighting], others: Sequence[Sighting] = ()) -> Grade:
    """The grade of a nodule's last sighting. Other nodules do not bear on it."""
    held = _when_new(history[0]) if history[0].is_new else _at_baseline(history[0])
    since = history[0].day
    first = 0  # Growth that has been graded is not counted again.
    for index, (before, now) in enumerate(pairwise(history), 1):
        growing = _when_growing(history[first : index + 1])
        first = index if growing else first
        grade = growing or _when_not_growing(before, now, held, now.day - since)
        if held.category == "4B" and grade.category != "4B":
            grade = _grade("4B", "it was 4B, which only a work-up can lower")
        since = now.day if growing or grade.category != held.category else since
        held = grade
    return held


def grade_exam(grades: Sequence[Grade], is_whole: bool) -> Grade:
    worst = max(grades, key=lambda grade: grade.urgency, default=None)
    if not is_whole:
        found = f"; the worst nodule that was found is {worst.category}" if worst else ""
        return Grade("0", f"part of the lungs was not searched{found}", 0)
    return _grade(worst.category, f"its worst nodule; {worst.row}") if worst else _grade("1", "no nodule was found")


def offers(nodule: Nodule, grade: Grade) -> list[str]:
    """What a reader may find. The model's word alone changes no category."""
    is_juxtapleural = nodule.type == "solid" and nodule.pleura_mm is not None and nodule.pleura_mm < 1
    conditions = {
        "may be calcified: with a benign pattern it is 1": (nodule.calcified or 0) >= 0.5,
        "touches the pleura: if smooth, and oval, lentiform or triangular, it is 2": (
            is_juxtapleural and nodule.mean_diameter_mm < 10 and grade.category != "2"
        ),
        "may be spiculated, which would make it 4X": (nodule.spiculated or 0) >= 0.5 and grade.category != "2",
    }
    return [text for text, holds in conditions.items() if holds]
