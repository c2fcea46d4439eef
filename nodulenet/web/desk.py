"""The state behind the review page: it takes decisions, and keeps the reviewed outputs up to date."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict, Field

from nodulenet.base.errors import UsageError
from nodulenet.base.terminal import say
from nodulenet.core.nodule import Nodule, Point
from nodulenet.core.output_kinds import MARKER, REVIEW_LOG, file_of
from nodulenet.core.scan import Scan
from nodulenet.review.decisions import REJECTED, Review, append_event
from nodulenet.review.editing import resized, with_type
from nodulenet.review.store import Store, scan_at

if TYPE_CHECKING:
    from nodulenet.inference.detector import Detector

_QUIET_SECONDS = 0.5  # Decisions come in bursts, and outputs are written after one.


class Decision(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    action: Literal["accept", "reject", "type", "comment", "grow", "shrink", "add", "fully read", "undo", "move"]
    who: str = Field("", max_length=200)
    id: str = Field("", description="The finding's id.")
    text: str = Field("", max_length=5000, description="The type, the comment, or the scan's new path.")
    point: Point | None = Field(None, description="Where to add a nodule, in LPS mm.")
    is_read: bool = True
    reference: str | None = Field(None, description="Of the scan that the reader saw.")
    target: int | None = Field(None, description="The number of the decision to undo.")


@lru_cache(maxsize=8)
def _review(folder: Path, stamp: object) -> Review:
    return Review.load(folder)


class Desk:
    def __init__(
        self,
        root: Path,
        reviewer: str,
        model: Path | None = None,
        on_decision: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.store = Store(root)
        self.reviewer = reviewer
        self._model = model
        self._on_decision = on_decision
        self._stamps: dict[str, object] = {}
        self._deciding = threading.Lock()
        self._changed = threading.Condition()
        self._stale = {name for name in self.store.reviewed_names() if self.store.is_stale(name)}
        self._is_open = True
        self._writer = threading.Thread(target=self._write_outputs, daemon=True)
        self._writer.start()

    @cached_property
    def detector(self) -> "Detector":
        """Loaded at the first click that needs it: viewing takes no torch."""
        from nodulenet.inference.detector import Detector

        return Detector.load(self._model)

    def review(self, name: str) -> Review:
        folder = self.store.folder(name)
        states = [path.stat() for file in (file_of("json"), MARKER, REVIEW_LOG) if (path := folder / file).exists()]
        stamp = tuple((state.st_mtime_ns, state.st_size, state.st_ino) for state in states)
        with self._changed:  # By a decision, or by another run of the model.
            if self._stamps.get(name) != stamp and (folder / REVIEW_LOG).exists() and self.store.is_stale(name):
                self._stale.add(name)
                self._changed.notify()
            self._stamps[name] = stamp
        return _review(folder, stamp)

    def scan(self, name: str) -> Scan:
        return self.store.scan(name, self.review(name))

    def decide(self, name: str, decision: Decision) -> None:
        with self._deciding:
            review = self.review(name)
            who = decision.who.strip() or self.reviewer
            if decision.reference not in (None, review.findings.source.get("reference")):
                raise UsageError("This result is now of other images than the page shows. Reload the page.")
            append_event(
                self.store.folder(name), review.findings, who, decision.action, **self._content(name, review, decision)
            )
        self.review(name)
        self._on_decision(name)

    def _content(self, name: str, review: Review, decision: Decision) -> dict[str, object]:
        if decision.action == "fully read":
            return {"value": decision.is_read}
        if decision.action == "undo":
            if not review.last_decision or decision.target != review.last_decision["number"]:
                raise UsageError("There is a newer decision, perhaps from another tab. Look again before undoing.")
            return {"target": decision.target}
        if decision.action == "move":
            if (
                not decision.text.strip()
                or "\0" in decision.text
                or not scan_at(decision.text.strip(), review.findings)
            ):
                raise UsageError("This result's scan is not at that path.")
            return {"value": decision.text.strip()}
        return {"nodule": self._nodule_after(name, review, decision).record(), "value": decision.text}

    def _nodule_after(self, name: str, review: Review, decision: Decision) -> Nodule:
        if decision.action == "add":
            return self._outlined(name, review, decision.point)
        nodule = next((item.nodule for item in review.items if item.nodule.id == decision.id), None)
        if nodule is None:
            raise UsageError("That finding is no longer in this result. Reload the page.")
        if decision.action in ("grow", "shrink"):
            return resized(self.scan(name), nodule, decision.action == "grow")
        return with_type(nodule, decision.text) if decision.action == "type" else nodule

    def _outlined(self, name: str, review: Review, point: Point | None) -> Nodule:
        if point is None:
            raise UsageError("Adding a nodule needs a point.")
        found = self.detector.measure(self.scan(name), [point])
        if found.unmeasured:
            raise UsageError(f"No nodule was added: {found.unmeasured[0].remark}.")
        for other in (item.nodule for item in review.items if item.verdict != REJECTED):
            if math.dist(other.center_mm, found[0].center_mm) < min(other.diameter_mm, found[0].diameter_mm) / 2:
                raise UsageError(f"That is finding {other.label}.")
        return replace(found[0], label=len(review.items) + len(review.events) + 1, id="")

    def _write_outputs(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stale or not self._is_open)
                while self._is_open and self._changed.wait(_QUIET_SECONDS):
                    pass
                names = sorted(self._stale)
                self._stale = set()
            if not names:
                return
            for problem in self.store.refresh(names):
                say(f"warning: reviewed outputs: {problem}", stderr=True)

    def close(self) -> None:
        """Writes what is left to write."""
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._writer.join()
