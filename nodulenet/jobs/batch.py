"""Many scans: a status for each, reruns that skip what is done, and sharing among ranks."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from nodulenet.base.errors import DataError, listing
from nodulenet.base.files import StrPath, locked
from nodulenet.base.ranks import joined
from nodulenet.core.output_kinds import PREDICTIONS
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case, find_cases
from nodulenet.io.tables import nearly_known
from nodulenet.jobs.job import DEFAULT_OPTIONS, Job, Options
from nodulenet.jobs.naming import named
from nodulenet.reporting.cohort import NO_POINTS, Outcome, write_tables

__all__ = ["Options", "Outcome", "predict_batch"]

Progress = Callable[[str, int, int], object]
_HEADERS_KEPT = 16
_RENAMED = "Another input has the same name, so this id got a number. Ids with the same number may be other patients'."


def _outcome(job: Job, show: Callable[[str], object], network: AbstractContextManager[object]) -> Outcome:
    try:
        show("reading")
        scan = job.read()
        with network:
            findings = job.graded(job.detect(scan, show))
    except Exception as error:  # One scan's fault, of whatever kind, must not stop the rest.
        return job.fail(error)
    show("writing")
    return job.finish(scan, findings)


def _run(jobs: list[Job], is_on_gpu: bool, progress: Progress) -> Iterator[Outcome]:
    """Two scans at a time. They take turns on a GPU; on a CPU, each does best with half the cores to itself."""
    threads = torch.get_num_threads()
    network = threading.Lock() if is_on_gpu else nullcontext()

    def run(index: int) -> Outcome:
        torch.set_num_threads(threads if index == len(jobs) - 1 else max(threads // 2, 1))
        return _outcome(
            jobs[index], lambda stage: progress(f"{jobs[index].case.id}: {stage}", index, len(jobs)), network
        )

    workers = ThreadPoolExecutor(2)
    try:
        yield from (workers.map if len(jobs) > 1 else map)(run, range(len(jobs)))
    finally:
        workers.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _find(paths: Sequence[StrPath], series: str | None) -> list[Case]:
    found: list[Case] = []
    for path in paths:  # Headers save a second reading; kept for all, they would fill memory.
        for case in find_cases(Path(path), series):
            found.append(replace(case, headers=()) if len(found) >= _HEADERS_KEPT else case)
    return found


def _check_points(options: Options, cases: list[Case]) -> None:
    """A table may cover more scans than are given, but a slip in its ids must not pass for scans without points."""
    ids = {case.id for case in cases}
    if options.points is not None and (ids.isdisjoint(options.points) or nearly_known(options.points, ids)):
        names = listing(nearly_known(options.points, ids) or list(options.points))
        raise DataError(
            f"The points are for {names or 'no scan'}, and the scans' ids are {listing(sorted(ids))}. Mend the ids."
        )


def _without_points(job: Job) -> Outcome | None:
    """Nothing is looked for in such a scan, so it must not read as having no nodule."""
    if job.points is None or len(job.points) or job.case.problem:
        return None
    return Outcome(job.case.id, str(job.case.path), NO_POINTS, ["The table has no point for it."], warnings=1)


def _as_renamed(outcome: Outcome) -> Outcome:
    return replace(outcome, messages=[*outcome.messages, _RENAMED], is_renamed=True)


def predict_batch(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    detector: Detector,
    options: Options = DEFAULT_OPTIONS,
    progress: Progress = lambda stage, done, total: None,
    on_failure: Callable[[Outcome], object] = lambda outcome: None,
) -> list[Outcome]:
    """Writes every scan's files, `predictions.csv` and `status.csv`. Under torchrun, every rank calls this."""
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    output = Path(output)
    options = options.checked(detector)

    with joined(detector.device, trains=False) as ranks, ExitStack() as held:
        ranks.on_first(lambda: held.enter_context(locked(output)))
        cases, numbered = ranks.on_first(lambda: named(_find(paths, options.series), output, options.name))
        _check_points(options, cases)
        jobs = [Job(case, output, detector, options) for case in cases[ranks.rank :: ranks.count]]
        own = {job.case.id: settled for job in jobs if (settled := _without_points(job) or job.earlier())}
        for outcome in _run([job for job in jobs if job.case.id not in own], detector.device.type != "cpu", progress):
            if outcome.error:
                on_failure(outcome)
            own[outcome.id] = replace(outcome, error=None)  # A traceback would keep the scan alive.
        by_id = {name: outcome for share in ranks.gather(own) for name, outcome in share.items()}
        outcomes = [_as_renamed(by_id[case.id]) if case.id in numbered else by_id[case.id] for case in cases]
        with_predictions = "csv" in options.write or (output / PREDICTIONS).exists()  # An old one would contradict.
        ranks.on_first(lambda: write_tables(output, outcomes, with_predictions))
    return outcomes
