"""Comparing scans on disk: a patient's, or a whole cohort's, into a results folder."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from nodulenet.batch import batch_folder, check_case_outputs, check_table_outputs, check_tables, derive_all
from nodulenet.core.errors import NoduleNetError, UsageError, listing
from nodulenet.core.files import StrPath, locked
from nodulenet.core.output_kinds import FOLLOWUP_FILES
from nodulenet.core.records import digest_of
from nodulenet.followup.dates import parsed_date, required_dates
from nodulenet.followup.tracks import FollowUp
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import find_cases
from nodulenet.jobs.job import DEFAULT_OPTIONS, Job, Options
from nodulenet.jobs.model_change import search_other_scans_again
from nodulenet.jobs.naming import placed
from nodulenet.reporting.outcome import Outcome
from nodulenet.reporting.results import adding
from nodulenet.reporting.results.case import CaseFolder
from nodulenet.reporting.results.records import CaseRecord, patient_link


@dataclass(frozen=True)
class Comparison:
    """What came of `compare_batch`."""

    followups: list[FollowUp] = field(default_factory=list)  # one for each patient, as the readers have left it
    outcomes: list[Outcome] = field(default_factory=list)  # one for each scan
    failures: list[str] = field(default_factory=list)  # why a patient was not compared
    warnings: list[str] = field(default_factory=list)  # on how the scans were grouped, and on damage in the folder
    track_offsets: dict[str, int] = field(default_factory=dict)  # by scan: what the files add to a track's number


def _patients(jobs: list[Job], is_cohort: bool) -> list[list[Job]]:
    """By patient id. Scans without one are one patient's; in a cohort's folder, one for each subfolder."""
    groups = defaultdict(list)
    for job in jobs:
        folder = os.path.dirname(os.path.abspath(job.case.path)) if is_cohort else ""
        groups[job.case.patient or folder].append(job)
    if not is_cohort and "" in groups and len(groups) == 2:  # such as a patient's DICOM, and a converted earlier scan
        return [jobs]
    if len(groups) == len(jobs) and not any(job.case.patient for job in jobs):  # a patient's folder, with one a year
        return [jobs]
    return list(groups.values())


def _link_by_id(jobs: Sequence[Job]) -> str | None:
    return next((patient_link(job.source.patient) for job in jobs if job.source.has_patient), None)


def _scan_count(jobs: Sequence[Job], linked: Mapping[str, set[str]]) -> int:
    """Of a patient, with the scans that the folder has already."""
    return len({job.case.id for job in jobs} | linked.get(_link_by_id(jobs) or "", set()))


def _search(job: Job) -> Outcome | None:
    """Returns an outcome only if there is no detection."""
    try:
        if not job.reuse():
            scan, findings = job.search()
            job.store(scan, findings)
            job.results.resources.keep(scan, findings)
    except Exception as error:  # The patient's other scans can still be compared.
        return replace(job.fail(error), error=None)
    return None


def _join(jobs: Sequence[Job], dates: Mapping[str, date], linked: Mapping[str, set[str]]) -> None:
    """Raises `UsageError`, and adds no fact, if the scans cannot be put in order."""
    facts = {job.case.id: job.folder.facts(job.folder.header()) for job in jobs}
    stored = {name: each.record.patient.day for name, each in facts.items() if each.record.patient.day}
    if _scan_count(jobs, linked) > 1:
        required_dates({name: each.findings for name, each in facts.items()}, {**stored, **dates})
    link = _link_by_id(jobs) or digest_of(sorted(each.findings.source.get("reference", "") for each in facts.values()))
    for job in jobs:
        adding.join_patient(job.folder, [link], dates.get(job.case.id))
    for name in linked.get(link, set()) - facts.keys():
        adding.join_patient(CaseFolder(jobs[0].results.root, name), [link])


def _compare(
    jobs: Sequence[Job], dates: Mapping[str, date], linked: Mapping[str, set[str]], comparison: Comparison
) -> None:
    """One patient's scans, which all have a detection. It adds to `comparison`."""
    results = jobs[0].results
    names = {job.case.id for job in jobs}
    before = [job.folder.header().record.patient for job in jobs]
    _join(jobs, dates, linked)
    search_other_scans_again(results, names, jobs[0].detector, jobs[0].options.threshold)
    conclusions = results.conclusions(jobs[0].case.id)
    followups = [each for each in conclusions.followups if names & {findings.scan_id for findings in each.findings}]
    comparison.followups.extend(each for each in followups if not any(each is known for known in comparison.followups))
    together = max((sum(findings.scan_id in names for findings in each.findings) for each in followups), default=0)
    if together < min(len(jobs), 2):
        set_aside = [text for each in conclusions.followups for text in each.warnings]
        comparison.failures.extend(conclusions.failures or set_aside)
        if _link_by_id(jobs) is None:  # Only this command said that they were one patient's, and it was wrong.
            for job, membership in zip(jobs, before):
                adding.join_patient(job.folder, membership.links, leaves_others=True)
    for job in jobs:
        results.derive_case(job.case.id)  # while its voxels may still be in memory


def _check_counts(jobs: list[Job], patients: list[list[Job]], dates: int, linked: Mapping[str, set[str]]) -> None:
    if len(jobs) == 1 and jobs[0].case.problem:
        raise NoduleNetError(f"{jobs[0].case.path}: {jobs[0].case.problem}")
    has_pair = any(_scan_count(patient, linked) > 1 for patient in patients)
    if (len(jobs) < 2 and not has_pair) or dates not in (0, len(jobs)):
        raise UsageError(
            "Comparing needs two scans or more and, if dates are given, one for each. "
            f"There are {dates} dates for these scans: {listing([job.case.id for job in jobs])}."
        )
    if not has_pair:
        raise NoduleNetError("The scans are all of different patients, so nothing was compared.")


def _links_of(record: CaseRecord) -> tuple[str, ...]:
    """A case that `predict` made has no link yet, and is known by its patient's id."""
    return record.patient.links or ((patient_link(record.input.patient),) if record.input.has_patient else ())


def _linked_cases(records: Mapping[str, CaseRecord]) -> dict[str, set[str]]:
    linked = defaultdict(set)
    for name, record in records.items():
        for link in _links_of(record):
            linked[link].add(name)
    return linked


def _inherit_guideline(jobs: Sequence[Job], linked: Mapping[str, set[str]], records: Mapping[str, CaseRecord]) -> None:
    """A scan that is new to the folder gets the guideline of the patient's scans there, unless one is named."""
    stored = linked.get(_link_by_id(jobs) or "", set())
    used = {records[name].report_options.guideline for name in stored} - {None}
    for job in jobs:
        if len(used) == 1 and job.options.guideline is None and job.case.id not in stored:
            job.report_options = replace(job.options, guideline=next(iter(used))).report_options_for(job.case)


def compare_batch(
    inputs: Sequence[StrPath],
    output: StrPath,
    detector: Detector,
    options: Options = DEFAULT_OPTIONS,
    dates: Sequence[date | str] = (),
    progress: Callable[[str, int, int], object] = lambda stage, done, total: None,
) -> Comparison:
    """Searches scans, compares each patient's, and brings a results folder up to date.

    Each scan's own results are written even if comparing fails.

    Args:
        inputs: Paths of one patient's scans, or of a cohort's folder.
        output: The results folder. The same patients' scans that it already holds take part.
        detector: The model.
        options: What to look for, and what to write.
        dates: Each scan's date, in the order of the inputs. The default is its DICOM study date.
        progress: Is called with a description, the number done and the total.

    Returns:
        The follow-up of each patient, an outcome for each scan, and why any patient was not compared.
    """
    output = Path(output)
    options = options.checked(detector)
    days = [parsed_date(given) for given in dates]
    comparison = Comparison()
    with locked(output):
        results = batch_folder(output, detector)
        check_table_outputs(results, options, FOLLOWUP_FILES)
        # A folder's scans go by name, as `dates` do.
        found = [
            replace(case, headers=())
            for path in inputs
            for case in sorted(find_cases(Path(path), options.series), key=lambda case: (case.path, case.id))
        ]
        is_cohort = len(found) > len(inputs)
        jobs = [Job(case, source, results, detector, options) for case, source in placed(found, results, options.name)]
        check_tables(options, [job.case for job in jobs])
        check_case_outputs(results, options, [job.case for job in jobs])
        records = {name: entry.record for name, entry in results.catalogue.entries().items() if entry.record}
        linked = _linked_cases(records)
        patients = _patients(jobs, is_cohort)
        _check_counts(jobs, patients, len(days), linked)
        given = dict(zip((job.case.id for job in jobs), days))
        failed: dict[str, Outcome] = {}
        try:
            for done, patient in enumerate(patients):
                first = patient[0].case.id
                progress(f"{first}: comparing", done, len(patients))
                _inherit_guideline(patient, linked, records)
                failed |= {outcome.id: outcome for outcome in map(_search, patient) if outcome}
                searched = [job for job in patient if job.case.id not in failed]
                if _scan_count(patient, linked) == 1:
                    comparison.warnings.append(f"{first} is its patient's only scan, so it was not compared.")
                elif is_cohort and not patient[0].case.patient:
                    names = listing([job.case.id for job in patient])
                    comparison.warnings.append(
                        f"{names} have no patient id. They share a folder, so they were treated as one patient's."
                    )
                if len(searched) < 2 and _link_by_id(searched) is None:
                    continue
                try:
                    _compare(searched, given, linked, comparison)
                except Exception as error:  # One patient's fault, of whatever kind, must not stop the rest.
                    if isinstance(error, UsageError) and len(patients) == 1:
                        raise
                    comparison.failures.append(
                        str(error) if isinstance(error, NoduleNetError) else f"{first}: {error!r}"
                    )
        finally:
            derived = derive_all(results, {job.case.id for job in jobs}, comparison.warnings.append)
        comparison.track_offsets.update(results.track_offsets())
    comparison.failures.extend(outcome.messages[0] for outcome in failed.values())
    comparison.outcomes.extend(failed.get(job.case.id) or job.outcome(derived[job.case.id]) for job in jobs)
    comparison.failures.extend(str(outcome.error) for outcome in comparison.outcomes if outcome.error)
    return comparison
