"""Comparing the scans of one patient."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from nodulenet.assessment.guidelines import graded_with_faint, guideline_named
from nodulenet.assessment.history import Sighting
from nodulenet.base.errors import UsageError, quoted
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule, as_point
from nodulenet.core.scan import Scan, uid_from
from nodulenet.followup import registration
from nodulenet.followup.growth import OTHER_PROTOCOL, growth_between, volume_noise
from nodulenet.followup.matching import SLACK_MM, Chain, chains_of
from nodulenet.followup.registration import Mapping, RegistrationError, Sketch, sketch_of
from nodulenet.followup.tracks import ABSENT, BASELINE, NEW, NOT_COVERED, RESOLVED, Entry, FollowUp, Track
from nodulenet.inference.detector import Detector
from nodulenet.io.scans import read_scan

_FAINT_SHARE = 0.25  # of the model's default threshold: what scores that much at the expected place is the nodule
_AERATED_HU = -400
_PERSONAL = ("IssuerOfPatientID", "PatientBirthDate", "PatientSex")


@dataclass(frozen=True)
class Visit:
    """A scan with its findings. Its voxels are asked for only when needed, so that many visits fit in memory."""

    findings: Findings
    day: date
    sketch: Sketch
    read: Callable[[], Scan]
    personal: dict[str, str | None]

    @classmethod
    def of(cls, scan: Scan, findings: Findings, day: date, detector: Detector, read: Callable[[], Scan]) -> "Visit":
        personal = {keyword: scan.dicom.text(keyword) if scan.dicom else None for keyword in _PERSONAL}
        return cls(findings, day, sketch_of(scan, detector.lung_cells(scan, registration.CELL_MM)), read, personal)

    @property
    def step_mm(self) -> float:
        return float(self.findings.grid.spacing.max())

    @property
    def name(self) -> str:
        return f"{quoted(self.findings.scan_id)} of {self.day}"


def date_of(scan: Scan, given: date | str | None = None) -> date:
    text = str(given or (scan.dicom.study_date if scan.dicom else None) or "")
    if not text:
        raise UsageError(f"{scan.source or scan.id}: it has no study date. Give one for each scan.", "--dates")
    digits = text.strip().replace("-", "")[:8]
    try:
        return date.fromisoformat(f"{digits[:4]}-{digits[4:6]}-{digits[6:]}")
    except ValueError as error:
        raise UsageError(f"'{text}' is not a date. Write it as 2024-02-29.", "--dates") from error


def _mapping(earlier: Visit, later: Visit) -> Mapping:
    try:
        mapping = Mapping(earlier.sketch, later.sketch)
        if not mapping.agreement >= registration.REFUSED_BELOW:
            raise RegistrationError(f"their vessels agree by only {mapping.agreement:.2f} after registration")
    except RegistrationError as error:
        raise RegistrationError(
            f"{earlier.name} and {later.name} were not compared: {error}. They may be of two patients."
        ) from error
    return mapping


def _protocol_changes(earlier: Visit, later: Visit) -> list[str]:
    changes = [
        name for name in ("maker", "kernel") if earlier.findings.source.get(name) != later.findings.source.get(name)
    ]
    return changes + ["slice step"] * (abs(math.log(earlier.step_mm / later.step_mm)) > 0.25)


def _warnings(earlier: Visit, later: Visit, mapping: Mapping) -> list[str]:
    pair = f"{earlier.name} and {later.name}"
    warnings = []
    if mapping.is_doubted:
        warnings.append(
            f"{pair} register poorly (their vessels agree by {mapping.agreement:.2f}). Check that they are of one "
            "patient. No nodule is called new or resolved; one that was not matched is `not covered`."
        )
    for keyword in _PERSONAL:
        if len({earlier.personal[keyword], later.personal[keyword]} - {None}) > 1:
            warnings.append(f"{pair} differ in {keyword}. Check that they are of one patient.")
    if changes := _protocol_changes(earlier, later):
        warnings.append(f"{pair} differ in {' and '.join(changes)}, so intervals are {OTHER_PROTOCOL} times as wide.")
    if earlier.day == later.day:
        warnings.append(f"{pair} are of one day, so there are no doubling times.")
    return warnings


def _is_same_nodule(measured: Nodule, known: Nodule, place: np.ndarray, faintest: float) -> bool:
    """It scored under the threshold here. Either the model half believes in it, or it looks just as it did."""
    ratio = measured.diameter_mm / max(known.diameter_mm, 0.1)
    looks_alike = 0.8 < ratio < 1.25 and abs(measured.mean_hu - known.mean_hu) < 150
    is_near = math.dist(measured.center_mm, place) < SLACK_MM + 0.35 * known.diameter_mm
    return is_near and (looks_alike or (measured.probability >= faintest and 0.25 < ratio < 4))


def _is_taken(measured: Nodule, others: Sequence[Nodule]) -> bool:
    return any(
        math.dist(measured.center_mm, o.center_mm) < min(measured.diameter_mm, o.diameter_mm) / 2 for o in others
    )


def _is_covered(scan: Scan, place: np.ndarray, diameter_mm: float) -> bool:
    """Within the scan by some of its radius, and within the round field of view, outside which all is one value."""
    if not scan.grid.contains(place + np.vstack([np.eye(3), -np.eye(3)]) * max(diameter_mm / 4, 2)).all():
        return False
    low = np.maximum(scan.grid.to_voxels(place) - 2, 0).astype(int)
    around = scan.hu[tuple(map(slice, low, low + 4))]
    return bool(np.ptp(around) > 0 or around.max() > -1000)


def _is_hidden(scan: Scan, place: np.ndarray, diameter_mm: float) -> bool:
    """In an effusion or in collapsed lung, a nodule would not show."""
    centre = scan.grid.to_voxels(place)
    reach = (diameter_mm / 2 + 2) / scan.grid.spacing
    low = np.maximum(centre - reach, 0).astype(int)
    high = np.ceil(centre + reach).astype(int)
    return bool(np.mean(scan.hu[tuple(map(slice, low, high))] < _AERATED_HU) < 0.1)


def _rests_on_doubt(index: int, chain: Chain, mappings: list[Mapping]) -> bool:
    """Whether a poor registration lies between a scan and the nearest one that shows the nodule."""
    first, last = sorted((index, chain.nearest_to(index)))
    return any(mapping.is_doubted for mapping in mappings[first:last])


def _entries_of(
    index: int, visit: Visit, chains: list[Chain], mappings: list[Mapping], detector: Detector
) -> list[Entry]:
    """Looks at the expected place of every nodule that was not detected here. Changes are not settled yet."""
    name = visit.findings.scan_id
    missing = [chain for chain in chains if index not in chain.nodules]
    entries = {
        id(chain): Entry(name, visit.day, BASELINE, chain.nodules[index].center_mm, chain.nodules[index], True)
        for chain in chains
        if index in chain.nodules
    }
    if missing:
        scan = visit.read()
        places = [chain.place_in(index, mappings) for chain in missing]
        measured = {nodule.label: nodule for nodule in detector.measure(scan, places, reach_mm=SLACK_MM - 2)}
        taken = list(visit.findings)
        faintest = _FAINT_SHARE * detector.threshold_for()
        for number, (chain, place) in enumerate(zip(missing, places), 1):
            found = measured.get(number)
            entry = Entry(name, visit.day, ABSENT, as_point(place))
            known = chain.nodules[chain.nearest_to(index)]
            if not _is_covered(scan, place, known.diameter_mm):
                entry = replace(entry, change=NOT_COVERED)
            elif found and _is_same_nodule(found, known, place, faintest) and not _is_taken(found, taken):
                taken.append(replace(found, label=1 + max((other.label for other in taken), default=0), id=""))
                entry = replace(entry, change=BASELINE, center_mm=found.center_mm, nodule=taken[-1])
            elif _is_hidden(scan, place, known.diameter_mm) or _rests_on_doubt(index, chain, mappings):
                entry = replace(entry, change=NOT_COVERED)
            entries[id(chain)] = entry
    return [entries[id(chain)] for chain in chains]


def _with_changes(entries: Sequence[Entry], visits: Sequence[Visit]) -> tuple[Entry, ...]:
    settled: list[Entry] = []
    last: tuple[Nodule, Visit] | None = None
    was_seen = was_absent = False
    for entry, visit in zip(entries, visits):
        if nodule := entry.nodule:
            margin = math.exp(1.96 * volume_noise(nodule.diameter_mm, visit.step_mm))
            interval = (nodule.exact_volume_mm3 / margin, nodule.exact_volume_mm3 * margin)
            entry = replace(entry, change=NEW if was_absent else BASELINE, volume_interval=interval)
            if last:
                days = (visit.day - last[1].day).days
                steps = (last[1].step_mm, visit.step_mm)
                growth = growth_between(last[0], nodule, days, steps, not _protocol_changes(last[1], visit))
                entry = replace(entry, change=growth.change, growth=growth)
            last = (nodule, visit)
            was_seen = True
            was_absent = False
        elif entry.change == ABSENT:
            entry = replace(entry, change=RESOLVED if was_seen else ABSENT)
            last = None
            was_absent = True
        settled.append(entry)
    return tuple(settled)


def _history(entries: Sequence[Entry]) -> list[Sighting]:
    history: list[Sighting] = []
    for entry in (entry for entry in entries if entry.nodule):
        assert entry.nodule is not None
        sighting = Sighting.of(entry.nodule, entry.date.toordinal(), entry.change == NEW, entry.change == "growing")
        history = [sighting] if sighting.is_new else [*history, sighting]
    return history


def _with_tracking(entries: tuple[Entry, ...], visits: Sequence[Visit]) -> tuple[Entry, ...]:
    """A nodule keeps the tracking UID of the first scan that reported it."""
    first, visit = next((e.nodule, visit) for e, visit in zip(entries, visits) if e.nodule and e.is_detected)
    uid = first.tracking_uid or uid_from(visit.findings.source.get("series_uid"), first.id)
    return tuple(replace(entry, nodule=entry.nodule and replace(entry.nodule, tracking_uid=uid)) for entry in entries)


def _graded_scan(index: int, visit: Visit, tracks: list[list[Entry]], guideline: str) -> Any:
    """Puts categories into the tracks' entries for one scan, and returns the exam's. Faint nodules count too."""
    present = {nodule.id: entries for entries in tracks if (nodule := entries[index].nodule)}
    own = [entries[index] for entries in present.values()]
    found, faint = ([e.nodule for e in own if e.nodule and e.is_detected == wanted] for wanted in (True, False))
    histories = {id: _history(entries[: index + 1]) for id, entries in present.items()}
    findings = graded_with_faint(visit.findings.with_nodules(found), faint, guideline, histories)
    for nodule in findings:
        present[nodule.id][index] = replace(present[nodule.id][index], nodule=nodule)
    return findings.assessment


def _summary(before: Visit, entries: Sequence[Entry]) -> list[str]:
    counts = Counter(entry.change for entry in entries if entry.change != ABSENT)
    changes = ", ".join(f"{count} {change}" for change, count in counts.items()) or "no nodule in either"
    return [f"Compared with the study of {before.day}: {changes}."]


def _landmarks(index: int, mapping: Mapping, tracks: list[list[Entry]]) -> list[Any]:
    """Enough for a viewer to link the two scans: the nodules, and a lattice over the lungs."""
    lattice = np.stack([mapping.lattice, mapping.forward(mapping.lattice)], 1).round(1).tolist()
    return [[entries[index].center_mm, entries[index + 1].center_mm] for entries in tracks] + lattice


def follow(visits: Sequence[Visit], detector: Detector, guideline: str | None = None) -> FollowUp:
    """Each scan is registered with the next alone, so the cost grows with their number and no faster."""
    visits = sorted(visits, key=lambda visit: visit.day)
    mappings = [_mapping(*pair) for pair in pairwise(visits)]
    chains = chains_of([visit.findings.nodules for visit in visits], mappings)
    by_scan = [_entries_of(index, visit, chains, mappings, detector) for index, visit in enumerate(visits)]
    tracks = [list(_with_tracking(_with_changes(entries, visits), visits)) for entries in zip(*by_scan)]
    assessments = [guideline and _graded_scan(index, visit, tracks, guideline) for index, visit in enumerate(visits)]
    warnings = [_warnings(*pair, mapping) for pair, mapping in zip(pairwise(visits), mappings)]
    findings = []
    for index, (visit, entries) in enumerate(zip(visits, zip(*tracks) if tracks else [()] * len(visits))):
        own = {entry.nodule.id: replace(entry.nodule, change=entry.in_words) for entry in entries if entry.nodule}
        comparison = (*_summary(visits[index - 1], entries), *warnings[index - 1]) if index else ()
        nodules = tuple(own[nodule.id] for nodule in visit.findings)
        findings.append(
            replace(visit.findings, nodules=nodules, assessment=assessments[index] or None, comparison=comparison)
        )
    return FollowUp(
        findings=tuple(findings),
        dates=tuple(visit.day for visit in visits),
        tracks=tuple(Track(number, tuple(entries)) for number, entries in enumerate(tracks, 1)),
        warnings=tuple(text for of_pair in warnings for text in of_pair),
        agreements=tuple(round(mapping.agreement, 3) for mapping in mappings),
        landmarks=tuple(_landmarks(index, mapping, tracks) for index, mapping in enumerate(mappings)),
    )


def compare(
    scans: Sequence[Any], detector: Detector, dates: Sequence[date | str] | None = None, guideline: str | None = None
) -> FollowUp:
    """Follows the nodules through two or more scans of a patient. A scan is anything that `read_scan` takes."""
    if len(scans) < 2 or (dates is not None and len(dates) != len(scans)):
        raise UsageError("Comparing needs two scans or more and, if dates are given, one for each.")
    if guideline:
        guideline_named(guideline)
    read = [read_scan(source) for source in scans]
    if len({scan.dicom.text("PatientID") for scan in read if scan.dicom} - {None}) > 1:
        raise RegistrationError("The scans have different patient ids, so they were not compared.")
    days = list(map(date_of, read) if dates is None else map(date_of, read, dates))
    visits = [Visit.of(scan, detector(scan), day, detector, partial(read_scan, scan)) for scan, day in zip(read, days)]
    return follow(visits, detector, guideline)
