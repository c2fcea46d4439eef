"""The node: its threads, and a study's way from one state to the next."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath

from nodulenet.core.errors import DataError
from nodulenet.core.files import locked
from nodulenet.core.manifest import Manifest
from nodulenet.core.output_kinds import FOLLOWUP_FILES, TABLES
from nodulenet.core.output_manifests import tables_manifest
from nodulenet.reporting.results.reading import Progress
from nodulenet.review.web.review_service import ReviewService
from nodulenet.service.database import Database
from nodulenet.service.inbox import Inbox
from nodulenet.service.listener import Listener
from nodulenet.service.monitoring import Monitor
from nodulenet.service.outbox import Delivered, Outbox
from nodulenet.service.peers import PeerError, shown, without_password
from nodulenet.service.priors import Fetched, fetch_priors
from nodulenet.service.queue import DAY_SECONDS, Queue
from nodulenet.service.sending import peer_at, send
from nodulenet.service.settings import NodeSettings
from nodulenet.service.studies import State, Study, StudyResult
from nodulenet.service.upgrade import adopt_old_studies
from nodulenet.service.watching import Watcher
from nodulenet.service.worker import Worker, WorkerError

_QUEUE = "queue.sqlite"
_MOST_STARTS = 20  # for a study that seems to take the whole node down with it
_IDLE_SECONDS = 0.1
_CHORE_SECONDS = 1.0
_AFTER_FAULT_SECONDS = 5
_STOP_SECONDS = 3
_PRIORS_AGAIN_SECONDS = 300
_BACKLOG_ADVICE = "To send all stored results to the present destinations, start once with --send-backlog."
_PRIOR_SEARCH_SECONDS = 120
_FETCH_FAULT = "Earlier studies may be missing: the node could not fetch them."
_HELD_ADVICE = "They stay held until each is signed off. To send them unread, start once with --release-held."


def _check_output_folder(settings: NodeSettings) -> None:
    """The node deletes files in its state folder, so that must be new or be a node's."""
    tables_manifest(settings.output).check_free([*TABLES, *FOLLOWUP_FILES])
    if not (settings.state_folder / _QUEUE).exists():
        Manifest(settings.state_folder).check_free(["images", "outbox", "uploads"])


class Node:
    """Each step returns whether it found work. `running` repeats them."""

    def __init__(
        self,
        settings: NodeSettings,
        stopping: threading.Event,
        releases_held: bool = False,
        sends_backlog: bool = False,
    ) -> None:
        self.settings = settings
        self.stopping = stopping
        self._database = Database(settings.state_folder / _QUEUE)
        self.destinations = {without_password(destination): destination for destination in settings.send_to}
        self.queue = Queue(self._database, settings.priors_from is not None, list(self.destinations))
        self.outbox = Outbox(self._database)
        self.monitor = Monitor(self.queue, self.outbox)
        self.inbox = Inbox(settings, self.queue, self.monitor)
        self.worker = Worker(settings, stopping)
        adopt_old_studies(self._database, settings)
        self.review_service = ReviewService(settings.output, model=settings.model)
        self.watcher = Watcher(self.review_service.results, self.queue, settings.settle)
        self.queue.release_taken()
        self.queue.resume(settings.settle)
        if sends_backlog:
            self.queue.send_backlog()
        if astray := {each.study for each in self.outbox.undelivered() if each.destination not in self.destinations}:
            self.monitor.log("owed to an earlier destination", count=len(astray), advice=_BACKLOG_ADVICE)
        if releases_held:
            self.queue.release_held()
        elif not settings.hold_for_review and (held := self.queue.counts().get(State.HELD)):
            self.monitor.log("still held", count=held, advice=_HELD_ADVICE)
        self.listener: Listener | None = None
        self._threads: list[threading.Thread] = []

    @classmethod
    @contextmanager
    def running(
        cls, settings: NodeSettings, stopping: threading.Event, releases_held: bool = False, sends_backlog: bool = False
    ) -> Iterator["Node"]:
        """Inside, it takes scans."""
        _check_output_folder(settings)
        with locked(settings.state_folder), ExitStack() as undo:
            node = cls(settings, stopping, releases_held, sends_backlog)
            undo.callback(node.stop)
            node.worker.start()
            node.listener = Listener(settings, node.inbox)
            undo.callback(node.listener.stop)
            node.queue.resume(settings.settle)  # Only now can a sender go on.
            node._repeat(node.process_one, _IDLE_SECONDS)
            node._repeat(node.do_chores, _CHORE_SECONDS)
            if settings.priors_from:
                node._repeat(node.fetch_priors, _IDLE_SECONDS)
            for destination in node.destinations:  # One that is down holds up no other.
                node._repeat(partial(node.deliver_one, destination), _IDLE_SECONDS)
            yield node

    def stop(self) -> None:
        """What is cut short is taken up again at the next start."""
        self.stopping.set()
        for thread in self._threads:
            thread.join(_STOP_SECONDS)
        self.worker.stop()
        self.review_service.close()

    def _repeat(self, step: Callable[[], bool], pause: float) -> None:
        def loop() -> None:
            while not self.stopping.is_set():
                try:
                    if not step():
                        self.stopping.wait(pause)
                except Exception as error:  # Such as a full disk: the node goes on once that has passed.
                    self.monitor.log("fault", error=type(error).__name__)
                    self.stopping.wait(_AFTER_FAULT_SECONDS)

        self._threads.append(threading.Thread(target=loop, daemon=True))
        self._threads[-1].start()

    def _process(self, study: Study) -> StudyResult:
        if study.tries < self.settings.max_tries and study.starts < _MOST_STARTS:
            return self.worker.run(study)
        failure = f"It was given up after {max(study.tries, study.starts)} tries. {study.message}".strip()
        try:
            return self.worker.run(study, failure)
        except WorkerError:
            if self.stopping.is_set():
                raise
            return StudyResult(State.FAILED, failure)

    def process_one(self) -> bool:
        """Takes up the next study that has settled."""
        self.queue.release_taken()
        if not self.worker.is_alive:
            self.worker.start()
        self.queue.note_settled()
        study = self.queue.take()
        if study is None:
            return False
        self.monitor.log("processing", study.id, attempt=study.tries + 1)
        started = time.monotonic()
        try:
            study_result = self._process(study)
        except WorkerError as error:
            self.queue.put_back(study, str(error), counts=not self.stopping.is_set(), pause=study.tries)
            self.monitor.log("interrupted", study.id, reason="stopping" if self.stopping.is_set() else str(error))
            return True
        if study_result.state == State.WAITING:
            pause = study.arrived + self.settings.broken_transfer_seconds - time.time()
            self.queue.put_back(study, study_result.message, counts=False, pause=pause)
            self.monitor.log("incomplete", study.id)
            return True
        is_current = self.queue.finish(study, study_result)
        seconds = round(time.monotonic() - started, 2)
        self.monitor.seconds.observe(seconds)
        # A failure's message may quote the scan, so it is in the worklist and not in the log.
        reason = {} if study_result.state == State.FAILED else {"message": study_result.message}
        self.monitor.log(study_result.state if is_current else "overtaken", study.id, seconds=seconds, **reason)
        self._remove_old_revisions(study.id)
        if is_current:  # One that was overtaken waits already, and another look would only overtake its next round.
            self.watcher.look_again(study.id)
        self.review_service.derive_soon(_CHORE_SECONDS)
        return True

    def _remove_old_revisions(self, id: str) -> None:
        study = self.queue.study(id)
        revisions = filter(None, [study.current, study.offered]) if study else ()
        kept = {PurePosixPath(file).parent.name for revision in revisions for file in revision.files}
        for folder in (self.settings.state_folder / "outbox" / id).glob("*"):
            if folder.name not in kept:
                shutil.rmtree(folder, ignore_errors=True)

    def deliver_one(self, destination: str) -> bool:
        """Sends what one study owes a destination, for as long as that is true."""
        deliveries = self.outbox.due(destination)
        study = self.queue.study(deliveries[0].study) if deliveries else None
        if study is None or not study.current or deliveries[0].file not in study.current.files:
            return False
        if not self.watcher.holds(study):
            return True
        files = [self.settings.state_folder / delivery.file for delivery in deliveries]
        receipts = send(
            files,
            self.destinations[destination],
            self.settings,
            may_send=lambda: self.watcher.holds(study) and self.outbox.offer(study),
        )
        for (state, reason), delivery, file in zip(receipts, deliveries, files):
            self.outbox.record(delivery, state, reason)
            self.monitor.log(state, study.id, object=file.stem, destination=shown(destination), reason=reason)
        return True

    def fetch_priors(self) -> bool:
        """Those of one study. If the archive does not answer, the study goes ahead, and it is asked again for a day."""
        study = self.queue.wanting_priors()
        if study is None or self.settings.priors_from is None:
            return False
        fetched = Fetched(reasons=[_FETCH_FAULT], error=PeerError("a fault of the node"))
        try:
            peer = peer_at(self.settings.priors_from, self.settings)
            fetched = fetch_priors(study.id, peer, self.inbox, self._once_searched)
        finally:
            asks_again = fetched.error and time.time() < study.arrived + DAY_SECONDS
            if not self.stopping.is_set():
                self.queue.note_priors(
                    study, fetched.reasons, time.time() + _PRIORS_AGAIN_SECONDS if asks_again else None
                )
        if fetched.error:
            self.monitor.log("priors not fetched", study.id, reason=str(fetched.error))
        else:
            self.monitor.log("priors fetched", study.id, count=fetched.count)
        return True

    def _once_searched(self, id: str) -> Study | None:
        """The study when the worker has had its turn at it, or when that has taken too long."""
        deadline = time.monotonic() + _PRIOR_SEARCH_SECONDS
        while (study := self.queue.study(id)) and study.has_new_images and time.monotonic() < deadline:
            if self.stopping.wait(_IDLE_SECONDS):
                break
        return study

    def _is_ready_to_expire(self, id: str) -> bool:
        """Keeps what a later comparison needs of a study. The images of one that is being read stay."""
        with suppress(LookupError, DataError):
            conclusion = self.review_service.results.conclusion(id)
            if conclusion.readable.progress == Progress.BEGUN:
                return False
            self.review_service.results.derive_case(id)
            self.review_service.results.resources.thumbnail(conclusion.facts)
        return True

    def do_chores(self) -> bool:
        """Takes up again what the facts have overtaken, and deletes old images."""
        self.watcher.look()
        for id in self.queue.expired(self.settings.keep_days * DAY_SECONDS):
            is_deleted = self._is_ready_to_expire(id) and self.inbox.delete(id)
            if is_deleted and all(delivery.state == Delivered.SENT for delivery in self.outbox.of_study(id)):
                shutil.rmtree(self.settings.state_folder / "outbox" / id, ignore_errors=True)
        return False
