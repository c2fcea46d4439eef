"""`followup.json`, `followup.csv` and `followup.html`. Each is joined from a piece for each patient."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import date
from typing import Any

from markupsafe import Markup

from nodulenet.core.about import NOTICE, __version__
from nodulenet.core.errors import own_words
from nodulenet.core.files import plain
from nodulenet.core.records import StoredFields, digest_of
from nodulenet.core.scan import Scan
from nodulenet.followup.growth import Change
from nodulenet.followup.tracks import Entry, FollowUp, Track
from nodulenet.io.csv_writer import rows_text
from nodulenet.reporting.pages import render
from nodulenet.reporting.report_text import report_text
from nodulenet.reporting.result import MADE_FROM
from nodulenet.reporting.views import PIXELS, field_for, outline_digest, still_views

SCHEMA_VERSION = 1
_COLUMNS = (
    *("track", "seriesuid", "date", "label", "coordX", "coordY", "coordZ", "diameter_mm", "volume_mm3", "change"),
    *("volume_change_percent", "doubling_days", "category", "volume_change_low", "volume_change_high"),
    *("doubling_days_low", "doubling_days_high", "mean_diameter_mm", "mean_diameter_change_mm"),
    *("mean_diameter_change_low", "mean_diameter_change_high", "probability", "type", "category_row", "notice"),
    *("patient", "since", "remark", "lobe", "lobe_probability", "brock_risk", "tracking_uid"),
    *("plane", "doubling_scans"),
)
_INTERVAL_COLUMNS = {
    "volume_change": "volume_change_interval",
    "doubling_days": "doubling_interval",
    "mean_diameter_change": "diameter_change_interval",
}
MOST_PICTURED = 1500  # of nodules in scans, on one page: about 20 MB
_MOST_PICTURED_OF_A_PATIENT = 300
# In the units of the chart's drawing.
_CHART = {"width": 260, "height": 150, "left": 46, "bottom": 126, "top": 16, "first": 70, "last": 225}
Pictures = Mapping[str, list[dict[str, Any]]]  # by digest: the fields of an axial and of a coronal `View`


class Card(StoredFields):
    """A track as the page shows it."""

    number: int
    change: Change
    about: str
    entries: list[dict[str, Any]]  # one for each scan, as `Entry.record` gives them
    pictures: list[str | None]  # for each, a digest


class Sheet(StoredFields):
    """One person's follow-up, as plain data."""

    patient: str
    identify: bool
    record: dict[str, Any]  # as `FollowUp.record` gives it
    titles: list[str]  # of the scans
    references: list[str] = []  # of their voxels, which other pages link to  # noqa: RUF012
    warnings: list[str]
    text: str  # the latest scan's report
    cards: list[Card]  # what changed comes first

    @property
    def picture_count(self) -> int:
        """Of nodules in scans."""
        return sum(key is not None for card in self.cards for key in card.pictures)


def _is_shown(entry: Entry) -> bool:
    """A place that a scan does not cover has no picture, which would pass for a match."""
    return entry.nodule is not None or entry.change != Change.NOT_COVERED


def _about(track: Track) -> str:
    return ", ".join(filter(None, [track.largest.type, track.largest.site]))


def sheet_of(
    followup: FollowUp, patient: str, identify: bool, read: Callable[[str], Scan | None], drawn: Pictures
) -> tuple[Sheet, Pictures]:
    """With its pictures. `read` gives a scan by its id, or None; it is not asked for those that are `drawn`."""
    tracks = sorted(followup.tracks, key=Track.rank)
    pictures: dict[str, list[dict[str, Any]]] = {}
    keys: dict[tuple[int, int], str] = {}
    for index, findings in enumerate(followup.findings):
        for track in tracks[: _MOST_PICTURED_OF_A_PATIENT // len(followup.findings)]:
            entry = track.entries[index]
            field_mm = field_for(track.largest)
            outline = entry.nodule and outline_digest(entry.nodule)
            key = digest_of(findings.source.get("reference"), entry.center_mm, field_mm, outline)
            if _is_shown(entry) and key in drawn:
                pictures[key] = drawn[key]
            elif _is_shown(entry) and (scan := read(findings.scan_id)):
                pictures[key] = [asdict(view) for view in still_views(scan, entry.center_mm, field_mm, entry.nodule)]
            if key in pictures:
                keys[track.number, index] = key
    cards = [
        Card(
            number=track.number,
            change=track.change,
            about=_about(track),
            entries=_as_stored([entry.record() for entry in track.entries]),
            pictures=[keys.get((track.number, index)) for index in range(len(track.entries))],
        )
        for track in tracks
    ]
    of_scans = [f"{day}: {text}" for each, day in zip(followup.findings, followup.dates) for text in each.warnings]
    of_scans += [f"{day}: {text}" for each, day in zip(followup.findings, followup.dates) for text in each.since_review]
    sheet = Sheet(
        patient=patient,
        identify=identify,
        record=_as_stored(followup.record()),
        titles=[each.scan_id if identify else each.source.get("reference", "") for each in followup.findings],
        references=[each.source.get("reference", "") for each in followup.findings],
        warnings=[text if identify else own_words(text) for text in (*followup.warnings, *of_scans)],
        text=report_text(followup.findings[-1]),
        cards=cards,
    )
    return sheet, pictures


def _as_stored(content: Any) -> Any:
    """So that a sheet is the same whether it was just made or was read back."""
    return json.loads(json.dumps(content, default=plain))


def _row(sheet: Sheet, number: int, entry: Mapping[str, Any]) -> list[Any]:
    nodule = entry["nodule"] or {}
    growth = entry["growth"] or {}
    values = {**nodule, **growth, **entry, "track": number, "patient": sheet.patient}
    values["notice"] = NOTICE if nodule.get("category") else None
    values["mean_diameter_change_mm"] = growth.get("diameter_change_mm")
    values |= dict(zip(("coordX", "coordY", "coordZ"), entry["center_mm"]))
    for column, key in _INTERVAL_COLUMNS.items():
        values |= dict(zip((f"{column}_low", f"{column}_high"), growth.get(key) or ()))
    return [values.get(column) for column in _COLUMNS]


def _chart(card: Card) -> dict[str, Any]:
    """Volume over time, from zero."""
    days = [date.fromisoformat(entry["date"]).toordinal() for entry in card.entries]
    times = days if len(set(days)) == len(days) else list(range(len(days)))
    highest = max(entry["volume_interval"][1] for entry in card.entries if entry["volume_interval"]) or 1

    def across(time: int) -> float:
        return round(
            _CHART["first"] + (time - times[0]) / (times[-1] - times[0]) * (_CHART["last"] - _CHART["first"]), 1
        )

    def down(volume: float) -> float:
        return round(_CHART["bottom"] - volume / highest * (_CHART["bottom"] - _CHART["top"]), 1)

    points = [
        {
            "x": across(time),
            "y": down(entry["nodule"]["exact_volume_mm3"] if entry["nodule"] else 0),
            "interval": entry["volume_interval"] and [down(volume) for volume in entry["volume_interval"]],
            "date": entry["date"],
        }
        for time, entry in zip(times, card.entries)
        if entry["nodule"] or entry["change"] not in (Change.NOT_COVERED, Change.REJECTED)
    ]
    return {**_CHART, "highest": highest, "points": points}


def json_piece(sheet: Sheet, offset: int) -> str:
    """`offset` is added to the tracks' numbers: all patients' tracks share one table."""
    tracks = [track | {"track": offset + track["track"]} for track in sheet.record["tracks"]]
    return json.dumps(sheet.record | {"tracks": tracks, "patient": sheet.patient})


def csv_piece(sheet: Sheet, offset: int) -> str:
    """A row for each nodule in each scan."""
    tracks = sheet.record["tracks"]
    return rows_text(_row(sheet, offset + track["track"], entry) for track in tracks for entry in track["entries"])


def page_piece(sheet: Sheet, offset: int, pictures: Pictures) -> str:
    """The patient's part of the page."""
    return render(
        "patient.html",
        sheet=sheet,
        offset=offset,
        cards=[(card, _chart(card)) for card in sheet.cards],
        counts=Counter(card.change for card in sheet.cards),
        pictures=pictures,
        pixels=PIXELS,
        notice=NOTICE,
    )


def json_text(pieces: Sequence[str], failures: Sequence[str], made_from: str) -> str:
    """`followup.json`, with a line for each patient. `failures` say which patients could not be compared."""
    about = {"schema_version": SCHEMA_VERSION, "notice": NOTICE, "package_version": __version__}
    about |= {"coordinate_system": "LPS", "failures": list(failures), MADE_FROM: made_from}
    return json.dumps(about).removesuffix("}") + ', "patients": [\n' + ",\n".join(pieces) + "\n]}\n"


def csv_text(pieces: Sequence[str]) -> str:
    """`followup.csv`."""
    return rows_text([_COLUMNS]) + "".join(pieces)


def page_text(pieces: Sequence[str], failures: Sequence[str]) -> str:
    """`followup.html`. The failures quote names, which are left out."""
    return render("followup.html", pieces=map(Markup, pieces), failures=map(own_words, failures), notice=NOTICE)
