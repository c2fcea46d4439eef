"""Sorting files into studies, also where an anonymiser has blanked their UIDs or made new ones for every file."""

import hashlib
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from nodulenet.core.errors import quoted
from nodulenet.io.dicom.files import DicomFile, Location, read_headers
from nodulenet.io.dicom.series import is_ct_slice

_OWN_UIDS = "Each file has its own StudyInstanceUID; the files of one folder were read as one study."
_DIGEST_LETTERS = 8
_HEADERS_KEPT = 5000  # An archive's would not fit in memory.


@dataclass
class DicomStudy:
    """The files of one study of one patient."""

    uid: str  # or what stands for a missing one
    patient: str
    locations: list[Location] = field(default_factory=list)
    ct_frames: int = 0
    warnings: tuple[str, ...] = ()
    places: dict[str, set[int]] = field(default_factory=dict)  # by series, hashes of its slices' positions

    @property
    def folders(self) -> set[Path]:
        """That hold its files."""
        return {location.folder for location in self.locations}


@dataclass(frozen=True)
class Contents:
    """What some files turned out to be."""

    studies: list[DicomStudy]
    headers: dict[Location, DicomFile]  # of all files, or of none
    damaged: dict[Location, str]
    not_dicom: set[Location]


def short_digest(text: str) -> str:
    """A name for an id that must not be spelt out."""
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:_DIGEST_LETTERS]


def _stand_in(folder: Path, date: str = "") -> str:
    """With no UID, nothing but its folder keeps one patient's study from another's."""
    return f"in-{short_digest(os.path.realpath(folder) + date)}"


def _pooled(studies: list[DicomStudy]) -> list[DicomStudy]:
    lone = defaultdict(list)
    for study in studies:
        if len(study.locations) == study.ct_frames == 1:
            lone[study.locations[0].folder, study.patient].append(study)
    pools = {key: own for key, own in lone.items() if len(own) > 1}
    taken = {id(study) for own in pools.values() for study in own}
    return [study for study in studies if id(study) not in taken] + [
        DicomStudy(_stand_in(folder), patient, [study.locations[0] for study in own], len(own), (_OWN_UIDS,))
        for (folder, patient), own in pools.items()
    ]


def _without_strays(studies: list[DicomStudy]) -> list[DicomStudy]:
    """A lone object that is no slice, beside slices or with no study of its own, is not a scan that failed."""
    with_slices = set().union(*(study.folders for study in studies if study.ct_frames))
    return [
        study
        for study in studies
        if study.ct_frames
        or not with_slices
        or not (study.uid.startswith("in-") or (len(study.locations) == 1 and study.folders <= with_slices))
    ]


def _is_other_half(study: DicomStudy, other: DicomStudy) -> bool:
    """They share a series, and no slice of it. Two patients whose UIDs an anonymiser made alike would share many."""
    shared = study.places.keys() & other.places.keys() - {""}
    is_together = not study.folders.isdisjoint(other.folders)
    return bool(shared) and is_together and all(study.places[uid].isdisjoint(other.places[uid]) for uid in shared)


def _rejoined(studies: list[DicomStudy]) -> list[DicomStudy]:
    """A patient's id that is corrected half way through a series must not cut the scan in two."""
    by_uid: dict[str, list[DicomStudy]] = defaultdict(list)
    for study in sorted(studies, key=lambda study: -study.ct_frames):
        whole = next((other for other in by_uid[study.uid] if _is_other_half(study, other)), None)
        if whole is None:
            by_uid[study.uid].append(study)
            continue
        whole.locations += study.locations
        whole.ct_frames += study.ct_frames
        whole.warnings += (
            f"The patient's id differs within a series: {quoted(whole.patient)} and {quoted(study.patient)}. "
            "Its slices were read as one scan. Check whose it is.",
        )
    kept = {id(study) for own in by_uid.values() for study in own}
    return [study for study in studies if id(study) in kept]


def find_studies(locations: list[Location], series: str | None) -> Contents:
    """The studies among these files; with `series`, of that series' files alone."""
    studies: dict[tuple[str, str], DicomStudy] = {}
    headers: dict[Location, DicomFile] = {}
    damaged: dict[Location, str] = {}
    not_dicom = set(locations)
    for first in range(0, len(locations), _HEADERS_KEPT):
        files, problems = read_headers(locations[first : first + _HEADERS_KEPT])
        headers = {file.location: file for file in files} if len(locations) <= _HEADERS_KEPT else {}
        damaged |= problems
        not_dicom -= {*problems, *(file.location for file in files)}
        for file in (file for file in files if series in (None, file.text("SeriesInstanceUID"))):
            uid = file.text("StudyInstanceUID") or _stand_in(file.location.folder, file.text("StudyDate"))
            study = studies.setdefault((uid, file.text("PatientID")), DicomStudy(uid, file.text("PatientID")))
            study.locations.append(file.location)
            if is_ct_slice(file):
                study.ct_frames += file.frame_count
                places = study.places.setdefault(file.text("SeriesInstanceUID"), set())
                places.add(hash(file.text("ImagePositionPatient")))
    ordered = [studies[key] for key in sorted(studies)]
    return Contents(_without_strays(_pooled(_rejoined(ordered))), headers, damaged, not_dicom)
