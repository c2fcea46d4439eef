"""A radiotherapy structure set, with a structure for each nodule."""

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage

from nodulenet.core.nodule import Nodule
from nodulenet.reporting.dicom.series import COLOURS, DicomResult, SeriesNumber, how_drawn, item, reference_to

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, which planning systems expect here


def _contours(result: DicomResult, nodule: Nodule) -> list[Dataset]:
    """A hole is a contour of its own, inside the outer one."""
    contours = []
    for outline in result.outlines(nodule):
        for loop in outline.loops:
            voxels = np.column_stack([np.full(len(loop) - 1, 0.5), loop[:-1, ::-1]])
            contour = item(
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(voxels),
                ContourData=[f"{value:.3f}" for value in outline.plane.to_world(voxels).ravel()],
            )
            if result.has_plain_slices:
                contour.ContourImageSequence = [reference_to(outline.source)]
            contours.append(contour)
    return contours


def _frame(result: DicomResult) -> Dataset:
    series = item(SeriesInstanceUID=result.series_uid, ContourImageSequence=list(map(reference_to, result.sources)))
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=result.study_uid,
        RTReferencedSeriesSequence=[series],
    )
    return item(FrameOfReferenceUID=result.frame_uid, RTReferencedStudySequence=[study])


def structures_of(result: DicomResult) -> Dataset | None:
    """With no nodule there is none."""
    if not len(result.findings):
        return None
    dataset = result.new_object(RTStructureSetStorage, "RTSTRUCT", SeriesNumber.STRUCTURES, "Lung nodules")
    dataset.update(
        item(
            OperatorsName="",
            FrameOfReferenceUID=result.frame_uid,
            PositionReferenceIndicator="",
            StructureSetLabel="NODULES RESEARCH",
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_frame(result)],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    for number, nodule in enumerate(result.findings, 1):
        structure = item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=result.frame_uid,
            ROIName=f"Nodule {nodule.label}",
            ROIVolume=f"{nodule.exact_volume_mm3 / 1000:.3f}",
            ROIGenerationAlgorithm=how_drawn(nodule),
        )
        drawn = item(ReferencedROINumber=number, ROIDisplayColor=list(COLOURS[(number - 1) % len(COLOURS)]))
        if contours := _contours(result, nodule):
            drawn.ContourSequence = contours
        dataset.StructureSetROISequence.append(structure)
        dataset.ROIContourSequence.append(drawn)
        # No type: whether a nodule is a target is not for a detector to say.
        dataset.RTROIObservationsSequence.append(
            item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter="")
        )
    return result.finished(dataset)
