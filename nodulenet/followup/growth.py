"""Change in size, with its uncertainty."""

import math
from dataclasses import dataclass

import numpy as np

from nodulenet.core.nodule import Nodule

# The standard deviation of one measurement of an unchanged nodule, by diameter and slice step.
# scripts/benchmarks/followup.py measures these. They are rounded up, and to no less than 0.05 and 0.2 mm.
_DIAMETERS_MM = (5, 7, 12, 20)
_STEPS_MM = (1.25, 3, 5)
_LOG_VOLUME_SD = ((0.05, 0.09, 0.25), (0.05, 0.05, 0.16), (0.05, 0.05, 0.10), (0.12, 0.12, 0.15))
_MEAN_DIAMETER_SD_MM = ((0.2, 0.2, 0.6), (0.2, 0.2, 0.6), (0.2, 0.2, 0.6), (1.0, 1.0, 1.1))
OTHER_PROTOCOL = 1.5  # times the noise
_INTERVAL_SDS = 1.96
_SMALLEST_CHANGE = math.log(1.25)  # The British Thoracic Society's; real rescans differ more than simulated ones.
Interval = tuple[float, float]


@dataclass(frozen=True)
class Growth:
    """From an earlier measurement to a later one. Intervals hold 95%."""

    change: str  # stable, growing or shrinking
    days: int
    volume_change_percent: float
    volume_change_interval: Interval
    diameter_change_mm: float  # of the mean diameter
    diameter_change_interval: Interval
    doubling_days: float | None  # negative for a halving; None if stable, or on one day
    doubling_interval: Interval | None


def _looked_up(table: tuple[tuple[float, ...], ...], diameter_mm: float, step_mm: float) -> float:
    return float(np.interp(diameter_mm, _DIAMETERS_MM, [np.interp(step_mm, _STEPS_MM, row) for row in table]))


def volume_noise(diameter_mm: float, step_mm: float) -> float:
    """The standard deviation of a volume's logarithm."""
    return _looked_up(_LOG_VOLUME_SD, diameter_mm, step_mm)


def growth_between(earlier: Nodule, later: Nodule, days: int, steps_mm: Interval, same_protocol: bool = True) -> Growth:
    """`steps_mm` are the two scans' slice steps."""
    measured = list(zip((earlier.diameter_mm, later.diameter_mm), steps_mm))
    factor = 1 if same_protocol else OTHER_PROTOCOL
    volume_margin, diameter_margin = (
        _INTERVAL_SDS * factor * math.hypot(*(_looked_up(table, *each) for each in measured))
        for table in (_LOG_VOLUME_SD, _MEAN_DIAMETER_SD_MM)
    )
    gain = math.log(max(later.exact_volume_mm3, 0.1) / max(earlier.exact_volume_mm3, 0.1))
    gains = (gain - volume_margin, gain + volume_margin)
    change = "stable" if abs(gain) <= max(volume_margin, _SMALLEST_CHANGE) else "growing" if gain > 0 else "shrinking"
    widening = later.mean_diameter_mm - earlier.mean_diameter_mm
    doubles = change != "stable" and days > 0

    def percent(log_ratio: float) -> float:
        return round(100 * math.expm1(log_ratio), 1)

    def doubling(log_ratio: float) -> float:
        return round(days * math.log(2) / log_ratio, 1)

    return Growth(
        change=change,
        days=days,
        volume_change_percent=percent(gain),
        volume_change_interval=(percent(gains[0]), percent(gains[1])),
        diameter_change_mm=round(widening, 1),
        diameter_change_interval=(round(widening - diameter_margin, 1), round(widening + diameter_margin, 1)),
        doubling_days=doubling(gain) if doubles else None,
        doubling_interval=(doubling(gains[1]), doubling(gains[0])) if doubles else None,
    )
