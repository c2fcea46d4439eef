"""A results folder, and the one derivation that brings all of it up to date."""

import json
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cachetools import LRUCache

from nodulenet.core.errors import DataError, UsageError
from nodulenet.core.output_kinds import (
    FOLLOWUP_FILES,
    FOLLOWUP_JSON,
    FOLLOWUP_PAGE,
    RESULT_FILES,
    REVIEWED,
    STATE,
    is_result,
)
from nodulenet.core.output_manifests import tables_manifest
from nodulenet.reporting.results.attempts import Attempts
from nodulenet.reporting.results.case import CaseFolder, Facts, Header, held
from nodulenet.reporting.results.case_outputs import Derived, PatientWriter, derived_file, derived_of_lost
from nodulenet.reporting.results.catalogue import CaseEntry, Catalogue, Patient, read_entry
from nodulenet.reporting.results.conclusions import Conclusion, Conclusions, conclude
from nodulenet.reporting.results.folder_outputs import FolderManifest, FolderWriter, ListedScan, manifest_file
from nodulenet.reporting.results.model_store import ModelStore
from nodulenet.reporting.results.resources import CaseResources
from nodulenet.reporting.results.upgrade import adopt_old_tables

_PATIENTS_KEPT = 16


@dataclass(frozen=True)
class Derivation:
    """The folder as a derivation has left it."""

    listed: list[ListedScan]  # every scan, by name
    table_problems: list[str]

    @property
    def problems(self) -> dict[str, list[str]]:
        """By case: what is damaged, or could not be written."""
        return {each.name: each.derived.problems for each in self.listed if each.derived and each.derived.problems}


def _facts_of(patient: Patient) -> tuple[list[Facts], dict[str, str]]:
    """Those of its cases that have a result; and for each of the others, why not."""
    cases = []
    lost = {}
    for entry in patient.entries:
        try:
            if isinstance(entry.header, DataError):
                raise entry.header
            cases.append(entry.case.facts(entry.header))
        except DataError as error:
            lost[entry.case.name] = str(error)
    return cases, lost


class ResultsFolder:
    """Commands add facts, with `adding` or `CaseFolder.append`, and then call `derive`. Safe among threads."""

    def __init__(self, root: Path, resources: CaseResources | None = None) -> None:
        if not root.is_dir():
            raise UsageError(f"{root}: there is no such folder. Give the one that results were written to.")
        # `reviewed/` reads like a results folder, but all of it is derived from the one above.
        is_derived = (
            root.name == REVIEWED and any(map(is_result, root.parent.iterdir())) and not (root / STATE).exists()
        )
        self.root = root.parent if is_derived else root
        self.resources = resources or CaseResources()
        self.manifest = tables_manifest(self.root)
        self.models = ModelStore(self.root)
        self.catalogue = Catalogue(self.root)
        self.attempts = Attempts(self.root)
        self._writer = FolderWriter(self.root)
        self._listed: dict[str, ListedScan] = {}
        self._concluded: LRUCache[str, tuple[Conclusions, dict[str, str]]] = LRUCache(_PATIENTS_KEPT)
        self._lock = threading.Lock()
        self._is_upgraded = False

    def upgrade(self) -> None:
        """Takes over what only an earlier release's tables know. Every command does so before it adds a fact."""
        if not self._is_upgraded and not manifest_file(self.root).exists():
            with held(self.root / STATE / "lock"):
                if not manifest_file(self.root).exists() and self.catalogue.entries():
                    adopt_old_tables(self.root, self.catalogue)
                    FolderManifest().write(manifest_file(self.root))
        self._is_upgraded = True

    def _conclude(self, patient: Patient, afresh: bool = False) -> tuple[Conclusions, dict[str, str]]:
        with self._lock:
            known = None if afresh else self._concluded.get(patient.digest)
        if known is None:
            cases, lost = _facts_of(patient)
            known = conclude(cases, lost, self.resources), lost
            with self._lock:
                self._concluded[patient.digest] = known
        return known

    def conclusions(self, name: str) -> Conclusions:
        """Those of a case's patient, from the facts as they are now. It writes no output."""
        return self._conclude(self.catalogue.patient_of(name))[0]

    def conclusion(self, name: str) -> Conclusion:
        """Raises `LookupError` if there is no such case, and `DataError` if it has no result."""
        conclusions, lost = self._conclude(self.catalogue.patient_of(name))
        if name in lost:
            raise DataError(lost[name])
        return conclusions.cases[name]

    def _derive_patient(self, patient: Patient) -> None:
        with ExitStack() as locks:
            for entry in patient.entries:  # In the order of their names, so that no two wait for each other.
                locks.enter_context(entry.case.locked())
            # Another process may have added a fact, or done the work, while this one waited.
            patient = Patient(tuple(self._with_adopted_stored(entry) for entry in patient.entries))
            if patient.is_fresh:
                for entry in patient.entries:
                    self.catalogue.remember(entry)
                return
            is_retry = any(entry.derived and entry.derived.needs_retry for entry in patient.entries)
            conclusions, lost = self._conclude(patient, afresh=is_retry)
            writer = PatientWriter(conclusions, patient.digest, self.resources)
            for entry in patient.entries:
                self.catalogue.remember(replace(entry, derived=self._derive_case(entry, writer, lost), is_sound=True))

    def _with_adopted_stored(self, entry: CaseEntry) -> CaseEntry:
        entry = read_entry(entry.case)
        if isinstance(entry.header, Header) and entry.header.adopted:
            try:
                return replace(entry, header=entry.case.store_adopted())
            except OSError:  # It stays adopted in memory alone.
                return entry
        return entry

    def _derive_case(self, entry: CaseEntry, writer: PatientWriter, lost: dict[str, str]) -> Derived:
        case = entry.case
        header = entry.header if isinstance(entry.header, Header) else None
        if case.name in lost:
            derived = derived_of_lost(
                case, header.record if header else None, lost[case.name], writer.made_from, entry.derived
            )
        elif header and header.adopted:  # Its `nodules.json` is the only copy of a fact, and must not be written over.
            return writer.unwritten(case.name)
        else:
            derived = writer.derived(case.name, entry.derived)
        if not entry.derived or derived.text() != entry.derived.text():
            try:
                derived.write(derived_file(case))
            except OSError as error:
                return derived.but(
                    problems=[*derived.problems, f"{case.path} cannot be written to ({error.strerror})."]
                )
        return derived

    def derive_case(self, name: str, tries_again: bool = False) -> Derived:
        """The files of one case and of its patient's others, without the folder's tables."""
        self.upgrade()
        patient = self.catalogue.patient_of(name)
        if tries_again or not patient.is_fresh:
            self._derive_patient(patient)
            patient = Patient(tuple(self.catalogue.known(entry.case.name) for entry in patient.entries))
        derived = patient.entries[patient.names.index(name)].derived
        assert derived is not None
        return derived

    def being_compared(self) -> list[str]:
        """The cases of the patients whose comparison is not up to date."""
        slow = (each for each in self.catalogue.patients() if len(each.entries) > 1 and not each.is_fresh)
        return [name for patient in slow for name in patient.names]

    def listed(self, compares: bool = True) -> list[ListedScan]:
        """Every scan by name, after deriving what is stale; but with `compares` false, no comparison."""
        with suppress(OSError):
            self.upgrade()
        patients = self.catalogue.patients()
        stale = [patient for patient in patients if not patient.is_fresh and (compares or len(patient.entries) == 1)]
        for patient in stale:
            with suppress(FileNotFoundError):  # It has just been renamed.
                self._derive_patient(patient)
        derived = {name: self.catalogue.known(name).derived for patient in patients for name in patient.names}
        attempts = self.attempts.all()
        listed = {}
        for name in sorted({*(name for name in derived if derived[name]), *attempts}):
            known = self._listed.get(name)
            is_same = known and known.derived is derived.get(name) and known.attempt == attempts.get(name)
            listed[name] = known if known and is_same else ListedScan(name, derived.get(name), attempts.get(name))
        self._listed = listed
        return list(listed.values())

    def derive(self, with_predictions: bool = False) -> Derivation:
        """Brings every output up to date with the facts. With nothing new, it writes nothing."""
        self.listed()  # The slow part, which must not keep others from the tables.
        with held(self.root / STATE / "lock"):
            listed = self.listed()
            return Derivation(listed, self._writer.write(listed, with_predictions) if listed else [])

    def track_offsets(self) -> dict[str, int]:
        """By case: what the follow-up's files, as they were last derived, add to its patient's track numbers."""
        is_written = FOLLOWUP_JSON in self.manifest.names()
        patients = json.loads((self.root / FOLLOWUP_JSON).read_bytes())["patients"] if is_written else []
        return {
            scan["seriesuid"]: min((track["track"] - 1 for track in patient["tracks"]), default=0)
            for patient in patients
            for scan in patient["scans"]
        }

    def files(self, name: str, is_reviewed: bool = False) -> dict[str, Path]:
        """A case's outputs by name, as they were last derived."""
        case = CaseFolder(self.root, name)
        manifest = case.reviewed_manifest if is_reviewed else case.manifest
        written = manifest.names()
        paths = (manifest.folder / file for file in (*RESULT_FILES, *FOLLOWUP_FILES) if file in written)
        return {path.name: path for path in paths if path.is_file() and not path.is_symlink()}

    def file(self, name: str, file: str, is_reviewed: bool = False) -> Path:
        """One of a case's outputs, up to date. Raises `LookupError` if there is no such file."""
        self.derive_case(name)
        files = self.files(name, is_reviewed)
        if file not in files:
            raise LookupError("There is no such file.")
        return files[file]

    def followup_page(self) -> Path:
        """The folder's `followup.html`, up to date. Raises `LookupError` if no scans are compared."""
        self.derive()
        path = self.root / FOLLOWUP_PAGE
        if FOLLOWUP_PAGE not in tables_manifest(self.root).names() or path.is_symlink():
            raise LookupError("No scans are compared here.")
        return path


def conclusion_at(folder: Path) -> Conclusion:
    """That of a scan's own folder among the results. It adds no fact, and writes no output."""
    if not is_result(folder):
        raise DataError(f"{folder}: it holds no finished result. Give a scan's own folder among the results.")
    folder = folder.absolute()
    return ResultsFolder(folder.parent).conclusion(folder.name)
