"""Comparing scans on disk: a patient's, or a whole cohort's, into a results folder."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache, partial
from pathlib import Path

from nodulenet.base.errors import NoduleNetError, ScanError, UsageError, listing
from nodulenet.base.files import StrPath, locked
from nodulenet.core.findings import Findings
from nodulenet.core.output_kinds import FOLLOWUP_FILES
from nodulenet.core.scan import Scan
from nodulenet.followup.tracking import Visit, date_of, follow
from nodulenet.followup.tracks import FollowUp
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case, find_cases
from nodulenet.jobs.job import DEFAULT_OPTIONS, Job, Options
from nodulenet.jobs.naming import named
from nodulenet.reporting.cohort import FAILED, Outcome, write_tables
from nodulenet.reporting.followup_files import Pictured, write_followups


@dataclass(frozen=True)
class Comparison:
    followups: list[FollowUp]  # one for each patient
    outcomes: list[Outcome]  # one for each scan
    failures: list[str]  # why a patient was not compared
    warnings: list[str]  # on how the scans were grouped


def _patients(cases: list[Case], is_cohort: bool) -> list[list[Case]]:
    """By patient id. Scans without one are one patient's; in a cohort's folder, one for each subfolder."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.patient or (os.path.dirname(os.path.abspath(case.path)) if is_cohort else "")].append(case)
    if not is_cohort and "" in groups and len(groups) == 2:  # such as a patient's DICOM, and a converted earlier scan
        return [cases]
    if len(groups) == len(cases) and not any(case.patient for case in cases):  # a patient's folder, with one a year
        return [cases]
    return list(groups.values())


def _on_grouping(patient: list[Case], is_cohort: bool) -> list[str]:
    if len(patient) == 1:
        return [f"{patient[0].id} is its patient's only scan, so it was not compared."]
    names = listing([case.id for case in patient])
    return [f"{names} name no patient, and were taken for one patient's by their folder."] * (
        is_cohort and not patient[0].patient
    )


class PatientJobs:
    """One patient's scans, from their files to their results. Two scans at most are in memory."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = {job.case.id: job for job in jobs}
        self.read: Callable[[str], Scan] = lru_cache(maxsize=2)(lambda name: self.jobs[name].read())
        self.outcomes: dict[str, Outcome] = {}
        self._undated: list[UsageError] = []

    def _visit(self, job: Job, given: date | str | None) -> Visit | None:
        name = job.case.id
        try:
            scan = self.read(name)
            findings = job.stored_or_detected(scan)
        except Exception as error:  # The patient's other scans can still be compared.
            self.outcomes[name] = job.fail(error)
            return None
        self.outcomes[name] = job.earlier() or job.finish(scan, job.graded(findings))
        try:
            return Visit.of(scan, findings, date_of(scan, given), job.detector, partial(self.read, name))
        except UsageError as error:
            self._undated.append(error)
            return None

    def compared(self, dates: dict[str, date | str]) -> FollowUp | None:
        """None if fewer than two scans could be read. Each scan's results are written, also if comparing fails."""
        visits = [visit for name, job in self.jobs.items() if (visit := self._visit(job, dates.get(name)))]
        if self._undated and len(self.jobs) > 1:
            raise self._undated[0]
        if len(visits) < 2:
            return None
        first = next(iter(self.jobs.values()))
        followup = follow(visits, first.detector, first.options.guideline)
        # Only categories and tracking UIDs depend on the other scans.
        for findings in followup.findings if first.options.guideline or "dicom" in first.options.write else ():
            self.outcomes[findings.scan_id] = self.jobs[findings.scan_id].finish(self.read(findings.scan_id), findings)
        return followup

    def compared_with(self, job: Job, scan: Scan, findings: Findings) -> FollowUp:
        """These scans, and a later one that is in memory. Nothing of the later one is written."""
        visits = [visit for earlier in self.jobs.values() if (visit := self._visit(earlier, None))]
        if not visits:
            raise ScanError("no earlier scan can be read")
        return follow(
            [*visits, Visit.of(scan, findings, date_of(scan), job.detector, lambda: scan)],
            job.detector,
            job.options.guideline,
        )


def _numbered_on(followup: FollowUp, earlier: Sequence[Pictured]) -> FollowUp:
    """Tracks of all patients share one table."""
    first = sum(len(other.followup.tracks) for other in earlier)
    return replace(followup, tracks=tuple(replace(track, number=first + track.number) for track in followup.tracks))


def compare_batch(
    inputs: Sequence[StrPath],
    output: StrPath,
    detector: Detector,
    options: Options = DEFAULT_OPTIONS,
    dates: Sequence[date | str] = (),
    progress: Callable[[str, int, int], object] = lambda stage, done, total: None,
) -> Comparison:
    """Writes each scan's results, the tables and the follow-up's three files. `dates` are in the scans' order."""
    output = Path(output)
    options = options.checked(detector)
    with locked(output):
        found = [replace(case, headers=()) for path in inputs for case in find_cases(Path(path), options.series)]
        cases = named(found, output, options.name)[0]
        if len(cases) == 1 and cases[0].problem:
            raise NoduleNetError(f"{cases[0].path}: {cases[0].problem}")
        if len(cases) < 2 or len(dates) not in (0, len(cases)):
            raise UsageError(
                f"Comparing needs two scans or more and, if dates are given, one for each. "
                f"There are {len(dates)} dates for these scans: {listing([case.id for case in cases])}."
            )
        patients = _patients(cases, is_cohort=len(found) > len(inputs))
        if all(len(patient) == 1 for patient in patients):
            raise NoduleNetError("The scans are all of different patients, so nothing was compared.")
        outcomes: dict[str, Outcome] = {}
        pictured: list[Pictured] = []
        failures = []
        for done, patient in enumerate(patients):
            progress(f"{patient[0].id}: comparing", done, len(patients))
            jobs = PatientJobs([Job(case, output, detector, options) for case in patient])
            try:
                if followup := jobs.compared(dict(zip((case.id for case in cases), dates))):
                    pictured.append(Pictured.of(_numbered_on(followup, pictured), jobs.read, pictured))
            except Exception as error:  # One patient's fault, of whatever kind, must not stop the rest.
                if isinstance(error, UsageError) and len(patients) == 1:
                    raise
                failures.append(str(error) if isinstance(error, NoduleNetError) else f"{patient[0].id}: {error!r}")
            outcomes |= {name: replace(outcome, error=None) for name, outcome in jobs.outcomes.items()}
        failures += [outcome.messages[0] for outcome in outcomes.values() if outcome.status == FAILED]
        write_tables(output, list(outcomes.values()), "csv" in options.write)
        if pictured:
            write_followups(output, pictured, failures, options.identify)
        else:  # An earlier comparison must not pass for this one.
            for name in FOLLOWUP_FILES:
                (output / name).unlink(missing_ok=True)
    warnings = [warning for patient in patients for warning in _on_grouping(patient, len(found) > len(inputs))]
    return Comparison([each.followup for each in pictured], list(outcomes.values()), failures, warnings)
