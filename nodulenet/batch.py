"""Many scans: a status for each, reruns that skip what is done, and sharing among ranks."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from nodulenet.errors import DataError, listing
from nodulenet.files import StrPath, locked
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import Case, find_cases
from nodulenet.io.tables import nearly_known
from nodulenet.job import DEFAULT_OPTIONS, Job, Options
from nodulenet.naming import named
from nodulenet.output_kinds import PREDICTIONS
from nodulenet.ranks import joined
from nodulenet.reporting.cohort import NO_POINTS, Outcome, write_tables
from nodulenet.scan import Scan

__all__ = ["Options", "Outcome", "predict_batch"]

Progress = Callable[[str, int, int], object]
_HEADERS_KEPT = 16
_RENAMED = "Another input has the same name, so this id got a number. Ids with the same number may be other patients'."


def _read_ahead(jobs: list[Job], reader: ThreadPoolExecutor) -> Iterator[Future[Scan]]:
    """Each job's finished reading. The next one's starts as this one is handed over."""
    reading = reader.submit(jobs[0].read)
    for following in [*jobs[1:], None]:
        finished = reading
        finished.exception()
        if following:
            reading = reader.submit(following.read)
        yield finished


def _detected(job: Job, reading: Future[Scan], stage: Callable[[str], object]) -> Callable[[], Outcome]:
    """Runs the network, and returns the step that is left."""
    try:
        scan = reading.result()
        findings = job.graded(job.detect(scan, stage))
    except Exception as error:  # One scan's fault, of whatever kind, must not stop the rest.
        return partial(job.fail, error)
    stage("writing")
    return partial(job.finish, scan, findings)


def _run(jobs: list[Job], progress: Progress) -> Iterator[Outcome]:
    """The next scan is read, and the last one written, while the network runs. So at most three are in memory."""

    def show(index: int, stage: str) -> None:
        progress(f"{jobs[index].case.id}: {stage}", index, len(jobs))

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        readings = _read_ahead(jobs, reader)
        writing: list[Future[Outcome]] = []
        for index, job in enumerate(jobs):
            show(index, "reading")
            writing.append(writer.submit(_detected(job, next(readings), partial(show, index))))
            if len(writing) > 1:
                yield writing.pop(0).result()
        yield from (last.result() for last in writing)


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
    paths, output = [inputs] if isinstance(inputs, str | os.PathLike) else inputs, Path(output)
    options = options.checked(detector)

    with joined(detector.device, trains=False) as ranks, ExitStack() as held:
        ranks.on_first(lambda: held.enter_context(locked(output)))
        cases, numbered = ranks.on_first(lambda: named(_find(paths, options.series), output, options.name))
        _check_points(options, cases)
        jobs = [Job(case, output, detector, options) for case in cases[ranks.rank :: ranks.count]]
        own = {job.case.id: settled for job in jobs if (settled := _without_points(job) or job.earlier())}
        for outcome in _run([job for job in jobs if job.case.id not in own], progress):
            if outcome.error:
                on_failure(outcome)
            own[outcome.id] = replace(outcome, error=None)  # A traceback would keep the scan alive.
        by_id = {name: outcome for share in ranks.gather(own) for name, outcome in share.items()}
        outcomes = [_as_renamed(by_id[case.id]) if case.id in numbered else by_id[case.id] for case in cases]
        with_predictions = "csv" in options.write or (output / PREDICTIONS).exists()  # An old one would contradict.
        ranks.on_first(lambda: write_tables(output, outcomes, with_predictions))
    return outcomes
