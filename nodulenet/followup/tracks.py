"""A patient's nodules over time."""

from dataclasses import asdict, dataclass
from datetime import date
from typing import Any

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule, Point
from nodulenet.core.words import signed
from nodulenet.followup.growth import Change, Growth


def _volume_in_words(growth: Growth) -> str:
    low, high = map(signed, growth.volume_change_interval)
    return f"volume {signed(growth.volume_change_percent)}% ({low} to {high}) in {growth.days} days"


@dataclass(frozen=True)
class Entry:
    """One nodule in one scan."""

    scan_id: str
    date: date
    change: Change
    center_mm: Point  # where it is, or would be
    nodule: Nodule | None = None
    is_detected: bool = False  # If not, it was measured at the expected place, and is not among its scan's findings.
    growth: Growth | None = None
    volume_interval: tuple[float, float] | None = None
    remark: str | None = None  # why it is not covered, or not there

    @property
    def in_words(self) -> str | None:
        """Its change, for a nodule's `change`. None for a baseline."""
        growth = self.growth
        if self.change == Change.BASELINE:
            return None
        if growth is None:
            return f"{self.change}: {self.remark}" if self.remark else str(self.change)
        words = f"{self.change}, {_volume_in_words(growth)}"
        words += f" since {growth.since}, when it measured {growth.earlier_diameter_mm} mm"
        if self.change == Change.GROWING and growth.doubling_days:
            basis = (
                f"fitted to all {growth.doubling_scans} scans" if growth.doubling_scans > 2 else "over that interval"
            )
            words += f"; doubling time {growth.doubling_days:.0f} days, {basis}"
        step = growth.last_step
        if step and step.since != growth.since and growth.change != Change.STABLE:
            words += f"; since {step.since} alone, {_volume_in_words(step)}"
        elif step and step.doubling_days and self.change == Change.GROWING and growth.doubling_scans > 2:
            words += f", and {step.doubling_days:.0f} days over the last interval"
        return words

    def record(self) -> dict[str, Any]:
        """As `followup.json` has it."""
        nodule = {key: value for key, value in self.nodule.record().items() if key != "mask"} if self.nodule else None
        return {
            "seriesuid": self.scan_id,
            "date": self.date.isoformat(),
            "change": self.change,
            "label": self.nodule.label if self.nodule and self.is_detected else None,
            "center_mm": self.center_mm,
            "nodule": nodule,
            "growth": self.growth and asdict(self.growth),
            "volume_interval": self.volume_interval,
            "remark": self.remark,
        }


@dataclass(frozen=True)
class Track:
    """One nodule through all of a patient's scans."""

    number: int
    entries: tuple[Entry, ...]  # one for each scan

    @property
    def change(self) -> Change:
        """The latest that there is to say."""
        return next(entry.change for entry in reversed(self.entries) if entry.change != Change.ABSENT)

    @property
    def largest(self) -> Nodule:
        """The nodule at its largest."""
        return max((entry.nodule for entry in self.entries if entry.nodule), key=lambda nodule: nodule.diameter_mm)

    def rank(self) -> tuple[int, float]:
        """What changed comes first."""
        return list(Change).index(self.change), -self.largest.diameter_mm


@dataclass(frozen=True)
class FollowUp:
    """The comparison of one patient's scans."""

    findings: tuple[Findings, ...]  # of each scan, oldest first
    dates: tuple[date, ...]
    tracks: tuple[Track, ...]
    warnings: tuple[str, ...]
    agreements: tuple[float, ...]  # of each scan's vessels with the next one's
    landmarks: tuple[list[Any], ...]  # for each scan and the next, pairs of points that are the same in both

    def record(self) -> dict[str, Any]:
        """As `followup.json` has it."""
        scans = [
            {"seriesuid": findings.scan_id, "date": day.isoformat(), "assessment": findings.assessment}
            for findings, day in zip(self.findings, self.dates)
        ]
        tracks = [
            {
                "track": track.number,
                "entries": [entry.record() for entry in track.entries if entry.change != Change.ABSENT],
            }
            for track in self.tracks
        ]
        return {
            "scans": scans,
            "warnings": self.warnings,
            "agreements": self.agreements,
            "tracks": tracks,
            "landmarks": self.landmarks,
        }
