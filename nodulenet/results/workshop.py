"""The costly steps that a derivation may need: reading a scan, registering two, and looking at a place."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from nodulenet.base.errors import NoduleNetError, ScanError
from nodulenet.base.records import digest_of
from nodulenet.core.anatomy import Anatomy
from nodulenet.core.findings import Findings
from nodulenet.core.scan import Scan
from nodulenet.followup.alignment import Alignment, RegistrationError
from nodulenet.followup.probes import Place, Probe, probe_scan, probe_sketch
from nodulenet.followup.sketch import CELL_MM, Sketch, sketch_of
from nodulenet.io.cases import find_cases
from nodulenet.io.scans import read_case
from nodulenet.results.case import Facts

if TYPE_CHECKING:
    from nodulenet.inference.detector import Detector

VOXEL_BYTES_KEPT = 600_000_000
_PICTURES_KEPT = 200
_MOST_SCANS_TRIED = 20  # at one path


class MovedError(ScanError):
    """A result whose scan is not where it was."""


def scan_at(path: Path, findings: Findings) -> Scan | None:
    """The scan that the findings are of, if it is at `path`."""
    reference = findings.source.get("reference")
    for series in dict.fromkeys([findings.source.get("series_uid") or None, None]):
        for case in find_cases(path, series)[:_MOST_SCANS_TRIED]:
            with suppress(ScanError):
                scan = read_case(case)
                if scan.grid.matches(findings.grid) and reference in (None, scan.reference):
                    return scan
    return None


def _scan_key(findings: Findings) -> str:
    """Two series may have the same voxels, and their DICOM objects must not be mixed up."""
    return digest_of(findings.scan_id, {**findings.source, "path": None}, findings.run_time)


class _Pictures(LRUCache):
    """Safe among threads."""

    def __init__(self) -> None:
        super().__init__(_PICTURES_KEPT)
        self._lock = threading.RLock()

    def get(self, key: Any, default: Any = None) -> Any:
        with self._lock:
            return super().get(key, default)

    def __setitem__(self, key: Any, value: Any) -> None:
        with self._lock:
            super().__setitem__(key, value)


class Workshop:
    """It loads a model only once a step needs one: most derivations take no torch."""

    def __init__(self, detector: "Detector | Path | None" = None, voxel_bytes: int = VOXEL_BYTES_KEPT) -> None:
        """`detector` is one, or its model file. It serves where a detection's own model is not at hand."""
        self._given = detector
        self._detectors: dict[Path | None, Detector] = {}
        # However large, two scans stay: the viewer shows as many.
        self._scans: LRUCache[str, Scan] = LRUCache(voxel_bytes, lambda scan: min(scan.hu.nbytes, voxel_bytes // 2))
        self._at_hand: dict[str, Scan] = {}
        self._looking_up = threading.Lock()
        self._reading = threading.Lock()
        self._loading = threading.Lock()
        self.pictures = _Pictures()

    def keep(self, scan: Scan, findings: Findings) -> None:
        """Spares reading the findings' scan again, while there is room."""
        with self._looking_up:
            self._scans[_scan_key(findings)] = scan

    @contextmanager
    def at_hand(self, scan: Scan, findings: Findings) -> Iterator[None]:
        """Spares reading it inside, and keeps nothing after."""
        self._at_hand[_scan_key(findings)] = scan
        try:
            yield
        finally:
            del self._at_hand[_scan_key(findings)]

    def _in_memory(self, findings: Findings) -> Scan | None:
        with self._looking_up:
            return self._at_hand.get(_scan_key(findings)) or self._scans.get(_scan_key(findings))

    def scan(self, facts: Facts) -> Scan:
        """The voxels that a case's detection is of. Raises `MovedError` if they are at none of its places."""
        if scan := self._in_memory(facts.findings):
            return scan
        with self._reading:
            found = (scan_at(place, facts.findings) for place in facts.places)
            scan = self._in_memory(facts.findings) or next(filter(None, found), None)
            if scan is None:
                place = facts.places[0] if facts.places else "a known place"
                raise MovedError(f"The scan of {facts.case.name} is no longer at {place}, or has changed.")
            scan = replace(scan, id=facts.case.name).marked_checked()
            self.keep(scan, facts.findings)
        return scan

    def scan_if_there(self, facts: Facts) -> Scan | None:
        """As `scan`, but None if it has moved."""
        with suppress(MovedError):
            return self.scan(facts)
        return None

    def detector(self, facts: Facts) -> "Detector":
        """The one that made a case's detection, if that is at hand; else the given or the bundled one."""
        from nodulenet.inference.detector import Detector

        given = self._given if isinstance(self._given, Detector) else None
        if given and given.model.sha256 == facts.findings.model_sha256:
            return given
        with suppress(NoduleNetError):
            own = self._loaded(Path(facts.detection.model_path)) if facts.detection.model_path else None
            if own and own.model.sha256 == facts.findings.model_sha256:
                return own
        return given or self._loaded(self._given if isinstance(self._given, Path) else None)

    def _loaded(self, path: Path | None) -> "Detector":
        from nodulenet.inference.detector import Detector

        with self._loading:
            if path not in self._detectors:
                self._detectors[path] = Detector.load(path)
            return self._detectors[path]

    def anatomy(self, facts: Facts) -> Anatomy | None:
        """None if it was not kept, and the scan has moved."""
        anatomy = facts.case.cache.anatomy(facts.key, facts.findings.grid)
        if anatomy is None and (scan := self.scan_if_there(facts)):
            anatomy = self.detector(facts).anatomy(scan)
            facts.case.cache.save_anatomy(facts.key, anatomy)
        return anatomy

    def sketch(self, facts: Facts) -> Sketch | None:
        """None if it was not kept, and the scan has moved."""
        sketch = facts.case.cache.sketch(facts.key)
        if sketch is None and (scan := self.scan_if_there(facts)) and (anatomy := self.anatomy(facts)):
            sketch = sketch_of(scan, anatomy.lung_cells(CELL_MM))
            facts.case.cache.save_sketch(facts.key, sketch)
        return sketch

    def alignment(self, earlier: Facts, later: Facts) -> Alignment:
        """Raises `RegistrationError` if it has to be made, and a scan has moved."""
        if alignment := later.case.cache.alignment(earlier.key, later.key):
            return alignment
        from nodulenet.followup.registration import register  # SimpleITK is slow to import.

        first = self.sketch(earlier)
        second = self.sketch(later)
        if first is None or second is None:
            raise RegistrationError("the images of one are no longer kept where they were")
        alignment = register(first, second)
        later.case.cache.save_alignment(earlier.key, later.key, alignment)
        return alignment

    def probes(self, facts: Facts, places: Sequence[Place]) -> list[Probe]:
        """One for each place of a case's scan."""
        cache = facts.case.cache
        known = cache.probes(facts.key, places) if places else []
        missing = [place for place, probe in zip(places, known) if probe is None]
        made = []
        if missing and (scan := self.scan_if_there(facts)):
            made = probe_scan(scan, missing, self.detector(facts))
            cache.add_probes(facts.key, missing, made)
        elif missing:
            sketch = cache.sketch(facts.key)
            made = [probe_sketch(sketch, place) for place in missing]
        fresh = iter(made)
        return [probe or next(fresh) for probe in known]
