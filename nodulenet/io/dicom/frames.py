"""Single slices, from classic and enhanced multi-frame files alike: their geometry and their pixels."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import pixel_array

from nodulenet.errors import ScanError
from nodulenet.io.dicom.files import DicomFile, parse
from nodulenet.scan import AIR_HU

_PIXEL_DESCRIPTION = (
    "Rows",
    "Columns",
    "SamplesPerPixel",
    "BitsAllocated",
    "BitsStored",
    "HighBit",
    "PixelRepresentation",
)


@dataclass(frozen=True)
class Frame:
    file: DicomFile
    index: int
    position: np.ndarray
    steps: np.ndarray  # LPS mm to the next row, and to the next column
    shape: tuple[int, int]
    slope: float
    intercept: float
    has_rescale: bool
    acquisition: tuple[str, ...]
    number: int | None


def _groups(header: pydicom.Dataset, index: int) -> list[pydicom.Dataset]:
    """The frame's own functional groups, then the shared ones."""
    own, shared = header.get("PerFrameFunctionalGroupsSequence"), header.get("SharedFunctionalGroupsSequence")
    return [*(own or ())[index : index + 1], *(shared or ())[:1]]


def _numbers(value: Any, count: int, name: str) -> np.ndarray:
    numbers = np.array([] if value is None else value, dtype=float).ravel()
    if numbers.size != count or not np.isfinite(numbers).all():
        raise ValueError(f"it has no valid {name}")
    return numbers


def _frame(file: DicomFile, index: int, count: int) -> Frame:
    header, groups = file.header, _groups(file.header, index)

    def attribute(group: str, keyword: str) -> Any:
        holders = [*(item for macros in groups for item in macros.get(group) or ()), header]
        return next(
            (value for holder in holders if keyword in holder and (value := holder.get(keyword)) is not None), None
        )

    def numbers(group: str, keyword: str, length: int, default: float | None = None) -> np.ndarray:
        value = attribute(group, keyword)
        return _numbers(default if value is None else value, length, keyword)

    if count > 1 and len(header.get("PerFrameFunctionalGroupsSequence") or ()) != count:
        raise ValueError("its frames have no positions")
    along_row, along_column = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6).reshape(2, 3)
    directions = np.stack([along_column, along_row])
    if np.abs(directions @ directions.T - np.eye(2)).max() > 0.02:
        raise ValueError("its ImageOrientationPatient is not two perpendicular unit vectors")
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    keys = ("AcquisitionNumber", "FrameAcquisitionNumber", "TemporalPositionIndex", "TemporalPositionIdentifier")
    number = index + 1 if count > 1 else header.get("InstanceNumber")
    return Frame(
        file,
        index,
        position=numbers("PlanePositionSequence", "ImagePositionPatient", 3),
        steps=directions * numbers("PixelMeasuresSequence", "PixelSpacing", 2)[:, None],
        shape=(int(header.Rows), int(header.Columns)),
        slope=float(numbers("PixelValueTransformationSequence", "RescaleSlope", 1, 1.0)[0]),
        intercept=float(numbers("PixelValueTransformationSequence", "RescaleIntercept", 1, 0.0)[0]),
        has_rescale=attribute("PixelValueTransformationSequence", "RescaleIntercept") is not None,
        acquisition=tuple(str(attribute("FrameContentSequence", key)) for key in keys),
        number=int(number) if isinstance(number, int) else None,
    )


def frames_of(file: DicomFile) -> list[Frame]:
    try:
        count = int(file.header.get("NumberOfFrames") or 1)
        return [_frame(file, index, count) for index in range(count)]
    except (ValueError, TypeError, AttributeError) as error:
        raise ScanError(
            f"'{file.location}' is truncated or cannot be placed: {error}. Export the series again."
        ) from error


def _decompress(dataset: pydicom.Dataset, index: int) -> np.ndarray:
    """Decodes with SimpleITK's GDCM, which has every codec. It gets pixels only, so it cannot rescale or flip them."""
    import SimpleITK as sitk

    bare = pydicom.Dataset()
    bare.file_meta = pydicom.dataset.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    bare.SOPClassUID, bare.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "2.25.1"
    bare.PhotometricInterpretation = "MONOCHROME2"
    for keyword in _PIXEL_DESCRIPTION:
        setattr(bare, keyword, getattr(dataset, keyword))
    count = int(dataset.get("NumberOfFrames") or 1)
    bare.add_new("PixelData", "OB", encapsulate([get_frame(dataset.PixelData, index, number_of_frames=count)]))
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(Path(folder, "frame.dcm"), enforce_file_format=True)
        reader = sitk.ImageFileReader()
        reader.SetImageIO("GDCMImageIO")
        reader.SetFileName(str(Path(folder, "frame.dcm")))
        return sitk.GetArrayFromImage(reader.Execute())[0]


def _stored_values(dataset: pydicom.Dataset, index: int) -> np.ndarray:
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    if dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        return _decompress(dataset, index)
    return pixel_array(dataset, index=index)


def _padding(dataset: pydicom.Dataset, stored: np.ndarray) -> np.ndarray | None:
    limits = [dataset.get(key) for key in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Writers often give a signed value as unsigned, or the reverse.
    values = np.array([limit for limit in limits if isinstance(limit, int)], np.int64).astype(stored.dtype)
    return (stored >= values.min()) & (stored <= values.max()) if values.size else None


def read_frames(frames: list[Frame], planes: list[np.ndarray]) -> None:
    """Fills `planes` with the HU of `frames`, which are all of one file."""
    location = frames[0].file.location
    dataset = parse(location, with_pixels=True)
    for frame, plane in zip(frames, planes):
        try:
            assert dataset is not None
            stored = _stored_values(dataset, frame.index).reshape(frame.shape)
        except Exception as error:  # Each codec fails in its own way.
            cause = str(error).strip().splitlines()[-1] if "PixelData" in (dataset or ()) else "they are missing"
            raise ScanError(
                f"the pixels of '{location}' cannot be read, so it is truncated or damaged ({cause}). Copy it again."
            ) from error
        hu = stored.astype(np.float32)
        hu *= frame.slope
        hu += frame.intercept
        padding = _padding(dataset, stored)
        # Some scanners name a padding value that real tissue has too; true padding fills the corners.
        if padding is not None and (padding[0, 0] or padding[-1, -1]):
            hu[padding] = AIR_HU
        plane[...] = hu.clip(-32768, 32767, out=hu)
