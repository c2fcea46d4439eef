"""A scan's current findings: what the model found, as the readers' decisions leave it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nodulenet.base.words import Word, counted, joined
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.followup.visit import Match
from nodulenet.results.decision_log import Decision, Event, OnFinding, OnMatch, SignOff, standing

_DATE_LETTERS = len("2024-02-29")
_SAME_SIZE_RATIO = 2


class Verdict(Word):
    """A reader's, on a finding."""

    ACCEPTED = "accepted"
    ADDED = "added"
    REJECTED = "rejected"
    UNDECIDED = "undecided"


class Progress(Word):
    """Of a scan's review."""

    NOT_BEGUN = "not begun"
    BEGUN = "begun"
    FULLY_READ = "fully read"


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

    def after(self, event: OnFinding | OnMatch) -> "Item":
        """With one more decision."""
        nodule = event.nodule.as_measured()
        item = replace(self, nodule=nodule, who=event.who, when=event.when, former=(*self.former, self.nodule))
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


def _decided(findings: Findings, decisions: Sequence[Decision]) -> dict[str, Item]:
    own = {nodule.id: nodule for nodule in findings}
    items: dict[str, Item] = {}
    for event in decisions:
        if not isinstance(event, SignOff):
            id = event.nodule.id
            items[id] = (items.get(id) or Item(own.get(id, event.nodule.as_measured()))).after(event)
    return items


def _joined(findings: Findings, decided: Mapping[str, Item], seen: Findings) -> Iterator[Item]:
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
            item = decided[taken[nodule.id]]
            yield replace(item, nodule=replace(item.nodule, label=nodule.label))
        else:
            yield Item(nodule, is_unseen=seen is not findings and not any(_is_same(each, nodule) for each in seen))
    alone = (item for id, item in decided.items() if id not in taken.values())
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

    @classmethod
    def of(cls, findings: Findings, log: Sequence[Event], seen: Findings | None = None) -> "Reading":
        """`seen` is what the model had found at the last decision, if that was not `findings`."""
        decisions = tuple(event for event in standing(log) if event.scan.is_that_of(findings))
        is_found_again = bool(decisions) and seen is not None
        before = seen if seen is not None and decisions else findings
        items = tuple(_joined(findings, _decided(findings, decisions), before))
        return cls(findings, items, tuple(log), decisions, is_found_again)

    @property
    def sign_off(self) -> SignOff | None:
        """The one that stands, if the scan is fully read."""
        last = next((event for event in reversed(self.decisions) if isinstance(event, SignOff)), None)
        return last if last and last.value else None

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
        return (f"The scan was searched again, and the decisions stand. New since the review: {new}.",)

    def with_verdict(self, *verdicts: str) -> list[Nodule]:
        """The nodules that have one of these."""
        return [item.nodule for item in self.items if item.verdict in verdicts]

    def current(self) -> Findings:
        """Without the rejected findings. Nothing is concluded of them yet."""
        if not self.decisions:
            return replace(self.findings, warnings=self.findings.warnings + self.warnings)
        kept = [
            replace(item.nodule, review=item.in_words, is_confirmed=item.verdict != Verdict.UNDECIDED)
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
