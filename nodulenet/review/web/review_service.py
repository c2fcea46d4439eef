"""The state behind the review page: it takes decisions, and has the folder derived after them."""

import threading
import time
from pathlib import Path
from typing import Any

from nodulenet.core.errors import NoduleNetError
from nodulenet.core.scan import Scan
from nodulenet.core.terminal import say
from nodulenet.reporting.results.case import Facts
from nodulenet.reporting.results.conclusions import Conclusion
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.resources import CaseResources
from nodulenet.review.acts import STROKES, decide
from nodulenet.review.requests import Decision, as_name
from nodulenet.review.web.viewing import worklist_row

_QUIET_AFTER_STROKE_SECONDS = 1.5  # Strokes come in bursts, and writing outputs between them would slow the brush.
_SCANS_SHOWN = 16
_KEPT_WHILE_COMPARED = ("id", "link", "patient", "accession", "date", "review")


class ReviewService:
    """Safe among threads."""

    def __init__(self, root: Path, reviewer: str = "", model: Path | None = None) -> None:
        """`reviewer` signs the decisions that name nobody."""
        self.results = ResultsFolder(root, CaseResources(model))
        self.reviewer = as_name(reviewer)
        self._shown: dict[str, Facts] = {}
        self._changed = threading.Condition()
        self._due: float | None = time.monotonic()  # A kill may have left work.
        self._is_open = True
        self._told: set[str] = set()
        self._writer = threading.Thread(target=self._keep_deriving, daemon=True)
        self._writer.start()

    def conclusion(self, name: str) -> Conclusion:
        """From the facts as they are now, whichever process has added them."""
        conclusion = self.results.conclusion(name)
        with self._changed:
            others = [pair for pair in self._shown.items() if pair[0] != name]
            self._shown = dict([*others[-_SCANS_SHOWN:], (name, conclusion.facts)])
        return conclusion

    def scan(self, name: str) -> Scan:
        """The voxels of the result that a page was last told of."""
        return self.results.resources.scan(self._shown.get(name) or self.conclusion(name).facts)

    def worklist(self) -> list[dict[str, Any]]:
        """A row for each scan. It waits for no comparison, which can take a minute."""
        waiting = self.results.being_compared()
        if waiting:
            self.derive_soon()
        rows = {each.name: worklist_row(each) for each in self.results.listed(compares=False)}
        for name in waiting:
            known = rows.get(name, {"id": name})
            rows[name] = {key: known.get(key) for key in _KEPT_WHILE_COMPARED} | {"status": "being compared"}
        return [rows[name] for name in sorted(rows)]

    def decide(self, name: str, decision: Decision) -> None:
        """It is on the disk when this returns. The outputs follow."""
        decide(self.results, name, decision, self.reviewer)
        self.derive_soon(_QUIET_AFTER_STROKE_SECONDS if decision.action in STROKES else 0)

    def derive_soon(self, seconds: float = 0) -> None:
        """In the background."""
        with self._changed:
            self._due = time.monotonic() + seconds
            self._changed.notify()

    def _wait_for_work(self) -> bool:
        """False once it is closed, and nothing is left."""
        with self._changed:
            while self._is_open and (self._due is None or self._due > time.monotonic()):
                self._changed.wait(None if self._due is None else self._due - time.monotonic())
            has_work = self._due is not None
            self._due = None
            return has_work

    def _problems_of_deriving(self) -> list[str]:
        try:
            derivation = self.results.derive()
        except (NoduleNetError, OSError) as error:
            return [str(error)]
        return [*(text for texts in derivation.problems.values() for text in texts), *derivation.table_problems]

    def _keep_deriving(self) -> None:
        while self._wait_for_work():
            problems = set(self._problems_of_deriving())
            for problem in sorted(problems - self._told):
                say(f"warning: {problem}", stderr=True)
            self._told = problems

    def close(self) -> None:
        """Writes what is left to write."""
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._writer.join()
