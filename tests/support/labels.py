"""Balls of known place and size as SEG and RTSTRUCT files, neither written by the package."""

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

STUDY_TAGS = dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"])


def ball(grid, centre, diameter):
    """A mask on the grid."""
    places = grid.origin + np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.steps
    return np.linalg.norm(places - centre, axis=-1) < diameter / 2


def write_seg(path, slices, masks, kind="BINARY"):
    """`masks` by their names."""
    for one in slices:
        one.update(STUDY_TAGS)
    segments = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack(list(masks.values()), -1).astype(np.float32 if kind == "FRACTIONAL" else np.uint8)
    maker = dict.fromkeys(["manufacturer", "manufacturer_model_name", "software_versions", "device_serial_number"], "x")
    seg = highdicom.seg.Segmentation(slices, pixels, kind, segments, generate_uid(), 9, generate_uid(), 1, **maker)
    path.parent.mkdir(parents=True, exist_ok=True)
    seg.save_as(path)
    return path


def _item(**tags):
    item = Dataset()
    item.update(tags)
    return item


def _circles(slices, centre, diameter):
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    for height in (float(one.ImagePositionPatient[2]) for one in slices):
        if (squared := diameter**2 / 4 - (height - centre[2]) ** 2) > 0:
            offsets = np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1) * squared**0.5
            points = np.add(offsets, [*centre[:2], height]).round(3).ravel().tolist()
            yield _item(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=60, ContourData=points)


def write_structures(path, slices, balls):
    """`balls` has, by name, a list of centres and diameters. The file names only its frame of reference."""
    file = _item(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[_item(FrameOfReferenceUID=slices[0].FrameOfReferenceUID)],
        StructureSetROISequence=[_item(ROINumber=number, ROIName=name) for number, name in enumerate(balls, 5)],
        ROIContourSequence=[
            _item(ReferencedROINumber=number, ContourSequence=[c for each in own for c in _circles(slices, *each)])
            for number, own in enumerate(balls.values(), 5)
        ],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)
    return path
