"""Where images go. An image is on the disk and in the queue before anyone is told that it has arrived."""

import hashlib
import io
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pydicom

from nodulenet.base.errors import DataError, NoduleNetError
from nodulenet.base.files import replacing, sync_folder
from nodulenet.io.dicom.files import ignore_dicom_warnings, text_of
from nodulenet.service.monitoring import Monitor
from nodulenet.service.queue import PROCESSING, WAITING, Queue
from nodulenet.service.settings import NodeSettings

_NEEDED_TAGS = ["SpecificCharacterSet", "SOPInstanceUID", "Manufacturer", "Modality", "PatientID", "StudyInstanceUID"]


class FullError(NoduleNetError):
    """The disk or the queue has no room."""


def digest_of(*parts: object) -> str:
    """UIDs and names never become paths; this does."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def images_folder(settings: NodeSettings, study: str) -> Path:
    return settings.state_folder / "images" / study


class Inbox:
    def __init__(self, settings: NodeSettings, queue: Queue, monitor: Monitor) -> None:
        self.settings = settings
        self.queue = queue
        self.monitor = monitor
        self.uploads = settings.state_folder / "uploads"
        shutil.rmtree(self.uploads, ignore_errors=True)  # Nobody was told that these had arrived.
        for folder in (self.uploads, images_folder(settings, "")):
            folder.mkdir(parents=True, exist_ok=True)
        # An image must not arrive between a study's leaving the queue and its folder's deletion.
        self._locks = [threading.Lock() for _ in range(64)]

    def _lock_of(self, study: str) -> threading.Lock:
        return self._locks[hash(study) % len(self._locks)]

    def check_room(self, size: int, study: str | None = None) -> None:
        """A study that has begun to arrive may go on, however long the queue is."""
        if shutil.disk_usage(self.uploads).free - size < self.settings.min_free_mb * 1e6:
            raise FullError("The disk is full.")
        counts = self.queue.counts()
        if counts.get(WAITING, 0) + counts.get(PROCESSING, 0) >= self.settings.max_queued and not (
            study and self.queue.study(study)
        ):
            raise FullError("The queue is full. Try again later.")

    @contextmanager
    def _adding(self, study: str, name: str, digest: str, settle: float) -> Iterator[Path | None]:
        """Yields where the file goes, or None if it is there already."""
        folder = images_folder(self.settings, study)
        try:
            with self._lock_of(study):
                if self.queue.has_image(study, name, digest):
                    self.queue.postpone(study, settle)
                    yield None
                    return
                if not folder.exists():
                    folder.mkdir()
                    sync_folder(folder.parent)
                    self.monitor.log("receiving", study)
                yield folder / name
                self.queue.add_image(study, name, digest, settle)
        except (OSError, sqlite3.OperationalError) as error:
            raise FullError(f"It cannot be stored ({getattr(error, 'strerror', None) or error}).") from error
        self.monitor.images.inc()

    def add_instance(self, content: bytes, instance_uid: str, sender: str) -> None:
        """`sender` tells apart the studies that have no UID."""
        ignore_dicom_warnings()
        try:
            header = pydicom.dcmread(io.BytesIO(content), stop_before_pixels=True, specific_tags=_NEEDED_TAGS)
            maker, modality, patient, study_uid = (text_of(header, keyword) for keyword in _NEEDED_TAGS[2:])
        except Exception as error:  # pydicom raises whatever the broken bytes lead to.
            raise DataError("It cannot be parsed.") from error
        if maker == "nodulenet":  # Our own result, routed back to us.
            return
        study = "study-" + digest_of(study_uid or sender, patient)
        if modality != "CT" and (known := self.queue.study(study)) and not known["has_images"]:
            return  # A late report or presentation state must not replace the result of images that are gone.
        self.check_room(len(content), study)
        name = digest_of(text_of(header, "SOPInstanceUID") or instance_uid) + ".dcm"
        with self._adding(study, name, hashlib.sha256(content).hexdigest(), self.settings.settle) as path:
            if path:
                with replacing(path, durable=True) as partial:
                    partial.write_bytes(content)

    def add_upload(self, file: Path, digest: str, suffix: str) -> str:
        """Takes a whole scan out of `uploads`, and returns its study's id. The same file again is the same study."""
        study = "upload-" + digest_of(digest, suffix)
        with self._adding(study, "scan" + suffix, digest, 0) as path:
            if path:
                os.replace(file, path)
                sync_folder(path.parent)
        return study

    def delete(self, study: str) -> bool:
        with self._lock_of(study):
            if is_idle := self.queue.forget_images(study):
                shutil.rmtree(images_folder(self.settings, study), ignore_errors=True)
                self.monitor.log("images deleted", study)
        return is_idle
