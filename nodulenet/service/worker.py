"""A process that keeps the model warm. A study that crashes or exhausts it takes nothing else down."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nodulenet.core.errors import NoduleNetError
from nodulenet.service.settings import NodeSettings
from nodulenet.service.studies import Study, StudyResult

_START_SECONDS = 300
_LOOK_SECONDS = 0.2


class WorkerError(NoduleNetError):
    """The worker ended, took too long, or met a fault that may pass. Its message names no patient."""


def _end_with_parent() -> None:
    """After a `kill -9` of the node, a worker that went on would write beside the next node's."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(settings: NodeSettings, pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):  # The node decides when this ends.
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):  # When memory runs out, Linux should end this process, and not the node.
        Path("/proc/self/oom_score_adj").write_text("500")

    from nodulenet.allocator import keep_freed_memory

    keep_freed_memory()

    from nodulenet.batch import batch_folder
    from nodulenet.core.phantom import make_phantom
    from nodulenet.inference.detector import Detector
    from nodulenet.service.processing import StudyRun

    try:
        detector = Detector.load(settings.model, settings.device)
        detector(make_phantom(0, (8.0,), (48, 60, 90)).scan)  # The first call of each kernel is slow.
    except NoduleNetError as error:
        pipe.send(error)
        return
    results = batch_folder(settings.output, detector)
    pipe.send(None)
    while True:
        try:
            study, failure = pipe.recv()
        except EOFError:  # The node has ended.
            return
        try:
            pipe.send(StudyRun(study, settings, detector, results).run(failure))
        except Exception as error:
            pipe.send(WorkerError(f"The worker met an unexpected {type(error).__name__}."))


class Worker:
    """The node's end of it."""

    def __init__(self, settings: NodeSettings, stopping: threading.Event) -> None:
        self.settings = settings
        self.stopping = stopping
        self._process: Any = None

    @property
    def is_alive(self) -> bool:
        """Whether the process runs."""
        return self._process is not None and self._process.is_alive()

    def start(self) -> None:
        """Returns once the model is warm."""
        self.stop()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(self.settings, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._answer(time.monotonic() + _START_SECONDS)

    def stop(self) -> None:
        """At once."""
        if self._process is not None:
            self._process.kill()
            self._process.join()

    def _answer(self, deadline: float) -> Any:
        try:
            while not self._pipe.poll(_LOOK_SECONDS):
                if time.monotonic() > deadline or self.stopping.is_set():
                    self.stop()
                    raise WorkerError(f"It took over {self.settings.max_seconds:g} seconds.")
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            self.stop()
            raise WorkerError(f"The worker ended with the status {self._process.exitcode}.") from error
        if isinstance(answer, Exception):
            raise answer
        return answer

    def run(self, study: Study, failure: str = "") -> StudyResult:
        """With a `failure`, only that is reported. Raises `WorkerError`."""
        # A notice of failure reads only headers, and must go out however short the limit is.
        deadline = time.monotonic() + (_START_SECONDS if failure else self.settings.max_seconds)
        with suppress(OSError):  # A worker that has ended gives no answer.
            self._pipe.send((study, failure))
        return self._answer(deadline)
