"""Requeues studies whose results have changed, whichever process has changed them."""

import threading
from collections.abc import Mapping

from nodulenet.reporting.results.catalogue import Patient
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.service.queue import Queue
from nodulenet.service.studies import State, Study, basis_of

_UNSIGNED_SETTLES = 6  # A reading that is under way is given longer, so that not every decision becomes a revision.


class Watcher:
    """Safe among threads."""

    def __init__(self, results: ResultsFolder, queue: Queue, settle: float) -> None:
        self._results = results
        self._queue = queue
        self._settle = settle
        self._seen: dict[str, str] = {}  # by case, its patient's digest at the last look
        self._lock = threading.Lock()

    def _reopen(self, study: Study, patient: Patient | None) -> None:
        entry = next((each for each in patient.entries if each.case.name == study.id), None) if patient else None
        is_being_read = entry is not None and entry.case.is_being_read() and not study.needs_review
        self._queue.reopen(study.id, self._settle * _UNSIGNED_SETTLES if is_being_read else self._settle)

    def _rests_on(self, study: Study, facts: Mapping[str, str]) -> bool:
        return study.basis == basis_of(study.id, facts, self._queue.dates(facts))

    def holds(self, study: Study) -> bool:
        """Whether a study's verdict is true of the facts as they are now. If not, it is taken up again."""
        if not study.basis:  # A notice of failure rests on none.
            return True
        try:
            patient = self._results.catalogue.patient_of(study.id)
        except LookupError:
            patient = None
        is_true = patient is not None and self._rests_on(study, patient.digests)
        if not is_true:
            self._reopen(study, patient)
        return is_true

    def look(self) -> None:
        """At every patient whose facts have changed since the last look."""
        with self._lock:
            for patient in self._results.catalogue.patients():
                digest = patient.digest
                if any(self._seen.get(name) != digest for name in patient.names):
                    for study in filter(None, map(self._queue.study, patient.names)):
                        has_result = study.basis or study.state == State.HELD
                        if has_result and not self._rests_on(study, patient.digests):
                            self._reopen(study, patient)
                    self._seen |= dict.fromkeys(patient.names, digest)

    def look_again(self, study: str) -> None:
        """For a study with a new verdict, which may already be overtaken, and whose date is now known."""
        with self._lock:
            self._seen.pop(study, None)
