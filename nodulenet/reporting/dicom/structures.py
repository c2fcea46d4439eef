"""A radiotherapy structure set, with a structure for each nodule."""

from itertools import compress

import numpy as np
from matplotlib.path import Path
from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage

from nodulenet.core.nodule import Nodule
from nodulenet.reporting.dicom.series import COLOURS, DicomResult, SeriesNumber, how_drawn, item, reference_to

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, which planning systems expect here


def _signed_area(ring: np.ndarray) -> float:
    return float(np.sum(ring[:, 0] * np.roll(ring[:, 1], -1) - ring[:, 1] * np.roll(ring[:, 0], -1)) / 2)


def _with_keyholes(loops: list[np.ndarray]) -> list[np.ndarray]:
    """Joins each hole to the outline around it by a channel of no width, as PS3.3 C.8.8.6.3 describes.

    The loops are closed, and holes run the other way round than outlines. The results do not repeat their first point.
    """
    rings = sorted((loop[:-1] for loop in loops), key=lambda ring: -abs(_signed_area(ring)))
    is_hole = [_signed_area(ring) * _signed_area(rings[0]) < 0 for ring in rings]
    outers = [ring for ring, hole in zip(rings, is_hole) if not hole]
    joined = list(outers)
    for hole in compress(rings, is_hole):
        innermost = max(index for index, outer in enumerate(outers) if Path(outer).contains_point(tuple(hole[0])))
        outer = joined[innermost]
        at, start = divmod(np.linalg.norm(outer[:, None] - hole, axis=2).argmin(), len(hole))
        joined[innermost] = np.concatenate([outer[: at + 1], hole[start:], hole[: start + 1], outer[at:]])
    return joined


def _contours(result: DicomResult, nodule: Nodule) -> list[Dataset]:
    contours = []
    for outline in result.outlines(nodule):
        for ring in _with_keyholes(outline.loops):
            image = reference_to(outline.source)
            if outline.frame_number:
                image.ReferencedFrameNumber = outline.frame_number
            voxels = np.column_stack([np.full(len(ring), 0.5), ring[:, ::-1]])
            contour = item(
                ContourImageSequence=[image],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(voxels),
                ContourData=[f"{value:.3f}" for value in outline.plane.to_world(voxels).ravel()],
            )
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
