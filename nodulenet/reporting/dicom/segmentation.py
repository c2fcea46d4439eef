"""The DICOM segmentation, coded as the Imaging Data Commons codes LIDC."""

from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import uid_from
from nodulenet.reporting.dicom.series import COLOURS, LUNG, NODULE, DicomResult, SeriesNumber, how_drawn

_ABNORMAL = Code("49755003", "SCT", "Morphologically abnormal structure")
_SERIAL_NUMBER_LETTERS = 16


def _segment(result: DicomResult, number: int, nodule: Nodule) -> hd.seg.SegmentDescription:
    segment = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=f"Nodule {nodule.label}",
        segmented_property_category=_ABNORMAL,
        segmented_property_type=NODULE,
        algorithm_type=how_drawn(nodule),
        algorithm_identification=result.algorithm,
        tracking_uid=result.tracking_uid(nodule),
        tracking_id=f"Nodule {nodule.label}",
        anatomic_regions=[LUNG],
    )
    colour = hd.color.CIELabColor.from_rgb(*COLOURS[(number - 1) % len(COLOURS)])
    segment.RecommendedDisplayCIELabValue = list(colour.value)
    return segment


def _segment_numbers(result: DicomResult) -> Any:
    """Segments are numbered from 1 without a gap, whatever the nodules' labels are."""
    grid = result.scan.grid
    numbers = np.zeros(grid.shape, np.min_scalar_type(len(result.findings)))
    for number, nodule in reversed(list(enumerate(result.findings, 1))):
        numbers[nodule.mask_region][nodule.mask] = number
    if result.is_on_source_slices:
        return numbers
    affine = np.vstack([np.column_stack([grid.steps.T, grid.origin]), [0, 0, 0, 1]])
    return hd.Volume(numbers, affine, coordinate_system="PATIENT", frame_of_reference_uid=result.frame_uid)


def segmentation_of(result: DicomResult) -> Dataset | None:
    """A segment for each nodule. With no nodule there is none."""
    if not len(result.findings):
        return None
    segmentation = hd.seg.Segmentation(
        source_images=result.sources,
        pixel_array=_segment_numbers(result),
        segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=[_segment(result, *numbered) for numbered in enumerate(result.findings, 1)],
        device_serial_number=result.findings.model_sha256[:_SERIAL_NUMBER_LETTERS],
        content_label="NODULES",
        **result.new_series(SeriesNumber.SEGMENTATION, "Lung nodules"),
    )
    for item in (*segmentation.DimensionOrganizationSequence, *segmentation.DimensionIndexSequence):
        item.DimensionOrganizationUID = uid_from(result.seed, "dimensions")
    return result.finished(segmentation)
