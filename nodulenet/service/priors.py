"""Fetching a patient's earlier chest CTs, so that a study has its comparison from the start."""

import re
from collections.abc import Iterator
from functools import partial

from pydicom import Dataset

from nodulenet.io.dicom.files import Location, read_headers, text_of
from nodulenet.io.dicom.series import is_named_elsewhere
from nodulenet.service.dicomweb import WebPeer
from nodulenet.service.dimse import DicomPeer
from nodulenet.service.inbox import Inbox, Shipment, images_folder, study_id

_DATE = re.compile(r"\d{8}")
_SAME_IF_STATED = ("IssuerOfPatientID", "PatientBirthDate")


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
    pairs = [(text_of(found, keyword), text_of(header, keyword)) for keyword in _SAME_IF_STATED]
    is_same_patient = text_of(found, "PatientID") == text_of(header, "PatientID")
    is_contradicted = any(theirs and ours and theirs != ours for theirs, ours in pairs)
    is_earlier = "" < text_of(found, "StudyDate") < text_of(header, "StudyDate")
    may_be_ct = "CT" in (text_of(found, "ModalitiesInStudy") or "CT").split("\\")
    may_be_chest = not is_named_elsewhere(text_of(found, "StudyDescription"))
    return is_same_patient and not is_contradicted and is_earlier and may_be_ct and may_be_chest


def _earlier_studies(peer: DicomPeer | WebPeer, header: Dataset) -> list[str]:
    """Their UIDs, the newest first."""
    asked = dict.fromkeys(
        ("StudyInstanceUID", "StudyDate", "StudyDescription", "ModalitiesInStudy", *_SAME_IF_STATED), ""
    )
    found = peer.find(_query("STUDY", PatientID=text_of(header, "PatientID"), **asked))
    earlier = sorted(filter(partial(_is_earlier_chest, header=header), found), key=lambda each: each.StudyDate)
    return [text_of(each, "StudyInstanceUID") for each in reversed(earlier)]


def _chest_series(peer: DicomPeer | WebPeer, study_uid: str) -> Iterator[Dataset]:
    """A query for each."""
    asked = dict.fromkeys(("SeriesInstanceUID", "Modality", "SeriesDescription", "BodyPartExamined"), "")
    for found in peer.find(_query("SERIES", StudyInstanceUID=study_uid, **asked)):
        names = text_of(found, "SeriesDescription"), text_of(found, "BodyPartExamined")
        if text_of(found, "Modality") == "CT" and not is_named_elsewhere(*names):
            yield _query("SERIES", StudyInstanceUID=study_uid, SeriesInstanceUID=text_of(found, "SeriesInstanceUID"))


def fetch_priors(study: str, peer: DicomPeer | WebPeer, inbox: Inbox) -> int:
    """Brings those of a study's latest priors that the node lacks, and returns how many. Raises `PeerError`."""
    one_file = sorted(images_folder(inbox.settings, study).glob("[!.]*.dcm"))[:1]
    header = next((file.header for file in read_headers(list(map(Location, one_file))).files), Dataset())
    patient = text_of(header, "PatientID")
    if not patient or not _DATE.fullmatch(text_of(header, "StudyDate")):
        return 0
    counted = 0
    fetched = 0
    for study_uid in _earlier_studies(peer, header):
        if counted == inbox.settings.max_priors:
            break
        known = inbox.queue.study(study_id(study_uid, patient))
        if known and not (known.is_prior and not known.date):  # A fetch that gave no result may have broken off.
            counted += bool(known.date or known.has_new_images)
        elif queries := list(_chest_series(peer, study_uid)):
            shipment = Shipment("priors")
            with inbox.queue.fetching(study_id(study_uid, patient)):
                for query in queries:
                    peer.fetch(query, partial(inbox.add_instance, shipment=shipment))
            inbox.end(shipment)
            counted += 1
            fetched += 1
    return fetched
