"""Lung-RADS v2022, for screening CT. Sizes are tenths of a millimetre."""

from collections.abc import Sequence
from itertools import pairwise

from nodulenet.core.nodule import Nodule
from nodulenet.followup.guidelines.history import (
    Grade,
    Observation,
    interval_in_words,
    millimetres_in_words,
    most_urgent,
)

NAME = "Lung-RADS v2022"
NOT_JUDGED = (
    "airway nodules",
    "cysts",
    "fat",
    "popcorn and laminated calcification",
    "the juxtapleural exception",
    "signs of infection",
    "further signs of cancer (4X)",
)
CATEGORIES = ("1", "2", "3", "4A", "4B")  # from the mildest
NEXT_STEP = {
    "0": "compare with earlier scans, or complete the examination",
    **dict.fromkeys(("1", "2"), "screening CT in 12 months"),
    "3": "CT in 6 months",
    "4A": "CT in 3 months",
    "4B": "diagnostic work-up",
}
_SOLID = "a solid nodule"
_NEW_SOLID = "a new solid nodule"
_GROWING_SOLID = "a growing solid nodule"
_PART_SOLID = "a part-solid nodule with a solid component"
_GROWING_CORE = "a new or growing solid component"
_NON_SOLID = "a non-solid nodule"
# For each row, the size from which each category holds.
_TABLE = {
    _SOLID: {0: "2", 60: "3", 80: "4A", 150: "4B"},
    _NEW_SOLID: {0: "2", 40: "3", 60: "4A", 80: "4B"},
    _GROWING_SOLID: {0: "4A", 80: "4B"},
    _PART_SOLID: {0: "3", 60: "4A", 80: "4B"},
    _GROWING_CORE: {0: "4A", 40: "4B"},
    _NON_SOLID: {0: "2", 300: "3"},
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
    return Grade(category, row, CATEGORIES.index(category))


def _from_table(row: str, size: int) -> Grade:
    start = max(start for start in _TABLE[row] if size >= start)
    end = min((start for start in _TABLE[row] if size < start), default=None)
    if start and end:
        band = f"{start / 10:g} to under {millimetres_in_words(end)}"
    else:
        band = f"under {millimetres_in_words(end)}" if end else f"{millimetres_in_words(start)} or more"
    return _grade(_TABLE[row][start], f"{row} of {band}")


def _at_baseline(now: Observation) -> Grade:
    if now.type != "part-solid":
        return _from_table(_SOLID if now.type == "solid" else _NON_SOLID, now.size)
    if now.size < _SMALL_PART_SOLID:
        return _grade("2", "a part-solid nodule of under 6 mm")
    return _from_table(_PART_SOLID, now.core)


def _when_new(now: Observation) -> Grade:
    if now.type != "part-solid":
        return _from_table(_NEW_SOLID if now.type == "solid" else _NON_SOLID, now.size)
    if now.size < _SMALL_PART_SOLID:
        return _grade("3", "a new part-solid nodule of under 6 mm, which could also be read as a new solid component")
    return _from_table(_GROWING_CORE, now.core)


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
            return [_grade("3", "a growing non-solid nodule of 30 mm or more, graded as at baseline")]
        return [_grade("2", "a growing non-solid nodule of under 30 mm")] if grows_whole else []

    rows = []
    with_core = [then for then in earlier if "part-solid" in (now.type, then.type) or then.type == "non-solid"]
    has_new_core = earlier[-1].core == 0 and any(map(now.has_new_core, earlier))
    if has_new_core or any(_is_fast_growth(now.core_gain(then), then, now) for then in with_core):
        rows.append(_from_table(_GROWING_CORE, now.core))
    if grows_whole and now.type == "solid":
        rows.append(_from_table(_GROWING_SOLID, now.size))
    if grows_whole and now.type == "part-solid":
        rows.append(_grade("4A", "a part-solid nodule that is growing as a whole"))
    if _grows_slowly([each.size for each in history], history):
        rows.append(_grade("4B", f"a {now.type} nodule that has grown slowly over several scans"))
    if with_core and _grows_slowly([min(each.core, each.dense_part) for each in history], history):
        rows.append(_grade("4B", "a solid component that has grown slowly over several scans"))
    return rows


def _when_not_growing(before: Observation, now: Observation, held: Grade, held_days: int) -> Grade:
    by_size = _at_baseline(now)
    if by_size.urgency > max(_at_baseline(before).urgency, held.urgency - 1):
        return _grade(by_size.category, f"{by_size.row}, which has reached that size since the last scan")
    has_waited = held_days >= _STEP_DOWN_AFTER_DAYS.get(held.category, 0)
    if now.type == before.type == "non-solid" and has_waited:
        return _grade("2", "a non-solid nodule that is stable or growing slowly")
    nodule = f"a {now.type} nodule that was category {held.category}"
    if now.gains_volume or max(now.size - before.size, now.core_gain(before)) > _GROWTH:
        return _grade(held.category, f"{nodule} and has enlarged, but by less than Lung-RADS counts as growth")
    stable = f"{nodule} and has not grown in {interval_in_words(held_days)}"
    if held.category not in _STEP_DOWN:
        return _grade(held.category, stable)
    if not has_waited:
        return _grade(held.category, f"{stable}, which is too short a time to lower it")
    return _grade(_STEP_DOWN[held.category], stable)


def grade_nodule(history: Sequence[Observation], others: Sequence[Observation] = ()) -> Grade:
    """The grade of a nodule's last observation. Other nodules do not bear on it."""
    if history[-1].is_calcified:
        return _grade("1", "a nodule with a benign pattern of calcification")
    held = _when_new(history[0]) if history[0].is_new else _at_baseline(history[0])
    held_since = history[0].day
    first = 0  # Growth that has been graded is not counted again.
    for index, (before, now) in enumerate(pairwise(history), 1):
        growth = _rows_of_growth(history[first : index + 1])
        grade = most_urgent([*growth, _when_not_growing(before, now, held, now.day - held_since)])
        if held.category == "4B" and grade.category != "4B":
            grade = _grade("4B", "a nodule that was category 4B, which only a work-up can lower")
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
        return worst
    if worst.urgency >= CATEGORIES.index("4A"):
        return _grade(worst.category, f"{worst.row}; the scan is incomplete")
    row = f"part of the lungs was not searched; the most suspicious nodule found is category {worst.category}"
    return Grade("0", row, worst.urgency)


def offers(nodule: Nodule, grade: Grade) -> list[str]:
    """What a reader may find. The model's word alone changes no category."""
    found: list[str] = []
    if grade.category in ("1", "2"):
        return found
    touches_pleura = nodule.pleura_mm is not None and nodule.pleura_mm < _JUXTAPLEURAL_GAP_MM
    if touches_pleura and nodule.type == "solid" and nodule.mean_diameter_mm < _JUXTAPLEURAL_BELOW_MM:
        found.append("touches the pleura: if it is smooth, and oval, lentiform or triangular, it is category 2")
    if (nodule.spiculated or 0) >= _LIKELY:
        found.append("may be spiculated, which would make it 4X")
    return found
