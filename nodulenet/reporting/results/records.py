"""The facts of one case, as they are stored. Decisions have a module of their own."""

import os
from datetime import date
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator

from nodulenet.core.errors import UsageError
from nodulenet.core.nodule import Nodule, Point
from nodulenet.core.records import StoredFields, VersionedFile, digest_of
from nodulenet.core.risk_factors import RiskFactors
from nodulenet.core.scan import Grid
from nodulenet.io.dicom.studies import short_digest
from nodulenet.reporting.outcome import Status

NO_GUIDELINE = "none"


def _as_nodule(value: Any) -> Nodule:
    try:
        return value if isinstance(value, Nodule) else Nodule.from_record(value)
    except Exception as error:  # Broken bytes lead to errors of every kind, and pydantic knows only this one.
        raise ValueError(str(error)) from error


StoredNodule = Annotated[Nodule, PlainValidator(_as_nodule), PlainSerializer(Nodule.record)]


class StoredGrid(StoredFields):
    """The fields of a `Grid`."""

    shape: tuple[int, int, int]
    origin: Point
    steps: tuple[Point, Point, Point]

    @classmethod
    def of(cls, grid: Grid) -> "StoredGrid":
        """That grid's."""
        return cls.model_validate(dict(zip(cls.model_fields, grid.as_lists())))

    def grid(self) -> Grid:
        """The grid itself."""
        return Grid.of_lists(list(self.shape), list(self.origin), [list(step) for step in self.steps])


class Input(StoredFields):
    """Which scan a case is, and where it was last seen."""

    given: str  # the path as the user wrote it
    path: str = ""  # its real path; empty for findings that a program saved
    relative: str | None = None  # from the results folder, so that both may move together
    patient: str = ""  # a digest of the patient's id
    study: str = ""  # its UID, and the series' if one was chosen
    fingerprint: str | None = None  # of its files' bytes, by which it is known under another name
    is_numbered: bool = False  # Another input had its name.

    @property
    def has_patient(self) -> bool:
        """Whether the scan states a patient's id."""
        return self.patient not in ("", short_digest(""))

    def real_paths(self, root: Path) -> list[str]:
        """Where it is if it has moved with the results folder at `root`, and where if it has stayed."""
        beside = os.path.normpath(root.resolve() / self.relative) if self.relative else ""
        return [path for path in (beside, self.path) if path]

    def is_gone(self, root: Path) -> bool:
        """Whether it is at neither."""
        return not any(map(os.path.exists, self.real_paths(root) or [self.given]))


def patient_link(patient: str) -> str:
    """The link of all scans whose `Input.patient` is that."""
    return f"id-{patient}"


class ReportOptions(StoredFields):
    """How the case is to be graded and written. A command changes only what it states."""

    write: tuple[str, ...] = ()
    guideline: str | None = None
    grading_threshold: float | None = None
    risk_factors: RiskFactors = RiskFactors()  # in place of the scan's own
    has_own_followup: bool = False  # The follow-up's files lie in its own folder too, as far as this scan.
    point_columns: tuple[dict[str, str], ...] = ()  # for each point that was given, the user's other cells

    def updated(self, stated: "ReportOptions") -> "ReportOptions":
        """With what a later command has `stated`."""
        guideline = stated.guideline or self.guideline
        return ReportOptions(
            write=tuple(sorted({*self.write, *stated.write})),
            guideline=None if guideline == NO_GUIDELINE else guideline,
            grading_threshold=self.grading_threshold if stated.grading_threshold is None else stated.grading_threshold,
            risk_factors=self.risk_factors.overridden_by(stated.risk_factors),
            has_own_followup=self.has_own_followup or stated.has_own_followup,
            point_columns=stated.point_columns,
        )


class Membership(StoredFields):
    """Whose scan it is. Cases that share a link, also through other cases, are one patient's."""

    links: tuple[str, ...] = ()
    day: date | None = None  # in place of the study's date


class CaseRecord(VersionedFile):
    """`.nodulenet.json`. Version 1 also held conclusions; `legacy.py` opens it."""

    version: int = 2
    input: Input
    detections: tuple[str, ...] = ()  # the keys of all that were ever made, oldest first
    current: str | None = None  # None once the input has changed, and could not be searched again
    report_options: Annotated[ReportOptions, Field(alias="wishes")] = ReportOptions()
    patient: Membership = Membership()


class UnusedPriors(VersionedFile):
    """`.nodulenet-priors.json`: a sentence for each earlier study that the node knows of, and could not compare."""

    version: int = 1
    reasons: tuple[str, ...] = ()


class SearchSettings(StoredFields):
    """All that decides what a search finds."""

    package_version: str
    model_sha256: str
    precision: str
    threshold: float | None
    whole_volume: bool
    series: str | None
    identify: bool
    points: tuple[Point, ...] | None
    input_stamp: str | None
    views: int | None = None

    @property
    def key(self) -> str:
        """The name of the detection that they give."""
        return digest_of(self.model_dump())


class Detection(VersionedFile):
    """What one model found in one version of one scan."""

    version: int = 1
    settings: SearchSettings | None  # None for one that an earlier release or a program saved
    findings: dict[str, Any]  # as `nodules.json` has them
    personal: dict[str, str] = {}  # noqa: RUF012
    model_path: str | None = None  # only in those of version 0.3, which kept no copy of the model


class Attempt(VersionedFile):
    """The last try of a scan, if it gave no detection."""

    version: int = 1
    status: Status
    message: str
    input: Input


def checked_threshold(threshold: float | None) -> float | None:
    """A grading threshold, if it is a probability."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"The grading threshold is a probability from 0 to 1, not {threshold}.", "--grading-threshold")
    return threshold
