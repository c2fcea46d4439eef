"""Writing DICOM series from arrays, with every position computed here and not by the package."""

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.uid import generate_uid

STUDY, FRAME = "2.25.100", "2.25.101"


def _decimal(values):
    return [f"{value:.6f}" for value in values]


def ct_slices(hu, origin, steps, **tags):
    """`steps` are the LPS vectors between slices, rows and columns."""
    steps, series, slices = np.array(steps, float), generate_uid(), []
    spacing = np.linalg.norm(steps, axis=1)
    for index, plane in enumerate(hu):
        one = Dataset()
        one.file_meta = pydicom.dataset.FileMetaDataset()
        one.SOPClassUID, one.Modality, one.ImageType = (
            pydicom.uid.CTImageStorage,
            "CT",
            ["ORIGINAL", "PRIMARY", "AXIAL"],
        )
        one.StudyInstanceUID, one.SeriesInstanceUID, one.FrameOfReferenceUID = STUDY, series, FRAME
        one.PatientID, one.PatientName, one.InstanceNumber = "P-4711", "Phantom^Chest", index + 1
        one.ImagePositionPatient = _decimal(origin + index * steps[0])
        one.ImageOrientationPatient = _decimal([*steps[2] / spacing[2], *steps[1] / spacing[1]])
        one.PixelSpacing, one.SliceThickness = _decimal(spacing[1:]), 9  # The thickness is wrong on purpose.
        one.RescaleSlope, one.RescaleIntercept = 1, -1024
        one.set_pixel_data((np.round(plane) + 1024).astype(np.uint16), "MONOCHROME2", 16)
        one.update(tags)
        slices.append(one)
    return slices


def slices_of(scan, **tags):
    return ct_slices(scan.hu, scan.grid.origin, scan.grid.steps, **tags)


def save(slices, folder, name="{:03}.dcm"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, one in enumerate(slices):
        one.save_as(folder / name.format(index), enforce_file_format=True)
    return folder


def _macro(**tags):
    item = Dataset()
    item.update(tags)
    return [item]


def enhanced(slices):
    """The slices as one multi-frame file."""
    pixels, frames = np.stack([one.pixel_array for one in slices]), []
    for one in slices:
        rescale = _macro(RescaleSlope=one.RescaleSlope, RescaleIntercept=one.RescaleIntercept, RescaleType="HU")
        position = _macro(ImagePositionPatient=one.ImagePositionPatient)
        frames += _macro(PlanePositionSequence=position, PixelValueTransformationSequence=rescale)
    file = slices[0]
    file.SharedFunctionalGroupsSequence = _macro(
        PlaneOrientationSequence=_macro(ImageOrientationPatient=file.ImageOrientationPatient),
        PixelMeasuresSequence=_macro(PixelSpacing=file.PixelSpacing, SliceThickness=1),
    )
    del file.ImagePositionPatient, file.ImageOrientationPatient, file.PixelSpacing, file.RescaleIntercept
    file.PerFrameFunctionalGroupsSequence, file.SOPClassUID = frames, pydicom.uid.EnhancedCTImageStorage
    file.set_pixel_data(pixels, "MONOCHROME2", 16)
    return [file]
