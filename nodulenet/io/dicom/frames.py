"""Single slices, from classic and enhanced multi-frame files alike: where each lies, and how it was made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.io.dicom.files import DicomFile, text_of

if TYPE_CHECKING:
    from pydicom import Dataset

# What differs between the phases or reconstructions of one series, each with its functional group.
_ACQUISITION_GROUPS = {
    "AcquisitionNumber": "FrameContentSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "TemporalPositionIdentifier": "FrameContentSequence",
    "StackID": "FrameContentSequence",
    "ConvolutionKernel": "CTReconstructionSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "NominalPercentageOfCardiacPhase": "CardiacSynchronizationSequence",
}
_PIXEL_MM_DECIMALS = 2
_ORIENTATION_TOLERANCE = 0.02  # in the dot products of its two vectors
_SECONDS_IN_A_MINUTE = 60
_SECONDS_IN_AN_HOUR = 3600


class PixelGrid(NamedTuple):
    """A slice's size in pixels and their spacing, rounded so that like slices are equal."""

    rows: int
    columns: int
    row_step_mm: float
    column_step_mm: float


class Acquisition(NamedTuple):
    """What the slices of one phase or reconstruction have in common."""

    made_by: tuple[str, ...]
    unit: str
    pixel_grid: PixelGrid


class Order(NamedTuple):
    """What sorts slices at one place, of which the first stays."""

    number: int
    seconds: float
    uid: str

    def ties_with(self, other: "Order") -> bool:
        """Whether only their UIDs, which mean nothing, put one before the other."""
        return self.number == other.number and self.seconds == other.seconds


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice: all that is known of it without its pixels."""

    file: DicomFile
    index: int  # among its file's frames
    position: np.ndarray  # `[3]`: LPS mm of its first pixel's centre
    steps: np.ndarray  # `[2, 3]`: LPS mm to the next row, and to the next column
    shape: tuple[int, int]  # rows, columns
    slope: float
    intercept: float
    has_rescale: bool
    unit: str  # RescaleType
    made_by: tuple[str, ...]  # the texts of `_ACQUISITION_GROUPS`, and ImageType
    seconds: float  # when in the day it was acquired; 0 if that is not known
    number: int | None  # as a viewer shows it

    @cached_property
    def normal(self) -> np.ndarray:
        """The unit vector across its plane, `[3]` in LPS."""
        normal = np.cross(self.steps[1], self.steps[0])
        return normal / (np.linalg.norm(normal) or 1)

    @cached_property
    def width_mm(self) -> float:
        """The length of a row."""
        return float(np.linalg.norm(self.steps[1])) * self.shape[1]

    @cached_property
    def pixel_grid(self) -> PixelGrid:
        """Its size in pixels, and their spacing."""
        rows, columns = self.shape
        row_step_mm, column_step_mm = np.linalg.norm(self.steps, axis=1).round(_PIXEL_MM_DECIMALS).tolist()
        return PixelGrid(rows, columns, row_step_mm, column_step_mm)

    @property
    def acquisition(self) -> Acquisition:
        """How it was made."""
        return Acquisition(self.made_by, self.unit, self.pixel_grid)

    @property
    def order(self) -> Order:
        """Its turn among slices at the same place."""
        return Order(self.number or 0, self.seconds, self.file.text("SOPInstanceUID"))


def heights_of(frames: Sequence[Frame]) -> np.ndarray:
    """Where parallel slices lie, `[frames]` in mm, along an axis that does not depend on which way the first faces."""
    normal = frames[0].normal
    main_axis = np.abs(normal).argmax()
    upward = normal * np.sign(normal[main_axis])
    return np.array([frame.position for frame in frames]) @ upward


def _numbers(text: str, count: int, name: str) -> np.ndarray:
    """A comma is a decimal mark, unless that leaves too few numbers."""
    for words in (text.replace(",", ".").split("\\"), re.split(r"[\\,\s]+", text)):
        try:
            numbers = np.array([float(word) for word in words])
        except ValueError:
            continue
        if len(numbers) == count and np.isfinite(numbers).all():
            return numbers
    raise ValueError(f"it has no valid {name}")


def _seconds(text: str) -> float:
    time = re.fullmatch(r"(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)", text)
    if not time:
        return 0.0
    hours, minutes, seconds = time.groups()
    return _SECONDS_IN_AN_HOUR * int(hours) + _SECONDS_IN_A_MINUTE * int(minutes) + float(seconds)


def _groups(header: "Dataset", index: int) -> list["Dataset"]:
    """The frame's own functional groups, then the shared ones."""
    own = header.get("PerFrameFunctionalGroupsSequence") or ()
    shared = header.get("SharedFunctionalGroupsSequence") or ()
    return [*own[index : index + 1], *shared[:1]]


def _frame(file: DicomFile, index: int, count: int) -> Frame:
    header = file.header
    groups = _groups(file.header, index)

    def text(group: str, keyword: str) -> str:
        for macros in groups:
            for item in macros.get(group) or ():
                if found := text_of(item, keyword):
                    return found
        return text_of(header, keyword)

    def numbers(group: str, keyword: str, length: int, default: str = "") -> np.ndarray:
        return _numbers(text(group, keyword) or default, length, keyword)

    if count > 1 and len(header.get("PerFrameFunctionalGroupsSequence") or ()) != count:
        raise ValueError("its frames have no positions")
    along_row, along_column = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6).reshape(2, 3)
    directions = np.stack([along_column, along_row])
    if np.abs(directions @ directions.T - np.eye(2)).max() > _ORIENTATION_TOLERANCE:
        raise ValueError("its ImageOrientationPatient is not two perpendicular unit vectors")
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    number = str(index + 1) if count > 1 else file.text("InstanceNumber")
    rescale = "PixelValueTransformationSequence"
    rows = int(numbers("", "Rows", 1)[0])
    columns = int(numbers("", "Columns", 1)[0])
    return Frame(
        file,
        index,
        position=numbers("PlanePositionSequence", "ImagePositionPatient", 3),
        steps=directions * numbers("PixelMeasuresSequence", "PixelSpacing", 2)[:, None],
        shape=(rows, columns),
        slope=float(numbers(rescale, "RescaleSlope", 1, default="1")[0]),
        intercept=float(numbers(rescale, "RescaleIntercept", 1, default="0")[0]),
        has_rescale=bool(text(rescale, "RescaleIntercept")),
        unit=text(rescale, "RescaleType").upper(),
        made_by=(*(text(group, keyword) for keyword, group in _ACQUISITION_GROUPS.items()), file.text("ImageType")),
        seconds=_seconds(file.text("AcquisitionTime")),
        number=int(number) if re.fullmatch(r"[+-]?\d+", number) else None,
    )


def frames_of(file: DicomFile) -> list[Frame]:
    """A file's slices; or a `ScanError`, if its header does not place every one."""
    try:
        return [_frame(file, index, file.frame_count) for index in range(file.frame_count)]
    except (ValueError, TypeError, AttributeError) as error:
        cause = "cannot be placed" if file.header.has_pixels else "is truncated"
        raise ScanError(f"'{file.location}' {cause}: {error}. Export the series again.") from error
