"""From the paths that a user gives to the cases that they hold."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from nodulenet.errors import ScanError
from nodulenet.io.dicom.files import DicomFile, Location, is_zip, read_headers, tolerant, walk, zip_members
from nodulenet.io.dicom.series import group_by
from nodulenet.io.volumes import SUFFIXES, data_file, volume_suffix

RESULT_MARKER = ".nodulenet.json"
RESULT_FILES = ("nodules.json", "mask.nii.gz", "report.html", "nodules.mrk.json", "seg.dcm", "sr.dcm")


@dataclass(frozen=True)
class Case:
    """One scan to read: a volume file, or one study's DICOM files. With `problem` set, reading it fails."""

    id: str
    path: Path
    locations: tuple[Location, ...] = field(default=(), repr=False)
    damaged: tuple[str, ...] = ()
    problem: str | None = None
    study: str = ""
    # Headers are kept only for a path with one study; for an archive of many they would not fit in memory.
    headers: tuple[DicomFile, ...] = field(default=(), repr=False, compare=False)

    def files(self) -> list[Path]:
        if self.locations:
            return sorted({location.path for location in self.locations})
        return [path for path in (self.path, data_file(self.path)) if path is not None and path.exists()]

    def study_digest(self) -> str:
        """Tells the studies of one folder apart, without spelling out a patient's id."""
        return _short_digest(self.study)

    def stamp(self) -> str:
        """Changes when a file of the case is added, removed or written to."""
        states = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in self.files()]
        return hashlib.sha256(ascii((self.study, states)).encode()).hexdigest()


def _short_digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]


def case_id(path: Path) -> str:
    name = Path(os.path.abspath(path)).name
    suffix = None if path.is_dir() else volume_suffix(path) or (".zip" if is_zip(path) else None)
    return name[: -len(suffix)] if suffix else name


def _studies(locations: list[Location], series: str | None) -> tuple[dict[str, list[DicomFile]], dict[Location, str]]:
    """The files of each study. Once there are several, headers shrink to what tells cases apart."""
    studies: dict[str, list[DicomFile]] = {}
    damaged: dict[Location, str] = {}
    for first in range(0, len(locations), 2000):
        files, problems = read_headers(locations[first : first + 2000])
        damaged |= problems
        files = [file for file in files if series in (None, file.text("SeriesInstanceUID"))]
        for key, members in group_by(files, "StudyInstanceUID", "PatientID").items():
            studies.setdefault("\n".join(key), []).extend(members)
        if len(studies) > 1:
            for members in studies.values():
                members[:] = [file.summary() for file in members]
    return dict(sorted(studies.items())), damaged


def _own_folder(root: Path, own: set[Path], others: set[Path]) -> Path | None:
    """The highest folder below `root` that holds all of one study and nothing of another."""
    common = Path(os.path.commonpath(list(own)))
    chain = [folder for folder in (*reversed(common.parents), common) if root in folder.parents]
    return next((folder for folder in chain if not any(other.is_relative_to(folder) for other in others)), None)


def _dicom_cases(path: Path, locations: list[Location], series: str | None, alone: bool = True) -> list[Case]:
    """`alone` is false if the folder holds other scans too, so that a study cannot take its name."""
    with tolerant():
        studies, damaged = _studies(locations, series)
    folders = {key: {file.location.folder for file in files} for key, files in studies.items()}
    cases = []
    for key, files in studies.items():
        name, home = case_id(path), path
        if len(studies) > 1 or not alone:
            others = set().union(*(found for other, found in folders.items() if other != key))
            own = _own_folder(path, folders[key], others)
            home = own if own and own.is_dir() else path
            if own or len(studies) > 1:
                name = own.name if own else f"{name}_{_short_digest(key)}"
        headers = tuple(files) if len(studies) == 1 else ()
        near = tuple(problem for location, problem in damaged.items() if location.folder in folders[key])
        cases.append(Case(name, home, tuple(file.location for file in files), near, None, key, headers))
    claimed = set().union(*folders.values())
    orphans = {location.folder: problem for location, problem in damaged.items() if location.folder not in claimed}
    return cases + [Case(case_id(folder), folder, problem=problem) for folder, problem in orphans.items()]


def _is_result(path: Path) -> bool:
    """An earlier run's mask is no scan, though its folder may lie among the inputs."""
    return path.name in RESULT_FILES and (path.parent / RESULT_MARKER).exists()


def _cases_in_folder(folder: Path, series: str | None) -> list[Case]:
    paths = [path for path in walk(folder) if not _is_result(path)]
    cases = [case for path in paths if volume_suffix(path) or is_zip(path) for case in _cases_in_file(path, series)]
    rest = [Location(path) for path in paths if not volume_suffix(path) and not is_zip(path)]
    return _dicom_cases(folder, rest, series, alone=not cases) + cases


def _cases_in_file(path: Path, series: str | None) -> list[Case]:
    if volume_suffix(path):
        return [Case(case_id(path), path)]
    if is_zip(path):
        try:
            return _dicom_cases(path, zip_members(path), series)
        except ScanError as error:
            return [Case(case_id(path), path, problem=str(error))]
    if path.name.upper() == "DICOMDIR":
        return _cases_in_folder(path.parent, series)
    given, damaged = read_headers([Location(path)])
    if not given:
        return [Case(case_id(path), path, problem=problem) for problem in damaged.values()]
    siblings = [Location(other) for other in sorted(path.parent.iterdir()) if other.is_file()]
    return _dicom_cases(path.parent, siblings, series or given[0].text("SeriesInstanceUID"))


def find_cases(path: Path, series: str | None = None) -> list[Case]:
    """Every scan at a path; always at least one case, if only to carry the reason why there is none."""
    try:
        if not path.exists():
            raise ScanError("there is no such file or folder. Check the path.")
        cases = _cases_in_folder(path, series) if path.is_dir() else _cases_in_file(path, series)
        if not cases and series:
            raise ScanError(f"it holds no DICOM series {series}. Leave --series out to see which is chosen.")
        if not cases:
            raise ScanError(f"it is not a scan, and holds none. Give DICOM, a zip of it, or {', '.join(SUFFIXES)}.")
    except (ScanError, OSError) as error:
        return [Case(case_id(path), path, problem=str(error))]
    return cases
