"""Many scans: unique names, a status for each, reruns that skip what is done, and sharing among ranks."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from nodulenet import __version__
from nodulenet.errors import NoduleNetError, listing
from nodulenet.files import StrPath, make_output_folder, write_json
from nodulenet.findings import Findings
from nodulenet.inference.detector import Detector
from nodulenet.io.cases import RESULT_FILES, RESULT_MARKER, Case, find_cases
from nodulenet.io.scans import read_case
from nodulenet.ranks import joined
from nodulenet.reporting import DEFAULT_OUTPUTS
from nodulenet.reporting.csv_table import write_predictions, write_table
from nodulenet.reporting.json_result import nodule_record
from nodulenet.reporting.outputs import checked_outputs, write_results
from nodulenet.scan import Scan

MARKER_VERSION = 1
DONE, NO_NODULE, FAILED = "done", "no nodule", "failed"
_UNSAFE = re.compile(r"[\x00-\x1f\x7f/\\\ud800-\udfff]|^[. ]|[. ]$")


@dataclass(frozen=True)
class Options:
    threshold: float | None = None
    write: Collection[str] = DEFAULT_OUTPUTS
    whole_volume: bool = False
    series: str | None = None
    identify: bool = False


@dataclass(frozen=True)
class Outcome:
    id: str
    source: str
    status: str
    messages: Sequence[str] = ()  # the error, or else warnings and notes
    nodules: Sequence[dict[str, Any]] = ()
    reused: bool = False
    error: Exception | None = field(default=None, compare=False)


def _marker(folder: Path) -> dict[str, Any]:
    try:
        marker = json.loads((folder / RESULT_MARKER).read_bytes())
    except (OSError, ValueError):
        return {}
    return marker if isinstance(marker, dict) and marker.get("version") == MARKER_VERSION else {}


def _may_use(folder: Path, case: Case) -> bool:
    """Whether a result folder is free, or is this input's: at the same path, or the same study moved."""
    owner = _marker(folder).get("input")
    if owner is None:
        return not any((folder / name).exists() for name in RESULT_FILES)
    path, patient, study = case.identity()
    if owner[0] == path:
        return owner[1] == patient or case.problem is not None
    return bool(study) and owner[1:] == [patient, study] and not Path(owner[0]).exists()


def _named(cases: list[Case], output: Path) -> list[Case]:
    """Ids that are safe as folder names, and that no other input has, in this run or an earlier one."""
    unique = {case.identity(): case for case in cases}
    taken = {"predictions.csv", "status.csv"}
    names = {}
    for identity, case in sorted(unique.items()):
        stem = _UNSAFE.sub("_", case.id).encode()[:200].decode(errors="ignore") or "scan"
        for name in (stem if number == 1 else f"{stem}-{number}" for number in count(1)):
            if name.casefold() not in taken and _may_use(output / name, case):
                break
        taken.add(name.casefold())
        names[identity] = name
    return [replace(case, id=names[identity]) for identity, case in unique.items()]


class _Job:
    """One scan's way through a batch. Its marker says what made the files beside it, once they are all there."""

    def __init__(self, case: Case, output: Path, options: Options, model: str) -> None:
        self.case, self.folder, self.options = case, output / case.id, options
        self.write = set(options.write) - {"csv"}  # The batch has one table for all its scans.
        self.settings = json.dumps([__version__, model, asdict(replace(options, write=())), case.stamp()])

    def _files(self) -> list[str]:
        return [name for name in RESULT_FILES if (self.folder / name).exists()]

    def _current_marker(self) -> dict[str, Any]:
        """The marker, if its files are all there and are what these settings would give."""
        marker = _marker(self.folder)
        return marker if marker.get("settings") == self.settings and set(marker["files"]) <= set(self._files()) else {}

    def earlier(self) -> Outcome | None:
        marker = self._current_marker()
        if marker and self.write <= set(marker["write"]):
            return Outcome(self.case.id, str(self.case.path), **marker["outcome"], reused=True)
        return None

    def _mark(self, **content: Any) -> None:
        write_json(self.folder / RESULT_MARKER, {"version": MARKER_VERSION, "input": self.case.identity(), **content})

    def _clear(self) -> None:
        """An older result must not pass for this one's."""
        if _marker(self.folder):
            self._mark()
            for path in [*(self.folder / name for name in RESULT_FILES), *self.folder.glob(".partial-*")]:
                path.unlink(missing_ok=True)

    def finish(self, scan: Scan, findings: Findings) -> Outcome:
        try:
            before, current = self._files(), self._current_marker()
            if not current:
                self._clear()
                self._mark()
            findings = write_results(self.folder, scan, findings, self.write, self.options.identify)
            outcome: dict[str, Any] = {
                "status": DONE if len(findings) else NO_NODULE,
                "messages": [*findings.warnings, *findings.notes],
                "nodules": [nodule_record(nodule) for nodule in findings],
            }
            written, files = sorted({*self.write, *current.get("write", ())}), self._files()
            self._mark(settings=self.settings, write=written, files=files, outcome=outcome)
        except Exception as error:
            return self._failure(error)
        if removed := [name for name in before if name not in files]:
            outcome["messages"].append(f"Removed an earlier result's {listing(removed)}, which no longer matched.")
        return Outcome(self.case.id, str(self.case.path), **outcome)

    def fail(self, error: Exception) -> Outcome:
        if self.case.problem is None:  # A mistyped path or series must not cost the results of the right one.
            with suppress(OSError):
                self._clear()
        return self._failure(error)

    def _failure(self, error: Exception) -> Outcome:
        unexpected = f"{self.case.path}: {type(error).__name__}: {error}"
        message = str(error) if isinstance(error, NoduleNetError) else unexpected
        return Outcome(self.case.id, str(self.case.path), FAILED, [message], error=error)


def _run(jobs: list[_Job], detector: Detector, progress: Callable[[str, int, int], object]) -> Iterator[Outcome]:
    """The next scan is read, and the last one written, while the network runs. So at most three are in memory."""
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        writing: Future[Outcome] | None = None
        reading = reader.submit(read_case, jobs[0].case) if jobs else None
        for index, job in enumerate(jobs):

            def stage(name: str, job: _Job = job, index: int = index) -> None:
                progress(f"{job.case.id}: {name}", index, len(jobs))

            assert reading is not None
            stage("reading")
            current = reading
            current.exception()
            reading = reader.submit(read_case, jobs[index + 1].case) if index + 1 < len(jobs) else None
            try:
                scan, options = current.result(), job.options
                findings = detector(scan, options.threshold, whole_volume=options.whole_volume, progress=stage)
                stage("writing")
                written = writer.submit(job.finish, scan, findings)
            except Exception as error:  # One scan's fault, of whatever kind, must not stop the rest.
                written = writer.submit(job.fail, error)
            if writing is not None:
                yield writing.result()
            writing = written
        if writing is not None:
            yield writing.result()


def predict_batch(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    detector: Detector,
    options: Options = Options(),
    progress: Callable[[str, int, int], object] = lambda stage, done, total: None,
    on_failure: Callable[[Outcome], object] = lambda outcome: None,
) -> list[Outcome]:
    """Writes every scan's files, `predictions.csv` and `status.csv`. Under torchrun, every rank calls this."""
    paths, output = [inputs] if isinstance(inputs, str | os.PathLike) else inputs, Path(output)
    options = replace(
        options, threshold=detector.threshold_for(options.threshold), write=checked_outputs(options.write)
    )
    make_output_folder(output)

    def find() -> list[Case]:
        found: list[Case] = []
        for path in paths:  # Headers save the first scan a second reading; kept for all, they would fill memory.
            found += [replace(case, headers=()) if found else case for case in find_cases(Path(path), options.series)]
        return _named(found, output)

    with joined(detector.device) as ranks:
        cases = ranks.on_first(find)
        jobs = [_Job(case, output, options, detector.model.sha256) for case in cases[ranks.rank :: ranks.count]]
        own = {job.case.id: earlier for job in jobs if (earlier := job.earlier())}
        for outcome in _run([job for job in jobs if job.case.id not in own], detector, progress):
            if outcome.status == FAILED:
                on_failure(outcome)
            own[outcome.id] = replace(outcome, error=None)  # A traceback would keep the scan alive.
        by_id = {name: outcome for share in ranks.gather(own) for name, outcome in share.items()}
        outcomes = [by_id[case.id] for case in cases]
        ranks.on_first(lambda: _write_tables(output, outcomes, options))
    return outcomes


def _write_tables(output: Path, outcomes: list[Outcome], options: Options) -> None:
    rows = [
        (o.id, o.status, None if o.status == FAILED else len(o.nodules), o.source, " ".join(o.messages))
        for o in outcomes
    ]
    write_table(output / "status.csv", ("seriesuid", "status", "nodules", "input", "messages"), rows)
    # With every scan failed, a table of no rows would read as "no nodule", and would replace an earlier run's.
    is_wanted = "csv" in options.write or (output / "predictions.csv").exists()  # An old one would contradict these.
    if is_wanted and any(outcome.status != FAILED for outcome in outcomes):
        write_predictions(output / "predictions.csv", {outcome.id: outcome.nodules for outcome in outcomes})
