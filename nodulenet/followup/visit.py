"""One scan of a patient, as a comparison sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

from nodulenet.core.errors import quoted
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule, Point
from nodulenet.core.records import digest_of
from nodulenet.core.scan import Scan
from nodulenet.followup.growth import Protocol
from nodulenet.followup.probes import Place, Probe

_PERSONAL_KEYWORDS = ("IssuerOfPatientID", "PatientBirthDate", "PatientSex")
_PERSONAL_DIGEST_LETTERS = 2  # enough to tell most apart, and too few to tell what they were


def personal_marks(scan: Scan) -> dict[str, str]:
    """By DICOM keyword, digests of what should be the same in all of a patient's scans."""
    texts = {keyword: scan.dicom.text(keyword) for keyword in _PERSONAL_KEYWORDS} if scan.dicom else {}
    return {keyword: digest_of(text)[:_PERSONAL_DIGEST_LETTERS] for keyword, text in texts.items() if text}


@dataclass(frozen=True)
class Match:
    """A reader's word on which nodule of an earlier scan a finding is. With no place, it is none of them."""

    reference: str | None  # of that scan
    center_mm: Point | None


@dataclass(frozen=True)
class Visit:
    """Its voxels stay behind `probe`, so that many visits fit in memory."""

    findings: Findings
    day: date
    probe: Callable[[Sequence[Place]], list[Probe]]
    guideline: str | None = None
    personal: Mapping[str, str] = field(default_factory=dict)
    rejected: tuple[Nodule, ...] = ()  # by a reader
    matches: Mapping[str, Match] = field(default_factory=dict)  # by the id of a finding here
    # Likewise: the model that a reviewed outline stems from, where that is not the model of `findings`.
    other_models: Mapping[str, str] = field(default_factory=dict)

    @property
    def protocol(self) -> Protocol:
        """How it was scanned."""
        return Protocol.of(self.findings)

    @property
    def name(self) -> str:
        """For messages."""
        return f"{quoted(self.findings.scan_id)} of {self.day}"

    def order(self) -> tuple[date, float, str]:
        """By date. Of one day's scans, that with the thinnest slices comes last, and stands for the day."""
        return self.day, -self.protocol.step_mm, self.findings.source.get("reference") or ""
