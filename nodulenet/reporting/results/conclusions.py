"""From one patient's facts to all that is concluded of them: current findings, comparison and categories.

There are two views. What the model `found` knows of no decision; what was `read` follows the readers.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any

from nodulenet.core.errors import DataError, listing, quoted
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.core.records import digest_of
from nodulenet.followup.alignment import Alignment
from nodulenet.followup.dates import study_dates
from nodulenet.followup.growth import Change
from nodulenet.followup.guidelines import graded, histories_after_editing
from nodulenet.followup.tracking import Person, follow, set_aside, sort_into_persons
from nodulenet.followup.tracks import FollowUp
from nodulenet.followup.visit import Visit
from nodulenet.reporting.results.case import Facts
from nodulenet.reporting.results.reading import Reading, Verdict
from nodulenet.reporting.results.resources import CaseResources

_NO_EARLIER_SCANS = digest_of([])
_EARLIER_CHANGED = (
    "The comparison has changed since the sign-off: an earlier scan has come, or its findings have changed."
)


@dataclass(frozen=True)
class Prior:
    """The scan before, as the readers' view has it."""

    name: str
    day: date
    landmarks: list[Any]  # pairs of points that are the same in both
    matches: dict[str, str]  # from a nodule's id here to its id there


@dataclass(frozen=True)
class Conclusion:
    """Of one case."""

    facts: Facts
    found: Findings
    reading: Reading | DataError  # or why the decisions cannot be read
    read: Findings  # If they cannot, it is `found`.
    earlier: str = _NO_EARLIER_SCANS  # a digest of the earlier scans' findings that it was compared with
    day: date | None = None
    prior: Prior | None = None
    changes: Mapping[Change, int] = field(default_factory=dict)

    @property
    def readable(self) -> Reading:
        """Its reading. Raises `DataError` if the decisions cannot be read."""
        if isinstance(self.reading, DataError):
            raise self.reading
        return self.reading

    @property
    def has_decisions(self) -> bool:
        """Whether any stand."""
        return isinstance(self.reading, Reading) and bool(self.reading.decisions)

    @property
    def is_superseded(self) -> bool:
        """Whether decisions on it, or on an earlier scan, make the model's own conclusion no longer the current one."""
        if self.has_decisions or self.read is self.found or isinstance(self.reading, DataError):
            return self.has_decisions
        return self.read.document() != replace(self.found, warnings=self.read.warnings).document()

    @property
    def is_outdated(self) -> bool:
        """Whether it was signed off, and now says what the reader has not seen."""
        if not isinstance(self.reading, Reading):
            return False
        if self.reading.sign_off is None:
            return self.reading.has_changed_since_sign_off
        return bool(self.readable.unseen) or self.readable.is_remeasured or _EARLIER_CHANGED in self.read.since_review


@dataclass(frozen=True)
class Conclusions:
    """Of one patient, or of a case that is no patient's yet."""

    cases: dict[str, Conclusion]
    persons: Sequence[Person] = ()  # those with two scans or more, in the readers' view
    followups: Sequence[FollowUp] = ()  # one for each
    failures: Sequence[str] = ()  # why nothing was compared

    def followup_until(self, name: str) -> FollowUp | None:
        """The comparison as far as that scan; None if no scan comes before it."""
        for person, followup in zip(self.persons, self.followups):
            names = [visit.findings.scan_id for visit in person.visits]
            if name == names[-1]:
                return followup
            if name in names[1:]:
                count = names.index(name) + 1
                return follow(Person(person.visits[:count], person.alignments[: count - 1]))
        return None


def _measured(facts: Facts) -> Findings:
    """The detection, with what the user has said of its grading and its patient."""
    report_options = facts.record.report_options
    findings = facts.findings.as_measured()
    threshold = (
        findings.grading_threshold if report_options.grading_threshold is None else report_options.grading_threshold
    )
    factors = findings.risk_factors.overridden_by(report_options.risk_factors)
    warnings = (*findings.warnings, *facts.unused_priors)
    return replace(findings, grading_threshold=threshold, risk_factors=factors, warnings=warnings)


def _alone(facts: Facts, findings: Findings, is_the_patients: bool) -> Findings:
    """Graded as a baseline. But findings that were saved with a comparison or a review of their own keep that."""
    saved = facts.findings
    guideline = facts.record.report_options.guideline
    if is_the_patients or not (saved.comparison or saved.review):
        return graded(findings, guideline)
    stated = {nodule.id: nodule for nodule in saved}

    def with_past(nodule: Nodule) -> Nodule:
        old = stated.get(nodule.id, nodule)
        kept = {
            name: getattr(nodule, name) or getattr(old, name) for name in ("review", "is_confirmed", "has_chosen_type")
        }
        return replace(nodule, change=old.change, tracking_uid=old.tracking_uid, **kept)

    exam = saved.assessment or {}
    prefix = "Before the review: " if findings.review else ""
    findings = replace(
        findings.with_nodules(map(with_past, findings)),
        comparison=tuple(prefix + text for text in saved.comparison),
        review=findings.review or saved.review,
    )
    first_free = 1 + max((nodule.label for nodule in findings), default=0)
    faint = [
        Nodule.from_record(each | {"label": label}) for label, each in enumerate(exam.get("faint", ()), first_free)
    ]
    histories = histories_after_editing([*findings, *faint], exam.get("histories", {}))
    return graded(findings, guideline, histories, faint, [each.id for each in (*saved, *faint) if each.category])


def _earlier_digest(visit: Visit, person: Person) -> str:
    return digest_of(
        [
            (other.findings.source.get("reference"), other.day, [(n.id, n.volume_mm3, n.type) for n in other.findings])
            for other in person.visits
            if other.day < visit.day
        ]
    )


def _has_changed_since_sign_off(reading: Reading, visit: Visit, person: Person) -> bool:
    signed = reading.sign_off
    if signed is None:
        return False
    if signed.earlier is not None:
        return signed.earlier != _earlier_digest(visit, person)
    # One of an earlier release does not say what it saw, but it cannot have seen what was searched after it.
    return any(other.day < visit.day and (other.findings.run_time or "") > signed.when for other in person.visits)


def _prior_of(index: int, followup: FollowUp) -> Prior:
    pairs = (track.entries[index - 1 : index + 1] for track in followup.tracks)
    matches = {now.nodule.id: then.nodule.id for then, now in pairs if then.nodule and now.nodule}
    return Prior(
        followup.findings[index - 1].scan_id, followup.dates[index - 1], followup.landmarks[index - 1], matches
    )


class _Patient:
    """The steps of `conclude`."""

    def __init__(self, cases: Sequence[Facts], lost: Mapping[str, str], resources: CaseResources) -> None:
        self.facts = {facts.case.name: facts for facts in cases}
        self.resources = resources
        self.measured = {name: _measured(facts) for name, facts in self.facts.items()}
        self.readings: dict[str, Reading | DataError] = {}
        for name, facts in self.facts.items():
            try:
                self.readings[name] = facts.reading(self.measured[name], partial(resources.probes, facts))
            except DataError as error:
                self.readings[name] = error
        given = {name: facts.record.patient.day for name, facts in self.facts.items()}
        self.days = study_dates(self.measured, {name: day for name, day in given.items() if day})
        self.is_series = len(cases) + len(lost) > 1
        self.left_out = [f"{quoted(name)} is this patient's too, and has no result to compare." for name in lost]
        undated = [name for name in self.facts if name not in self.days]
        if undated and self.is_series:
            self.left_out.append(f"Not compared, for lack of a real study date: {quoted(listing(undated))}.")
        models = {name: self.measured[name].model_sha256 for name in sorted(self.days, key=self.days.__getitem__)}
        if others := [name for name, model in models.items() if model != next(reversed(models.values()))]:
            self.left_out.append(
                f"{quoted(listing(others))} cannot be compared with the latest scan, which another model has measured. "
                "Run all the scans with one model."
            )
        self._alignments: dict[tuple[str, str], Alignment] = {}

    def _align(self, earlier: Visit, later: Visit) -> Alignment:
        pair = earlier.findings.scan_id, later.findings.scan_id
        if pair not in self._alignments:
            self._alignments[pair] = self.resources.alignment(self.facts[pair[0]], self.facts[pair[1]])
        return self._alignments[pair]

    def _found_visit(self, name: str) -> Visit:
        facts = self.facts[name]
        probe = partial(self.resources.probes, facts)
        return Visit(
            self.measured[name], self.days[name], probe, facts.record.report_options.guideline, facts.detection.personal
        )

    def _read_visit(self, found: Visit) -> Visit:
        reading = self.readings[found.findings.scan_id]
        if isinstance(reading, DataError):
            warning = "Its decisions cannot be read, so these are the model's findings."
            return replace(found, findings=replace(found.findings, warnings=(*found.findings.warnings, warning)))
        return replace(
            found,
            findings=reading.current(),
            rejected=tuple(reading.with_verdict(Verdict.REJECTED)),
            matches={item.nodule.id: item.match for item in reading.items if item.match},
            other_models={item.nodule.id: item.other_model for item in reading.items if item.other_model is not None},
        )

    def _uncompared(self, name: str, reasons: Sequence[str]) -> Conclusion:
        facts = self.facts[name]
        reading = self.readings[name]

        def concluded(findings: Findings) -> Findings:
            alone = _alone(facts, findings, self.is_series)
            return replace(alone, comparison=(*alone.comparison, *reasons))

        found = concluded(self.measured[name])
        read = concluded(reading.current()) if isinstance(reading, Reading) and reading.log else found
        return Conclusion(facts, found, reading, read, day=self.days.get(name))

    def _compared(self, person: Person, warnings: Sequence[str]) -> tuple[dict[str, Conclusion], Person, FollowUp]:
        found = follow(person, warnings)
        readings = [self.readings[visit.findings.scan_id] for visit in person.visits]
        read_person = Person(list(map(self._read_visit, person.visits)), person.alignments)
        for index, (reading, visit) in enumerate(zip(readings, read_person.visits)):
            if isinstance(reading, Reading) and _has_changed_since_sign_off(reading, visit, read_person):
                news = (*visit.findings.since_review, _EARLIER_CHANGED)
                read_person.visits[index] = replace(visit, findings=replace(visit.findings, since_review=news))
        is_untouched = all(isinstance(reading, Reading) and not reading.log for reading in readings)
        read = found if is_untouched else follow(read_person, warnings)
        cases = {}
        for index, (reading, visit) in enumerate(zip(readings, read_person.visits)):
            name = visit.findings.scan_id
            changes = [track.entries[index].change for track in read.tracks if visit.day > read.dates[0]]
            cases[name] = Conclusion(
                facts=self.facts[name],
                found=found.findings[index],
                reading=reading,
                read=read.findings[index],
                earlier=_earlier_digest(visit, read_person),
                day=visit.day,
                prior=_prior_of(index, read) if index else None,
                changes={
                    change: changes.count(change) for change in Change if change in changes and change != Change.ABSENT
                },
            )
        return cases, read_person, read

    def conclusions(self) -> Conclusions:
        by_model = defaultdict(list)
        for name in self.days:
            by_model[self.measured[name].model_sha256].append(self._found_visit(name))
        cases: dict[str, Conclusion] = {}
        compared = []
        followups = []
        doubts: dict[str, str] = {}
        for visits in by_model.values():
            persons = sort_into_persons(visits, self._align)
            doubts |= {person.visits[0].findings.scan_id: person.doubt for person in persons if person.doubt}
            for person in (person for person in persons if len(person.visits) > 1):
                own, read_person, followup = self._compared(person, [*self.left_out, *set_aside(person, persons)])
                cases |= own
                compared.append(read_person)
                followups.append(followup)
        for name in self.facts.keys() - cases.keys():
            cases[name] = self._uncompared(name, [*filter(None, [doubts.get(name)]), *self.left_out])
        failures = [] if followups else [*dict.fromkeys(doubts.values()), *self.left_out]
        return Conclusions({name: cases[name] for name in self.facts}, compared, followups, failures)


def conclude(cases: Sequence[Facts], lost: Mapping[str, str], resources: CaseResources) -> Conclusions:
    """`cases` are all of one patient's that have a result, and `lost` the others, with the reasons."""
    return _Patient(cases, lost, resources).conclusions()
