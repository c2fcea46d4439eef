"""One scan's way from its files to its result folder."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nodulenet import __version__
from nodulenet.assessment.guidelines import graded, guideline_named
from nodulenet.base.errors import NoduleNetError, listing
from nodulenet.base.files import write_json
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Point
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, MARKER, RESULT_FILES, checked_outputs
from nodulenet.core.result_folder import MARKER_VERSION, read_marker
from nodulenet.core.scan import Scan
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case
from nodulenet.io.scans import read_case
from nodulenet.reporting.cohort import FAILED, Outcome, read_outcome
from nodulenet.reporting.outputs import OutputError, write_results


@dataclass(frozen=True)
class Options:
    threshold: float | None = None
    write: Collection[str] = DEFAULT_OUTPUTS
    whole_volume: bool = False
    series: str | None = None
    identify: bool = False
    name: str | None = None  # a template for the ids
    guideline: str | None = None
    points: Mapping[str, Sequence[Point]] | None = None  # by id: measure at these, and do not search

    def checked(self, detector: Detector) -> "Options":
        if self.guideline is not None:
            guideline_named(self.guideline)
        return replace(self, threshold=detector.threshold_for(self.threshold), write=checked_outputs(self.write))


DEFAULT_OPTIONS = Options()


class Job:
    """Its steps are `read`, `detect`, `graded` and `finish`, or `fail`. A marker says what made its files."""

    def __init__(self, case: Case, output: Path, detector: Detector, options: Options) -> None:
        self.case = case
        self.folder = output / case.id
        self.detector = detector
        self.options = options
        self.write = set(options.write) - {"csv"}  # A results folder has one table for all its scans.
        choices = {name: getattr(options, name) for name in ("threshold", "whole_volume", "series", "identify")}
        choices["precision"] = str(detector.precision)
        self.points = None if options.points is None else options.points.get(case.id, ())
        choices["points"] = self.points
        self.stamp = case.stamp()
        self.settings = json.dumps([__version__, detector.model.sha256, choices, self.stamp])

    def earlier(self) -> Outcome | None:
        """An earlier run's outcome, if its files are what this job would write."""
        marker = self._current_marker()
        if not marker or not self.write <= set(marker["write"]):
            return None
        outcome = read_outcome(self.folder)
        return None if outcome.status == FAILED else replace(outcome, reused=True)

    def stored_or_detected(self, scan: Scan) -> Findings:
        """An earlier run's findings serve if they are what `detect` would give, whatever was written of them."""
        with suppress(NoduleNetError):
            if read_marker(self.folder).get("settings") == self.settings:
                findings = Findings.load(self.folder)
                plain = replace(findings, comparison=()).with_nodules(replace(each, change=None) for each in findings)
                if findings.lung_mask or "lungs" not in self.write:
                    return plain
        return self.detect(scan)

    def read(self) -> Scan:
        return read_case(self.case)

    def detect(self, scan: Scan, progress: Callable[[str], object] = lambda stage: None) -> Findings:
        if self.points is not None:
            return self.detector.measure(scan, self.points, progress=progress)
        return self.detector(scan, self.options.threshold, whole_volume=self.options.whole_volume, progress=progress)

    def graded(self, findings: Findings) -> Findings:
        return graded(findings, self.options.guideline) if self.options.guideline else findings

    def finish(self, scan: Scan, findings: Findings) -> Outcome:
        try:
            before = self._files()
            outcome = self._store(scan, findings)
        except Exception as error:
            return self._failure(error)
        if removed := [name for name in before if name not in self._files()]:
            message = f"Removed an earlier result's {listing(removed)}, which no longer matched."
            return replace(outcome, messages=[*outcome.messages, message])
        return outcome

    def fail(self, error: Exception) -> Outcome:
        """Results go only if their input has changed: a mistyped path or a passing fault must not cost them."""
        stored = read_marker(self.folder).get("settings")
        if stored and self.case.problem is None and self.stamp not in (None, json.loads(stored)[-1]):
            with suppress(OSError):
                self._clear()
        return self._failure(error)

    def _store(self, scan: Scan, findings: Findings) -> Outcome:
        current = self._current_marker()
        problem = None
        compared = [*findings.comparison, *(f"{each.change} {each.category} {each.tracking_uid}" for each in findings)]
        if not current:
            self._clear()
            self._mark()
        # A comparison changes what every file says, also those that an earlier run wrote.
        outdated = set(current.get("write", ())) - {"lungs"} if current.get("comparison") != compared else set()
        try:
            findings = write_results(self.folder, scan, findings, self.write | outdated, self.options.identify)
        except OutputError as error:
            findings = error.findings
            problem = error
        written = {*self.write, *current.get("write", ())} - set(problem.kinds if problem else ())
        document = findings.document()
        copy = {} if "json" in written else {"result": document}
        self._mark(
            settings=self.settings,
            guideline=self.options.guideline,
            comparison=compared,
            write=sorted(written),
            files=self._files(),
            **copy,
        )
        return replace(Outcome.of_document(self.case.id, document), error=problem, is_incomplete=bool(problem))

    def _files(self) -> list[str]:
        return [name for name in RESULT_FILES if (self.folder / name).exists()]

    def _current_marker(self) -> dict[str, Any]:
        """The marker, if its files are all there and are what these settings would give."""
        marker = read_marker(self.folder)
        is_alike = marker.get("settings") == self.settings and marker.get("guideline") == self.options.guideline
        return marker if is_alike and set(marker["files"]) <= set(self._files()) else {}

    def _mark(self, **content: Any) -> None:
        write_json(self.folder / MARKER, {"version": MARKER_VERSION, "input": self.case.identity(), **content})

    def _clear(self) -> None:
        """An older result must not pass for this one's."""
        if read_marker(self.folder):
            self._mark()
            for path in [*(self.folder / name for name in RESULT_FILES), *self.folder.glob(".partial-*")]:
                path.unlink(missing_ok=True)

    def _failure(self, error: Exception) -> Outcome:
        if isinstance(error, NoduleNetError):
            message = str(error)
        elif isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            message = f"{self.case.path}: there is not enough memory for it. Free some, or use a larger computer."
        else:
            message = f"{self.case.path}: {type(error).__name__}: {error}"
        return Outcome(self.case.id, str(self.case.path), FAILED, [message], error=error)
