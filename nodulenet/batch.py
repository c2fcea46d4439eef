"""Many scans: a status for each, reruns that skip what is done, and sharing among ranks."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from nodulenet.core.errors import DataError, listing
from nodulenet.core.files import StrPath, locked
from nodulenet.core.output_kinds import FOLLOWUP_FILES, INDEX, KINDS, PREDICTIONS, STATUS, TABLES
from nodulenet.core.output_manifests import case_manifest
from nodulenet.core.ranks import joined
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case, find_cases
from nodulenet.io.tables import nearly_known
from nodulenet.jobs.job import DEFAULT_OPTIONS, Job, Options
from nodulenet.jobs.model_change import search_other_scans_again
from nodulenet.jobs.naming import placed
from nodulenet.reporting.outcome import Outcome
from nodulenet.reporting.results.case_outputs import Derived
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.reporting.results.resources import CaseResources

Progress = Callable[[str, int, int], object]
_HEADERS_KEPT = 16
_SCANS_AT_ONCE = 2
_VOXEL_BYTES_KEPT = 2  # so that no more than the two latest scans stay in memory


def batch_folder(output: Path, detector: Detector) -> ResultsFolder:
    """The results folder, for a command that goes through its scans once."""
    return ResultsFolder(output, CaseResources(detector, _VOXEL_BYTES_KEPT))


def _attempt(job: Job, show: Callable[[str], object], network: AbstractContextManager[object] | None) -> Outcome | None:
    """Returns an outcome only if there is no detection."""
    try:
        if job.reuse():
            return None
        scan, findings = job.search(show, network)
        show("writing")
        job.store(scan, findings)
        if not job.folder.header().record.patient.links:  # A patient's scans are derived together, at the end.
            with job.results.resources.pinned(scan, findings):
                job.results.derive_case(job.case.id)
    except Exception as error:  # One scan's fault, of whatever kind, must not stop the rest.
        return job.fail(error)
    return None


def _run(jobs: list[Job], is_on_gpu: bool, progress: Progress) -> Iterator[Outcome | None]:
    """Two scans at a time. They take turns on a GPU; on a CPU, each does best with half the cores to itself."""
    threads = torch.get_num_threads()
    network = threading.Lock() if is_on_gpu else None

    def run(index: int) -> Outcome | None:
        job = jobs[index]
        is_last = index == len(jobs) - 1
        torch.set_num_threads(threads if is_last else max(threads // _SCANS_AT_ONCE, 1))
        return _attempt(job, lambda stage: progress(f"{job.case.id}: {stage}", index, len(jobs)), network)

    workers = ThreadPoolExecutor(_SCANS_AT_ONCE)
    try:
        yield from (workers.map if len(jobs) > 1 else map)(run, range(len(jobs)))
    finally:
        workers.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _find(paths: Sequence[StrPath], series: str | None) -> list[Case]:
    """Headers save a second reading; kept for all, they would fill memory."""
    found: list[Case] = []
    for path in paths:
        for case in find_cases(Path(path), series):
            found.append(replace(case, headers=()) if len(found) >= _HEADERS_KEPT else case)
    return found


def _check_ids(what: str, listed: Sequence[str], ids: set[str]) -> None:
    """A table may cover more scans than are given, but a slip in its ids must not pass for scans that it omits."""
    slips = nearly_known(listed, ids)
    if slips or ids.isdisjoint(listed):
        names = listing(slips or list(listed)) or "no scan"
        raise DataError(f"The {what} are for {names}, and the scans' ids are {listing(sorted(ids))}. Correct the ids.")


def check_tables(options: Options, cases: Sequence[Case]) -> None:
    """Raises `DataError` if the points or the patients' data are not those of these scans."""
    ids = {case.id for case in cases}
    if options.points is not None:
        _check_ids("points", list(options.points), ids)
    if options.patients is not None:
        _check_ids("patients' data", list(options.patients), ids | {case.patient for case in cases if case.patient})


def check_table_outputs(results: ResultsFolder, options: Options, others: Sequence[str] = ()) -> None:
    """Raises `UsageError` if a file that covers the whole results folder is an input, or is not ours."""
    wanted = [STATUS, INDEX, *([PREDICTIONS] if "csv" in options.write else []), *others]
    kept_up = [name for name in results.manifest.names() if Path(name).name in (*TABLES, *FOLLOWUP_FILES)]
    results.manifest.check_free([*wanted, *kept_up], options.input_files)


def check_case_outputs(results: ResultsFolder, options: Options, cases: Sequence[Case]) -> None:
    """Raises `UsageError` if a file that would be written for one of the cases is an input, or is not ours."""
    files = [file for kind in options.write if kind != "csv" for file in KINDS[kind].files]
    for case in cases:
        case_manifest(results.root / case.id).check_free(files, [case.path, *options.input_files])


def derive_all(results: ResultsFolder, names: set[str], on_warning: Callable[[str], object]) -> dict[str, Derived]:
    """Brings the folder up to date, and warns of what is wrong with other cases than those `names`."""
    derivation = results.derive()
    for name, problems in derivation.problems.items():
        if name not in names:
            on_warning(" ".join(problems))
    if derivation.table_problems:
        raise DataError(" ".join(derivation.table_problems))
    return {each.name: each.derived for each in derivation.listed if each.name in names and each.derived}


def predict_batch(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    detector: Detector,
    options: Options = DEFAULT_OPTIONS,
    progress: Progress = lambda stage, done, total: None,
    on_failure: Callable[[Outcome], object] = lambda outcome: None,
    on_warning: Callable[[str], object] = lambda warning: None,
) -> list[Outcome]:
    """Searches scans, adds them to a results folder, and brings that up to date.

    Under torchrun, every rank calls this.

    Args:
        inputs: One or more paths of scans, or of folders of scans.
        output: The results folder.
        detector: The model.
        options: What to look for, and what to write.
        progress: Is called with a description, the number done and the total.
        on_failure: Is called at once for each scan that fails. The others go on.
        on_warning: Is called with any damage to the folder's other cases.

    Returns:
        An outcome for each scan, in the order of the inputs.
    """
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    output = Path(output)
    options = options.checked(detector)

    def reported(outcome: Outcome) -> Outcome:
        if outcome.error:
            on_failure(outcome)
        return replace(outcome, error=None)  # A traceback would keep the scan alive.

    with joined(detector.device, trains=False) as ranks, ExitStack() as held:
        ranks.on_first(lambda: held.enter_context(locked(output)))
        results = batch_folder(output, detector)
        ranks.on_first(lambda: check_table_outputs(results, options))
        places = ranks.on_first(lambda: placed(_find(paths, options.series), results, options.name))
        check_tables(options, [case for case, _ in places])
        jobs = [Job(case, source, results, detector, options) for case, source in places[ranks.rank :: ranks.count]]
        ranks.on_first(lambda: check_case_outputs(results, options, [case for case, _ in places]))
        own = {job.case.id: outcome for job in jobs if (outcome := job.without_points())}
        for failure in _run([job for job in jobs if job.case.id not in own], detector.device.type != "cpu", progress):
            if failure:
                own[failure.id] = reported(failure)
        ranks.gather(None)  # Every rank's facts are on the disk before the tables are derived.
        searched = [case.id for case, _ in places]
        ranks.on_first(lambda: search_other_scans_again(results, searched, detector, options.threshold))
        derived = ranks.on_first(lambda: derive_all(results, {case.id for case, _ in places}, on_warning))
        own |= {job.case.id: reported(job.outcome(derived[job.case.id])) for job in jobs if job.case.id not in own}
        outcomes = {name: outcome for share in ranks.gather(own) for name, outcome in share.items()}
    return [outcomes[case.id] for case, _ in places]
