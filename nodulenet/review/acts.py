"""From what a reader asks for to the event that is stored."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nodulenet.core.calcification import PATTERNS
from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.core.findings import now
from nodulenet.core.nodule import NODULE_TYPES, Nodule, Point
from nodulenet.core.records import digest_of
from nodulenet.core.scan import Scan
from nodulenet.core.solid_core import with_type
from nodulenet.reporting.results.conclusions import Conclusion
from nodulenet.reporting.results.decision_log import (
    BALL,
    DecisionLog,
    Event,
    Move,
    OnFinding,
    OnMatch,
    Recall,
    SeenScan,
    SignOff,
    standing,
)
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.reading import Item, Verdict
from nodulenet.reporting.results.resources import scan_at
from nodulenet.review import editing
from nodulenet.review.recalling import ClashError, Reader, check_no_clash, finding_of, to_redo, to_undo
from nodulenet.review.requests import Decision

UNNAMED = "an unnamed reader"
STROKES = ("paint", "erase", "cut", "grow", "shrink")
_LARGEST_PLAUSIBLE_MM = 80
_LARGEST_DOUBTED_MM = 20  # The model misses small nodules, but seldom doubts a large one.
_DOUBTED_BELOW = 0.2
_BALL_MM = 5
Value = TypeVar("Value")


class ImplausibleError(NoduleNetError):
    """An outline that the reader must see before it is stored."""

    def __init__(self, message: str, nodule: Nodule) -> None:
        super().__init__(message)
        self.nodule = nodule


def basis_of(conclusion: Conclusion) -> str:
    """A digest of what a sign-off covers besides the scan's own decisions: its detection, and the earlier scans."""
    return digest_of(conclusion.facts.key, conclusion.earlier)


def _needed(value: Value | None, what: str) -> Value:
    if value is None:
        raise UsageError(f"That needs {what}.")
    return value


def _doubt_about(nodule: Nodule, has_lungs: bool) -> str | None:
    size = f"The outline is {nodule.diameter_mm:.0f} mm wide"
    if nodule.diameter_mm > _LARGEST_PLAUSIBLE_MM:
        return f"{size}, which is more than most masses."
    if nodule.diameter_mm > _LARGEST_DOUBTED_MM and nodule.probability < _DOUBTED_BELOW:
        return f"{size}, and the model does not consider it a nodule."
    return f"{size}, and lies outside the lungs." if has_lungs and nodule.lung is None else None


def _with_choices(nodule: Nodule, item: Item) -> Nodule:
    """A pattern of calcification that a reader has named outlives a new outline."""
    return replace(nodule, calcification=item.nodule.calcification) if item.has_chosen_calcification else nodule


class _Act:
    """One request, on the facts as they are while the log is locked."""

    def __init__(self, results: ResultsFolder, name: str, asked: Decision, reader: Reader) -> None:
        self.results = results
        self.conclusion = results.conclusion(name)
        self.facts = self.conclusion.facts
        self.reading = self.conclusion.readable
        self.log = self.reading.log
        self.asked = asked
        self.reader = reader

    @cached_property
    def scan(self) -> Scan:
        return self.results.resources.scan(self.facts)

    def event(self) -> Event | None:
        """None if it changes nothing."""
        asked = self.asked
        if asked.reference not in (None, self.facts.findings.source.get("reference")):
            raise UsageError("This result is now of other images than the page shows. Reload the page.")
        common: dict[str, Any] = {
            "number": len(self.log) + 1,
            "who": self.reader.who,
            "when": now(),
            "scan": SeenScan.of(self.facts.findings),
            "detection": self.facts.key,
            "session": asked.session,
            "request": asked.request,
            "action": asked.action,
        }
        if asked.action == "fully read":
            self._check_sign_off()
            return SignOff(**common, value=asked.is_read, earlier=self.conclusion.earlier)
        if asked.action in ("undo", "redo"):
            return Recall(**common, target=self._recalled().number)
        if asked.action == "move":
            return Move(**common, value=self._new_path())
        if asked.action == "add":
            nodule, value = self._added()
            return OnFinding(**common, nodule=nodule, value=value)
        item = self._item()
        if asked.action == "match":
            return OnMatch(**common, nodule=item.nodule, **self._earlier_place())
        if asked.action in ("grow", "shrink"):
            nodule, outwards_mm = self._resized(item)
            return OnFinding(**common, nodule=_with_choices(nodule, item), value=str(outwards_mm))
        if asked.action == "outline":
            nodule, value = self._outlined(_needed(asked.diameter_mm, "a diameter"))
            nodule = replace(nodule, id=item.nodule.id, label=item.nodule.label, probability=item.nodule.probability)
            nodule = with_type(nodule, item.nodule.type, self.scan)
            return OnFinding(**common, nodule=_with_choices(nodule, item), value=value)
        if asked.action in STROKES:
            nodule = self._stroked(item.nodule)
            return None if nodule is item.nodule else OnFinding(**common, nodule=_with_choices(nodule, item))
        return OnFinding(**common, nodule=self._described(item.nodule), value=asked.text)

    def _check_unseen(self, finding: str | None) -> None:
        if self.asked.seen is not None:
            check_no_clash(self.log, self.log[self.asked.seen :], finding, self.reader)

    def _check_sign_off(self) -> None:
        if self.asked.is_read:
            self._check_unseen(None)
            if self.asked.basis not in (None, basis_of(self.conclusion)):
                raise ClashError("The findings or the earlier scans have changed meanwhile. Look at them again.")

    def _recalled(self) -> Event:
        is_undo = self.asked.action == "undo"
        target = to_undo(self.log, self.reader) if is_undo else to_redo(self.log, self.reader)
        if self.asked.target is not None and (target is None or target.number != self.asked.target):
            raise UsageError("There is a newer decision, or that one is another reader's. Look again before undoing.")
        if target is None:
            raise UsageError(f"You have no decision here to {self.asked.action}.")
        if finding := finding_of(target, self.log):
            later = [event for event in standing(self.log) if event.number > target.number]
            check_no_clash(self.log, later, finding, self.reader)
        return target

    def _new_path(self) -> str:
        path = self.asked.text.strip()
        if not path or not scan_at(Path(path), self.facts.findings):
            raise UsageError("This result's scan is not at that path.")
        return str(Path(path).absolute())

    def _item(self) -> Item:
        # A page that has not yet heard of the finding that it added names it by that request.
        added = {event.request: event.nodule.id for event in self.log if event.action == "add" and event.request}
        id = added.get(self.asked.id, self.asked.id)
        item = next((item for item in self.reading.items if item.nodule.id == id), None)
        if item is None:
            raise UsageError("That finding is not in this result. Reload the page.")
        self._check_unseen(item.nodule.id)
        return item

    def _earlier_place(self) -> dict[str, Any]:
        earlier = self.results.conclusion(_needed(self.conclusion.prior, "an earlier scan").name).read
        centres = {nodule.id: nodule.center_mm for nodule in earlier}
        if self.asked.text and self.asked.text not in centres:
            raise UsageError("That is not a finding of the earlier scan, or it was rejected there.")
        return {"earlier_reference": earlier.source.get("reference"), "earlier_center_mm": centres.get(self.asked.text)}

    def _confirm(self, doubt: str | None, nodule: Nodule) -> None:
        if doubt and not self.asked.is_sure:
            raise ImplausibleError(doubt, nodule)

    def _ball(self, point: Point, diameter_mm: float) -> Nodule:
        from nodulenet.inference.measuring import site_of

        nodule = editing.ball(self.scan, point, diameter_mm)
        anatomy = self.results.resources.anatomy(self.facts)
        return replace(nodule, **site_of(anatomy, np.array(point), diameter_mm)) if anatomy else nodule

    def _outlined(self, diameter_mm: float | None) -> tuple[Nodule, str]:
        """The model's outline at the point, or else a ball; and the event's value, which says which."""
        point = _needed(self.asked.point, "a point")
        if not self.scan.grid.contains(np.array(point)):
            raise UsageError("No nodule was outlined: it is outside the scan.")
        if not self.asked.is_ball:
            found = self.results.resources.detector(self.facts).measure(self.scan, [point], diameter_mm=diameter_mm)
            if len(found):
                nodule = replace(found[0].as_measured(), is_redrawn=True)
                return editing.within_ball(self.scan, nodule, point, diameter_mm) if diameter_mm else nodule, ""
        nodule = self._ball(point, diameter_mm or _BALL_MM)
        if not self.asked.is_ball:
            ball = f"A ball of {nodule.diameter_mm:.0f} mm can stand for the nodule, and the brush can reshape it."
            self._confirm(f"The model outlines nothing there. {ball}", nodule)
        return nodule, BALL

    def _added(self) -> tuple[Nodule, str]:
        nodule, value = self._outlined(self.asked.diameter_mm)
        for item in self.reading.items:
            if item.verdict != Verdict.REJECTED and item.nodule.overlaps(nodule):
                raise UsageError(f"That is finding {item.nodule.label}.")
        if value != BALL:
            self._confirm(_doubt_about(nodule, self.facts.findings.searched_ml is not None), nodule)
        # Its id follows from its label, and must be no earlier finding's.
        return replace(nodule, label=len(self.reading.items) + len(self.log) + 1, id=""), value

    def _resized(self, item: Item) -> tuple[Nodule, float]:
        """Steps add up from the outline before the first of them, so that voxels' rounding does not."""
        own = [event for event in self.reading.decisions if finding_of(event, self.log) == item.nodule.id]
        base = item.nodule
        moves = []
        for event, before in zip(reversed(own), reversed(item.former)):
            if event.action in ("grow", "shrink") and isinstance(event, OnFinding) and event.value:
                base = before
                moves.append(float(event.value))
            elif event.action not in ("accept", "reject", "comment", "match", "calcification"):
                break
        step_mm = editing.SURFACE_STEP_MM if self.asked.action == "grow" else -editing.SURFACE_STEP_MM
        outwards_mm = next(iter(moves), 0.0) + step_mm
        return editing.with_moved_surface(self.scan, base, outwards_mm), outwards_mm

    def _described(self, nodule: Nodule) -> Nodule:
        text = self.asked.text
        if self.asked.action == "calcification":
            if text not in PATTERNS:
                raise UsageError(f"A pattern of calcification is one of {', '.join(PATTERNS)}.")
            return replace(nodule, calcification=text)
        if self.asked.action != "type" or text == nodule.type:
            return nodule
        if text not in NODULE_TYPES:
            raise UsageError(f"A nodule's type is {', '.join(NODULE_TYPES)}.")
        return with_type(nodule, text, self.results.resources.scan_if_there(self.facts))

    def _stroked(self, nodule: Nodule) -> Nodule:
        asked = self.asked
        points = _needed(asked.points or None, "points")
        if asked.action == "cut":
            changed = editing.cut(self.scan, nodule, points, _needed(asked.axis, "an axis"), asked.point)
        else:
            size_mm = _needed(asked.diameter_mm, "a diameter")
            changed = editing.stroked(self.scan, nodule, points, size_mm, asked.axis, paints=asked.action == "paint")
        if editing.pieces_of(changed.mask)[1] > editing.pieces_of(nodule.mask)[1]:
            effect = "It would count in the volume, but not in the diameters."
            self._confirm(
                f"That leaves a piece that does not touch the rest of finding {nodule.label}. {effect}", changed
            )
        return changed


def decide(results: ResultsFolder, name: str, asked: Decision, default_name: str = "") -> None:
    """Adds a decision to a case's facts. It is on the disk when this returns; deriving what follows is another step."""
    reader = Reader(asked.who or default_name or UNNAMED, asked.session)

    def event_after(log: DecisionLog) -> Event | None:
        is_repeated = asked.request and any(event.request == asked.request for event in log.events)
        return None if is_repeated else _Act(results, name, asked, reader).event()

    results.upgrade()
    results.catalogue.case(name).append(event_after)
