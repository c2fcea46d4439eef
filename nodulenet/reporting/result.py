"""What every writer is given. A writer may return a note on what it wrote."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nodulenet.core.errors import NoduleNetError
from nodulenet.core.files import write_json
from nodulenet.core.findings import Findings
from nodulenet.core.scan import Scan

if TYPE_CHECKING:
    from nodulenet.inference.detector import Detector

MADE_FROM = "made_from"  # the key of a derived document's digest


class NotWritten(NoduleNetError):
    """A kind of output does not exist for this result. That is no failure: the message becomes a note."""


class Links(NamedTuple):
    """The addresses of other pages in a results folder, from a scan's report."""

    current: str | None = None  # the report that supersedes this one
    followup: str | None = None


@dataclass(frozen=True)
class Result:
    """Findings to write. The scan is None if its files are gone, or if the writer does not use it."""

    scan: Scan | None
    findings: Findings
    identify: bool = False
    made_from: str | None = None  # in a results folder, the digest that says whether the output is fresh
    pictures: MutableMapping[str, Any] = field(default_factory=dict)  # by digest, so that none is drawn twice
    detector: "Callable[[], Detector] | None" = None  # loads the one that made the findings
    links: Links = field(default_factory=Links)


def write_document(result: Result, path: Path) -> None:
    """`nodules.json`."""
    document = result.findings.document()
    write_json(path, document | {MADE_FROM: result.made_from} if result.made_from else document)
