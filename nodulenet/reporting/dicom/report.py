"""The measurement report, TID 1500. What it says of a nodule follows from the table of attributes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import Comprehensive3DSRStorage

from nodulenet.core import codes as own_codes
from nodulenet.core.about import NOTICE
from nodulenet.core.attributes import OWN_SCHEME
from nodulenet.core.nodule import Nodule
from nodulenet.core.shape import AXIAL
from nodulenet.reporting.dicom.series import (
    LUNG,
    NODULE,
    DicomResult,
    Predecessor,
    SeriesNumber,
    SliceOutline,
    coded,
    item,
)
from nodulenet.reporting.remarks import headline, remarks_on, remarks_on_exam

_SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
_COMMENT = Code("121106", "DCM", "Comment")
_CHEST_CT = Code("24627-2", "LN", "CT Chest")
_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_CONTAINS = hd.sr.RelationshipTypeValues.CONTAINS
_DEVICE_HEX_DIGITS = 32
_MOST_DIGITS = 4
REPLACES = "This result replaces an earlier one for this study."


@dataclass(frozen=True)
class _Calipers:
    """The two axes as lines `[2, 2]` on a slice, in its columns and rows."""

    source: Dataset
    lines: dict[str, np.ndarray]  # by attribute


def _text_item(name: Code, text: str) -> Any:
    return hd.sr.TextContentItem(name, text.encode(errors="replace").decode(), _CONTAINS)


def report_root(device_uid: str, groups: list[Any], remarks: Sequence[str], images: Sequence[Dataset] = ()) -> Any:
    """The content of a report with these measurement groups, which may be none, and a library of these images."""
    device = hd.sr.ObserverContext(codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(device_uid, "nodulenet"))
    # highdicom needs a measurement group, so a report with none is made with one, and that is then removed.
    placeholder = hd.sr.MeasurementsAndQualitativeEvaluations(hd.sr.TrackingIdentifier(hd.UID(), "none"))
    root = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(observer_device_context=device),
        procedure_reported=_CHEST_CT,
        imaging_measurements=groups or [placeholder],
        referenced_images=images or None,
    )[0]
    if not groups:
        root.ContentSequence.pop()
    evaluations = hd.sr.ContainerContentItem(_EVALUATIONS, relationship_type=_CONTAINS)
    evaluations.ContentSequence = hd.sr.ContentSequence([_text_item(_COMMENT, remark) for remark in remarks])
    root.ContentSequence.append(evaluations)
    return root


def previous_versions(study_uid: str, predecessor: Predecessor | None) -> list[Dataset] | None:
    """As highdicom takes them."""
    if predecessor is None:
        return None
    uids = {"SeriesInstanceUID": predecessor.series_uid, "SOPInstanceUID": predecessor.instance_uid}
    return [item(StudyInstanceUID=study_uid, SOPClassUID=Comprehensive3DSRStorage, **uids)]


def _widest_chord(outline: SliceOutline) -> np.ndarray:
    """`[2, 2]`: its ends, in millimetres along the columns and the rows."""
    points = np.concatenate(outline.loops) * outline.plane.spacing[:0:-1]
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    return points[list(np.unravel_index(distances.argmax(), distances.shape))]


def _calipers(result: DicomResult, nodule: Nodule) -> _Calipers | None:
    """On the axial slice where it is longest. They are as long as was measured, which is finer than the voxels show."""
    outlines = result.outlines(nodule) if result.has_plain_slices and nodule.plane == AXIAL else []
    if not outlines:
        return None
    chords = [_widest_chord(outline) for outline in outlines]
    widest = int(np.argmax([np.linalg.norm(last - first) for first, last in chords]))
    outline = outlines[widest]
    first, last = chords[widest]
    pixel_mm = outline.plane.spacing[:0:-1]
    along = (last - first) / np.linalg.norm(last - first)
    across = np.array([-along[1], along[0]])
    offsets = np.concatenate(outline.loops) * pixel_mm @ across
    middle = (first + last) / 2
    short_middle = middle + across * ((offsets.min() + offsets.max()) / 2 - middle @ across)
    ends = np.array([[-0.5], [0.5]])
    lines = {
        "long_axis_mm": middle + ends * along * nodule.long_axis_mm,
        "short_axis_mm": short_middle + ends * across * nodule.short_axis_mm,
    }
    size = outline.plane.shape[:0:-1]
    return _Calipers(outline.source, {name: (line / pixel_mm).clip(0, size) for name, line in lines.items()})


def _measurements(nodule: Nodule) -> dict[str, Any]:
    """By attribute."""
    return {
        attribute.name: hd.sr.Measurement(
            coded(attribute.code),
            round(value * attribute.unit.scale, _MOST_DIGITS),
            coded(attribute.unit.code),
            method=attribute.method and coded(attribute.method),
        )
        for attribute, value in nodule.facts()
        if value is not None and attribute.code and attribute.unit
    }


def _draw(calipers: _Calipers, measurements: dict[str, Any]) -> None:
    """Viewers draw a measurement by the coordinates under it. highdicom allows a volume's group none at first."""
    image = hd.sr.SourceImageForRegion(calipers.source.SOPClassUID, calipers.source.SOPInstanceUID)
    for name, line in calipers.lines.items():
        number = measurements[name][0]
        number.ContentSequence = hd.sr.ContentSequence([hd.sr.CoordinatesForMeasurement("POLYLINE", line, image)])


def _measurement_group(result: DicomResult, number: int, segmentation: Dataset, calipers: _Calipers | None) -> Any:
    nodule = result.findings[number - 1]
    worded = [(each, value) for each, value in nodule.facts() if value is not None and each.code and not each.unit]
    side = _SIDES.get(nodule.lung or "")
    sites = [hd.sr.FindingSite(LUNG, side)]
    if nodule.lobe:
        sites.append(hd.sr.FindingSite(coded(own_codes.LOBES[nodule.lobe]), side))
    measurements = _measurements(nodule)
    group = hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=hd.sr.TrackingIdentifier(result.tracking_uid(nodule), f"Nodule {nodule.label}"),
        referenced_segment=hd.sr.ReferencedSegment(
            segmentation.SOPClassUID,
            segmentation.SOPInstanceUID,
            number,
            source_series=hd.sr.SourceSeriesForSegmentation(result.series_uid),
        ),
        finding_type=NODULE,
        finding_sites=sites,
        measurements=list(measurements.values()),
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(coded(each.code), coded(each.value_codes[value]))
            for each, value in worded
            if each.code and value in each.value_codes
        ],
    )
    if calipers:
        _draw(calipers, measurements)
    centre = hd.sr.Scoord3DContentItem(
        codes.DCM.Center, "POINT", np.array([nodule.center_mm]), result.frame_uid, relationship_type=_CONTAINS
    )
    texts = [_text_item(coded(each.code), value) for each, value in worded if each.code and not each.value_codes]
    group[0].ContentSequence.extend([centre, *texts, *(_text_item(_COMMENT, text) for text in remarks_on(nodule))])
    return group


def report_of(result: DicomResult, segmentation: Dataset | None) -> Dataset:
    """`segmentation` is that of the same result."""
    findings = result.findings
    calipers = [_calipers(result, nodule) for nodule in findings]
    groups = [_measurement_group(result, n, segmentation, each) for n, each in enumerate(calipers, 1) if segmentation]
    remarks = [f"{headline(findings)}, at a threshold of {findings.threshold:.3g}.", *remarks_on_exam(findings)]
    if result.predecessor:
        remarks.append(REPLACES)
    drawn_on = {each.source.SOPInstanceUID: each.source for each in calipers if each}
    device_uid = f"2.25.{int(findings.model_sha256[:_DEVICE_HEX_DIGITS], 16)}"
    report = hd.sr.Comprehensive3DSR(
        evidence=[*result.sources, *filter(None, [segmentation])],
        content=report_root(device_uid, groups, [*remarks, *findings.warnings, NOTICE], list(drawn_on.values())),
        is_complete=True,
        previous_versions=previous_versions(result.study_uid, result.predecessor),
        **result.new_series(SeriesNumber.REPORT, "Nodule report"),
    )
    report.CodingSchemeIdentificationSequence = [item(CodingSchemeDesignator=OWN_SCHEME, CodingSchemeName="nodulenet")]
    return result.finished(report)
