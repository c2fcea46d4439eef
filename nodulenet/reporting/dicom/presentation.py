"""A presentation state, which draws the nodules on the original slices in any viewer."""

import numpy as np
from pydicom import Dataset
from pydicom.uid import GrayscaleSoftcopyPresentationStateStorage

from nodulenet.core.nodule import Nodule
from nodulenet.io.dicom.files import text_of
from nodulenet.reporting.dicom.series import DicomResult, SeriesNumber, SliceOutline, item, reference_to
from nodulenet.reporting.views import WINDOWS

_LAYER = "NODULES"
_LABEL_GAP_PIXELS = 4


def _annotation(nodule: Nodule, outline: SliceOutline) -> Dataset:
    size = outline.plane.shape[:0:-1]
    lines = [
        item(
            GraphicAnnotationUnits="PIXEL",
            GraphicDimensions=2,
            NumberOfGraphicPoints=len(loop),
            GraphicData=loop.clip(0, size).ravel().tolist(),
            GraphicType="POLYLINE",
            GraphicFilled="N",
        )
        for loop in outline.loops
    ]
    label = item(
        UnformattedTextValue=f"{nodule.label}: {nodule.mean_diameter_mm} mm (research)",
        AnchorPointAnnotationUnits="PIXEL",
        AnchorPoint=np.minimum(np.concatenate(outline.loops).max(0) + _LABEL_GAP_PIXELS, size).tolist(),
        AnchorPointVisibility="N",
    )
    return item(
        ReferencedImageSequence=[reference_to(outline.source)],
        GraphicLayer=_LAYER,
        GraphicObjectSequence=lines,
        TextObjectSequence=[label],
    )


def _add_lung_window(dataset: Dataset, result: DicomResult) -> None:
    """A state's scaling replaces that of every image, so where theirs differ it gives none."""
    scalings = {(text_of(each, "RescaleSlope"), text_of(each, "RescaleIntercept")) for each in result.headers}
    (slope, intercept), *others = scalings
    if slope and intercept and not others:
        level, width = WINDOWS["lung"]
        dataset.RescaleSlope = slope.replace(",", ".")
        dataset.RescaleIntercept = intercept.replace(",", ".")
        dataset.RescaleType = "HU"
        dataset.SoftcopyVOILUTSequence = [item(WindowCenter=level, WindowWidth=width)]


def presentation_of(result: DicomResult) -> Dataset | None:
    """None if there is no nodule, or if places on the slices cannot be named."""
    if not len(result.findings) or not result.has_plain_slices:
        return None
    first = result.sources[0]
    kind = GrayscaleSoftcopyPresentationStateStorage
    dataset = result.new_object(kind, "PR", SeriesNumber.PRESENTATION, "Nodule marks")
    series = item(SeriesInstanceUID=result.series_uid, ReferencedImageSequence=list(map(reference_to, result.sources)))
    area = item(
        DisplayedAreaTopLeftHandCorner=[1, 1],
        DisplayedAreaBottomRightHandCorner=[first.Columns, first.Rows],
        PresentationSizeMode="SCALE TO FIT",
        PresentationPixelSpacing=first.PixelSpacing,
    )
    marks = [_annotation(nodule, outline) for nodule in result.findings for outline in result.outlines(nodule)]
    dataset.update(
        item(
            BodyPartExamined="CHEST",
            ContentLabel=_LAYER,
            ContentDescription="Lung nodules (research, not for clinical use)",
            ContentCreatorName="",
            PresentationCreationDate=dataset.InstanceCreationDate,
            PresentationCreationTime=dataset.InstanceCreationTime,
            PresentationLUTShape="IDENTITY",
            ReferencedSeriesSequence=[series],
            DisplayedAreaSelectionSequence=[area],
            GraphicLayerSequence=[item(GraphicLayer=_LAYER, GraphicLayerOrder=1)],
            GraphicAnnotationSequence=marks,
        )
    )
    _add_lung_window(dataset, result)
    return result.finished(dataset)
