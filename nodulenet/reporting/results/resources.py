"""The costly steps that a derivation may need: reading a scan, registering two, and looking at a place."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from nodulenet.core.anatomy import Anatomy
from nodulenet.core.errors import ModelError, ScanError
from nodulenet.core.findings import Findings
from nodulenet.core.records import digest_of
from nodulenet.core.scan import Scan
from nodulenet.followup.alignment import Alignment, RegistrationError
from nodulenet.followup.probes import Place, Probe, Visibility, probe_scan, probe_thumbnail
from nodulenet.followup.thumbnail import CELL_MM, Thumbnail, thumbnail_of
from nodulenet.io.cases import find_cases
from nodulenet.io.scans import read_case
from nodulenet.reporting.results.case import Facts
from nodulenet.reporting.results.model_store import ModelStore

if TYPE_CHECKING:
    from nodulenet.inference.detector import Detector

VOXEL_BYTES_KEPT = 600_000_000
_PICTURES_KEPT = 200
_MOST_SCANS_TRIED = 20  # at one path


class MovedError(ScanError):
    """A result whose scan is not where it was."""


class MissingModelError(ModelError):
    """A result whose model is neither in the results folder nor given."""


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


class CaseResources:
    """It loads a model only once a step needs one: most derivations take no torch."""

    def __init__(self, detector: "Detector | Path | None" = None, voxel_bytes: int = VOXEL_BYTES_KEPT) -> None:
        """`detector` is one, or its model file. It is used only for the detections that it has made."""
        self._given = detector
        self._detectors: dict[tuple[str, int | None], Detector] = {}
        # However large, two scans stay: the viewer shows as many.
        self._scans: LRUCache[str, Scan] = LRUCache(voxel_bytes, lambda scan: min(scan.hu.nbytes, voxel_bytes // 2))
        self._pinned: dict[str, Scan] = {}
        self._looking_up = threading.Lock()
        self._reading = threading.Lock()
        self._loading = threading.Lock()
        self.pictures = _Pictures()

    def keep(self, scan: Scan, findings: Findings) -> None:
        """Spares reading the findings' scan again, while there is room."""
        with self._looking_up:
            self._scans[_scan_key(findings)] = scan

    @contextmanager
    def pinned(self, scan: Scan, findings: Findings) -> Iterator[None]:
        """Spares reading it inside, and keeps nothing after."""
        self._pinned[_scan_key(findings)] = scan
        try:
            yield
        finally:
            del self._pinned[_scan_key(findings)]

    def _in_memory(self, findings: Findings) -> Scan | None:
        with self._looking_up:
            return self._pinned.get(_scan_key(findings)) or self._scans.get(_scan_key(findings))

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
        """The one that made a case's detection. Raises `MissingModelError` if that is not available."""
        from nodulenet.inference.detector import Detector
        from nodulenet.inference.ensemble import Ensemble

        sha256 = facts.findings.model_sha256
        views = facts.detection.settings.views if facts.detection.settings else None
        given = self._given
        if isinstance(given, Detector) and given.model.sha256 == sha256 and views in (None, given.views):
            return given
        with self._loading:
            if (sha256, views) not in self._detectors:
                given_path = given if isinstance(given, Path) else None
                files = ModelStore(facts.case.root).files(sha256, facts.detection.model_path, given_path)
                if not files:
                    raise MissingModelError(
                        f"The model that made the result of {facts.case.name} is not available, and another would "
                        "measure differently. Give that model, or run the scan again."
                    )
                members = [Detector.load(path, views=views) for path in files]
                self._detectors[sha256, views] = members[0] if len(members) == 1 else Ensemble(members)
            return self._detectors[sha256, views]

    def anatomy(self, facts: Facts) -> Anatomy | None:
        """None if it was not kept, and the scan or the model is gone."""
        anatomy = facts.case.cache.anatomy(facts.key, facts.findings.grid)
        if anatomy is None and (scan := self.scan_if_there(facts)):
            with suppress(MissingModelError):
                anatomy = self.detector(facts).anatomy(scan)
                facts.case.cache.save_anatomy(facts.key, anatomy)
        return anatomy

    def thumbnail(self, facts: Facts) -> Thumbnail | None:
        """None if it was not kept, and the scan has moved."""
        thumbnail = facts.case.cache.thumbnail(facts.key)
        if thumbnail is None and (scan := self.scan_if_there(facts)):
            anatomy = self.anatomy(facts)
            if anatomy is None:  # The lungs only guide the registration, so any model's outline will do.
                from nodulenet.inference.detector import Detector

                anatomy = Detector.load().anatomy(scan)
            thumbnail = thumbnail_of(scan, anatomy.lung_cells(CELL_MM))
            facts.case.cache.save_thumbnail(facts.key, thumbnail)
        return thumbnail

    def alignment(self, earlier: Facts, later: Facts) -> Alignment:
        """Raises `RegistrationError` if it has to be made, and a scan has moved."""
        if alignment := later.case.cache.alignment(earlier.key, later.key):
            return alignment
        from nodulenet.followup.registration import register  # SimpleITK is slow to import.

        first = self.thumbnail(earlier)
        second = self.thumbnail(later)
        if first is None or second is None:
            raise RegistrationError("the images of one are no longer kept where they were")
        alignment = register(first, second)
        later.case.cache.save_alignment(earlier.key, later.key, alignment)
        return alignment

    def probes(self, facts: Facts, places: Sequence[Place]) -> list[Probe]:
        """One for each place of a case's scan."""
        cache = facts.case.cache
        known = cache.probes(facts.key, places, facts.findings.model_sha256) if places else []
        missing = [place for place, probe in zip(places, known) if probe is None]
        fresh = iter(self._new_probes(facts, missing) if missing else ())
        return [probe or next(fresh) for probe in known]

    def _new_probes(self, facts: Facts, places: Sequence[Place]) -> list[Probe]:
        cache = facts.case.cache
        if scan := self.scan_if_there(facts):
            with suppress(MissingModelError):
                made = probe_scan(scan, places, self.detector(facts))
                cache.add_probes(facts.key, places, made, facts.findings.model_sha256)
                return made
        thumbnail = cache.thumbnail(facts.key)
        return [
            old or (Probe(Visibility.NO_MODEL) if scan else probe_thumbnail(thumbnail, place))
            for place, old in zip(places, cache.probes(facts.key, places, None))
        ]
