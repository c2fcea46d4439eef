"""The dates that order a patient's scans."""

from collections import Counter
from collections.abc import Mapping
from datetime import date

from nodulenet.core.errors import UsageError, listing
from nodulenet.core.findings import Findings

_REAL_YEARS = range(1902, 2300)  # Anonymisers also shift dates by up to two centuries, and keep their intervals.
_USUAL_DUMMIES = {date(year, 1, 1) for year in (1950, 1960, 1970, 1980, 1990, 2000)}


def parsed_date(given: date | str) -> date:
    """From a date, or from text such as 2024-02-29 or 20240229."""
    digits = str(given).strip().replace("-", "")
    try:
        return date.fromisoformat(f"{digits[:4]}-{digits[4:6]}-{digits[6:8]}")
    except ValueError as error:
        raise UsageError(f"'{given}' is not a date. Write it as 2024-02-29.", "--dates") from error


def study_dates(scans: Mapping[str, Findings], given: Mapping[str, date]) -> dict[str, date]:
    """By name: the `given` date, or else the study's own, unless it has none or an obvious dummy.

    The time of day plays no part: where dates are dummies, it would order years by the clock.
    """
    stated = {name: findings.source.get("study_date") for name, findings in scans.items() if name not in given}
    own = {name: date.fromisoformat(text) for name, text in stated.items() if text}
    studies = {(day, scans[name].source.get("study_uid") or name) for name, day in own.items()}
    shared = Counter(day for day, _ in studies)
    real = {
        name: day
        for name, day in own.items()
        if day.year in _REAL_YEARS and not (day in _USUAL_DUMMIES and shared[day] > 1)
    }
    return real | {name: day for name, day in given.items() if name in scans}


def required_dates(scans: Mapping[str, Findings], given: Mapping[str, date]) -> dict[str, date]:
    """As `study_dates`, but it raises `UsageError` unless every scan has one."""
    days = study_dates(scans, given)
    undated = [name for name in scans if name not in days]
    if not undated:
        return days
    stated = scans[undated[0]].source.get("study_date")
    cause = f"the study date {stated} is a dummy, so their order is unknown" if stated else "there is no study date"
    raise UsageError(f"{listing(undated)}: {cause}. Give the dates, one for each scan.", "--dates")
