"""A DICOM segmentation and a TID 1500 measurement report, coded as the Imaging Data Commons codes LIDC."""

import json
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from nodulenet import NOTICE, __version__
from nodulenet.base.files import replacing
from nodulenet.core.findings import Findings
from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Scan, uid_from
from nodulenet.io.dicom.files import ignore_dicom_warnings
from nodulenet.reporting.dicom_sources import add_identity, missing_uids, source_images
from nodulenet.reporting.result import Result

_NODULE = Code("27925004", "SCT", "Nodule")
_LUNG = Code("39607008", "SCT", "Lung")
_ABNORMAL = Code("49755003", "SCT", "Morphologically abnormal structure")
_MM = Code("mm", "UCUM", "millimeter")
_MM3 = Code("mm3", "UCUM", "cubic millimeter")
_HU = Code("[hnsf'U]", "UCUM", "Hounsfield unit")
_PERCENT = Code("%", "UCUM", "Percent")
_SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
_TEXTURE = Code("C41144", "NCIt", "Texture")
_TYPES = {
    "solid": Code("RID50151", "RADLEX", "solid pulmonary nodule"),
    "part-solid": Code("RID50152", "RADLEX", "part-solid pulmonary nodule"),
    "non-solid": Code("RID50153", "RADLEX", "non-solid pulmonary nodule"),
}
_COMMENT = Code("121106", "DCM", "Comment")
_COLOURS = ((255, 196, 0), (0, 200, 255), (255, 90, 160), (120, 230, 90), (255, 130, 40), (180, 140, 255))


def new_series(content: str, number: int, description: str, instance: int = 1) -> dict[str, Any]:
    """highdicom's arguments for an object whose UIDs follow from `content`."""
    return {
        "series_instance_uid": uid_from(content, "series", number),
        "sop_instance_uid": uid_from(content, "instance", number, instance),
        "series_number": number,
        "instance_number": instance,
        "series_description": f"{description} (research, not for clinical use)",
        "manufacturer": "nodulenet",
        "manufacturer_model_name": "nodulenet",
        "software_versions": __version__,
    }


def report_root(device_uid: str, groups: list[Any], remarks: list[str]) -> Any:
    device = hd.sr.ObserverContext(codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(device_uid, "nodulenet"))
    # highdicom needs a measurement group, so a report with none is made with one, and that is then removed.
    placeholder = hd.sr.MeasurementsAndQualitativeEvaluations(hd.sr.TrackingIdentifier(hd.UID(), "none"))
    root = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(observer_device_context=device),
        procedure_reported=Code("24627-2", "LN", "CT Chest"),
        imaging_measurements=groups or [placeholder],
    )[0]
    if not groups:
        root.ContentSequence.pop()
    evaluations = hd.sr.ContainerContentItem(
        Code("C0034375", "UMLS", "Qualitative Evaluations"), relationship_type=hd.sr.RelationshipTypeValues.CONTAINS
    )
    evaluations.ContentSequence = hd.sr.ContentSequence([_comment(remark) for remark in remarks])
    root.ContentSequence.append(evaluations)
    return root


class DicomObjects:
    """Builds the objects of one result. Their UIDs follow from their content, so sending them twice adds nothing."""

    def __init__(self, scan: Scan, findings: Findings) -> None:
        assert scan.dicom is not None
        ignore_dicom_warnings()
        self.scan = scan
        self.findings = findings
        self.sources = source_images(scan)
        self.header = scan.dicom.headers[0]
        self.is_on_source_slices = not scan.dicom.resampled and len(self.sources) == scan.grid.shape[0]
        self.series_uid = self.sources[0].SeriesInstanceUID
        said = {key: value for key, value in findings.document().items() if key not in ("input", "run_time", "notes")}
        instances = [source.SOPInstanceUID for source in self.sources]
        self.content = uid_from(self.series_uid, instances, json.dumps(said, default=str))

    def new_series(self, number: int, description: str, instance: int = 1) -> dict[str, Any]:
        return new_series(self.content, number, description + ", reviewed" * bool(self.findings.review), instance)

    def _tracking_uid(self, nodule: Nodule) -> str:
        return nodule.tracking_uid or uid_from(self.series_uid, nodule.id)

    def finished(self, dataset: Dataset) -> Dataset:
        add_identity(dataset, self.header)
        dataset.SeriesDate = dataset.InstanceCreationDate
        dataset.SeriesTime = dataset.InstanceCreationTime
        return dataset

    def _segment(self, number: int, nodule: Nodule) -> hd.seg.SegmentDescription:
        segment = hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=f"Nodule {nodule.label}",
            segmented_property_category=_ABNORMAL,
            segmented_property_type=_NODULE,
            algorithm_type=hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
            algorithm_identification=hd.AlgorithmIdentificationSequence(
                "nodulenet", codes.DCM.ArtificialIntelligence, __version__
            ),
            tracking_uid=self._tracking_uid(nodule),
            tracking_id=f"Nodule {nodule.label}",
            anatomic_regions=[_LUNG],
        )
        colour = hd.color.CIELabColor.from_rgb(*_COLOURS[(number - 1) % len(_COLOURS)])
        segment.RecommendedDisplayCIELabValue = list(colour.value)
        return segment

    def _segment_numbers(self) -> Any:
        """Segments are numbered from 1 without a gap, whatever the nodules' labels are."""
        grid = self.scan.grid
        numbers = np.zeros(grid.shape, np.uint8 if len(self.findings) < 256 else np.uint16)
        for number, nodule in reversed(list(enumerate(self.findings, 1))):
            numbers[nodule.mask_region][nodule.mask] = number
        if self.is_on_source_slices:
            return numbers
        affine = np.vstack([np.column_stack([grid.steps.T, grid.origin]), [0, 0, 0, 1]])
        frame = self.sources[0].FrameOfReferenceUID
        return hd.Volume(numbers, affine, coordinate_system="PATIENT", frame_of_reference_uid=frame)

    def segmentation(self) -> Dataset:
        segmentation = hd.seg.Segmentation(
            source_images=self.sources,
            pixel_array=self._segment_numbers(),
            segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
            segment_descriptions=[self._segment(*numbered) for numbered in enumerate(self.findings, 1)],
            device_serial_number=self.findings.model_sha256[:16],
            content_label="NODULES",
            **self.new_series(9001, "Lung nodules"),
        )
        for item in (*segmentation.DimensionOrganizationSequence, *segmentation.DimensionIndexSequence):
            item.DimensionOrganizationUID = uid_from(self.content, "dimensions")
        return self.finished(segmentation)

    def _measurement_group(self, number: int, nodule: Nodule, segmentation: Dataset) -> Any:
        values = [
            (Code("118565006", "SCT", "Volume"), nodule.volume_mm3, _MM3),
            (Code("81827009", "SCT", "Diameter"), nodule.diameter_mm, _MM),
            (Code("103339001", "SCT", "Long axis"), nodule.long_axis_mm, _MM),
            (Code("103340004", "SCT", "Short axis"), nodule.short_axis_mm, _MM),
            (Code("112031", "DCM", "Attenuation Coefficient"), nodule.mean_hu, _HU),
            (Code("111012", "DCM", "Certainty of Finding"), round(100 * nodule.probability, 1), _PERCENT),
        ]
        group = hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            tracking_identifier=hd.sr.TrackingIdentifier(self._tracking_uid(nodule), f"Nodule {nodule.label}"),
            referenced_segment=hd.sr.ReferencedSegment(
                segmentation.SOPClassUID,
                segmentation.SOPInstanceUID,
                number,
                source_series=hd.sr.SourceSeriesForSegmentation(self.series_uid),
            ),
            finding_type=_NODULE,
            finding_sites=[hd.sr.FindingSite(_LUNG, _SIDES.get(nodule.lung or ""))],
            measurements=[hd.sr.Measurement(*value) for value in values],
            qualitative_evaluations=[hd.sr.QualitativeEvaluation(_TEXTURE, _TYPES[nodule.type])]
            if nodule.type
            else None,
        )
        centre = hd.sr.Scoord3DContentItem(
            codes.DCM.Center,
            hd.sr.GraphicTypeValues3D.POINT,
            np.array([nodule.center_mm]),
            self.sources[0].FrameOfReferenceUID,
            relationship_type=hd.sr.RelationshipTypeValues.CONTAINS,
        )
        group[0].ContentSequence.extend([centre, *map(_comment, remarks_on(nodule))])
        return group

    def report(self, segmentation: Dataset | None) -> Dataset:
        findings = self.findings
        numbered = enumerate(findings, 1)
        groups = [self._measurement_group(*pair, segmentation) for pair in numbered] if segmentation else []
        count = f"Nodules found: {len(findings)}" if groups else "No nodule was found"
        remarks = [
            f"{count} at a threshold of {findings.threshold:.3g}.",
            *remarks_on_exam(findings),
            *findings.warnings,
        ]
        root = report_root(f"2.25.{int(findings.model_sha256[:32], 16)}", groups, [*remarks, NOTICE])
        evidence = [*self.sources, *([segmentation] if segmentation else [])]
        series = self.new_series(9002, "Nodule report")
        return self.finished(hd.sr.Comprehensive3DSR(evidence=evidence, content=root, is_complete=True, **series))


def remarks_on(nodule: Nodule) -> list[str]:
    """What the standard has no code for."""
    said = {
        "Type: {}": nodule.type,
        "Solid component: {:.1f} mm": nodule.solid_diameter_mm if nodule.type == "part-solid" else None,
        "Distance from the pleura: {:.1f} mm": nodule.pleura_mm,
        "Probability of calcification: {:.2f}": nodule.calcified,
        "Probability of spiculation: {:.2f}": nodule.spiculated,
        "Category: {}": nodule.category and f"{nodule.category} ({nodule.category_row}). {NOTICE}",
        "Change: {}": nodule.change,
        "{}": nodule.review,
    }
    return [text.format(value) for text, value in said.items() if value is not None]


def remarks_on_exam(findings: Findings) -> list[str]:
    remarks = [*filter(None, [findings.review]), *findings.comparison]
    if exam := findings.assessment:
        remarks += [f"{exam['name']}: {exam['category']} ({exam['row']}). {NOTICE}", *exam["for_the_reader"]]
        remarks.append(f"Not judged: {'; '.join(exam['not_judged'])}.")
    return remarks


def _comment(text: str) -> Any:
    return hd.sr.TextContentItem(
        _COMMENT, text.encode(errors="replace").decode(), hd.sr.RelationshipTypeValues.CONTAINS
    )


def write_dicom(result: Result, seg_path: Path, sr_path: Path) -> str | None:
    """With no finding there is no SEG."""
    scan = result.scan
    findings = result.findings
    if scan.dicom is None:
        return "The input is not DICOM, so no SEG or SR was written."
    if any(not nodule.mask.size for nodule in findings):
        return "Some nodules have no outline, so no SEG or SR was written."
    objects = DicomObjects(scan, findings)
    segmentation = objects.segmentation() if len(findings) else None
    for path, dataset in ((seg_path, segmentation), (sr_path, objects.report(segmentation))):
        if dataset is None:
            path.unlink(missing_ok=True)  # An earlier one would contradict the report.
            continue
        with replacing(path) as partial:
            dataset.save_as(partial)
    if missing := missing_uids(scan):
        return (
            f"The scan has no {' or '.join(missing)}, so the SEG and SR have a made-up one; a viewer may not link them."
        )
    return None
