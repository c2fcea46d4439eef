"""From the paths that a user gives to the cases that they hold."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from nodulenet.core.errors import ScanError, listing, quoted
from nodulenet.core.output_kinds import RESULT_FILES, is_result
from nodulenet.core.records import digest_of, digest_of_bytes
from nodulenet.io.dicom.files import DicomFile, Location, is_zip, read_headers, walk, zip_members
from nodulenet.io.dicom.studies import DicomStudy, find_studies, short_digest
from nodulenet.io.itk_files import data_file
from nodulenet.io.volumes import SUFFIXES, volume_suffix

_UNREAD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".7z", ".rar", ".hdr", ".mnc", ".mgz")
_SAMPLES = 16
_SAMPLE_BYTES = 4096
_LUNA16_LUNGS = "seg-lungs-LUNA16"
_LABEL_FOLDERS = {_LUNA16_LUNGS, "masks", "lungs", "labels", "labelsTr", "labelsTs"}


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
    # Already read, where that fits in memory.
    headers: tuple[DicomFile, ...] = field(default=(), repr=False, compare=False)

    def files(self) -> list[Path]:
        """All that it is read from."""
        if self.locations:
            return sorted({location.path for location in self.locations})
        return [path for path in (self.path, data_file(self.path)) if path is not None and path.exists()]

    def identity(self) -> tuple[str, str, str]:
        """Where it is, whose it is and which study, without spelling out a patient's id."""
        return os.path.realpath(self.path), short_digest(self.patient), self.study

    def stamp(self) -> str | None:
        """Changes when a file of the case is added, removed or written to, but not when it is renamed.

        None if a file is out of reach.
        """
        try:
            states = sorted((state.st_size, state.st_mtime_ns) for state in map(os.stat, self.files()))
        except OSError:
            return None
        members = [location.member for location in self.locations]
        return digest_of(self.problem, self.damaged, self.warnings, states, members)

    def fingerprint(self) -> str | None:
        """Of its files' sizes and of samples of their bytes, so a copy has the same. None if it cannot be read."""
        files = self.files()
        if self.problem or not files:
            return None
        try:
            sizes = [path.stat().st_size for path in files]
            samples = [_sampled_digest(path) for path in dict.fromkeys([files[0], files[len(files) // 2], files[-1]])]
        except OSError:
            return None
        return digest_of(sizes, samples, [location.member for location in self.locations])


def _sampled_digest(path: Path) -> str:
    last_start = max(path.stat().st_size - _SAMPLE_BYTES, 0)
    samples = []
    with open(path, "rb") as file:
        for index in range(_SAMPLES + 1):
            file.seek(last_start * index // _SAMPLES)
            samples.append(file.read(_SAMPLE_BYTES))
    return digest_of_bytes(b"".join(samples))


def case_id(path: Path) -> str:
    """A file's or a folder's name, without a scan's suffix."""
    name = Path(os.path.abspath(path)).name
    if path.is_dir():
        return name
    suffix = ".zip" if is_zip(path) else volume_suffix(path)
    return name[: -len(suffix)] if suffix else name


def _pattern(location: Location) -> tuple[Path, str]:
    return location.folder, re.sub(r"\d+", "0", str(location))


def _lost_slices(study: DicomStudy, strays: dict[tuple[Path, str], list[str]]) -> tuple[str, ...]:
    """An interrupted copy leaves empty files, and at the end of a series no gap would show them."""
    names = sorted(name for pattern in set(map(_pattern, study.locations)) for name in strays.get(pattern, ()))
    warning = f"Files named like its slices are empty or not DICOM, so slices may be missing: {quoted(listing(names))}."
    return (warning,) if names else ()


def _with_parents(folders: set[Path]) -> set[Path]:
    return {above for folder in folders for above in (folder, *folder.parents)}


def _own_folder(study: DicomStudy, path: Path, studies_below: Counter[Path]) -> Path | None:
    """The highest folder below `path` that holds all of this study, and no other."""
    common = Path(os.path.commonpath(list(study.folders)))
    own = [folder for folder in (common, *common.parents) if path in folder.parents and studies_below[folder] == 1]
    return own[-1] if own else None


def _dicom_cases(path: Path, locations: list[Location], series: str | None, alone: bool = True) -> list[Case]:
    """`alone` is false if the folder holds other scans too, so that a study cannot take its name."""
    found = find_studies(locations, series)
    strays = defaultdict(list)
    for location in found.not_dicom:
        strays[_pattern(location)].append(str(location))
    studies_below = Counter(folder for study in found.studies for folder in _with_parents(study.folders))
    is_only = len(found.studies) == 1
    cases = []
    for study in found.studies:
        name = case_id(path)
        home = path
        folders = study.folders
        if (own := _own_folder(study, path, studies_below)) and not (is_only and alone):
            name = own.name
            home = own if path.is_dir() else path
        elif not is_only:
            name = f"{name}_{short_digest(study.uid + study.patient)}"
        case = Case(
            name,
            home,
            tuple(study.locations),
            damaged=tuple(problem for location, problem in found.damaged.items() if location.folder in folders),
            study=f"{study.uid} {series or ''}".strip(),
            patient=study.patient,
            warnings=study.warnings + _lost_slices(study, strays),
            headers=tuple(found.headers[location] for location in study.locations) if found.headers else (),
        )
        cases.append(case)
    claimed = set().union(*(study.folders for study in found.studies))
    orphans = {where.folder: problem for where, problem in found.damaged.items() if where.folder not in claimed}
    return cases + [Case(case_id(folder), folder, problem=problem) for folder, problem in orphans.items()]


def is_scan_file(path: Path) -> bool:
    """By its name. A format that is not read counts too, so that it fails and does not vanish."""
    return bool(volume_suffix(path)) or path.name.lower().endswith((".zip", *_UNREAD_SUFFIXES))


def _is_result_file(path: Path) -> bool:
    """An earlier run's mask is no scan, though its folder may lie among the inputs."""
    return path.name in RESULT_FILES and is_result(path.parent)


def _without_labels(paths: list[Path], root: Path) -> list[Path]:
    """A data set keeps masks under its scans' own names, in folders that are named for that."""
    is_label = {path: not _LABEL_FOLDERS.isdisjoint(path.relative_to(root).parts[:-1]) for path in paths}
    scans = {case_id(path).removesuffix("_0000") for path in paths if volume_suffix(path) and not is_label[path]}
    return [
        path
        for path in paths
        if not (is_label[path] and scans and (case_id(path) in scans or _LUNA16_LUNGS in path.parts))
    ]


def _cases_in_folder(folder: Path, series: str | None) -> list[Case]:
    files = [path for path in walk(folder) if not path.name.lower().endswith(".seg.nrrd")]  # 3D Slicer's labels
    paths = _without_labels([path for path in files if not _is_result_file(path)], folder)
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
    if packed:
        name = f"{case_id(path)}_rest" if cases else case_id(path)
        cases.append(Case(name, path, problem=problem))
    return cases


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
    cases = _dicom_cases(path.parent, siblings, series or given[0].text("SeriesInstanceUID") or None)
    if series or given[0].frame_count > 1 or sum(len(case.locations) for case in cases) > 1:
        return cases
    # Its series is this one slice; unless every file's is, as after some anonymisers.
    uids = [file.text("SeriesInstanceUID") for file in read_headers(siblings)[0]]
    return _dicom_cases(path.parent, siblings, None) if len(set(uids)) == len(uids) else cases


def find_cases(path: Path, series: str | None = None) -> list[Case]:
    """Every scan at a path; always at least one case, if only to carry the reason why there is none."""
    try:
        if not path.exists():
            raise ScanError("there is no such file or folder. Check the path.")
        cases = _cases_in_folder(path, series) if path.is_dir() else _cases_in_file(path, series)
        if not cases and series:
            raise ScanError(f"it holds no DICOM series {series}. Leave out the series to use the default one.")
        if not cases:
            raise ScanError(f"it is not a scan, and holds none. Give DICOM, a zip of it, or {', '.join(SUFFIXES)}.")
    except (ScanError, OSError) as error:
        return [Case(case_id(path), path, problem=str(error))]
    return cases
