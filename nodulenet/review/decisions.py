"""`review.json`: a log of decisions beside the model's own result, which it never changes."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from filelock import FileLock

from nodulenet.assessment.guidelines import regraded
from nodulenet.base.errors import DataError
from nodulenet.base.files import replacing
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.core.output_kinds import REVIEW_LOG
from nodulenet.core.scan import Grid

VERSION = 1
UNDECIDED = "undecided"
ACCEPTED = "accepted"
REJECTED = "rejected"
ADDED = "added"
Event = dict[str, Any]


def read_events(folder: Path) -> list[Event]:
    path = folder / REVIEW_LOG
    try:
        log = json.loads(path.read_bytes())
        if log["version"] > VERSION:
            raise DataError(f"{path}: it has the newer format {log['version']}. Upgrade nodulenet.")
        return list(log["events"])
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path}: the decisions cannot be read ({error}). Restore the file, or remove it.") from error


def append_event(folder: Path, findings: Findings, who: str, action: str, **content: Any) -> None:
    """It is on the disk when this returns. The log is read again under a lock, so no other writer's event is lost."""
    scan = {"grid": findings.grid.as_lists(), "reference": findings.source.get("reference")}
    with FileLock(folder / ".review.lock"):
        events = read_events(folder)
        when = datetime.now(timezone.utc).isoformat(timespec="seconds")
        events.append({"number": len(events) + 1, "who": who, "when": when, "action": action, **content, "scan": scan})
        with replacing(folder / REVIEW_LOG, durable=True) as partial:
            partial.write_text(json.dumps({"version": VERSION, "events": events}, indent=1))


def standing(events: list[Event]) -> list[Event]:
    """Those that were not undone."""
    undone = {event["target"] for event in events if event["action"] == "undo"}
    return [event for event in events if event["action"] != "undo" and event["number"] not in undone]


def progress_of(events: list[Event]) -> str:
    decisions = [event for event in standing(events) if event["action"] != "move"]
    read = [event["value"] for event in decisions if event["action"] == "fully read"]
    return "fully read" if read and read[-1] else "begun" if decisions else "not begun"


def _is_about(event: Event, findings: Findings) -> bool:
    references = {event["scan"]["reference"], findings.source.get("reference")} - {None}
    return len(references) <= 1 and Grid.of_lists(*event["scan"]["grid"]).matches(findings.grid)


@dataclass(frozen=True)
class Item:
    """A finding as the reader has left it."""

    nodule: Nodule
    verdict: str = UNDECIDED
    comment: str = ""
    who: str = ""
    when: str = ""

    def after(self, event: Event) -> "Item":
        """An event holds the nodule as the reader saw or made it, so that it outlives the model's result."""
        verdicts = {"accept": ADDED if self.verdict == ADDED else ACCEPTED, "reject": REJECTED, "add": ADDED}
        return Item(
            Nodule.from_record(event["nodule"]),
            verdicts.get(event["action"], self.verdict),
            event["value"] if event["action"] == "comment" else self.comment,
            event["who"],
            event["when"],
        )

    @property
    def in_words(self) -> str:
        signed = f"Reviewed by {self.who} on {self.when[:10]}: {self.verdict}." if self.who else "Not reviewed."
        return f"{signed} {self.comment}".strip()


def _is_same(first: Nodule, second: Nodule) -> bool:
    smaller, larger = sorted((first.diameter_mm, second.diameter_mm))
    return first.id == second.id or (math.dist(first.center_mm, second.center_mm) < larger / 2 and larger < 2 * smaller)


def _joined(findings: Findings, decided: Mapping[str, Item]) -> Iterator[Item]:
    """Decisions take the places and labels of today's findings, which another model may have made since."""
    left = dict(decided)
    own_ids = {nodule.id for nodule in findings}
    for nodule in findings:
        others = (id for id, item in left.items() if id not in own_ids and _is_same(item.nodule, nodule))
        item = left.pop(nodule.id if nodule.id in left else next(others, ""), Item(nodule))
        yield replace(item, nodule=replace(item.nodule, label=nodule.label))
    for label, item in enumerate(left.values(), 1 + max((nodule.label for nodule in findings), default=0)):
        yield replace(item, nodule=replace(item.nodule, label=label))


@dataclass(frozen=True)
class Review:
    findings: Findings  # the model's
    items: tuple[Item, ...]
    events: list[Event]  # those that stand, and are about this scan
    warnings: tuple[str, ...]

    @classmethod
    def load(cls, folder: Path) -> "Review":
        findings = Findings.load(folder)
        events = standing(read_events(folder))
        own = [event for event in events if _is_about(event, findings)]
        decided: dict[str, Item] = {}
        for event in (event for event in own if "nodule" in event):
            id = event["nodule"]["id"]
            decided[id] = (decided.get(id) or Item(Nodule.from_record(event["nodule"]))).after(event)
        warning = (
            f"{len(events) - len(own)} decisions were made on another scan than this result's, and are not applied."
        )
        return cls(findings, tuple(_joined(findings, decided)), own, (warning,) * (len(own) < len(events)))

    @property
    def progress(self) -> str:
        return progress_of(self.events)

    @property
    def moved_to(self) -> str | None:
        return next((event["value"] for event in reversed(self.events) if event["action"] == "move"), None)

    @property
    def last_decision(self) -> Event | None:
        return next((event for event in reversed(self.events) if event["action"] != "move"), None)

    def with_verdict(self, *verdicts: str) -> list[Nodule]:
        return [item.nodule for item in self.items if item.verdict in verdicts]

    def reviewed(self) -> Findings:
        """The findings after the decisions, graded again if they were graded."""
        kept = [replace(item.nodule, review=item.in_words) for item in self.items if item.verdict != REJECTED]
        counts = ", ".join(f"{len(self.with_verdict(each))} {each}" for each in (ACCEPTED, ADDED, REJECTED, UNDECIDED))
        who = " and ".join(dict.fromkeys(event["who"] for event in self.events)) or "nobody"
        extent = "fully read" if self.progress == "fully read" else "not fully read"
        findings = replace(
            self.findings.with_nodules(kept),
            review=f"Reviewed by {who}: {counts}; the scan was {extent}.",
            warnings=self.findings.warnings + self.warnings,
            comparison=tuple(f"Before the review: {text}" for text in self.findings.comparison),
        )
        return regraded(findings, self.findings.assessment) if self.findings.assessment else findings
