"""What the node knows of a study, and what the worker says of one."""

import json
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nodulenet.core.records import StoredFields, digest_of
from nodulenet.core.words import StrEnum


class State(StrEnum):
    """Of a study."""

    WAITING = "waiting"
    PROCESSING = "processing"
    HELD = "held"
    DONE = "done"
    SKIPPED = "skipped"
    FAILED = "failed"


class Transfer(StrEnum):
    """Whether more of a study's images may be on their way."""

    ENDED = "ended"  # Its sender said so, or it has settled while the node listened.
    BY_THE_IMAGE = "by the image"  # Each image has a connection of its own, so only the quiet will tell.
    UNFINISHED = "unfinished"  # The connection is still open, or it broke.


class Revision(StoredFields):
    """One version of what goes out for a study."""

    content: str  # a digest of all that its objects say, and of whom
    said: str = ""  # a digest of the findings alone, which can be taken without the images
    files: tuple[str, ...] = ()  # in the node's own folder
    report: tuple[str, str] | None = None  # the UIDs of its SR's series and instance
    replaces: tuple[str, str] | None = None  # those of the revision before


class EarlierStudy(NamedTuple):
    """One under the same patient id, which has been searched or has failed."""

    id: str
    stated_date: str
    has_failed: bool


@dataclass(frozen=True)
class Study:
    """A row of the queue."""

    id: str
    state: State
    arrived: float  # when its last image did
    due: float
    version: int  # counts the changes that void a verdict under way
    tries: int  # that ended with the worker
    starts: int  # also those that ended with the whole node
    message: str
    patient: str  # a digest
    date: str
    has_images: bool
    has_new_images: bool  # that were not searched yet
    has_lost_images: bool  # Some that its result was made from have been deleted.
    transfer: Transfer
    needs_review: bool  # It was held once, and stays so whatever the settings are later.
    is_prior: bool  # The node fetched it for a comparison, so nothing is sent for it.
    priors_due: float | None  # when to ask for its priors: 0 before it is taken up, None never
    basis: str  # a digest of the facts that its verdict rests on
    current: Revision | None  # what is true now
    offered: Revision | None  # the last of which a destination may have something
    patient_id: str  # a digest of the id alone, as its last image stated it
    stated_date: str  # likewise, as YYYYMMDD
    unfetched: tuple[str, ...]  # why priors in the archive have not come
    earlier: tuple[EarlierStudy, ...]
    destinations: tuple[str, ...]  # those that were set when it was sent to the node

    @classmethod
    def of(cls, row: sqlite3.Row) -> "Study":
        """From the table's row."""
        values = dict(row)
        for name in ("current", "offered"):
            values[name] = row[name] and Revision.model_validate_json(row[name])
        for name in ("unfetched", "destinations"):
            values[name] = tuple(json.loads(row[name] or "[]"))
        values["earlier"] = tuple(EarlierStudy(*each) for each in json.loads(row["earlier"]))
        return replace(cls(**values), state=State(row["state"]), transfer=Transfer(row["transfer"]))


@dataclass(frozen=True)
class StudyResult:
    """What came of taking a study up. `waiting` says that its transfer seems to have broken off."""

    state: State
    message: str = ""
    patient: str = ""
    date: str = ""
    revision: Revision | None = None  # None if nothing may go out
    facts: Mapping[str, str] = field(default_factory=dict)  # the digests of those of its patient's cases
    is_searched: bool = False  # Its result is now from the images that are there.


def basis_of(study: str, facts: Mapping[str, str], dates: Mapping[str, str]) -> str:
    """A digest of a study's own facts and of those of its patient's earlier ones. A later one changes no verdict."""
    own_date = dates.get(study, "")
    counted = [name for name in sorted(facts) if name == study or "" < dates.get(name, "") <= own_date]
    return digest_of([(name, facts[name]) for name in counted]) if study in facts else ""
