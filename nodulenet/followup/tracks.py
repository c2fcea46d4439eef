"""A patient's nodules over time."""

from dataclasses import asdict, dataclass
from datetime import date
from typing import Any

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule, Point
from nodulenet.followup.growth import Growth

BASELINE = "baseline"
NEW = "new"
RESOLVED = "resolved"
NOT_COVERED = "not covered"
ABSENT = "absent"  # It was looked for, and had not come yet. Tables have no row for that.
_MOST_TELLING_FIRST = ("growing", NEW, NOT_COVERED, "shrinking", RESOLVED, BASELINE, "stable")


@dataclass(frozen=True)
class Entry:
    """One nodule in one scan."""

    scan_id: str
    date: date
    change: str
    center_mm: Point  # where it is, or would be
    nodule: Nodule | None = None
    is_detected: bool = False  # If not, it was measured at the expected place, and is not among its scan's findings.
    growth: Growth | None = None  # since the last scan that showed it
    volume_interval: tuple[float, float] | None = None

    @property
    def in_words(self) -> str | None:
        if self.growth is None:
            return self.change if self.change == NEW else None
        growth = self.growth
        (low, high) = self.growth.volume_change_interval
        volume = f"volume {growth.volume_change_percent:+.0f}% ({low:+.0f} to {high:+.0f}) in {growth.days} days"
        if self.change == "growing" and growth.doubling_days:
            return f"growing, {volume}; doubling time {growth.doubling_days:.0f} days"
        return f"{self.change}, {volume}"

    def record(self) -> dict[str, Any]:
        nodule = {key: value for key, value in self.nodule.record().items() if key != "mask"} if self.nodule else None
        return {
            "seriesuid": self.scan_id,
            "date": self.date.isoformat(),
            "change": self.change,
            "label": self.nodule.label if self.nodule and self.is_detected else None,
            "center_mm": self.center_mm,
            "nodule": nodule,
            "growth": self.growth and asdict(self.growth),
        }


@dataclass(frozen=True)
class Track:
    number: int
    entries: tuple[Entry, ...]  # one for each scan

    @property
    def change(self) -> str:
        return self.entries[-1].change

    @property
    def largest(self) -> Nodule:
        return max((entry.nodule for entry in self.entries if entry.nodule), key=lambda nodule: nodule.diameter_mm)

    def rank(self) -> tuple[int, float]:
        """What changed comes first."""
        return _MOST_TELLING_FIRST.index(self.change), -self.largest.diameter_mm


@dataclass(frozen=True)
class FollowUp:
    findings: tuple[Findings, ...]  # of each scan, oldest first
    dates: tuple[date, ...]
    tracks: tuple[Track, ...]
    warnings: tuple[str, ...]
    agreements: tuple[float, ...]  # of each scan's vessels with the next one's
    landmarks: tuple[list[Any], ...]  # for each scan and the next, pairs of points that are the same in both

    def record(self) -> dict[str, Any]:
        scans = [
            {"seriesuid": findings.scan_id, "date": day.isoformat(), "assessment": findings.assessment}
            for findings, day in zip(self.findings, self.dates)
        ]
        tracks = [
            {"track": track.number, "entries": [entry.record() for entry in track.entries if entry.change != ABSENT]}
            for track in self.tracks
        ]
        return {
            "scans": scans,
            "warnings": self.warnings,
            "agreements": self.agreements,
            "tracks": tracks,
            "landmarks": self.landmarks,
        }
