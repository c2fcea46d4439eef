"""Single slices, from classic and enhanced multi-frame files alike: where each lies, and how it was made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.io.dicom.files import DicomFile, text_of

if TYPE_CHECKING:
    from pydicom import Dataset

# What differs between the phases or reconstructions of one series, each with its functional group.
_ACQUISITION = (
    *(("FrameContentSequence", keyword) for keyword in ("AcquisitionNumber", "FrameAcquisitionNumber")),
    *(("FrameContentSequence", keyword) for keyword in ("TemporalPositionIndex", "TemporalPositionIdentifier")),
    ("FrameContentSequence", "StackID"),
    ("CTReconstructionSequence", "ConvolutionKernel"),
    ("PixelMeasuresSequence", "SliceThickness"),
    ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
)


@dataclass(frozen=True, eq=False)
class Frame:
    file: DicomFile
    index: int
    position: np.ndarray
    steps: np.ndarray  # LPS mm to the next row, and to the next column
    shape: tuple[int, int]
    slope: float
    intercept: float
    has_rescale: bool
    unit: str  # RescaleType
    made_by: tuple[str, ...]
    seconds: float  # when in the day it was acquired; 0 if that is not known
    number: int | None

    @cached_property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.steps[1], self.steps[0])
        return normal / (np.linalg.norm(normal) or 1)

    @cached_property
    def width_mm(self) -> float:
        return float(np.linalg.norm(self.steps[1])) * self.shape[1]

    @cached_property
    def pixel_grid(self) -> tuple[float, ...]:
        return (*self.shape, *np.linalg.norm(self.steps, axis=1).round(2).tolist())

    @property
    def acquisition(self) -> tuple[object, ...]:
        return self.made_by, self.unit, self.pixel_grid

    @property
    def order(self) -> tuple[int, float, str]:
        """Of slices at one place, the first stays."""
        return self.number or 0, self.seconds, self.file.text("SOPInstanceUID")


def heights_of(frames: Sequence[Frame]) -> np.ndarray:
    """Along an axis that does not depend on which way the first of some parallel slices faces."""
    normal = frames[0].normal
    return np.array([frame.position for frame in frames]) @ (normal * np.sign(normal[np.abs(normal).argmax()]))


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
    time = re.fullmatch(r"(\d\d):?(\d\d):?(\d\d(\.\d+)?)", text)
    return 3600 * int(time[1]) + 60 * int(time[2]) + float(time[3]) if time else 0.0


def _groups(header: "Dataset", index: int) -> list["Dataset"]:
    """The frame's own functional groups, then the shared ones."""
    own = header.get("PerFrameFunctionalGroupsSequence")
    shared = header.get("SharedFunctionalGroupsSequence")
    return [*(own or ())[index : index + 1], *(shared or ())[:1]]


def _frame(file: DicomFile, index: int, count: int) -> Frame:
    header = file.header
    groups = _groups(file.header, index)

    def text(group: str, keyword: str) -> str:
        holders = [*(item for macros in groups for item in macros.get(group) or ()), header]
        return next(filter(None, (text_of(holder, keyword) for holder in holders)), "")

    def numbers(group: str, keyword: str, length: int, default: str = "") -> np.ndarray:
        return _numbers(text(group, keyword) or default, length, keyword)

    if count > 1 and len(header.get("PerFrameFunctionalGroupsSequence") or ()) != count:
        raise ValueError("its frames have no positions")
    along_row, along_column = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6).reshape(2, 3)
    directions = np.stack([along_column, along_row])
    if np.abs(directions @ directions.T - np.eye(2)).max() > 0.02:
        raise ValueError("its ImageOrientationPatient is not two perpendicular unit vectors")
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    number = str(index + 1) if count > 1 else file.text("InstanceNumber")
    rescale = "PixelValueTransformationSequence"
    rows, columns = (int(numbers("", keyword, 1)[0]) for keyword in ("Rows", "Columns"))
    return Frame(
        file,
        index,
        position=numbers("PlanePositionSequence", "ImagePositionPatient", 3),
        steps=directions * numbers("PixelMeasuresSequence", "PixelSpacing", 2)[:, None],
        shape=(rows, columns),
        slope=float(numbers(rescale, "RescaleSlope", 1, "1")[0]),
        intercept=float(numbers(rescale, "RescaleIntercept", 1, "0")[0]),
        has_rescale=bool(text(rescale, "RescaleIntercept")),
        unit=text(rescale, "RescaleType").upper(),
        made_by=(*(text(*place) for place in _ACQUISITION), file.text("ImageType")),
        seconds=_seconds(file.text("AcquisitionTime")),
        number=int(number) if re.fullmatch(r"[+-]?\d+", number) else None,
    )


def frames_of(file: DicomFile) -> list[Frame]:
    try:
        return [_frame(file, index, file.frame_count) for index in range(file.frame_count)]
    except (ValueError, TypeError, AttributeError) as error:
        cause = "cannot be placed" if file.header.has_pixels else "is truncated"
        raise ScanError(f"'{file.location}' {cause}: {error}. Export the series again.") from error
