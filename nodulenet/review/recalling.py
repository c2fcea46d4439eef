"""Whose decision may be undone or redone, and when a decision clashes with another reader's."""

from collections.abc import Sequence
from dataclasses import dataclass

from nodulenet.core.errors import NoduleNetError
from nodulenet.reporting.results.decision_log import (
    Decision,
    Event,
    OnFinding,
    OnMatch,
    Recall,
    standing,
    undone_numbers,
)


class ClashError(NoduleNetError):
    """A decision rests on a state that has changed since the reader saw it."""


@dataclass(frozen=True)
class Reader:
    """One person at one tab. A program has no session, and is known by its name alone."""

    who: str
    session: str = ""

    def made(self, event: Event) -> bool:
        """Whether the event is this reader's own."""
        return event.session == self.session if self.session else event.who == self.who


def finding_of(event: Event, log: Sequence[Event]) -> str | None:
    """The id of the finding that an event changes, if it changes one."""
    if isinstance(event, Recall):
        event = next(each for each in log if each.number == event.target)
    return event.nodule.id if isinstance(event, OnFinding | OnMatch) else None


def to_undo(log: Sequence[Event], reader: Reader) -> Decision | None:
    """The reader's last decision that stands."""
    return next(filter(reader.made, reversed(standing(log))), None)


def to_redo(log: Sequence[Event], reader: Reader) -> Event | None:
    """The decision that the reader undid last, unless they have decided something since."""
    undone = undone_numbers(log)
    for event in filter(reader.made, reversed(log)):
        if isinstance(event, Decision):
            return None
        if isinstance(event, Recall) and event.action == "undo" and event.target in undone:
            return next(each for each in log if each.number == event.target)
    return None


def check_no_clash(log: Sequence[Event], others: Sequence[Event], finding: str | None, reader: Reader) -> None:
    """Raises `ClashError` if someone else's event among `others` changed that finding; or with None, any finding."""
    for event in others:
        changed = finding_of(event, log)
        if not reader.made(event) and changed is not None and finding in (None, changed):
            what = "this finding" if finding else "a finding"
            raise ClashError(f"{event.who} has changed {what} meanwhile ({event.action}). Look at it again.")


def recallable_findings(log: Sequence[Event], reader: Reader) -> tuple[list[str | None], list[str | None]]:
    """The findings of the decisions that the reader can undo, and of those that they can redo. The next comes last."""
    undone = undone_numbers(log)
    last_decided = max((event.number for event in log if isinstance(event, Decision) and reader.made(event)), default=0)
    recalls = [event for event in log if isinstance(event, Recall) and event.number > last_decided]
    own = {event.target: event for event in recalls if reader.made(event)}
    to_be_redone = [finding_of(own[number], log) for number in undone if number in own]
    return [finding_of(event, log) for event in standing(log) if reader.made(event)], to_be_redone
