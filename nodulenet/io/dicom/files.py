"""Finding DICOM files in a folder or a zip, and reading their headers."""

import io
import os
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import MutableSequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from nodulenet.core.errors import ScanError
from nodulenet.io.dicom.packing import ANY_RATIO_UP_TO_BYTES, MOST_RATIO, TOO_DENSE, check_deflated, most_bytes

if TYPE_CHECKING:  # Whoever reads no DICOM need not load the library, nor have it.
    from pydicom import Dataset
    from pydicom.tag import BaseTag

_GIB = 2**30
MAX_UNPACKED_BYTES = 16 * _GIB
MAX_ZIP_MEMBERS = 200_000
_ANY_ZIP_UP_TO_BYTES = 256 << 20
CT_CLASSES = tuple(f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("2", "2.1", "2.2"))  # classic, enhanced, converted
_ASCII_VRS = ("DS", "IS", "UI", "CS", "DA", "TM")
_BINARY_VRS = ("FD", "FL", "US", "SS", "UL", "SL", "SV", "UV")
_START_BYTES = 16 << 20
_PREAMBLE_BYTES = 128
_MARK = b"DICM"
_BARE_STARTS = (b"\x02\x00", b"\x08\x00")  # Old archives leave the preamble out, and begin with group 2 or 8.


@lru_cache(maxsize=2)
def _open_zip(path: Path, modified: int, process: int) -> zipfile.ZipFile:
    """Kept open, since parsing the directory again for each member would take quadratic time."""
    return zipfile.ZipFile(path)


def _archive(path: Path) -> zipfile.ZipFile:
    return _open_zip(path, path.stat().st_mtime_ns, os.getpid())


@dataclass(frozen=True)
class Location:
    """A file, or a member of a zip. Members are read in memory, so their names never become paths."""

    path: Path
    member: str | None = None

    def open(self, is_start_enough: bool = False) -> IO[bytes]:
        """A binary stream of its bytes, for the caller to close.

        Of a member that is packed too densely, such as a large empty SEG, only the start can be had.
        """
        if self.member is None:
            return open(self.path, "rb")
        try:
            archive = _archive(self.path)
            member = archive.getinfo(self.member)
            is_too_dense = member.file_size > most_bytes(member.compress_size)
            if is_too_dense and not is_start_enough:
                raise ScanError(f"'{self.member}' {TOO_DENSE}")
            with archive.open(member) as file:
                return io.BytesIO(file.read(_START_BYTES if is_too_dense else member.file_size))
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise ScanError(
                f"'{self.member}' cannot be unpacked ({error}). Unpack the zip, or make it again."
            ) from error

    @property
    def folder(self) -> Path:
        """The folder that it is in, for grouping and naming only: a member's does not exist."""
        if self.member:
            return (self.path / self.member.lstrip("/")).parent
        return self.path.parent

    def __str__(self) -> str:
        return self.member or self.path.name


def text_of(dataset: "Dataset", keyword: str) -> str:
    """A value as text, with backslashes between several; numbers as they were written, whatever VR the file claims."""
    tag, proper_vr = _entry(keyword)
    element = dataset.get_item(tag, keep_deferred=True)
    if element is None:
        return ""
    is_written = isinstance(element.value, bytes) and element.VR not in _BINARY_VRS
    if is_written and proper_vr in _ASCII_VRS:
        return element.value.decode("latin-1").strip(" \0")
    value = dataset[tag].value
    if value is None:
        return ""
    values = value if isinstance(value, MutableSequence) else [value]
    return "\\".join(map(str, values)).strip()


@lru_cache
def _entry(keyword: str) -> tuple["BaseTag", str]:
    from pydicom.datadict import dictionary_VR
    from pydicom.tag import Tag

    return Tag(keyword), dictionary_VR(keyword)


@dataclass(frozen=True, eq=False)
class DicomFile:
    """Where a file is, and its header: the data set without its pixels."""

    location: Location
    header: "Dataset"

    def text(self, keyword: str) -> str:
        """An element of the header, as `text_of` gives it; empty if it is missing."""
        return text_of(self.header, keyword)

    @property
    def frame_count(self) -> int:
        """How many images it holds; 1 unless it clearly says more."""
        text = self.text("NumberOfFrames")
        return max(int(text), 1) if text.isdecimal() else 1

    @property
    def has_ct_class(self) -> bool:
        """Whether its SOP class is one of those for CT images."""
        return self.text("SOPClassUID") in CT_CLASSES


class Headers(NamedTuple):
    """The DICOM files that could be read, and what is wrong with each of those that could not."""

    files: list[DicomFile]
    damaged: dict[Location, str]


def group_by(files: list[DicomFile], *keywords: str) -> dict[tuple[str, ...], list[DicomFile]]:
    """The files by their texts for `keywords`, in the order of those texts."""
    groups = defaultdict(list)
    for file in files:
        groups[tuple(file.text(keyword) for keyword in keywords)].append(file)
    return dict(sorted(groups.items()))


def ignore_dicom_warnings() -> None:
    """Hospitals' files break the standard in small ways, and the libraries warn of each, quoting names.

    The filter is left in place: putting the old ones back, as `catch_warnings` does, is not safe among threads.
    """
    warnings.filterwarnings("ignore", category=UserWarning, module=r"(pydicom|highdicom)\b")


def is_zip(path: Path) -> bool:
    """Whether it is a file that is named as a zip."""
    return path.suffix.lower() == ".zip" and path.is_file()


def walk(folder: Path) -> list[Path]:
    """The files below a folder, less hidden ones. Links are followed, each folder once.

    Broken links and unreadable folders are listed too, so that reading them fails where it is seen.
    """
    found: list[Path] = []
    unreadable: list[Path] = []
    seen = set()

    def note_unreadable(error: OSError) -> None:
        unreadable.append(Path(error.filename, "*"))

    for parent, folders, names in os.walk(folder, onerror=note_unreadable, followlinks=True):
        if os.path.realpath(parent) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    files_or_broken_links = [path for path in found if os.path.isfile(path) or not os.path.exists(path)]
    return files_or_broken_links + unreadable


def zip_members(path: Path) -> list[Location]:
    """The files in a zip, unless it is damaged or would unpack to too much."""
    try:
        members = [member for member in _archive(path).infolist() if not member.is_dir()]
    except zipfile.BadZipFile as error:
        raise ScanError(f"it is a truncated or damaged zip ({error}). Copy it again.") from error
    size = sum(member.file_size for member in members)
    if size > MAX_UNPACKED_BYTES or len(members) > MAX_ZIP_MEMBERS:
        raise ScanError(
            f"it unpacks to {size / _GIB:.1f} GiB in {len(members):,} files, and the limits are "
            f"{MAX_UNPACKED_BYTES // _GIB} GiB and {MAX_ZIP_MEMBERS:,} files. Unpack it and give the folder."
        )
    small = sum(member.file_size for member in members if member.file_size <= ANY_RATIO_UP_TO_BYTES)
    if small > max(_ANY_ZIP_UP_TO_BYTES, MOST_RATIO * path.stat().st_size):
        raise ScanError(f"it {TOO_DENSE}")
    return [Location(path, member.filename) for member in members if not member.filename.startswith("__MACOSX")]


def _check_whole(dataset: "Dataset") -> None:
    """A slice that ends before it names its series may be one of any."""
    kind = text_of(dataset, "SOPClassUID") or text_of(dataset.file_meta, "MediaStorageSOPClassUID")
    may_be_ct = any(name.startswith(kind) for name in CT_CLASSES)  # The UID itself may be cut short.
    if may_be_ct and not dataset.has_pixels and not text_of(dataset, "SeriesInstanceUID"):
        raise ValueError("it ends before its pixels")


def parse(location: Location, with_pixels: bool) -> "Dataset | None":
    """The data set, which says if it `has_pixels`; or None if the file is not DICOM."""
    from pydicom import dcmread, uid

    ignore_dicom_warnings()
    with location.open(is_start_enough=not with_pixels) as file:
        start = file.read(_PREAMBLE_BYTES + len(_MARK))
        marked = start[_PREAMBLE_BYTES:] == _MARK
        if not marked and not start.startswith(_BARE_STARTS):
            return None
        file.seek(0)
        try:
            check_deflated(file)
            dataset = dcmread(file, stop_before_pixels=not with_pixels, force=True)
            is_deflated = dataset.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
            dataset.header_bytes = file.tell()
            dataset.has_pixels = "PixelData" in dataset or bool(file.read(1)) or (is_deflated and "Rows" in dataset)
            _check_whole(dataset)
        except MemoryError:
            raise
        except ScanError as error:
            raise ScanError(f"'{location}' {TOO_DENSE}") from error
        except Exception as error:  # pydicom raises whatever the broken bytes lead to.
            if not marked:
                return None
            raise ScanError(f"'{location}' is truncated or damaged ({error}). Copy it again, or remove it.") from error
    dataset.buffer = None  # A zip member's bytes need not outlive its header.
    is_directory = dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage
    is_dicom = marked or "Modality" in dataset or "SOPClassUID" in dataset
    return dataset if is_dicom and not is_directory else None


def read_headers(locations: list[Location]) -> Headers:
    """The DICOM files among `locations`, and what is wrong with those that are damaged."""
    files = []
    damaged = {}
    for location in locations:
        try:
            header = parse(location, with_pixels=False)
        except ScanError as error:
            damaged[location] = str(error)
        except OSError as error:
            damaged[location] = f"'{location}' cannot be read ({error.strerror}). Check its link and permissions."
        else:
            if header is not None:
                files.append(DicomFile(location, header))
    return Headers(files, damaged)
