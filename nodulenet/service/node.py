"""The node: its threads, and a study's way from one state to the next."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from nodulenet.base.errors import NoduleNetError
from nodulenet.base.files import locked
from nodulenet.review.decisions import Review, read_events
from nodulenet.service.inbox import Inbox
from nodulenet.service.listener import Listener
from nodulenet.service.monitoring import Monitor
from nodulenet.service.queue import FAILED, HELD, SENT, Queue, Verdict
from nodulenet.service.sending import send, without_password
from nodulenet.service.settings import NodeSettings
from nodulenet.service.worker import Worker, WorkerError

_MOST_STARTS = 20  # for a study that seems to take the whole node down with it
_IDLE_SECONDS = 0.1
_CHORE_SECONDS = 1.0


class Node:
    def __init__(self, settings: NodeSettings, stopping: threading.Event) -> None:
        self.settings = settings
        self.stopping = stopping
        self.queue = Queue(settings.state_folder / "queue.sqlite")
        self.monitor = Monitor(self.queue)
        self.inbox = Inbox(settings, self.queue, self.monitor)
        self.worker = Worker(settings, self.queue, stopping)
        self.destinations = {without_password(destination): destination for destination in settings.send_to}
        self.queue.redirect(list(self.destinations))
        self.dicom_port = 0
        self._threads: list[threading.Thread] = []

    @classmethod
    @contextmanager
    def running(cls, settings: NodeSettings, stopping: threading.Event) -> Iterator["Node"]:
        """Inside, it takes scans."""
        with locked(settings.state_folder), ExitStack() as undo:
            node = cls(settings, stopping)
            undo.callback(node._stop)
            node.worker.start()
            listener = Listener(settings, node.inbox)
            undo.callback(listener.stop)
            node.dicom_port = listener.port
            node._repeat(node._process_one, _IDLE_SECONDS)
            node._repeat(node._do_chores, _CHORE_SECONDS)
            for destination in node.destinations:  # One that is down holds up no other.
                node._repeat(partial(node._deliver_one, destination), _IDLE_SECONDS)
            yield node

    def _stop(self) -> None:
        self.stopping.set()
        for thread in self._threads:
            thread.join(3)  # What is cut short is taken up again at the next start.
        self.worker.stop()

    def _repeat(self, step: Callable[[], bool], pause: float) -> None:
        """`step` returns whether it found work."""

        def loop() -> None:
            while not self.stopping.is_set():
                try:
                    if not step():
                        self.stopping.wait(pause)
                except Exception as error:  # Such as a full disk: the node goes on once that has passed.
                    self.monitor.log("fault", error=type(error).__name__)
                    self.stopping.wait(5)

        self._threads.append(threading.Thread(target=loop, daemon=True))
        self._threads[-1].start()

    def _verdict_on(self, study: dict[str, Any]) -> Verdict:
        if study["tries"] < self.settings.max_tries and study["starts"] < _MOST_STARTS:
            return self.worker.run(study)
        failure = f"It was given up after {max(study['tries'], study['starts'])} tries. {study['message']}".strip()
        try:
            return self.worker.run(study, failure)
        except WorkerError:
            if self.stopping.is_set():
                raise
            return Verdict(FAILED, failure)

    def _process_one(self) -> bool:
        self.queue.release_taken()
        if not self.worker.is_alive:
            self.worker.start()
        study = self.queue.take()
        if study is None:
            return False
        self.monitor.log("processing", study["id"], attempt=study["tries"] + 1)
        started = time.monotonic()
        try:
            verdict = self._verdict_on(study)
        except WorkerError as error:
            self.queue.put_back(study, str(error), counts=not self.stopping.is_set(), pause=study["tries"])
            self.monitor.log("interrupted", study["id"], reason="stopping" if self.stopping.is_set() else str(error))
            return True
        is_current = self.queue.finish(study, verdict, list(self.destinations))
        if is_current and not study["patient"]:  # A PACS often sends the priors after the study that they are for.
            for later in self.queue.later_studies(verdict.patient, verdict.date):
                self.queue.reopen(later["id"], self.settings.settle)
        seconds = round(time.monotonic() - started, 2)
        self.monitor.seconds.observe(seconds)
        # A failure's message may quote the scan, so it is in the worklist and not in the log.
        reason = {} if verdict.state == FAILED else {"message": verdict.message}
        self.monitor.log(verdict.state if is_current else "overtaken", study["id"], seconds=seconds, **reason)
        return True

    def _deliver_one(self, destination: str) -> bool:
        deliveries = self.queue.due_deliveries(destination)
        if not deliveries:
            return False
        files = [self.settings.state_folder / delivery["file"] for delivery in deliveries]
        for index, (state, reason) in enumerate(send(files, self.destinations[destination], self.settings)):
            self.queue.record_delivery(deliveries[index], state, reason)
            self.monitor.log(
                state, deliveries[0]["study"], object=files[index].stem, destination=destination, reason=reason
            )
        return True

    def _review_progress(self, study: str) -> str:
        try:
            folder = self.settings.output / study
            return Review.load(folder).progress if read_events(folder) else "not begun"
        except NoduleNetError:
            return "begun"

    def on_decision(self, id: str) -> None:
        """A correction to a result that was held and has gone out must follow it."""
        study = self.queue.study(id)
        if self.settings.hold_for_review and study and study["state"] != HELD:
            self.queue.reopen(id, self.settings.settle)

    def _do_chores(self) -> bool:
        for study in self.queue.studies(HELD):
            if not self.settings.hold_for_review or self._review_progress(study["id"]) == "fully read":
                self.queue.retry(study["id"])
        for id in self.queue.expired(self.settings.keep_days * 86400):
            is_deleted = self._review_progress(id) != "begun" and self.inbox.delete(id)
            if is_deleted and all(delivery["state"] == SENT for delivery in self.queue.deliveries(id)):
                shutil.rmtree(self.settings.state_folder / "outbox" / id, ignore_errors=True)
        return False
