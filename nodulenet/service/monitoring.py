"""What the node shows of itself: a JSON line for each step, and Prometheus metrics. Neither names a patient."""

import json
import sys
from datetime import datetime, timezone
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from nodulenet.service.outbox import Delivered, Outbox
from nodulenet.service.queue import Queue
from nodulenet.service.studies import State


class Monitor:
    """Safe among threads."""

    def __init__(self, queue: Queue, outbox: Outbox) -> None:
        self._queue = queue
        self._outbox = outbox
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "nodulenet", "registry": self._registry}
        self.images = Counter("images_received", "Images that were stored", **own)
        self.seconds = Histogram("study_seconds", "From taking a study up to its result", **own)
        self._steps = Counter("steps", "Steps, as the log names them", ["step"], **own)
        self._studies = Gauge("studies", "Studies in each state", ["state"], **own)
        self._deliveries = Gauge("deliveries", "Objects that are not delivered", ["state"], **own)
        ProcessCollector(registry=self._registry)

    def log(self, step: str, study: str = "", **facts: object) -> None:
        """`facts` must hold no text from a scan."""
        self._steps.labels(step).inc()
        line = {
            "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            "step": step,
            "study": study,
            **facts,
        }
        try:
            sys.stdout.write(json.dumps(line) + "\n")
            sys.stdout.flush()
        except OSError:  # A full or closed log must not stop the work.
            self._steps.labels("not logged").inc()

    def metrics(self) -> bytes:
        """In Prometheus's text format."""
        counts = self._queue.counts()
        undelivered = [delivery.state for delivery in self._outbox.undelivered()]
        for state in State:
            self._studies.labels(state).set(counts.get(state, 0))
        for how_far in (Delivered.PENDING, Delivered.REFUSED):
            self._deliveries.labels(how_far).set(undelivered.count(how_far))
        return generate_latest(self._registry)
