"""Which studies are one patient's, and what a report says of an earlier study that is not compared."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations

from nodulenet.core.errors import DataError
from nodulenet.core.scan import Scan
from nodulenet.followup.visit import personal_marks
from nodulenet.reporting.results.case import CaseFolder
from nodulenet.reporting.results.catalogue import CaseEntry, patients_among
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.service.inbox import is_date, name_from
from nodulenet.service.studies import Study

OTHER_IDENTITY = "it has the same patient id, but the birth dates or the issuers of the id do not agree"
_SAME_IF_STATED = ("IssuerOfPatientID", "PatientBirthDate")


def earlier_study(date: str) -> str:
    """The subject of a sentence. It quotes nothing of the study but its date."""
    return f"The earlier study of {date[:4]}-{date[4:6]}-{date[6:]}" if is_date(date) else "A study without a date"


def not_compared(date: str, reason: str) -> str:
    """A sentence for the report."""
    return f"{earlier_study(date)} was not compared: {reason}."


def _marks_of(entry: CaseEntry) -> Mapping[str, str]:
    with suppress(DataError):
        if entry.record and entry.record.current:
            return entry.case.detection(entry.record.current).personal
    return {}


def _conflict(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    return any(first[key] != second[key] for key in _SAME_IF_STATED if key in first and key in second)


def links_of(scan: Scan, case: CaseFolder, results: ResultsFolder) -> list[str]:
    """Those that join a scan to its patient. Its own comes first.

    Ids are reused, between hospitals and by mistake, so the issuer and the birth date must agree where both studies
    state them. A study that leaves one blank, and so fits two different patients, joins neither.
    """
    if not (scan.dicom and scan.dicom.text("PatientID")):
        return []
    own = name_from(*map(scan.dicom.text, ("PatientID", *_SAME_IF_STATED)))
    own_marks = personal_marks(scan)
    same_id = case.header().record.input.patient
    entries = results.catalogue.entries().values()
    namesakes = [
        each for each in entries if each.record and each.record.input.patient == same_id and each.case.name != case.name
    ]
    marks = {each.case.name: _marks_of(each) for each in namesakes}

    def fits(entry: CaseEntry) -> bool:
        theirs = marks[entry.case.name]
        # Marks are too short to prove that two values are equal. Where the same are stated, the link does.
        states_the_same = all((key in theirs) == (key in own_marks) for key in _SAME_IF_STATED)
        assert entry.record is not None
        return own in entry.record.patient.links if states_the_same else not _conflict(own_marks, theirs)

    fitting = [
        entry for patient in patients_among(namesakes) if all(map(fits, patient.entries)) for entry in patient.entries
    ]
    if any(_conflict(marks[first.case.name], marks[second.case.name]) for first, second in combinations(fitting, 2)):
        return [name_from(own, case.name)]
    return [own, *(link for entry in fitting if entry.record for link in entry.record.patient.links)]


def unused_priors(study: Study, compared: list[str]) -> tuple[str, ...]:
    """A sentence for each earlier study that is known to exist, and is not among the `compared` cases."""
    missing = [each for each in study.earlier if each.id not in compared]
    reasons = {True: "it could not be processed; the worklist says why", False: OTHER_IDENTITY}
    return (*(not_compared(each.stated_date, reasons[bool(each.has_failed)]) for each in missing), *study.unfetched)
