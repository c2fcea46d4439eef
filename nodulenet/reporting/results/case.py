"""One case's folder: its paths, its locks and its facts."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from nodulenet.core.errors import DataError, NewerFormatError
from nodulenet.core.findings import Findings, findings_in
from nodulenet.core.output_kinds import CASE_RECORD, RESULT_FILES, REVIEWED, STATE, file_of
from nodulenet.core.output_manifests import case_manifest, reviewed_manifest
from nodulenet.core.records import digest_of_bytes
from nodulenet.core.stored_findings import naming_damage
from nodulenet.reporting.result import MADE_FROM
from nodulenet.reporting.results import legacy
from nodulenet.reporting.results.cache import CaseCache
from nodulenet.reporting.results.decision_log import DecisionLog, Event, Move, SignOff, standing
from nodulenet.reporting.results.reading import ProbePlaces, Reading
from nodulenet.reporting.results.records import CaseRecord, Detection, UnusedPriors

DECISIONS = "review.json"
_UNUSED_PRIORS = ".nodulenet-priors.json"


@contextmanager
def held(lock: Path) -> Iterator[None]:
    """Waits for a lock. Where none can be made, as on a full disk, the writes that it guards fail by themselves."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(lock))
        yield


def _bytes_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DataError(f"{path}: it cannot be read ({error.strerror}).") from error


@dataclass(frozen=True)
class Header:
    """What is quick to know of a case."""

    record: CaseRecord
    digest: str  # of all its facts
    log: bytes | None  # of `review.json`, as it was when the digest was taken
    adopted: Detection | None = None  # the current one, if it is not stored as such yet
    unused_priors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Facts:
    """All that is known of a case that has a result."""

    case: "CaseFolder"
    record: CaseRecord
    key: str  # of its current detection
    detection: Detection
    findings: Findings  # that detection's, as stored; with the case's name and its input's latest path
    log: DecisionLog | DataError  # or why the decisions cannot be read
    unused_priors: tuple[str, ...] = ()  # why each earlier study that is missing from the comparison is

    @property
    def places(self) -> list[Path]:
        """Where the scan may be, the likeliest first."""
        events = self.log.events if isinstance(self.log, DecisionLog) else ()
        moved = [event.value for event in reversed(events) if isinstance(event, Move)][:1]
        known = self.record.input
        places = dict.fromkeys([*moved, *known.real_paths(self.case.root), known.given])
        return [Path(place) for place in places if place]

    def _findings_of(self, key: str) -> Findings | None:
        with suppress(DataError):
            return self.case.findings_of(self.case.detection(key))
        return None

    def reading(self, findings: Findings, probe: ProbePlaces) -> Reading:
        """The decisions, on `findings`, which are this detection's. Raises `DataError` if they cannot be read.

        `probe` measures places with this detection's model.
        """
        if isinstance(self.log, DataError):
            raise self.log
        # Decisions of version 1 name no detection, and were made on the first.
        keys = {event.detection: event.detection or self.record.detections[0] for event in standing(self.log.events)}
        unknown = replace(findings.with_nodules([]), model_sha256="")
        earlier = {stated: self._findings_of(key) for stated, key in keys.items() if key != self.key}
        seen = {stated: unknown if found is None else found for stated, found in earlier.items()}
        return Reading.of(findings, self.log.events, seen, probe)


class CaseFolder:
    """`DIR/CASE/`."""

    def __init__(self, root: Path, name: str) -> None:
        self.root = root
        self.name = name
        self.path = root / name
        self.state = self.path / STATE
        self.reviewed = root / REVIEWED / name
        self.manifest = case_manifest(self.path)
        self.reviewed_manifest = reviewed_manifest(root, name)
        self.cache = CaseCache(self.state / "cache")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps others from changing its record and its outputs. Decisions have a lock of their own, and never wait."""
        with held(self.state / "lock"):
            yield

    @property
    def has_log(self) -> bool:
        """Whether a reader has ever acted on it."""
        return (self.path / DECISIONS).exists()

    def is_being_read(self) -> bool:
        """Whether decisions stand, and the last word on signing off is not yes."""
        with suppress(DataError):
            decisions = standing(self._parsed_log(_bytes_of(self.path / DECISIONS)).events)
            signs = [event.value for event in decisions if isinstance(event, SignOff)]
            return bool(decisions) and signs[-1:] != [True]
        return False

    def result_files(self) -> list[str]:
        """The names of the outputs that it has now."""
        written = self.manifest.names()
        return [name for name in RESULT_FILES if name in written]

    def header(self, may_be_saved: bool = True) -> Header:
        """It only reads. Findings that an earlier release or a program `may_be_saved` here become its detection.

        Raises:
            DataError: if there is no record that can be read, and nothing to adopt.
        """
        stored = _bytes_of(self.path / CASE_RECORD)
        old = legacy.old_record(stored)
        record = None
        damage = DataError(f"{self.path}: it holds no finished result. Give a scan's own folder among the results.")
        if stored is not None and old is None:
            try:
                record = CaseRecord.parse(stored, self.path / CASE_RECORD)
            except NewerFormatError:
                raise
            except DataError as error:
                damage = DataError(f"{error} Run the scan again.")
        adopted = None
        if record is None or may_be_saved:
            record, adopted = self._with_saved(record, old, takes_derived=stored is None) or (record, None)
        if record is None:
            raise damage
        log = _bytes_of(self.path / DECISIONS)
        reasons = self._unused_priors()
        digest = digest_of_bytes(record.text().encode() + (log or b"") + "".join(reasons).encode())
        return Header(record, digest, log, adopted, reasons)

    def _unused_priors(self) -> tuple[str, ...]:
        stored = UnusedPriors.read(self.path / _UNUSED_PRIORS)
        return stored.reasons if stored else ()

    def note_unused_priors(self, reasons: tuple[str, ...]) -> None:
        """Its reports then give these sentences as warnings."""
        if reasons != self._unused_priors():
            UnusedPriors(reasons=reasons).write(self.path / _UNUSED_PRIORS, durable=True)

    def _with_saved(
        self, record: CaseRecord | None, old: legacy.OldRecord | None, takes_derived: bool
    ) -> tuple[CaseRecord, Detection | None] | None:
        """A `nodules.json` that does not say what it was derived from is a fact, and not a copy of one."""
        content = _bytes_of(self.path / file_of("json"))
        if content is None:
            return legacy.adopted_from_old_record(self.path, old) if old else None
        key = digest_of_bytes(content)
        if record and key in record.detections:
            return None
        try:
            with naming_damage(self.path):
                document = json.loads(content)
                if MADE_FROM in document and not takes_derived:
                    return None
                findings = findings_in(document, self.path)
        except DataError:
            if record is None and old is None:
                raise
            return legacy.unfinished(old) if old else None  # It is only a damaged output.
        return legacy.adopted(self.path, key, findings, record, old)

    def store_adopted(self) -> Header:
        """Stores what `header` adopts. The caller holds the lock."""
        header = self.header()
        if header.adopted is not None and header.record.current:
            header.adopted.write(self._detection_file(header.record.current), durable=True)
            self.write_record(header.record)
        return replace(header, adopted=None)

    def write_record(self, record: CaseRecord) -> None:
        """The caller holds the lock."""
        record.write(self.path / CASE_RECORD, durable=True)

    def _detection_file(self, key: str) -> Path:
        return self.state / f"detection-{key}.json"

    def write_detection(self, key: str, detection: Detection) -> None:
        """It counts only once the record names it."""
        detection.write(self._detection_file(key), durable=True)

    def detection(self, key: str) -> Detection:
        """Raises `DataError` if it is missing or damaged."""
        try:
            detection = Detection.read(self._detection_file(key))
        except DataError as error:
            raise type(error)(f"{error} Run the scan again.") from error
        if detection is None:
            raise DataError(f"{self._detection_file(key)}: it is missing. Run the scan again.")
        return detection

    def findings_of(self, detection: Detection) -> Findings:
        """Raises `DataError` if they are damaged."""
        return findings_in(detection.findings, self.path)

    def facts(self, header: Header) -> Facts:
        """Raises `DataError` if the case has no result."""
        record = header.record
        if record.current is None:
            raise DataError(f"{self.path}: it holds no finished result. Run the scan again.")
        detection = header.adopted or self.detection(record.current)
        findings = self.findings_of(detection)
        findings = replace(findings, scan_id=self.name, source={**findings.source, "path": record.input.given})
        log: DecisionLog | DataError
        try:
            log = self._parsed_log(header.log)
        except DataError as error:
            log = error
        return Facts(self, record, record.current, detection, findings, log, header.unused_priors)

    def _parsed_log(self, content: bytes | None) -> DecisionLog:
        try:
            return DecisionLog() if content is None else DecisionLog.parse(content, self.path / DECISIONS)
        except NewerFormatError:
            raise
        except DataError as error:
            raise DataError(f"{error} Restore it, or remove it.") from error

    def append(self, event_after: Callable[[DecisionLog], Event | None]) -> None:
        """Adds the event that follows from the log as it is now, under a lock. It is on the disk when this returns."""
        with FileLock(self.path / ".review.lock"):
            log = self._parsed_log(_bytes_of(self.path / DECISIONS))
            if event := event_after(log):
                log.but(events=(*log.events, event)).write(self.path / DECISIONS, durable=True)
