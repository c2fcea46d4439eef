"""A DICOM segmentation and a TID 1500 measurement report, coded as the Imaging Data Commons codes LIDC."""

import copy
import re
import warnings
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from nodulenet import __version__
from nodulenet.files import replacing
from nodulenet.findings import NOTICE, Findings, Nodule
from nodulenet.scan import Scan

_NODULE = Code("27925004", "SCT", "Nodule")
_LUNG = Code("39607008", "SCT", "Lung")
_ABNORMAL = Code("49755003", "SCT", "Morphologically abnormal structure")
_MM, _MM3 = Code("mm", "UCUM", "millimeter"), Code("mm3", "UCUM", "cubic millimeter")
_HU, _PERCENT = Code("[hnsf'U]", "UCUM", "Hounsfield unit"), Code("%", "UCUM", "Percent")
_SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
_COMMENT = Code("121106", "DCM", "Comment")
# These must be present, though they may be empty; anonymisers often remove them.
_REQUIRED = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber")
_REQUIRED_OF_STUDY = ("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName")
# Or they write what is not allowed there, such as a date of zeros.
_DATE = r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_FORMS = {"PatientSex": "[MFO]", "PatientBirthDate": _DATE, "StudyDate": _DATE, "StudyTime": r"(\d\d){1,3}(\.\d+)?"}


def _sources(scan: Scan) -> list[Dataset]:
    assert scan.dicom is not None
    sources = [copy.deepcopy(header) for header in scan.dicom.headers]
    for source in sources:
        for keyword in _REQUIRED + _REQUIRED_OF_STUDY:
            source.setdefault(keyword, "")
        for keyword, form in _FORMS.items():
            if not re.fullmatch(form, str(source.get(keyword))):
                setattr(source, keyword, "")
        if "PerFrameFunctionalGroupsSequence" not in source and not source.get("SliceThickness"):
            source.SliceThickness = f"{scan.grid.spacing[0]:.6g}"
    return sources


def _new_series(number: int, description: str) -> dict[str, Any]:
    return {
        "series_instance_uid": hd.UID(),
        "sop_instance_uid": hd.UID(),
        "series_number": number,
        "instance_number": 1,
        "series_description": f"{description} (research, not for clinical use)",
        "manufacturer": "nodulenet",
        "manufacturer_model_name": "nodulenet",
        "software_versions": __version__,
    }


def _segment(nodule: Nodule, tracking_uid: str) -> hd.seg.SegmentDescription:
    return hd.seg.SegmentDescription(
        segment_number=nodule.label,
        segment_label=f"Nodule {nodule.label}",
        segmented_property_category=_ABNORMAL,
        segmented_property_type=_NODULE,
        algorithm_type=hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            "nodulenet", codes.DCM.ArtificialIntelligence, __version__
        ),
        tracking_uid=tracking_uid,
        tracking_id=f"Nodule {nodule.label}",
        anatomic_regions=[_LUNG],
    )


def _segmentation(scan: Scan, findings: Findings, sources: list[Dataset], uids: list[str]) -> Dataset:
    assert scan.dicom is not None
    grid = scan.grid
    labels: Any = findings.instance_mask()
    if scan.dicom.resampled or len(sources) != len(labels):  # Planes are not source files: give their positions.
        affine = np.vstack([np.column_stack([grid.steps.T, grid.origin]), [0, 0, 0, 1]])
        frame = sources[0].FrameOfReferenceUID
        labels = hd.Volume(labels, affine, coordinate_system="PATIENT", frame_of_reference_uid=frame)
    return hd.seg.Segmentation(
        source_images=sources,
        pixel_array=labels,
        segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=[_segment(nodule, uid) for nodule, uid in zip(findings, uids)],
        device_serial_number=findings.model_sha256[:16],
        content_label="NODULES",
        **_new_series(9001, "Lung nodules"),
    )


def _measurement_group(nodule: Nodule, uid: str, segmentation: Dataset, series_uid: str) -> Any:
    values = [
        (Code("118565006", "SCT", "Volume"), nodule.volume_mm3, _MM3),
        (Code("81827009", "SCT", "Diameter"), nodule.diameter_mm, _MM),
        (Code("103339001", "SCT", "Long axis"), nodule.long_axis_mm, _MM),
        (Code("103340004", "SCT", "Short axis"), nodule.short_axis_mm, _MM),
        (Code("112031", "DCM", "Attenuation Coefficient"), nodule.mean_hu, _HU),
        (Code("111012", "DCM", "Certainty of Finding"), round(100 * nodule.probability, 1), _PERCENT),
    ]
    group = hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=hd.sr.TrackingIdentifier(uid, f"Nodule {nodule.label}"),
        referenced_segment=hd.sr.ReferencedSegment(
            segmentation.SOPClassUID,
            segmentation.SOPInstanceUID,
            nodule.label,
            source_series=hd.sr.SourceSeriesForSegmentation(series_uid),
        ),
        finding_type=_NODULE,
        finding_sites=[hd.sr.FindingSite(_LUNG, _SIDES.get(nodule.lung or ""))],
        measurements=[hd.sr.Measurement(*value) for value in values],
    )
    if nodule.type:
        group[0].ContentSequence.append(_comment(f"Type: {nodule.type}"))
    return group


def _comment(text: str) -> Any:
    return hd.sr.TextContentItem(
        _COMMENT, text.encode("ascii", "replace").decode(), hd.sr.RelationshipTypeValues.CONTAINS
    )


def _report(findings: Findings, groups: list[Any], evidence: list[Dataset]) -> Dataset:
    device = hd.sr.DeviceObserverIdentifyingAttributes(f"2.25.{int(findings.model_sha256[:32], 16)}", "nodulenet")
    # highdicom needs a measurement group, so a report of no nodule is made with one, and that is then removed.
    placeholder = hd.sr.MeasurementsAndQualitativeEvaluations(hd.sr.TrackingIdentifier(hd.UID(), "none"))
    root = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=Code("24627-2", "LN", "CT Chest"),
        imaging_measurements=groups or [placeholder],
    )[0]
    if not groups:
        root.ContentSequence.pop()
    count = f"Nodules found: {len(findings)}" if groups else "No nodule was found"
    evaluations = hd.sr.ContainerContentItem(
        Code("C0034375", "UMLS", "Qualitative Evaluations"), relationship_type=hd.sr.RelationshipTypeValues.CONTAINS
    )
    remarks = [f"{count} at a threshold of {findings.threshold:.3g}.", *findings.warnings, NOTICE]
    evaluations.ContentSequence = hd.sr.ContentSequence([_comment(remark) for remark in remarks])
    root.ContentSequence.append(evaluations)
    return hd.sr.Comprehensive3DSR(
        evidence=evidence, content=root, is_complete=True, **_new_series(9002, "Nodule report")
    )


def write_dicom(folder: Path, scan: Scan, findings: Findings) -> None:
    """Writes `sr.dcm`, and `seg.dcm` if there is a finding. The scan must have come from DICOM."""
    assert scan.dicom is not None
    with warnings.catch_warnings():  # of the source's own faults, such as a name with no family part
        warnings.simplefilter("ignore", UserWarning)
        sources, uids = _sources(scan), [str(hd.UID()) for _ in findings]
        objects = {"seg.dcm": _segmentation(scan, findings, sources, uids)} if len(findings) else {}
        groups = [_measurement_group(*pair, objects["seg.dcm"], scan.dicom.series_uid) for pair in zip(findings, uids)]
        objects["sr.dcm"] = _report(findings, groups, [*sources, *objects.values()])
        for name, dataset in objects.items():
            with replacing(folder / name) as partial:
                dataset.save_as(partial)
