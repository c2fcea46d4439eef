"""Following the nodules through the scans of one patient."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule, as_point
from nodulenet.core.scan import uid_from
from nodulenet.core.words import joined
from nodulenet.followup.alignment import Alignment, RegistrationError
from nodulenet.followup.changes import AssessedEntry, assess_changes
from nodulenet.followup.growth import Change
from nodulenet.followup.guidelines import graded
from nodulenet.followup.matching import Chain, chains_of, nearest_pairs
from nodulenet.followup.probes import SLACK_MM, Place, Probe, Visibility
from nodulenet.followup.tracks import Entry, FollowUp, Track
from nodulenet.followup.visit import Visit

# It raises `RegistrationError` if it lacks what it needs of a scan.
Align = Callable[[Visit, Visit], Alignment]
_REJECTED = "a reader has rejected the finding there"
_DOUBTED = "the scans register too poorly to locate it"
_SUMMARISED = {Change.REJECTED: "rejected by a reader"}
_PERSONS_TRIED = 3  # for each scan, so that a folder of strangers does not take quadratic time


@dataclass
class Person:
    """Scans that are of one chest, oldest first."""

    visits: list[Visit]
    alignments: list[Alignment] = field(default_factory=list)  # from each to the next
    doubt: str = ""  # why the first is not compared with the scans before it


def sort_into_persons(visits: Sequence[Visit], align: Align) -> list[Person]:
    """Scans under one patient's id need not be one person's. The person with the most scans comes first."""
    persons: list[Person] = []
    for visit in sorted(visits, key=Visit.order):
        doubts = []
        likeliest_last = sorted(persons, key=lambda person: len(person.visits))
        for person in reversed(likeliest_last[-_PERSONS_TRIED:]):
            try:
                alignment = _accepted_alignment(person.visits[-1], visit, align)
            except RegistrationError as error:
                doubts.append(str(error))
                person.doubt = person.doubt or str(error)
                continue
            person.visits.append(visit)
            person.alignments.append(alignment)
            break
        else:
            persons.append(Person([visit], doubt=doubts[0] if doubts else ""))
    return sorted(persons, key=lambda person: -len(person.visits))


def _accepted_alignment(earlier: Visit, later: Visit, align: Align) -> Alignment:
    pair = f"{earlier.name} and {later.name} were not compared"
    try:
        alignment = align(earlier, later)
    except RegistrationError as error:
        raise RegistrationError(f"{pair}: {error}.") from error
    if alignment.is_refused:
        raise RegistrationError(
            f"{pair}: their vessels agree by only {alignment.agreement:.2f} after registration. "
            "They may be of two patients."
        )
    return alignment


def set_aside(person: Person, persons: Sequence[Person]) -> list[str]:
    """A warning for each scan that is under the patient's id, and is not this person's."""
    return [
        f"{visit.name} was set aside. {other.doubt}"
        for other in persons
        if other is not person
        for visit in other.visits
    ]


def _pair_warnings(earlier: Visit, later: Visit, alignment: Alignment) -> list[str]:
    pair = f"{earlier.name} and {later.name}"
    warnings = []
    if alignment.is_doubted:
        warnings.append(
            f"{pair} register poorly (their vessels agree by {alignment.agreement:.2f}). Check that they are of one "
            "patient. No nodule is called new or resolved; one that was not matched is `not covered`."
        )
    for keyword, mark in earlier.personal.items():
        if later.personal.get(keyword, mark) != mark:
            warnings.append(f"{pair} differ in {keyword}. Check that they are of one patient.")
    if earlier.day == later.day:
        warnings.append(f"{pair} are from the same day, so they are not compared with each other.")
    elif differences := earlier.protocol.differences(later.protocol):
        warnings.append(f"{pair} differ in {joined(differences)}, so their sizes are less comparable.")
    return warnings


def _rests_on_doubt(index: int, chain: Chain, alignments: Sequence[Alignment]) -> bool:
    """Whether a poor registration lies between a scan and the one that the nodule's place is known from."""
    first, last = sorted((index, chain.known_from(index)))
    return any(alignment.is_doubted for alignment in alignments[first:last])


def _probed_entry(empty: Entry, probe: Probe, known: Nodule, taken: list[Nodule], is_doubted: bool) -> Entry:
    """Adds to `taken` a nodule that it finds."""
    found = probe.nodule
    if found and probe.shows(known, empty.center_mm) and not any(map(found.overlaps, taken)):
        taken.append(replace(found, label=1 + max((other.label for other in taken), default=0), id=""))
        return replace(empty, center_mm=found.center_mm, nodule=taken[-1])
    if probe.visibility != Visibility.CLEAR:
        return replace(empty, change=Change.NOT_COVERED, remark=str(probe.visibility))
    return replace(empty, change=Change.NOT_COVERED, remark=_DOUBTED) if is_doubted else empty


def _entries_in(index: int, person: Person, chains: Sequence[Chain]) -> list[Entry]:
    """One for each chain. It looks at the expected place of each nodule that is no finding here."""
    visit = person.visits[index]
    entries = []
    for chain in chains:
        nodule = chain.nodules.get(index)
        place = nodule.center_mm if nodule else as_point(chain.place_in(index, person.alignments))
        entries.append(Entry(visit.findings.scan_id, visit.day, Change.ABSENT, place, nodule, nodule is not None))

    known = {n: chain.nodules[chain.known_from(index)] for n, chain in enumerate(chains) if index not in chain.nodules}
    missing = list(known)
    places = np.reshape([entries[number].center_mm for number in missing], (-1, 3))
    for row, _ in nearest_pairs(places, np.array([each.diameter_mm for each in known.values()]), visit.rejected):
        entries[missing[row]] = replace(entries[missing[row]], change=Change.REJECTED, remark=_REJECTED)
        del known[missing[row]]

    probes = visit.probe([Place(entries[number].center_mm, nodule.diameter_mm) for number, nodule in known.items()])
    taken = [*visit.findings, *visit.rejected]
    for (number, nodule), probe in zip(known.items(), probes):
        is_doubted = _rests_on_doubt(index, chains[number], person.alignments)
        entries[number] = _probed_entry(entries[number], probe, nodule, taken, is_doubted)
    return entries


def _with_tracking_uid(entries: Sequence[Entry], visits: Sequence[Visit]) -> list[Entry]:
    """A nodule keeps the tracking UID of the first scan that reported it."""
    first, visit = next((e.nodule, visit) for e, visit in zip(entries, visits) if e.nodule and e.is_detected)
    source = visit.findings.source
    uid = uid_from(source.get("series_uid") or source.get("reference"), first.id)
    return [replace(entry, nodule=entry.nodule and replace(entry.nodule, tracking_uid=uid)) for entry in entries]


def _summary(earlier: Sequence[Visit], entries: Sequence[Entry]) -> str:
    days = [str(day) for day in dict.fromkeys(visit.day for visit in reversed(earlier))]
    counts = Counter(entry.change for entry in entries)
    changes = [
        f"{counts[change]} {_SUMMARISED.get(change, change)}"
        for change in Change
        if counts[change] and change != Change.ABSENT
    ]
    studies = "study" if len(days) == 1 else "studies"
    return f"Compared with the {studies} of {joined(days)}: {', '.join(changes) or 'no nodule in any'}."


def _concluded(index: int, person: Person, assessed: Sequence[AssessedEntry], warnings: Sequence[str]) -> Findings:
    """One scan's findings, with all that follows from it and from the scans before it.

    `assessed` has its entries of the tracks that those scans have begun.
    """
    visit = person.visits[index]
    shown = {each.entry.nodule.id: each for each in assessed if each.entry.nodule}
    entries = [each.entry for each in assessed]
    nodules = {entry.nodule.id: replace(entry.nodule, change=entry.in_words) for entry in entries if entry.nodule}
    findings = graded(
        visit.findings.with_nodules(nodules.pop(nodule.id) for nodule in visit.findings),
        visit.guideline,
        histories={id: each.history for id, each in shown.items()},
        faint=list(nodules.values()),
        previously_graded={id for id, each in shown.items() if each.is_gradable},
    )
    earlier = [other for other in person.visits if other.day < visit.day]
    comparison = [_summary(earlier, entries)] if earlier else []
    if index:
        comparison += _pair_warnings(person.visits[index - 1], visit, person.alignments[index - 1])
    return replace(findings, comparison=(*comparison, *(warnings if earlier else ())))


def _landmarks(index: int, alignment: Alignment, tracks: Sequence[Sequence[Entry]]) -> list[Any]:
    """Enough for a viewer to link the two scans: the nodules, and a lattice over the lungs."""
    lattice = np.stack([alignment.lattice, alignment.forward(alignment.lattice)], 1).round(1).tolist()
    pairs = [[entries[index].center_mm, entries[index + 1].center_mm] for entries in tracks]
    # A match that a reader has made may lie far from where the anatomy leads.
    return [pair for pair in pairs if math.dist(alignment.forward(pair[0])[0], pair[1]) < 2 * SLACK_MM] + lattice


def follow(person: Person, warnings: Sequence[str] = ()) -> FollowUp:
    """Each scan is registered with the next alone, so the cost grows with their number and no faster."""
    visits = person.visits
    chains = chains_of(visits, person.alignments)
    by_scan = [_entries_in(index, person, chains) for index in range(len(visits))]
    assessed = [assess_changes(_with_tracking_uid(entries, visits), visits) for entries in zip(*by_scan)]
    tracks = [[each.entry for each in track] for track in assessed]
    all_findings = []
    for index in range(len(visits)):
        begun = [track[index] for track, chain in zip(assessed, chains) if min(chain.nodules) <= index]
        findings = _concluded(index, person, begun, warnings)
        all_findings.append(findings)
        faint = map(Nodule.from_record, findings.assessment["faint"]) if findings.assessment else ()
        concluded = {nodule.id: nodule for nodule in (*findings, *faint)}
        for entries in tracks:
            if nodule := entries[index].nodule:
                entries[index] = replace(entries[index], nodule=concluded.get(nodule.id, nodule))
    of_pairs = [_pair_warnings(*pair, alignment) for pair, alignment in zip(pairwise(visits), person.alignments)]
    return FollowUp(
        findings=tuple(all_findings),
        dates=tuple(visit.day for visit in visits),
        tracks=tuple(Track(number, tuple(entries)) for number, entries in enumerate(tracks, 1)),
        warnings=(*warnings, *(text for texts in of_pairs for text in texts)),
        agreements=tuple(round(alignment.agreement, 3) for alignment in person.alignments),
        landmarks=tuple(_landmarks(index, alignment, tracks) for index, alignment in enumerate(person.alignments)),
    )
