"""Change in size over a series of scans, with its uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.core.words import StrEnum

# The standard deviation of one measurement of an unchanged nodule, by diameter and slice step.
# scripts/benchmarks/followup.py measures it. These are no less than that, nor than 0.05 and 0.2 mm.
_DIAMETERS_MM = (5, 7, 12, 20)
_STEPS_MM = (1.25, 3, 5)
_LOG_VOLUME_SD = ((0.05, 0.09, 0.25), (0.05, 0.05, 0.18), (0.05, 0.05, 0.11), (0.12, 0.12, 0.15))
_MEAN_DIAMETER_SD_MM = ((0.2, 0.2, 0.65), (0.2, 0.2, 0.6), (0.45, 0.45, 0.6), (1.0, 1.0, 1.1))
# QIBA's coefficient of variation of one volume in real rescans with thin slices. It gives none under 6 mm.
_PUBLISHED_CV = {6: 0.29, 7: 0.23, 8: 0.19, 9: 0.16, 10: 0.14, 11: 0.12, 12: 0.11}
OTHER_PROTOCOL = 1.5  # times the simulated noise
INTERVAL_SDS = 1.96
_OTHER_STEP_FROM = math.log(1.28)
_SMALLEST_VOLUME_MM3 = 0.1
Interval = tuple[float, float]


class Change(StrEnum):
    """What a scan shows of a tracked nodule. docs/guidelines.md defines each. The most telling come first."""

    GROWING = "growing"
    NEW = "new"
    NOT_COVERED = "not covered"
    SHRINKING = "shrinking"
    RESOLVED = "resolved"
    BASELINE = "baseline"
    STABLE = "stable"
    REJECTED = "rejected"
    DOUBTFUL = "doubtful"
    ABSENT = "absent"  # It was looked for, and had not come yet. Tables have no row for that.


@dataclass(frozen=True)
class Protocol:
    """How a scan was made, as far as that moves sizes."""

    step_mm: float
    maker: str | None = None
    kernel: str | None = None

    @classmethod
    def of(cls, findings: Findings) -> "Protocol":
        """That of the findings' scan."""
        return cls(float(findings.grid.spacing.max()), findings.source.get("maker"), findings.source.get("kernel"))

    def differences(self, other: "Protocol") -> list[str]:
        """In words; none if the two are alike."""
        differences = [name for name in ("maker", "kernel") if getattr(self, name) != getattr(other, name)]
        if abs(math.log(self.step_mm / other.step_mm)) > _OTHER_STEP_FROM:
            differences.append("slice step")
        return differences


@dataclass(frozen=True)
class Measurement:
    """A nodule's size on one day."""

    nodule: Nodule
    day: date
    protocol: Protocol

    @property
    def log_volume(self) -> float:
        """Of cubic millimetres."""
        return math.log(max(self.nodule.exact_volume_mm3, _SMALLEST_VOLUME_MM3))

    def noise_factor(self, other: "Measurement") -> float:
        """What the simulated noise is multiplied by when the two are compared."""
        return OTHER_PROTOCOL if self.protocol.differences(other.protocol) else 1

    def volume_noise(self, factor: float = 1) -> float:
        """The standard deviation of `log_volume`: the simulated one times `factor`, and what real rescans add.

        It is never less than the published one. Scaling that too would hide the doubling of an 8 mm nodule.
        """
        diameter_mm = self.nodule.diameter_mm
        published = np.interp(diameter_mm, list(_PUBLISHED_CV), list(_PUBLISHED_CV.values()))
        thin = np.interp(diameter_mm, _DIAMETERS_MM, [row[0] for row in _LOG_VOLUME_SD])
        return math.sqrt((factor * self._looked_up(_LOG_VOLUME_SD)) ** 2 + max(published**2 - thin**2, 0))

    @property
    def diameter_noise_mm(self) -> float:
        """The standard deviation of the mean diameter."""
        return self._looked_up(_MEAN_DIAMETER_SD_MM)

    def _looked_up(self, table: tuple[tuple[float, ...], ...]) -> float:
        by_diameter = [np.interp(self.protocol.step_mm, _STEPS_MM, row) for row in table]
        return float(np.interp(self.nodule.diameter_mm, _DIAMETERS_MM, by_diameter))


@dataclass(frozen=True)
class Growth:
    """From the measurement of `since` to a later one. Intervals hold 95%."""

    change: Change  # stable, growing or shrinking
    days: int
    volume_change_percent: float
    volume_change_interval: Interval
    diameter_change_mm: float  # of the mean diameter
    diameter_change_interval: Interval
    doubling_days: float | None  # negative for a halving; None if stable
    doubling_interval: Interval | None
    since: date
    earlier_diameter_mm: float  # the mean diameter then
    last_step: "Growth | None" = None  # from the scan before alone, in a series of more than two
    doubling_scans: int = 2  # If more, the doubling time is fitted to all scans; if not, it is of these two.


def _percent(log_ratio: float) -> float:
    return round(100 * math.expm1(log_ratio), 1) + 0.0


def _doubling(rate: float, margin: float) -> tuple[float, Interval]:
    """From a daily gain of the log volume that is further from zero than its margin."""
    low, middle, high = (round(math.log(2) / each, 1) for each in (rate + margin, rate, rate - margin))
    return middle, (low, high)


def growth_between(earlier: Measurement, later: Measurement) -> Growth:
    """Of two measurements on different days."""
    factor = earlier.noise_factor(later)
    margin = INTERVAL_SDS * math.hypot(earlier.volume_noise(factor), later.volume_noise(factor))
    margin_mm = INTERVAL_SDS * factor * math.hypot(earlier.diameter_noise_mm, later.diameter_noise_mm)
    days = (later.day - earlier.day).days
    gain = later.log_volume - earlier.log_volume
    gain_mm = later.nodule.mean_diameter_mm - earlier.nodule.mean_diameter_mm
    stable = Growth(
        change=Change.STABLE,
        days=days,
        volume_change_percent=_percent(gain),
        volume_change_interval=(_percent(gain - margin), _percent(gain + margin)),
        diameter_change_mm=round(gain_mm, 1) + 0.0,
        diameter_change_interval=(round(gain_mm - margin_mm, 1) + 0.0, round(gain_mm + margin_mm, 1) + 0.0),
        doubling_days=None,
        doubling_interval=None,
        since=earlier.day,
        earlier_diameter_mm=earlier.nodule.mean_diameter_mm,
    )
    if abs(gain) <= margin:
        return stable
    doubling_days, doubling_interval = _doubling(gain / days, margin / days)
    change = Change.GROWING if gain > 0 else Change.SHRINKING
    return replace(stable, change=change, doubling_days=doubling_days, doubling_interval=doubling_interval)


def _fitted_rate(series: Sequence[Measurement]) -> tuple[float, float] | None:
    """The daily gain of the log volume by weighted least squares, and its margin. None if no one rate fits."""
    days = np.array([each.day.toordinal() for each in series], float)
    weights = np.array([each.volume_noise(each.noise_factor(series[-1])) for each in series]) ** -2.0
    days -= np.average(days, weights=weights)
    precision = float(weights @ days**2)
    volumes = np.array([each.log_volume for each in series])
    rate = float(weights @ (days * volumes)) / precision
    residuals = volumes - np.average(volumes, weights=weights) - rate * days
    if (np.abs(residuals) * np.sqrt(weights) > INTERVAL_SDS).any():
        return None
    return rate, INTERVAL_SDS / math.sqrt(precision)


def growth_over(series: Sequence[Measurement]) -> Growth:
    """Of the last of two or more measurements, each of a later day, against all before it.

    A change since the last scan leads. Else it is growth or shrinking since the earliest scan that shows any; and
    with none, the nodule is stable since the first.
    """
    against = [growth_between(earlier, series[-1]) for earlier in series[:-1]]
    if len(against) == 1:
        return against[0]
    last_step = against[-1]
    changed = [each for change in (Change.GROWING, Change.SHRINKING) for each in against if each.change == change]
    growth = last_step if last_step.change != Change.STABLE else next(iter(changed), against[0])
    growth = replace(growth, last_step=last_step)
    rate, margin = _fitted_rate(series) or (0, 0)
    if growth.doubling_days and abs(rate) > margin and (rate > 0) == (growth.doubling_days > 0):
        doubling_days, doubling_interval = _doubling(rate, margin)
        return replace(
            growth, doubling_days=doubling_days, doubling_interval=doubling_interval, doubling_scans=len(series)
        )
    return growth
