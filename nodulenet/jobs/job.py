"""One scan's way from its files to a detection in the results folder."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace

from nodulenet.core.about import __version__
from nodulenet.core.errors import DataError, NoduleNetError, listing
from nodulenet.core.files import StrPath
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Point, as_point
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, checked_outputs
from nodulenet.core.risk_factors import RiskFactors
from nodulenet.core.scan import Scan
from nodulenet.followup.guidelines import guideline_named
from nodulenet.followup.visit import personal_marks
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case
from nodulenet.io.scans import read_case
from nodulenet.reporting.outcome import Outcome, Status
from nodulenet.reporting.results import adding
from nodulenet.reporting.results.case import CaseFolder
from nodulenet.reporting.results.case_outputs import Derived
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.records import (
    NO_GUIDELINE,
    Attempt,
    Detection,
    Input,
    ReportOptions,
    SearchSettings,
    checked_threshold,
)

_NO_POINTS = "The table has no point for it."


@dataclass(frozen=True)
class Options:
    """What to look for, and what to write. A case keeps its guideline, grading threshold and risk factors."""

    threshold: float | None = None
    write: Collection[str] = DEFAULT_OUTPUTS
    whole_volume: bool = False
    series: str | None = None
    identify: bool = False
    name: str | None = None  # a template for the ids
    guideline: str | None = None  # `none` takes an earlier one away
    points: Mapping[str, Sequence[Point]] | None = None  # by id: measure at these, and do not search
    grading_threshold: float | None = None
    patients: Mapping[str, RiskFactors] | None = None  # by a scan's id, or by its patient's
    point_columns: Mapping[str, Sequence[dict[str, str]]] | None = (
        None  # by id: for each point, cells to keep beside it
    )

    input_files: Collection[StrPath] = ()  # the tables that these options were read from, which no output may replace

    def checked(self, detector: Detector) -> "Options":
        """With the model's own threshold, if none is given. Raises `UsageError`."""
        if self.guideline not in (None, NO_GUIDELINE):
            guideline_named(str(self.guideline))
        checked_threshold(self.grading_threshold)
        return replace(self, threshold=detector.threshold_for(self.threshold), write=checked_outputs(self.write))

    def report_options_for(self, case: Case) -> ReportOptions:
        """What they say of one case."""
        known = self.patients or {}
        factors = known.get(case.patient, RiskFactors()).overridden_by(known.get(case.id, RiskFactors()))
        return ReportOptions(
            write=tuple(self.write),
            guideline=self.guideline,
            grading_threshold=self.grading_threshold,
            risk_factors=factors,
            point_columns=tuple((self.point_columns or {}).get(case.id, ())),
        )


DEFAULT_OPTIONS = Options()


def _in_words(error: Exception, case: Case) -> str:
    if isinstance(error, NoduleNetError):
        return str(error)
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return f"{case.path}: there is not enough memory for it. Free some, or use a larger computer."
    return f"{case.path}: {type(error).__name__}: {error}"


class Job:
    """It only adds facts: with `reuse`, or with `search` and `store`, or with `fail`."""

    def __init__(self, case: Case, source: Input, results: ResultsFolder, detector: Detector, options: Options) -> None:
        self.case = case
        self.source = source
        self.results = results
        self.folder = CaseFolder(results.root, case.id)
        self.detector = detector
        self.options = options
        self.report_options = options.report_options_for(case)
        self.points = None if options.points is None else tuple(map(as_point, options.points.get(case.id, ())))
        self.settings = SearchSettings(
            package_version=__version__,
            model_sha256=detector.model.sha256,
            precision=str(detector.precision),
            threshold=options.threshold,
            whole_volume=options.whole_volume,
            series=options.series,
            identify=options.identify,
            points=self.points,
            input_stamp=case.stamp(),
            views=detector.views,
        )
        self.is_reused = False
        self._files_before = self.folder.result_files()

    def without_points(self) -> Outcome | None:
        """Nothing is looked for in such a scan, so it must not read as having no nodule."""
        if self.points != () or self.case.problem:
            return None
        self.results.attempts.note(
            self.case.id, Attempt(status=Status.NO_POINTS, message=_NO_POINTS, input=self.source)
        )
        return Outcome(self.case.id, self.source.given, Status.NO_POINTS, [_NO_POINTS], warnings=1)

    def reuse(self) -> bool:
        """Chooses an earlier run's detection, if there is one that a search would only repeat."""
        if self.case.problem is None and adding.has_detection(self.folder, self.settings.key):
            self._choose()
            self.is_reused = True
        return self.is_reused

    def search(
        self,
        progress: Callable[[str], object] = lambda stage: None,
        network: AbstractContextManager[object] | None = None,
    ) -> tuple[Scan, Findings]:
        """Reads the scan, and runs the model inside `network`. It stores nothing."""
        progress("reading")
        scan = read_case(self.case)
        with network or nullcontext():
            if self.points is None:
                is_whole = self.options.whole_volume
                findings = self.detector(scan, self.options.threshold, whole_volume=is_whole, progress=progress)
            else:
                findings = self.detector.measure(scan, self.points, progress=progress)
        return scan, replace(findings, source=scan.describe(self.options.identify))

    def store(self, scan: Scan, findings: Findings) -> None:
        """Makes what `search` gave the case's current detection."""
        detection = Detection(settings=self.settings, findings=findings.document(), personal=personal_marks(scan))
        adding.store_detection(self.folder, self.settings.key, detection, findings)
        self._choose()

    def _choose(self) -> None:
        self.results.models.add(self.detector)
        adding.choose_detection(self.folder, self.settings.key, self.source, self.report_options)
        self.results.attempts.forget(self.case.id)

    def _has_input_changed(self) -> bool:
        with suppress(DataError):
            searched = self.folder.facts(self.folder.header()).detection.settings
            return searched is not None and self.settings.input_stamp not in (None, searched.input_stamp)
        return False

    def fail(self, error: Exception) -> Outcome:
        """A result goes only if its input has changed: a mistyped path or a passing fault must not cost it."""
        if self.case.problem is None and self._has_input_changed():
            with suppress(OSError):
                adding.withdraw_detection(self.folder)
        message = _in_words(error, self.case)
        self.results.attempts.note(self.case.id, Attempt(status=Status.FAILED, message=message, input=self.source))
        return Outcome(self.case.id, self.source.given, Status.FAILED, [message], error=error)

    def outcome(self, derived: Derived) -> Outcome:
        """What came of a job that did not fail, once its case is derived."""
        outcome = replace(derived.found.outcome, reused=self.is_reused)
        if derived.problems:
            outcome = replace(outcome, error=DataError(" ".join(derived.problems)), is_incomplete=True)
        files = self.folder.result_files()
        if removed := [name for name in self._files_before if name not in files]:
            message = f"Removed an earlier result's {listing(removed)}, which no longer matched."
            outcome = replace(outcome, messages=[*outcome.messages, message])
        return outcome
