"""What the tables say of one scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nodulenet.core.findings import Findings
from nodulenet.core.words import StrEnum


class Status(StrEnum):
    """Of a scan in `status.csv`."""

    DONE = "done"
    NO_NODULE = "no nodule"
    NO_POINTS = "no points"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    """A scan's status, and its findings without their masks."""

    id: str
    source: str
    status: Status
    messages: Sequence[str] = ()  # the error, or else warnings and notes
    nodules: Sequence[dict[str, Any]] = ()
    reused: bool = False
    error: Exception | None = field(default=None, compare=False)
    study: Mapping[str, Any] = field(default_factory=dict, compare=False)  # whose result it is, and when it was made
    warnings: int = 0  # so many of the first messages
    is_incomplete: bool = False  # It has its nodules, but lacks a file that was asked for.
    is_renamed: bool = False
    unmeasured: Sequence[dict[str, Any]] = ()
    assessment: Mapping[str, Any] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, findings: Findings) -> "Outcome":
        """That of a scan with a result."""
        document = findings.document()
        exam = findings.assessment and {k: v for k, v in findings.assessment.items() if k not in ("histories", "faint")}
        return cls(
            id=findings.scan_id,
            source=document["input"]["path"],
            status=Status.DONE if findings.nodules or findings.unmeasured else Status.NO_NODULE,
            messages=[*findings.warnings, *findings.notes],
            nodules=[{key: value for key, value in each.items() if key != "mask"} for each in document["nodules"]],
            study={**findings.source, "run_time": findings.run_time, "review": findings.review},
            warnings=len(findings.warnings),
            unmeasured=document["unmeasured"],
            assessment=exam or None,
        )

    @property
    def count(self) -> int | None:
        """Of its nodules; None if it was not searched."""
        return None if self.status in (Status.FAILED, Status.NO_POINTS) else len(self.nodules)
