"""A node whose steps a test takes one by one, and a PACS in the same process."""

import io
import socket
import sqlite3
import threading
from contextlib import closing
from unittest import mock

import pydicom
from pynetdicom import AE, AllStoragePresentationContexts, evt
from support.servers import free_port

from nodulenet.batch import batch_folder
from nodulenet.service.inbox import Shipment
from nodulenet.service.node import Node
from nodulenet.service.processing import StudyRun


def encoded(dataset):
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def point_queue_at(output, address):
    """Gives a stored queue's destination the port that the test's archive has."""
    with closing(sqlite3.connect(output / ".service/queue.sqlite")) as queue, queue:
        queue.execute("UPDATE deliveries SET destination = ?", (address,))


class InlineNode(Node):
    def __init__(self, settings, detector, releases_held=False, sends_backlog=False):
        settings.state_folder.mkdir(parents=True, exist_ok=True)
        super().__init__(settings, threading.Event(), releases_held, sends_backlog)
        results = batch_folder(settings.output, detector)
        self.worker = mock.Mock(run=lambda study, *failure: StudyRun(study, settings, detector, results).run(*failure))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _once_searched(self, id):
        self.work()
        return self.queue.study(id)

    def receive(self, slices, ends=True):
        """Returns the study's id."""
        shipment = Shipment("test")
        for one in slices:
            self.inbox.add_instance(one if isinstance(one, bytes) else encoded(one), shipment)
        if ends:
            self.inbox.end(shipment)
        return next(iter(shipment.counts), None)

    def work(self):
        """All but sending."""
        self.do_chores()
        while self.process_one():
            self.do_chores()

    def send(self):
        """One try of all that is owed, however long its pause is."""
        self._database.change("UPDATE deliveries SET due = 0")
        tried = [self.deliver_one(destination) for destination in self.destinations for _ in self.queue.studies()]
        return any(tried)

    def settle(self):
        self.work()
        self.send()


class Archive:
    """It keeps all that it is sent, in order."""

    def __init__(self):
        self.received, self.port, self._server = [], free_port(), None
        self.address = f"ARCHIVE@127.0.0.1:{self.port}"

    def __enter__(self):
        ae = AE("ARCHIVE")
        ae.supported_contexts = AllStoragePresentationContexts
        quick = lambda event: event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # noqa: E731
        handlers = [(evt.EVT_C_STORE, self._on_store), (evt.EVT_CONN_OPEN, quick)]
        self._server = self._server or ae.start_server(("127.0.0.1", self.port), False, evt_handlers=handlers)
        return self

    def __exit__(self, *_):
        if self._server:
            self._server.shutdown()
        self._server = None

    def _on_store(self, event):
        self.received.append(pydicom.dcmread(io.BytesIO(event.encoded_dataset())))
        return 0

    def reports(self, study_uid=None):
        return [one for one in self.received if one.Modality == "SR" and study_uid in (None, one.StudyInstanceUID)]

    @staticmethod
    def words(report):
        return " ".join(element.value for element in report.iterall() if element.keyword == "TextValue")

    @staticmethod
    def predecessor_of(report):
        for study in report.get("PredecessorDocumentsSequence", ()):
            return study.ReferencedSeriesSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID
        return None
