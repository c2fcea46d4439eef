"""A results folder as a reviewer uses it: its scans, their voxels, and the outputs that follow the decisions."""

import shutil
import threading
from collections import OrderedDict
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from nodulenet.base.errors import NoduleNetError, ScanError, UsageError
from nodulenet.core.findings import Findings
from nodulenet.core.output_kinds import DEFAULT_OUTPUTS, MARKER, PREDICTIONS, REVIEW_LOG, REVIEWED, STATUS, file_of
from nodulenet.core.result_folder import is_result, read_marker
from nodulenet.core.scan import Scan
from nodulenet.io.cases import find_cases
from nodulenet.io.scans import read_case
from nodulenet.reporting.cohort import collect
from nodulenet.reporting.outputs import write_results
from nodulenet.review.decisions import Review

_VOXEL_BYTES_KEPT = 600e6


class MovedError(ScanError):
    """A result whose scan is not where it was."""


def scan_at(path: str, findings: Findings) -> Scan | None:
    """The scan that the findings are of, if it is at `path`."""
    reference = findings.source.get("reference")
    for series in dict.fromkeys([findings.source.get("series_uid") or None, None]):
        for case in find_cases(Path(path), series)[:20]:
            try:
                scan = read_case(case)
            except ScanError:
                continue
            if scan.grid.matches(findings.grid) and reference in (None, scan.reference):
                return replace(scan, id=findings.scan_id).marked_checked()
    return None


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


class Store:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise UsageError(f"{root}: there is no such folder. Give the one that results were written to.")
        self.root = root
        self._scans: OrderedDict[tuple[str, str], Scan] = OrderedDict()
        self._reading = threading.Lock()
        self._writing = threading.Lock()

    def folder(self, name: str) -> Path:
        """Only a result that lies in the folder itself has a name, so no name leads out of it."""
        path = self.root / name
        if path.name != name or name == ".." or "\0" in name or len(name) > 240 or not is_result(path):
            raise LookupError("There is no such scan.")
        return path

    def reviewed_names(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob(f"*/{REVIEW_LOG}"))

    def scan(self, name: str, review: Review) -> Scan:
        key = name, ascii((review.findings.source.get("reference"), review.findings.grid.as_lists()))
        with self._reading:
            if key not in self._scans:
                while sum(scan.hu.nbytes for scan in self._scans.values()) > _VOXEL_BYTES_KEPT and len(self._scans) > 1:
                    self._scans.popitem(last=False)
                self._scans[key] = self._read(name, review)
            self._scans.move_to_end(key)
            return self._scans[key]

    def _read(self, name: str, review: Review) -> Scan:
        stored = read_marker(self.folder(name)).get("input", [None])[0]
        places = [place for place in (review.moved_to, stored, review.findings.source.get("path")) if place]
        for place in dict.fromkeys(places):
            if scan := scan_at(place, review.findings):
                return replace(scan, id=name).marked_checked()
        raise MovedError(
            f"The scan of {name} is no longer at {places[0] if places else 'a known place'}, or has changed."
        )

    def is_stale(self, name: str) -> bool:
        """Whether its reviewed outputs are older than a decision, or than the model's result."""
        newest = max(_modified(self.root / name / file) for file in (REVIEW_LOG, MARKER, file_of("json")))
        return newest >= _modified(self.root / REVIEWED / name / file_of("json"))

    def write_reviewed(self, name: str) -> None:
        """`reviewed/` is a results folder of its own. What cannot be written anew is removed, never left stale."""
        review = Review.load(self.folder(name))
        folder = self.root / REVIEWED / name
        shutil.rmtree(folder, ignore_errors=True)
        if review.progress == "not begun":
            return
        findings = review.reviewed()
        try:
            scan = self.scan(name, review)
        except MovedError:
            findings.save(folder)
            return
        write = {*DEFAULT_OUTPUTS, *read_marker(self.folder(name)).get("write", ())} - {"csv", "lungs"}
        write |= {"dicom"} if scan.dicom and find_spec("highdicom") else set()
        write_results(folder, scan, findings, write, identify="patient_id" in findings.source)

    def write_reviewed_tables(self) -> None:
        folder = self.root / REVIEWED
        for name in (STATUS, PREDICTIONS):
            (folder / name).unlink(missing_ok=True)
        if folder.is_dir() and any(map(is_result, folder.iterdir())):
            collect(folder)

    def refresh(self, names: list[str]) -> list[str]:
        """Writes the reviewed outputs of these scans, and the tables. Returns what went wrong."""
        problems = []
        with self._writing:
            for name in names:
                try:
                    self.write_reviewed(name)
                except (NoduleNetError, LookupError, OSError) as error:
                    problems.append(f"{name}: {error}")
            try:
                self.write_reviewed_tables()
            except (NoduleNetError, OSError) as error:
                problems.append(str(error))
        return problems
