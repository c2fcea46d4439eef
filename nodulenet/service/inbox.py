"""Where images go. An image is on the disk and in the queue before anyone is told that it has arrived."""

import hashlib
import io
import os
import re
import shutil
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pydicom

from nodulenet.core.errors import DataError, NoduleNetError, ScanError
from nodulenet.core.files import replacing, sync_folder
from nodulenet.io.dicom.files import Location, ignore_dicom_warnings, read_headers, text_of
from nodulenet.io.dicom.packing import check_deflated
from nodulenet.service.monitoring import Monitor
from nodulenet.service.queue import Image, Origin, Queue
from nodulenet.service.settings import NodeSettings
from nodulenet.service.studies import State, Transfer

_NAME_LETTERS = 20
_LOCKS = 64
_ALIKE_IN_A_SERIES = ("PatientID", "Modality", "StudyDate", "SeriesDescription", "Rows")
_NEEDED = (
    *("SpecificCharacterSet", "SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"),
    *("Manufacturer", "InstanceNumber", *_ALIKE_IN_A_SERIES),
)
Header = dict[str, str]


class FullError(NoduleNetError):
    """The disk or the queue has no room."""


def name_from(*parts: object) -> str:
    """UIDs and names never become paths; this does."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:_NAME_LETTERS]


def is_date(text: str) -> bool:
    """Whether it has the form YYYYMMDD."""
    return re.fullmatch(r"[0-9]{8}", text) is not None


def study_id(study_uid: str, patient_id: str) -> str:
    """The name of a study's job and of its result."""
    return "study-" + name_from(study_uid, patient_id)


def images_folder(settings: NodeSettings, study: str) -> Path:
    """Where a study's files are."""
    return settings.state_folder / "images" / study


def one_header(settings: NodeSettings, study: str) -> pydicom.Dataset:
    """That of one of a study's images. It is empty if there is none."""
    one_file = sorted(images_folder(settings, study).glob("[!.]*.dcm"))[:1]
    return next((file.header for file in read_headers(list(map(Location, one_file))).files), pydicom.Dataset())


@dataclass
class Shipment:
    """What has come over one connection."""

    sender: str  # It tells apart the studies that have no UID.
    counts: Counter[str] = field(default_factory=Counter)  # of images, by study
    series: set[str] = field(default_factory=set)  # digests
    lacks_an_image: bool = False  # One was refused, so it is not complete, however its sender ends.
    study_uids: set[str] = field(default_factory=set)
    lone: tuple[str, str] | None = None  # the last image's likeness and study, if no image had its study UID before


def _header_of(content: bytes) -> Header:
    ignore_dicom_warnings()
    try:
        check_deflated(io.BytesIO(content))
        dataset = pydicom.dcmread(io.BytesIO(content), stop_before_pixels=True, specific_tags=list(_NEEDED))
        header = {keyword: text_of(dataset, keyword) for keyword in _NEEDED}
        header["SOPInstanceUID"] = header["SOPInstanceUID"] or text_of(dataset.file_meta, "MediaStorageSOPInstanceUID")
    except ScanError:
        raise
    except Exception as error:  # pydicom raises whatever the broken bytes lead to.
        raise DataError("It cannot be parsed.") from error
    return header


def _route_keys(header: Header) -> list[str]:
    """A series stays together if its patient's id changes, or if its study's UID does; but not if both do."""
    series = header["SeriesInstanceUID"]
    in_study = name_from("study", series, header["StudyInstanceUID"])
    of_patient = name_from("patient", series, header["PatientID"], header["StudyDate"])
    if not series:
        return []
    return [in_study, of_patient] if header["StudyInstanceUID"] else [of_patient]


class Inbox:
    """Safe among threads."""

    def __init__(self, settings: NodeSettings, queue: Queue, monitor: Monitor) -> None:
        self.settings = settings
        self.queue = queue
        self.monitor = monitor
        self.uploads = settings.state_folder / "uploads"
        shutil.rmtree(self.uploads, ignore_errors=True)  # Nobody was told that these had arrived.
        for folder in (self.uploads, images_folder(settings, "")):
            folder.mkdir(parents=True, exist_ok=True)
        # An image must not arrive between a study's leaving the queue and its folder's deletion.
        self._locks = [threading.RLock() for _ in range(_LOCKS)]

    def _lock_of(self, study: str) -> threading.RLock:
        return self._locks[hash(study) % _LOCKS]

    def check_room(self, size: int, study: str | None = None) -> None:
        """A study that has begun to arrive may go on, however long the queue is."""
        if shutil.disk_usage(self.uploads).free - size < self.settings.min_free_mb * 1e6:
            raise FullError("The disk is full.")
        if study and self.queue.study(study):
            return
        counts = self.queue.counts()
        if counts.get(State.WAITING, 0) + counts.get(State.PROCESSING, 0) >= self.settings.max_queued:
            raise FullError("The queue is full. Try again later.")

    @contextmanager
    def _adding(self, study: str, image: Image, settle: float, origin: Origin) -> Iterator[Path | None]:
        """Yields where the file goes, or None if it is there already."""
        folder = images_folder(self.settings, study)
        try:
            with self._lock_of(study):
                known = self.queue.image(study, image.name)
                if known and known.digest == image.digest:
                    self.queue.note_repeat(study, settle)
                    yield None
                    return
                if not folder.exists():
                    folder.mkdir()
                    sync_folder(folder.parent)
                    self.monitor.log("receiving", study)
                yield folder / image.name
                self.queue.add_image(study, image, settle, origin)
        except (OSError, sqlite3.OperationalError) as error:
            raise FullError(f"It cannot be stored ({getattr(error, 'strerror', None) or error}).") from error
        self.monitor.images.inc()

    def _study_of(self, header: Header, shipment: Shipment) -> str:
        """Also where an anonymiser has given every file UIDs of its own."""
        uid = header["StudyInstanceUID"]
        own = study_id(uid or shipment.sender, header["PatientID"])
        likeness = name_from(*(header[keyword] for keyword in _ALIKE_IN_A_SERIES))
        is_lone = uid not in shipment.study_uids
        study = next(filter(None, map(self.queue.routed, _route_keys(header))), None)
        if study is None and is_lone and shipment.lone and shipment.lone[0] == likeness and not self.queue.study(own):
            study = shipment.lone[1]
        shipment.study_uids.add(uid)
        shipment.lone = (likeness, study or own) if is_lone else None
        return study or own

    def _image_of(self, study: str, header: Header, content: bytes) -> Image:
        """An image replaces the one of its UID, unless that has another place: then two images share a UID."""
        place = name_from(header["SeriesInstanceUID"], header["InstanceNumber"])
        name = name_from(header["SOPInstanceUID"]) + ".dcm"
        known = self.queue.image(study, name)
        if known and known.place not in ("", place):
            name = name_from(header["SOPInstanceUID"], place) + ".dcm"
        return Image(name, hashlib.sha256(content).hexdigest(), place)

    def add_instance(self, content: bytes, shipment: Shipment, study_uid: str | None = None) -> Header:
        """Stores a Part 10 file, and returns some of its header by keyword. It must be of `study_uid`, if given."""
        header = _header_of(content)
        if study_uid not in (None, header["StudyInstanceUID"]):
            raise DataError("It is of another study than its address names.")
        if header["Manufacturer"] == "nodulenet":  # Our own result, routed back to us.
            return header
        study = self._study_of(header, shipment)
        if header["Modality"] not in ("CT", "") and self.queue.study(study):
            return header  # A late report or presentation state is no reason to search again.
        self.check_room(len(content), study)
        series = name_from(header["SeriesInstanceUID"])
        with self._lock_of(study):
            image = self._image_of(study, header, content)
            patient_id = header["PatientID"] and name_from(header["PatientID"])
            origin = Origin(
                series, _route_keys(header), patient_id, header["StudyDate"] if is_date(header["StudyDate"]) else ""
            )
            with self._adding(study, image, self.settings.settle, origin) as path:
                if path:
                    with replacing(path, durable=True) as partial:
                        partial.write_bytes(content)
        shipment.counts[study] += 1
        shipment.series.add(series)
        return header

    def end(self, shipment: Shipment) -> None:
        """Its sender has said that it is complete. One that is never ended has broken off."""
        if shipment.lacks_an_image:
            return
        for study, count in shipment.counts.items():
            transfer = Transfer.ENDED if count > 1 else Transfer.BY_THE_IMAGE
            self.queue.end_transfer(study, shipment.series, transfer, self.settings.settle)

    def add_upload(self, file: Path, digest: str, suffix: str) -> str:
        """Takes a whole scan out of `uploads`, and returns its study's id. The same file again is the same study."""
        study = "upload-" + name_from(digest, suffix)
        with self._adding(study, Image("scan" + suffix, digest), 0, Origin()) as path:
            if path:
                os.replace(file, path)
                sync_folder(path.parent)
        return study

    def delete(self, study: str) -> bool:
        """A study's images. False if work has come up for it."""
        with self._lock_of(study):
            if is_idle := self.queue.forget_images(study):
                shutil.rmtree(images_folder(self.settings, study), ignore_errors=True)
                self.monitor.log("images deleted", study)
        return is_idle
