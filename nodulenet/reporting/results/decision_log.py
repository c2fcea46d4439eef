"""`review.json`: every act of every reader, in order. Nothing is ever taken out of it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Point
from nodulenet.core.records import StoredFields, VersionedFile
from nodulenet.reporting.results.records import StoredGrid, StoredNodule

FindingAction = Literal[
    "accept", "reject", "comment", "type", "add", "grow", "shrink", "paint", "erase", "cut", "outline", "calcification"
]
BALL = "ball"  # the value of an `add` or `outline` for which the model outlined nothing


class SeenScan(StoredFields):
    """The voxels that the reader saw."""

    grid: StoredGrid
    reference: str | None

    @classmethod
    def of(cls, findings: Findings) -> "SeenScan":
        """Those that the findings are of."""
        return cls(grid=StoredGrid.of(findings.grid), reference=findings.source.get("reference"))

    def is_that_of(self, findings: Findings) -> bool:
        """Whether the findings are of the same voxels."""
        references = {self.reference, findings.source.get("reference")} - {None}
        return len(references) <= 1 and self.grid.grid().matches(findings.grid)


class Act(StoredFields):
    """What every event says."""

    number: int
    who: str
    when: str
    scan: SeenScan
    detection: str | None = None  # the key of the one that was on the page
    session: str = ""  # of the browser's tab, so that each undoes only its own
    request: str = ""  # the page's name for it, so that sending it again adds nothing


class OnFinding(Act):
    """It holds the nodule as the reader saw or left it, and so is tied to a place, and outlives the detection."""

    action: FindingAction
    nodule: StoredNodule
    value: str = ""  # the comment, the type, or the pattern of calcification


class OnMatch(Act):
    """The finding is the one at that place of an earlier scan; or with no place, it is none of that scan's."""

    action: Literal["match"]
    nodule: StoredNodule
    earlier_reference: str | None
    earlier_center_mm: Point | None


class SignOff(Act):
    """The scan is fully read, or no longer counts as that."""

    action: Literal["fully read"]
    value: bool
    earlier: str | None = None  # a digest of the earlier scans' findings that it was compared with


class Recall(Act):
    """Takes a decision back, or lets it stand again."""

    action: Literal["undo", "redo"]
    target: int


class Move(Act):
    """Says where the scan's files are now."""

    action: Literal["move"]
    value: str


Decision = OnFinding | OnMatch | SignOff
Event = Annotated[Decision | Recall | Move, Field(discriminator="action")]


class DecisionLog(VersionedFile):
    """The whole file."""

    version: int = 3
    events: tuple[Event, ...] = ()

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Version 1 kept a grid's fields by position, and did not say which outlines were a reader's."""
        if content["version"] == 2:  # Version 3 only adds to it.
            return {"events": content["events"]}
        redrawn = set()
        for event in content["events"]:
            event["scan"]["grid"] = dict(zip(StoredGrid.model_fields, event["scan"]["grid"]))
            if "nodule" in event:
                outline = event["nodule"]["id"], event["nodule"]["mask"]["bits"]
                if event["action"] in ("add", "grow", "shrink"):
                    redrawn.add(outline)
                event["nodule"]["is_redrawn"] = outline in redrawn
        return {"events": content["events"]}


def undone_numbers(events: Sequence[Event]) -> list[int]:
    """Of the decisions that are taken back, in the order of their undoing."""
    undone: dict[int, None] = {}
    for event in events:
        if isinstance(event, Recall) and event.action == "undo":
            undone[event.target] = None
        elif isinstance(event, Recall):
            undone.pop(event.target, None)
    return list(undone)


def standing(events: Sequence[Event]) -> list[Decision]:
    """The decisions that are not taken back."""
    undone = set(undone_numbers(events))
    return [event for event in events if isinstance(event, Decision) and event.number not in undone]
