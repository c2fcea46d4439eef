"""The writers of DICOM objects."""

from pathlib import Path

from pydicom import Dataset

from nodulenet.core.files import replacing
from nodulenet.reporting.dicom.report import report_of
from nodulenet.reporting.dicom.segmentation import segmentation_of
from nodulenet.reporting.dicom.series import DicomResult
from nodulenet.reporting.dicom.sources import missing_uids
from nodulenet.reporting.dicom.structures import structures_of
from nodulenet.reporting.result import NotWritten, Result


def save_object(dataset: Dataset, path: Path, durable: bool = False) -> None:
    """As a Part 10 file, whole or not at all."""
    with replacing(path, durable) as partial:
        dataset.save_as(partial, enforce_file_format=True)


def _dicom_result(result: Result, what: str) -> DicomResult:
    if result.scan is None:
        raise NotWritten(f"The scan is not available, so no {what} was written.")
    if result.scan.dicom is None:
        raise NotWritten(f"The input is not DICOM, so no {what} was written.")
    if any(not nodule.mask.size for nodule in result.findings):
        raise NotWritten(f"Some nodules have no outline, so no {what} was written.")
    return DicomResult(result.scan, result.findings)


def _on_made_up_uids(result: DicomResult) -> str | None:
    if missing := missing_uids(result.scan):
        return f"The scan has no {' or '.join(missing)}, so the results have a made-up one; a viewer may not link them."
    return None


def write_dicom(result: Result, seg_path: Path, sr_path: Path) -> str | None:
    """With no finding there is no SEG."""
    objects = _dicom_result(result, "SEG or SR")
    segmentation = segmentation_of(objects)
    report = report_of(objects, segmentation)
    if segmentation is not None:
        save_object(segmentation, seg_path)
    save_object(report, sr_path)
    return _on_made_up_uids(objects)


def write_rtstruct(result: Result, path: Path) -> str | None:
    """With no finding there is none."""
    objects = _dicom_result(result, "structure set")
    if (structures := structures_of(objects)) is not None:
        save_object(structures, path)
    return _on_made_up_uids(objects)
