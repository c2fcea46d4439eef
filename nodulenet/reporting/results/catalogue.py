"""What is known of every case in a results folder, read again only where something has changed."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nodulenet.core.about import __version__
from nodulenet.core.errors import DataError
from nodulenet.core.output_kinds import REVIEWED, is_result
from nodulenet.core.records import digest_of_bytes
from nodulenet.reporting.results.case import CaseFolder, Header
from nodulenet.reporting.results.case_outputs import Derived, derived_file
from nodulenet.reporting.results.records import CaseRecord

# A file system's clock may tick this slowly, so a folder that changed later than this may change again unnoticed.
_CLOCK_TICK_NS = 2_000_000_000


@dataclass(frozen=True)
class CaseEntry:
    """One case."""

    case: CaseFolder
    header: Header | DataError  # or why it has none
    derived: Derived | None
    is_sound: bool  # Its outputs are as `derived` lists them, and none is worth trying again.
    modified_ns: int | None  # of its folder; None if that is too recent to go by

    @property
    def record(self) -> CaseRecord | None:
        """Its record, or if that is damaged the last that was seen."""
        if isinstance(self.header, Header):
            return self.header.record
        return self.derived.record if self.derived else None

    @property
    def digest(self) -> str:
        """Of its facts."""
        return self.header.digest if isinstance(self.header, Header) else "none"

    @cached_property
    def alone(self) -> "Patient":
        """As its patient's only case. Most are, and a large folder asks after each of them at every decision."""
        return Patient((self,))


@dataclass(frozen=True)
class Patient:
    """The cases that share links, by name; or a case that has none."""

    entries: tuple[CaseEntry, ...]

    @property
    def names(self) -> list[str]:
        """Of its cases."""
        return [entry.case.name for entry in self.entries]

    @property
    def digest(self) -> str:
        """Of all that its outputs are derived from. Another release may conclude otherwise from the same facts."""
        facts = "/".join(f"{entry.case.name}/{entry.digest}" for entry in self.entries)
        return digest_of_bytes(os.fsencode(f"{__version__}/{facts}"))

    @property
    def digests(self) -> dict[str, str]:
        """Of each case's facts."""
        return {entry.case.name: entry.digest for entry in self.entries}

    @cached_property
    def is_fresh(self) -> bool:
        """Whether there is nothing to derive."""
        digest = self.digest
        return all(entry.is_sound and entry.derived and entry.derived.made_from == digest for entry in self.entries)


def _trusted_time(path: Path) -> int | None:
    modified_ns = path.stat().st_mtime_ns
    return modified_ns if time.time_ns() - modified_ns > _CLOCK_TICK_NS else None


def read_entry(case: CaseFolder, before: CaseEntry | None = None) -> CaseEntry:
    """From the disk. It only reads."""
    modified_ns = _trusted_time(case.path)
    derived = None
    with suppress(DataError):
        derived = Derived.read(derived_file(case))
    is_intact = derived is not None and derived.is_intact(case)
    try:
        header: Header | DataError = case.header(may_be_saved=not (derived and is_intact and "json" in derived.own))
    except DataError as error:
        header = error
    # What went wrong is tried again by each command, and not at each look of a server that has tried it.
    if before and before.derived and before.is_sound and before.derived.needs_retry:
        entry = replace(before, header=header, modified_ns=modified_ns)
        if entry.digest == before.digest:
            return entry
    return CaseEntry(case, header, derived, is_intact and not (derived and derived.needs_retry), modified_ns)


class Catalogue:
    """Safe among threads. Every fact is written by a rename in its case's folder, which changes that folder's time."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries: dict[str, CaseEntry] = {}
        self._lock = threading.RLock()

    def entries(self) -> dict[str, CaseEntry]:
        """All of them as they are now, by name."""
        with self._lock:
            current = {}
            for path in sorted(os.scandir(self.root), key=lambda path: path.name):
                if path.name.startswith(".") or path.name == REVIEWED or not path.is_dir():
                    continue
                with suppress(FileNotFoundError):  # It has just been renamed.
                    known = self._entries.get(path.name)
                    if known and known.modified_ns == path.stat().st_mtime_ns:
                        current[path.name] = known
                    elif is_result(Path(path)):
                        current[path.name] = read_entry(CaseFolder(self.root, path.name), known)
            self._entries = current
            return dict(current)

    def known(self, name: str) -> CaseEntry:
        """A case as it was last seen."""
        with self._lock:
            return self._entries.get(name) or read_entry(CaseFolder(self.root, name))

    def remember(self, entry: CaseEntry) -> None:
        """In place of what was known of its case."""
        with self._lock:
            self._entries[entry.case.name] = entry

    def patients(self) -> list[Patient]:
        """Every case is in one."""
        return patients_among(self.entries().values())

    def patient_of(self, name: str) -> Patient:
        """Raises `LookupError` if there is no such case."""
        case = self.case(name)
        entry = read_entry(case, self._entries.get(name))
        if not (entry.record and entry.record.patient.links):
            return Patient((entry,))
        self.remember(entry)
        return next(patient for patient in self.patients() if name in patient.names)

    def case(self, name: str) -> CaseFolder:
        """Only a result that lies in the folder itself has a name, so no name leads out of it."""
        with suppress(OSError, ValueError):
            if Path(name).name == name and name not in ("", "..") and is_result(self.root / name):
                return CaseFolder(self.root, name)
        raise LookupError("There is no such scan.")


def patients_among(entries: Iterable[CaseEntry]) -> list[Patient]:
    """In the order of their first cases."""
    by_name = {entry.case.name: entry for entry in entries}
    links = {name: entry.record.patient.links if entry.record else () for name, entry in by_name.items()}
    sharing = defaultdict(list)
    for name, own in links.items():
        for link in own:
            sharing[link].append(name)
    patients = []
    placed = set()
    for first in by_name:
        if first in placed:
            continue
        if not links[first]:
            patients.append(by_name[first].alone)
            continue
        placed.add(first)
        members = [first]
        for name in members:  # It grows as links lead on.
            joining = {other for link in links[name] for other in sharing.pop(link, ())} - placed
            placed |= joining
            members += joining
        patients.append(Patient(tuple(by_name[name] for name in sorted(members))))
    return patients
