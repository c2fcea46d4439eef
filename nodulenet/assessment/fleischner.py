"""The Fleischner Society's advice of 2017, for incidental nodules at an age of 35 or more."""

from collections.abc import Sequence

from nodulenet.assessment.history import Grade, Sighting
from nodulenet.core.nodule import Nodule

NAME = "Fleischner 2017"
NOT_JUDGED = (
    "the patient's risk",
    "whether it applies (not under 35, nor with screening, immunosuppression or a known cancer)",
    "airway nodules",
    "cysts",
    "fat",
    "benign patterns of calcification",
    "the juxtapleural exception",
)
NEXT_STEP: dict[str, str] = {}  # Its categories are the advice itself.
_BANDS = ("under 6 mm", "6 to 8 mm", "over 8 mm")
_NOTHING = (0, "no routine follow-up")
_SMALL_SOLID = (1, "low risk: no routine follow-up; high risk: optional CT at 12 months")
_SEVERAL_SOLID = (5, "CT at 3-6 months; then at 18-24 months (optional at low risk)")
_NON_SOLID = (2, "CT at 6-12 months; then every 2 years up to 5")
_PART_SOLID = (6, "CT at 3-6 months; then yearly for 5 years while unchanged with a core under 6 mm, else work-up")
_SEVERAL_SUBSOLID = (6, "CT at 3-6 months; then by the most suspicious nodule")
# For each band, how urgent the advice is, and the advice.
_TABLE = {
    "one solid": (
        _SMALL_SOLID,
        (3, "CT at 6-12 months; then at 18-24 months (optional at low risk)"),
        (7, "consider CT at 3 months, PET/CT or tissue sampling"),
    ),
    "several solid": (_SMALL_SOLID, _SEVERAL_SOLID, _SEVERAL_SOLID),
    "one non-solid": (_NOTHING, _NON_SOLID, _NON_SOLID),
    "one part-solid": (_NOTHING, _PART_SOLID, _PART_SOLID),
    "several sub-solid": ((4, "CT at 3-6 months; optionally at 2 and 4 years"), _SEVERAL_SUBSOLID, _SEVERAL_SUBSOLID),
}
_GROWTH_MM = 2
_PERSISTS_DAYS = 80


def _millimetres(size: int) -> int:
    return (size + 5) // 10


def grade_nodule(history: Sequence[Sighting], others: Sequence[Sighting] = ()) -> Grade:
    """The advice for a nodule's last sighting, beside the `others` of that scan."""
    now = history[-1]
    size = _millimetres(history[-1].size)
    if any(size - _millimetres(then.size) >= _GROWTH_MM for then in history[:-1]):
        return Grade("has grown: the table does not apply, consider work-up", "growth of 2 mm or more", 8)
    subsolid = [then for then in history[:-1] if then.type != "solid"]
    if any(_millimetres(now.core) - _millimetres(then.core) >= _GROWTH_MM for then in subsolid):
        return Grade("has grown: the table does not apply, consider work-up", "a core grown by 2 mm or more", 8)
    if now.type == "part-solid" and _millimetres(now.core) >= 6 and now.day - history[0].day >= _PERSISTS_DAYS:
        return Grade("work-up", "part-solid, persisting with a core of 6 mm or more", 8)
    is_solid = now.type == "solid"
    has_company = any((other.type == "solid") == is_solid for other in others)
    row = f"several {'solid' if is_solid else 'sub-solid'}" if has_company else f"one {now.type}"
    band = (size >= 6) + (size > 8)
    urgency, advice = _TABLE[row][band]
    since = f"; no growth in {now.day - history[0].day} days" if now.day > history[0].day else ""
    return Grade(advice, f"{row}, {_BANDS[band]}{since}", urgency)


def grade_exam(grades: Sequence[Grade], is_whole: bool) -> Grade:
    worst = max(grades, key=lambda grade: grade.urgency, default=Grade(_NOTHING[1], "no nodule was found", 0))
    if is_whole:
        return worst
    return Grade(
        f"incomplete; for what was searched, {worst.category}",
        f"part of the lungs was not searched; {worst.row}",
        worst.urgency,
    )


def offers(nodule: Nodule, grade: Grade) -> list[str]:
    """What a reader may find. The model's word alone changes no advice."""
    conditions = {
        "may be calcified: with a benign pattern it needs no follow-up": (nodule.calcified or 0) >= 0.5,
        "may be spiculated, which counts towards high risk": (nodule.spiculated or 0) >= 0.5,
    }
    return [text for text, holds in conditions.items() if holds]
