"""A scan's current findings: what the model found, as the readers' decisions leave it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.core.solid_core import with_type
from nodulenet.core.words import StrEnum, counted, joined
from nodulenet.followup.probes import Place, Probe
from nodulenet.followup.visit import Match
from nodulenet.reporting.results.decision_log import BALL, Decision, Event, OnFinding, OnMatch, SignOff, standing

_DATE_LETTERS = len("2024-02-29")
_SAME_SIZE_RATIO = 2
_AGREEING_VOLUME_RATIO = 1.05  # the repeatability of one model
_SAME_PLACE_MM = 2
_EDITS = ("grow", "shrink", "paint", "erase", "cut", "outline")
ProbePlaces = Callable[[Sequence[Place]], list[Probe]]


class Verdict(StrEnum):
    """A reader's, on a finding."""

    ACCEPTED = "accepted"
    ADDED = "added"
    REJECTED = "rejected"
    UNDECIDED = "undecided"


class Progress(StrEnum):
    """Of a scan's review."""

    NOT_BEGUN = "not begun"
    BEGUN = "begun"
    FULLY_READ = "fully read"


def _has_same_outline(first: Nodule, second: Nodule) -> bool:
    return (first.exact_volume_mm3, first.center_mm) == (second.exact_volume_mm3, second.center_mm)


@dataclass(frozen=True)
class Item:
    """A finding as the readers have left it."""

    nodule: Nodule
    verdict: Verdict = Verdict.UNDECIDED
    comment: str = ""
    who: str = ""
    when: str = ""
    match: Match | None = None
    former: tuple[Nodule, ...] = ()  # as it was before each decision, oldest first
    is_unseen: bool = False  # The model has found it since the last decision.
    detection: str | None = None  # the key of the one whose model made the outline, before any edits
    is_edited: bool = False  # A reader has changed that outline.
    has_chosen_type: bool = False
    has_chosen_calcification: bool = False
    other_model: str | None = None  # The outline stems from this earlier model, and is not comparable with today's.

    def after(self, event: OnFinding | OnMatch) -> "Item":
        """With one more decision."""
        nodule = event.nodule.as_measured()
        item = replace(self, nodule=nodule, who=event.who, when=event.when, former=(*self.former, self.nodule))
        # Without edits, each event holds the outline of the model that was current then.
        is_new_outline = not self.is_edited and (not self.who or not _has_same_outline(self.nodule, nodule))
        if is_new_outline or event.action in ("add", "outline"):
            item = replace(item, detection=event.detection)
        item = replace(
            item,
            is_edited=self.is_edited or event.action in _EDITS or (event.action == "add" and event.value == BALL),
            has_chosen_calcification=self.has_chosen_calcification or event.action == "calcification",
            has_chosen_type=self.has_chosen_type or event.action == "type",
        )
        if isinstance(event, OnMatch):
            return replace(item, match=Match(event.earlier_reference, event.earlier_center_mm))
        if event.action == "comment":
            return replace(item, comment=event.value)
        if event.action == "reject":
            return replace(item, verdict=Verdict.REJECTED)
        if event.action == "add" or (event.action == "accept" and self.verdict == Verdict.ADDED):
            return replace(item, verdict=Verdict.ADDED)
        return replace(item, verdict=Verdict.ACCEPTED) if event.action == "accept" else item

    @property
    def in_words(self) -> str:
        """Who decided what."""
        if not self.who:
            return "New since the review." if self.is_unseen else "Not reviewed."
        return f"Reviewed by {self.who} on {self.when[:_DATE_LETTERS]}: {self.verdict}. {self.comment}".strip()


def _is_same(decided: Nodule, found: Nodule) -> bool:
    """Whether another model's finding is the one that was decided on. A reader's outline may be of any size."""
    smaller, larger = sorted((decided.diameter_mm, found.diameter_mm))
    is_alike = decided.is_redrawn or larger < _SAME_SIZE_RATIO * smaller
    return decided.id == found.id or (is_alike and math.dist(decided.center_mm, found.center_mm) < larger / 2)


def _is_taken_by(item: Item, event: OnMatch) -> bool:
    match = item.match
    if not (match and match.center_mm and event.earlier_center_mm) or match.reference != event.earlier_reference:
        return False
    return math.dist(match.center_mm, event.earlier_center_mm) < _SAME_PLACE_MM


def _findings_changed_by(log: Sequence[Event]) -> list[int]:
    """The numbers of the standing decisions that change what a report says of a finding."""
    return [event.number for event in standing(log) if event.action not in ("comment", "fully read")]


def _decided(findings: Findings, decisions: Sequence[Decision]) -> dict[str, Item]:
    own = {nodule.id: nodule for nodule in findings}
    items: dict[str, Item] = {}
    for event in decisions:
        if isinstance(event, OnMatch):  # An earlier nodule is one finding here, so the last match with it stands.
            items = {id: replace(item, match=None) if _is_taken_by(item, event) else item for id, item in items.items()}
        if not isinstance(event, SignOff):
            id = event.nodule.id
            items[id] = (items.get(id) or Item(own.get(id, event.nodule.as_measured()))).after(event)
    return items


def _under_current_model(item: Item, then: Findings, now: Nodule | None) -> Item:
    """A decision on another model's finding, among `then`, applied to what the current model measures there.

    An edited outline stays. It is comparable with the current model's only if both models measure the nodule alike.
    """
    old = item.nodule
    if now is not None and not item.is_edited:
        nodule = replace(now, id=old.id, label=old.label, is_redrawn=old.is_redrawn)
        if item.has_chosen_type and nodule.type != old.type:
            nodule = with_type(nodule, old.type, None)
        if item.has_chosen_calcification:
            nodule = replace(nodule, calcification=old.calcification)
        return replace(item, nodule=nodule)
    unedited = next((each for each in then if _is_same(old, each)), item.former[0])
    if now is not None and (item.has_chosen_type or now.type == old.type):
        smaller, larger = sorted((now.exact_volume_mm3, unedited.exact_volume_mm3))
        if larger <= _AGREEING_VOLUME_RATIO * smaller:
            return item
    return replace(item, other_model=then.model_sha256)


def _joined(
    findings: Findings, decided: Mapping[str, Item], seen: Findings, update: Callable[[Item, Nodule | None], Item]
) -> Iterator[Item]:
    """Decisions take the labels of today's findings, which another model may have made since."""
    taken = {nodule.id: nodule.id for nodule in findings if nodule.id in decided}
    pairs = sorted(
        (math.dist(item.nodule.center_mm, nodule.center_mm), nodule.id, id)
        for id, item in decided.items()
        if id not in taken
        for nodule in findings
        if _is_same(item.nodule, nodule)
    )
    for _, found_id, decided_id in pairs:  # The nearest first.
        if found_id not in taken and decided_id not in taken.values():
            taken[found_id] = decided_id
    for nodule in findings:
        if nodule.id in taken:
            item = update(decided[taken[nodule.id]], nodule)
            yield replace(item, nodule=replace(item.nodule, label=nodule.label))
        else:
            yield Item(nodule, is_unseen=seen is not findings and not any(_is_same(each, nodule) for each in seen))
    alone = (update(item, None) for id, item in decided.items() if id not in taken.values())
    for label, item in enumerate(alone, 1 + max((nodule.label for nodule in findings), default=0)):
        yield replace(item, nodule=replace(item.nodule, label=label))


@dataclass(frozen=True)
class Reading:
    """A detection with the decisions on its scan."""

    findings: Findings  # the model's
    items: tuple[Item, ...]
    log: tuple[Event, ...]  # every event
    decisions: tuple[Decision, ...]  # those that stand, and are about these voxels
    is_found_again: bool = False  # The model has searched again since the last decision.
    is_remeasured: bool = False  # by another model than the one whose sizes the reader last saw

    @classmethod
    def of(
        cls, findings: Findings, log: Sequence[Event], seen: Mapping[str | None, Findings], probe: ProbePlaces
    ) -> "Reading":
        """`seen` has the findings of each other detection that was decided on, by the key that the events state."""
        decisions = tuple(event for event in standing(log) if event.scan.is_that_of(findings))

        def update(item: Item, now: Nodule | None) -> Item:
            then = seen.get(item.detection, findings)
            if then.model_sha256 == findings.model_sha256:
                return item
            if now is None and item.verdict != Verdict.REJECTED:
                (found,) = probe([Place(item.nodule.center_mm, item.nodule.diameter_mm)])
                now = (
                    found.nodule
                    if found.nodule and _is_same(replace(item.nodule, is_redrawn=False), found.nodule)
                    else None
                )
            return _under_current_model(item, then, now)

        last = seen.get(decisions[-1].detection, findings) if decisions else findings
        items = tuple(_joined(findings, _decided(findings, decisions), last, update))
        return cls(
            findings, items, tuple(log), decisions, last is not findings, last.model_sha256 != findings.model_sha256
        )

    @property
    def _last_sign_off(self) -> SignOff | None:
        last = next((event for event in reversed(self.decisions) if isinstance(event, SignOff)), None)
        return last if last and last.value else None

    @property
    def has_changed_since_sign_off(self) -> bool:
        """Whether a reader has changed a finding after the last sign-off, which then no longer holds."""
        signed = self._last_sign_off
        if signed is None:
            return False
        until_then = [event for event in self.log if event.number < signed.number]
        return _findings_changed_by(until_then) != _findings_changed_by(self.log)

    @property
    def sign_off(self) -> SignOff | None:
        """The one that stands, if the scan is fully read."""
        return None if self.has_changed_since_sign_off else self._last_sign_off

    @property
    def progress(self) -> Progress:
        """How far the review has come."""
        if self.sign_off:
            return Progress.FULLY_READ
        return Progress.BEGUN if self.decisions else Progress.NOT_BEGUN

    @property
    def warnings(self) -> tuple[str, ...]:
        """Of decisions that are kept, and not applied."""
        foreign = len(standing(self.log)) - len(self.decisions)
        warning = f"{counted(foreign, 'decision')}, made on another scan than this result's, could not be applied."
        return (warning,) if foreign else ()

    @property
    def unseen(self) -> list[Nodule]:
        """What the model has found since the last decision."""
        return [item.nodule for item in self.items if item.is_unseen]

    @property
    def news(self) -> tuple[str, ...]:
        """What another search has brought since the last decision, in words."""
        if not self.is_found_again:
            return ()
        found = [f"finding {nodule.label} ({nodule.mean_diameter_mm} mm)" for nodule in self.unseen]
        new = joined(found) or "nothing"
        sizes = " Sizes and types are the new model's, unless a reader set them." if self.is_remeasured else ""
        return (f"The scan was searched again, and the decisions still apply.{sizes} New since the review: {new}.",)

    def with_verdict(self, *verdicts: str) -> list[Nodule]:
        """The nodules that have one of these."""
        return [item.nodule for item in self.items if item.verdict in verdicts]

    def current(self) -> Findings:
        """Without the rejected findings. Nothing is concluded of them yet."""
        if not self.decisions:
            return replace(self.findings, warnings=self.findings.warnings + self.warnings)
        kept = [
            replace(
                item.nodule,
                review=item.in_words,
                is_confirmed=item.verdict != Verdict.UNDECIDED,
                has_chosen_type=item.has_chosen_type,
            )
            for item in self.items
            if item.verdict != Verdict.REJECTED
        ]
        counts = ", ".join(f"{len(self.with_verdict(verdict))} {verdict}" for verdict in Verdict)
        who = " and ".join(dict.fromkeys(event.who for event in self.decisions))
        extent = "fully read" if self.sign_off else "not fully read"
        return replace(
            self.findings.with_nodules(kept),
            review=f"Reviewed by {who}: {counts}; the scan was {extent}.",
            warnings=self.findings.warnings + self.warnings,
            since_review=self.news,
        )
