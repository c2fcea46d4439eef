"""Lung-RADS v2022, for screening CT. Sizes are tenths of a millimetre."""

from collections.abc import Sequence
from itertools import pairwise

from nodulenet.core.nodule import Nodule
from nodulenet.followup.guidelines.history import Grade, Observation, most_urgent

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
# For each row, the size from which each category holds.
_TABLE = {
    "solid, baseline": {0: "2", 60: "3", 80: "4A", 150: "4B"},
    "solid, new": {0: "2", 40: "3", 60: "4A", 80: "4B"},
    "solid, growing": {0: "4A", 80: "4B"},
    "part-solid, baseline, solid component": {0: "3", 60: "4A", 80: "4B"},
    "part-solid, new or growing solid component": {0: "4A", 40: "4B"},
    "non-solid, baseline or new": {0: "2", 300: "3"},
}
_SMALL_PART_SOLID = 60
_LARGE_NON_SOLID = 300
_GROWTH = 15
_CREEP = 3  # A smaller gain is within the error of measuring, and does not show that growth had begun.
_YEAR_DAYS = 366
_STEP_DOWN = {"4A": "3", "3": "2"}
_STEP_DOWN_AFTER_DAYS = {"4A": 80, "3": 170}  # about 3 and 6 months
_JUXTAPLEURAL_GAP_MM = 1
_JUXTAPLEURAL_BELOW_MM = 10
_LIKELY = 0.5


def _grade(category: str, row: str) -> Grade:
    return Grade(category, row, _ORDER.index(category))


def _from_table(row: str, size: int) -> Grade:
    start = max(start for start in _TABLE[row] if size >= start)
    end = min((start for start in _TABLE[row] if size < start), default=None)
    limits = []
    if start:
        limits.append(f"{start / 10:g} mm or more")
    if end:
        limits.append(f"under {end / 10:g} mm")
    return _grade(_TABLE[row][start], f"{row}: {', '.join(limits)}")


def _at_baseline(now: Observation) -> Grade:
    if now.type != "part-solid":
        return _from_table("solid, baseline" if now.type == "solid" else "non-solid, baseline or new", now.size)
    if now.size < _SMALL_PART_SOLID:
        return _grade("2", "part-solid, baseline: under 6 mm")
    return _from_table("part-solid, baseline, solid component", now.core)


def _when_new(now: Observation) -> Grade:
    if now.type != "part-solid":
        return _from_table("solid, new" if now.type == "solid" else "non-solid, baseline or new", now.size)
    if now.size < _SMALL_PART_SOLID:
        return _grade("3", "part-solid, new: under 6 mm (the row for a new solid component, 4A or more, fits too)")
    return _from_table("part-solid, new or growing solid component", now.core)


def _is_growth(gain: int, then: Observation, now: Observation) -> bool:
    return gain > max(_GROWTH, now.margin_to(then))


def _is_fast_growth(gain: int, then: Observation, now: Observation) -> bool:
    """By more than 1.5 mm within 12 months; or over a longer time, as fast."""
    return _is_growth(gain, then, now) and gain * _YEAR_DAYS > _GROWTH * (now.day - then.day)


def _grows_slowly(sizes: Sequence[int], history: Sequence[Observation]) -> bool:
    """It had begun to grow by the scan before, too slowly to count then, and has now gained over 1.5 mm in all."""
    return any(
        sizes[-2] - size >= _CREEP and _is_growth(sizes[-1] - size, then, history[-1])
        for size, then in zip(sizes[:-2], history)
    )


def _rows_of_growth(history: Sequence[Observation]) -> list[Grade]:
    """Every row of growth that the last observation fits."""
    *earlier, now = history
    grows_whole = any(_is_fast_growth(now.size - then.size, then, now) for then in earlier)
    if now.type == "non-solid":
        if grows_whole and now.size >= _LARGE_NON_SOLID:
            return [_grade("3", "non-solid, growing, 30 mm or more: there is no such row, so as at baseline")]
        return [_grade("2", "non-solid, growing: under 30 mm")] if grows_whole else []

    rows = []
    with_core = [then for then in earlier if "part-solid" in (now.type, then.type) or then.type == "non-solid"]
    has_new_core = earlier[-1].core == 0 < now.core
    if has_new_core or any(_is_fast_growth(now.core - then.core, then, now) for then in with_core):
        rows.append(_from_table("part-solid, new or growing solid component", now.core))
    if grows_whole and now.type == "solid":
        rows.append(_from_table("solid, growing", now.size))
    if grows_whole and now.type == "part-solid":
        rows.append(_grade("4A", "part-solid, growing as a whole: there is no such row, so at least 4A"))
    if _grows_slowly([each.size for each in history], history):
        rows.append(_grade("4B", f"{now.type}, slow growth over several screens"))
    if with_core and _grows_slowly([each.core for each in history], history):
        rows.append(_grade("4B", "solid component, slow growth over several screens"))
    return rows


def _when_not_growing(before: Observation, now: Observation, held: Grade, held_days: int) -> Grade:
    by_size = _at_baseline(now)
    if by_size.urgency > max(_at_baseline(before).urgency, held.urgency - 1):
        how = "enlarged" if now.size > before.size or now.core > before.core else "by its type, it has come"
        return _grade(by_size.category, f"{how} into a higher band; {by_size.row}")
    has_waited = held_days >= _STEP_DOWN_AFTER_DAYS.get(held.category, 0)
    if now.type == before.type == "non-solid" and has_waited:
        return _grade("2", "non-solid, stable or slowly growing")
    if now.gains_volume or max(now.size - before.size, now.core - before.core) > _GROWTH:
        return _grade(held.category, f"larger, but by no row of growth: it stays {held.category}")
    if held.category not in _STEP_DOWN or not has_waited:
        return _grade(held.category, f"no growth of over 1.5 mm in 12 months: it stays {held.category}")
    return _grade(_STEP_DOWN[held.category], f"{held.category}, with no growth in {held_days} days")


def grade_nodule(history: Sequence[Observation], others: Sequence[Observation] = ()) -> Grade:
    """The grade of a nodule's last observation. Other nodules do not bear on it."""
    held = _when_new(history[0]) if history[0].is_new else _at_baseline(history[0])
    held_since = history[0].day
    first = 0  # Growth that has been graded is not counted again.
    for index, (before, now) in enumerate(pairwise(history), 1):
        growth = _rows_of_growth(history[first : index + 1])
        grade = most_urgent([*growth, _when_not_growing(before, now, held, now.day - held_since)])
        if held.category == "4B" and grade.category != "4B":
            grade = _grade("4B", "it was 4B, which only a work-up can lower")
        if growth:
            first = index
        if growth or grade.category != held.category:
            held_since = now.day
        held = grade
    return held


def grade_exam(grades: Sequence[Grade], is_whole: bool) -> Grade:
    """The worst nodule's. 0 replaces only 1 to 3: a 4A or 4B needs its work-up whatever the rest of the lungs holds."""
    if not grades:
        return _grade("1", "no nodule was found") if is_whole else Grade("0", "part of the lungs was not searched", 0)
    worst = most_urgent(grades)
    if is_whole:
        return _grade(worst.category, f"its worst nodule; {worst.row}")
    if worst.urgency >= _ORDER.index("4A"):
        return _grade(worst.category, f"its worst nodule; {worst.row}; the scan is incomplete")
    row = f"part of the lungs was not searched; the worst nodule that was found is {worst.category}"
    return Grade("0", row, worst.urgency)


def offers(nodule: Nodule, grade: Grade) -> list[str]:
    """What a reader may find. The model's word alone changes no category."""
    found = []
    if (nodule.calcified or 0) >= _LIKELY:
        found.append("may be calcified: with a benign pattern it is 1")
    if grade.category == "2":
        return found
    touches_pleura = nodule.pleura_mm is not None and nodule.pleura_mm < _JUXTAPLEURAL_GAP_MM
    if touches_pleura and nodule.type == "solid" and nodule.mean_diameter_mm < _JUXTAPLEURAL_BELOW_MM:
        found.append("touches the pleura: if smooth, and oval, lentiform or triangular, it is 2")
    if (nodule.spiculated or 0) >= _LIKELY:
        found.append("may be spiculated, which would make it 4X")
    return found
