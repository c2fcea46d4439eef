"""From the paths that a user gives to the cases that they hold."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from nodulenet.errors import ScanError, listing
from nodulenet.io.dicom.files import DicomFile, Location, is_zip, read_headers, tolerant, walk, zip_members
from nodulenet.io.dicom.series import group_by
from nodulenet.io.volumes import SUFFIXES, data_file, volume_suffix

_UNREAD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".7z", ".rar", ".hdr", ".mnc", ".mgz")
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
    study: str = ""  # its UID, and the series' if one was chosen
    patient: str = ""
    warnings: tuple[str, ...] = ()
    # Headers are kept only for a path with one study; for an archive of many they would not fit in memory.
    headers: tuple[DicomFile, ...] = field(default=(), repr=False, compare=False)

    def files(self) -> list[Path]:
        if self.locations:
            return sorted({location.path for location in self.locations})
        return [path for path in (self.path, data_file(self.path)) if path is not None and path.exists()]

    def identity(self) -> tuple[str, str, str]:
        """Where it is, whose it is and which study, without spelling out a patient's id."""
        return str(self.path.resolve()), _short_digest(self.patient), self.study

    def stamp(self) -> str | None:
        """Changes when a file of the case is added, removed or written to. None if a file is out of reach."""
        try:
            states = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in self.files()]
        except OSError:
            return None
        return hashlib.sha256(ascii((self.study, self.problem, self.damaged, states)).encode()).hexdigest()


def _short_digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]


def case_id(path: Path) -> str:
    name = Path(os.path.abspath(path)).name
    suffix = None if path.is_dir() else volume_suffix(path) or (".zip" if is_zip(path) else None)
    return name[: -len(suffix)] if suffix else name


def _studies(
    locations: list[Location], series: str | None
) -> tuple[dict[tuple[str, ...], list[DicomFile]], dict[Location, str], set[Location]]:
    """The files of each study and patient, the damaged files, and those that are not DICOM."""
    studies: dict[tuple[str, ...], list[DicomFile]] = {}
    damaged: dict[Location, str] = {}
    strays = set(locations)
    for first in range(0, len(locations), 2000):
        files, problems = read_headers(locations[first : first + 2000])
        damaged |= problems
        strays -= {*problems, *(file.location for file in files)}
        files = [file for file in files if series in (None, file.text("SeriesInstanceUID"))]
        for key, members in group_by(files, "StudyInstanceUID", "PatientID").items():
            studies.setdefault(key, []).extend(members)
        for members in studies.values() if len(studies) > 1 else ():
            members[:] = [file.summary() if file.header else file for file in members]
    return dict(sorted(studies.items())), damaged, strays


def _pattern(location: Location) -> tuple[Path, str]:
    return location.folder, re.sub(r"\d+", "0", str(location))


def _lost_slices(files: list[DicomFile], strays: dict[tuple[Path, str], list[str]]) -> tuple[str, ...]:
    """An interrupted copy leaves empty files, and at the end of a series no gap would show them."""
    names = sorted(name for pattern in {_pattern(file.location) for file in files} for name in strays.get(pattern, ()))
    warning = f"Files named like its slices are empty or not DICOM, so slices may be missing: {listing(names)}."
    return (warning,) if names else ()


def _dicom_cases(path: Path, locations: list[Location], series: str | None, alone: bool = True) -> list[Case]:
    """`alone` is false if the folder holds other scans too, so that a study cannot take its name."""
    with tolerant():
        studies, damaged, others = _studies(locations, series)
    strays = defaultdict(list)
    for location in others:
        strays[_pattern(location)].append(str(location))
    folders = {key: {file.location.folder for file in files} for key, files in studies.items()}
    studies_below = Counter(up for own in folders.values() for up in {up for f in own for up in (f, *f.parents)})
    cases = []
    for (study, patient), files in studies.items():
        name, home, own = case_id(path), path, folders[study, patient]
        common = Path(os.path.commonpath(list(own)))
        exclusive = [up for up in (common, *common.parents) if path in up.parents and studies_below[up] == 1]
        if exclusive and (len(studies) > 1 or not alone):
            name, home = exclusive[-1].name, exclusive[-1] if path.is_dir() else path
        elif len(studies) > 1:
            name = f"{name}_{_short_digest(study + patient)}"
        case = Case(
            name,
            home,
            tuple(file.location for file in files),
            damaged=tuple(problem for location, problem in damaged.items() if location.folder in own),
            study=f"{study} {series or ''}".strip(),
            patient=patient,
            warnings=_lost_slices(files, strays),
            headers=tuple(files) if len(studies) == 1 else (),
        )
        cases.append(case)
    claimed = set().union(*folders.values())
    orphans = {location.folder: problem for location, problem in damaged.items() if location.folder not in claimed}
    return cases + [Case(case_id(folder), folder, problem=problem) for folder, problem in orphans.items()]


def is_scan_file(path: Path) -> bool:
    """By its name. A format that is not read counts too, so that it fails and does not vanish."""
    return bool(volume_suffix(path)) or path.name.lower().endswith((".zip", *_UNREAD_SUFFIXES))


def _is_result(path: Path) -> bool:
    """An earlier run's mask is no scan, though its folder may lie among the inputs."""
    return path.name in RESULT_FILES and (path.parent / RESULT_MARKER).exists()


def _cases_in_folder(folder: Path, series: str | None) -> list[Case]:
    paths = [path for path in walk(folder) if not _is_result(path)]
    cases = [case for path in paths if is_scan_file(path) for case in _cases_in_file(path, series)]
    rest = [Location(path) for path in paths if not is_scan_file(path)]
    return _dicom_cases(folder, rest, series, alone=not cases) + cases


def _cases_in_zip(path: Path, series: str | None) -> list[Case]:
    try:
        members = zip_members(path)
    except (ScanError, OSError) as error:
        return [Case(case_id(path), path, problem=str(error))]
    packed = [str(member) for member in members if is_scan_file(Path(str(member)))]
    problem = f"only DICOM is read from a zip, and it holds {listing(packed)}. Unpack it."
    cases = _dicom_cases(path, members, series)
    return cases + ([Case(case_id(path) + "_rest" * bool(cases), path, problem=problem)] if packed else [])


def _cases_in_file(path: Path, series: str | None) -> list[Case]:
    if volume_suffix(path):
        return [Case(case_id(path), path)]
    if is_zip(path):
        return _cases_in_zip(path, series)
    if path.name.lower().endswith(_UNREAD_SUFFIXES):
        return [Case(case_id(path), path, problem="this format is not read. Unpack it, or convert it to NIfTI.")]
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
