"""`followup.json`, `followup.csv` and `followup.html`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodulenet import NOTICE, __version__
from nodulenet.base.errors import own_words
from nodulenet.base.files import write_json, write_text
from nodulenet.core.output_kinds import FOLLOWUP_FILES
from nodulenet.core.scan import Scan
from nodulenet.followup.tracks import ABSENT, Entry, FollowUp, Track
from nodulenet.reporting.csv_table import write_table
from nodulenet.reporting.pages import render
from nodulenet.reporting.views import PIXELS, View, field_for, still_views

SCHEMA_VERSION = 1
_COLUMNS = (
    *("track", "seriesuid", "date", "label", "coordX", "coordY", "coordZ", "diameter_mm", "volume_mm3", "change"),
    *("volume_change_percent", "doubling_days", "category", "volume_change_low", "volume_change_high"),
    *("doubling_days_low", "doubling_days_high", "mean_diameter_mm", "mean_diameter_change_mm"),
    *("mean_diameter_change_low", "mean_diameter_change_high", "probability", "type", "category_row", "notice"),
)
_MOST_PICTURED = 1500  # of nodules in scans: about 20 MB
_CHART = {"width": 260, "height": 150, "left": 46, "bottom": 126, "top": 16}


@dataclass(frozen=True)
class Pictured:
    """A follow-up with its pictures, by track number and scan index."""

    followup: FollowUp
    views: dict[tuple[int, int], list[View]]

    @classmethod
    def of(cls, followup: FollowUp, read: Callable[[str], Scan], earlier: Sequence["Pictured"] = ()) -> "Pictured":
        """`read` gives a scan by its id. `earlier` are the other patients on the page, which has room for so many."""
        room = (_MOST_PICTURED - sum(len(other.views) for other in earlier)) // len(followup.findings)
        tracks = sorted(followup.tracks, key=Track.rank)[: max(room, 0)]
        views = {}
        for index, findings in enumerate(followup.findings if tracks else ()):
            scan = read(findings.scan_id)
            for track in tracks:
                entry = track.entries[index]
                views[track.number, index] = still_views(scan, entry.center_mm, field_for(track.largest), entry.nodule)
        return cls(followup, views)


def _row(track: Track, entry: Entry) -> list[Any]:
    record = entry.record()
    nodule = record["nodule"] or {}
    growth = record["growth"] or {}
    values = nodule | growth | record | {"track": track.number, "notice": NOTICE if nodule.get("category") else None}
    values |= dict(zip(("coordX", "coordY", "coordZ"), entry.center_mm))
    values["mean_diameter_change_mm"] = growth.get("diameter_change_mm")
    intervals = {
        "volume_change": "volume_change_interval",
        "doubling_days": "doubling_interval",
        "mean_diameter_change": "diameter_change_interval",
    }
    for column, key in intervals.items():
        values |= dict(zip((f"{column}_low", f"{column}_high"), growth.get(key) or ()))
    return [values.get(column) for column in _COLUMNS]


def _chart(track: Track) -> dict[str, Any]:
    """Volume over time, from zero, in the units of the page's drawing."""
    days = [entry.date.toordinal() for entry in track.entries]
    times = days if len(set(days)) == len(days) else list(range(len(days)))
    highest = max(entry.volume_interval[1] for entry in track.entries if entry.volume_interval) or 1

    def height(volume: float) -> float:
        return round(_CHART["bottom"] - volume / highest * (_CHART["bottom"] - _CHART["top"]), 1)

    points = [
        {
            "x": round(_CHART["left"] + 24 + (time - times[0]) / (times[-1] - times[0]) * 155, 1),
            "y": height(entry.nodule.exact_volume_mm3 if entry.nodule else 0),
            "interval": entry.volume_interval and [height(volume) for volume in entry.volume_interval],
            "entry": entry,
        }
        for time, entry in zip(times, track.entries)
        if entry.change != "not covered"
    ]
    return {**_CHART, "highest": highest, "points": points}


def _section(pictured: Pictured, identify: bool) -> dict[str, Any]:
    followup = pictured.followup
    shown = str if identify else own_words
    of_scans = [
        f"{day}: {text}" for findings, day in zip(followup.findings, followup.dates) for text in findings.warnings
    ]
    return {
        "followup": followup,
        "names": [each.scan_id if identify else each.source.get("reference", "") for each in followup.findings],
        "warnings": [shown(text) for text in (*followup.warnings, *of_scans)],
        "tracks": [(track, _chart(track)) for track in sorted(followup.tracks, key=Track.rank)],
        "counts": Counter(track.change for track in sorted(followup.tracks, key=Track.rank)),
        "views": pictured.views,
    }


def write_followups(
    folder: Path, patients: Sequence[Pictured], failures: Sequence[str] = (), identify: bool = False
) -> None:
    """`failures` say which patients could not be compared."""
    as_json, as_csv, as_html = (folder / name for name in FOLLOWUP_FILES)
    followups = [patient.followup for patient in patients]
    document = {
        "schema_version": SCHEMA_VERSION,
        "notice": NOTICE,
        "package_version": __version__,
        "coordinate_system": "LPS",
    }
    write_json(as_json, document | {"patients": [followup.record() for followup in followups], "failures": failures})
    entries = [(track, entry) for followup in followups for track in followup.tracks for entry in track.entries]
    write_table(as_csv, _COLUMNS, [_row(track, entry) for track, entry in entries if entry.change != ABSENT])
    sections = [_section(patient, identify) for patient in patients]
    shown = (
        list(failures)
        if identify
        else [f"{len(failures)} could not be compared; followup.json says why."] * bool(failures)
    )
    write_text(as_html, render("followup.html", sections=sections, failures=shown, pixels=PIXELS, notice=NOTICE))
