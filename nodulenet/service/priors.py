"""Fetching a patient's earlier chest CTs, so that a study has its comparison from the start."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from pydicom import Dataset

from nodulenet.io.dicom.files import text_of
from nodulenet.io.dicom.series import is_named_elsewhere
from nodulenet.service.dicomweb import WebPeer
from nodulenet.service.dimse import DicomPeer
from nodulenet.service.inbox import Inbox, Shipment, is_date, one_header, study_id
from nodulenet.service.patients import OTHER_IDENTITY, earlier_study, not_compared
from nodulenet.service.peers import PeerError
from nodulenet.service.studies import State, Study

_MOST_FETCHED_IN_VAIN = 8  # studies that prove to be no chests
_SAME_IF_STATED = ("IssuerOfPatientID", "PatientBirthDate")


@dataclass
class Fetched:
    """What came of asking an archive for a study's priors."""

    count: int = 0
    reasons: list[str] = field(default_factory=list)  # why each of the others is not compared
    error: PeerError | None = None  # the last; asking again may help


def _query(level: str, **keys: str) -> Dataset:
    query = Dataset()
    query.QueryRetrieveLevel = level
    if not all(text.isascii() for text in keys.values()):
        query.SpecificCharacterSet = "ISO_IR 192"
    for keyword, text in keys.items():
        setattr(query, keyword, text)
    return query


def _is_earlier_chest(found: Dataset, header: Dataset) -> bool:
    """An archive may take an id for a pattern, or ignore a key, so each answer is checked."""
    is_same_id = text_of(found, "PatientID") == text_of(header, "PatientID")
    is_other = text_of(found, "StudyInstanceUID") != text_of(header, "StudyInstanceUID")
    is_earlier = text_of(found, "StudyDate") < text_of(header, "StudyDate")
    may_be_ct = "CT" in (text_of(found, "ModalitiesInStudy") or "CT").split("\\")
    may_be_chest = not is_named_elsewhere(text_of(found, "StudyDescription"))
    return is_same_id and is_other and is_earlier and may_be_ct and may_be_chest


def _is_contradicted(found: Dataset, header: Dataset) -> bool:
    pairs = [(text_of(found, keyword), text_of(header, keyword)) for keyword in _SAME_IF_STATED]
    return any(theirs and ours and theirs != ours for theirs, ours in pairs)


def _earlier_studies(peer: DicomPeer | WebPeer, header: Dataset) -> list[Dataset]:
    """The newest first."""
    keywords = ("StudyInstanceUID", "StudyDate", "StudyDescription", "ModalitiesInStudy", *_SAME_IF_STATED)
    found = peer.find(_query("STUDY", PatientID=text_of(header, "PatientID"), **dict.fromkeys(keywords, "")))
    earlier = filter(partial(_is_earlier_chest, header=header), found)
    return sorted(earlier, key=lambda each: text_of(each, "StudyDate"), reverse=True)


def _chest_series(peer: DicomPeer | WebPeer, study_uid: str) -> Iterator[Dataset]:
    """A query for each."""
    asked = dict.fromkeys(("SeriesInstanceUID", "Modality", "SeriesDescription", "BodyPartExamined"), "")
    for found in peer.find(_query("SERIES", StudyInstanceUID=study_uid, **asked)):
        names = text_of(found, "SeriesDescription"), text_of(found, "BodyPartExamined")
        if text_of(found, "Modality") == "CT" and not is_named_elsewhere(*names):
            yield _query("SERIES", StudyInstanceUID=study_uid, SeriesInstanceUID=text_of(found, "SeriesInstanceUID"))


def _fetch(id: str, study_uid: str, peer: DicomPeer | WebPeer, inbox: Inbox) -> bool:
    """False if the study has no series that may show the chest."""
    queries = list(_chest_series(peer, study_uid))
    shipment = Shipment("priors")
    with inbox.queue.fetching(id):
        for query in queries:
            peer.fetch(query, partial(inbox.add_instance, shipment=shipment))
    inbox.end(shipment)
    inbox.queue.hurry(id)
    return bool(queries)


def fetch_priors(
    study: str, peer: DicomPeer | WebPeer, inbox: Inbox, once_searched: Callable[[str], Study | None]
) -> Fetched:
    """Brings a study's latest priors. Only those that prove to be chests count, so it waits for each one's search."""
    header = one_header(inbox.settings, study)
    patient = text_of(header, "PatientID")
    if not patient or not is_date(text_of(header, "StudyDate")):
        return Fetched()
    try:
        candidates = _earlier_studies(peer, header)
    except PeerError as error:
        return Fetched(0, [f"Earlier studies may be missing: the archive could not be asked ({error})."], error)
    fetched = Fetched()
    chests = 0
    for found in candidates:
        study_uid, date = text_of(found, "StudyInstanceUID"), text_of(found, "StudyDate")
        id = study_id(study_uid, patient)
        known = inbox.queue.study(id)
        if known and not (known.is_prior and known.state != State.SKIPPED and not known.date):
            chests += bool((searched := once_searched(id)) and searched.date)
        elif _is_contradicted(found, header):
            fetched.reasons.append(not_compared(date, OTHER_IDENTITY))
        elif not date:
            fetched.reasons.append(not_compared(date, "it may be a later one"))
        elif chests >= inbox.settings.max_priors or fetched.count >= chests + _MOST_FETCHED_IN_VAIN:
            fetched.reasons.append(not_compared(date, "only the latest earlier studies are fetched"))
        else:  # Also one whose earlier fetch gave no result, since that may have broken off.
            try:
                if _fetch(id, study_uid, peer, inbox):
                    fetched.count += 1
                    chests += bool((searched := once_searched(id)) and searched.date)
                    if searched is None:
                        raise PeerError("no image has come")
            except PeerError as error:
                fetched.error = error
                fetched.reasons.append(f"{earlier_study(date)} could not be fetched whole ({error}).")
    return fetched
