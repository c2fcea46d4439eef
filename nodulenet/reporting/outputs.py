"""Writing one scan's result files. Each writer is imported only if it is asked for."""

from collections.abc import Collection
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from nodulenet.errors import NoduleNetError, UsageError
from nodulenet.files import StrPath, write_json, write_text
from nodulenet.findings import Findings
from nodulenet.reporting import DEFAULT_OUTPUTS, OUTPUTS
from nodulenet.reporting.csv_table import write_predictions
from nodulenet.reporting.json_result import nodule_record, result_document
from nodulenet.reporting.slicer import markups_document
from nodulenet.scan import Scan


def checked_outputs(write: Collection[str]) -> tuple[str, ...]:
    """The names in order, from a collection or from one text with commas."""
    names = sorted({name.strip().lower() for name in (write.split(",") if isinstance(write, str) else write)})
    if unknown := [name for name in names if name not in OUTPUTS]:
        raise UsageError(f"Cannot write '{unknown[0]}'. Choose from {','.join(OUTPUTS)}.")
    if "dicom" in names and find_spec("highdicom") is None:
        raise UsageError("Writing DICOM needs highdicom: pip install highdicom")
    return tuple(names)


def write_results(
    folder: StrPath, scan: Scan, findings: Findings, write: Collection[str] = DEFAULT_OUTPUTS, identify: bool = False
) -> Findings:
    """Returns the findings, with a note of anything that could not be written for this kind of scan."""
    folder, write = Path(folder), checked_outputs(write)
    if "dicom" in write and scan.dicom is None:
        findings = replace(findings, notes=(*findings.notes, "The input is not DICOM, so no SEG or SR was written."))
    if "csv" in write:
        write_predictions(folder / "predictions.csv", {scan.id: [nodule_record(nodule) for nodule in findings]})
    if "json" in write:
        write_json(folder / "nodules.json", result_document(scan, findings))
    if "slicer" in write:
        write_json(folder / "nodules.mrk.json", markups_document(findings))
    if "mask" in write:
        from nodulenet.reporting.nifti import write_nifti

        write_nifti(folder / "mask.nii.gz", findings.instance_mask(), scan.grid)
    if "html" in write:
        from nodulenet.reporting.html_report import render_report

        write_text(folder / "report.html", render_report(scan, findings, identify))
    if "dicom" in write and scan.dicom is not None:
        from nodulenet.reporting.dicom_objects import write_dicom

        try:
            write_dicom(folder, scan, findings)
        except (ValueError, AttributeError, KeyError) as error:
            raise NoduleNetError(
                f"{scan.source}: no DICOM SEG or SR can be made from its headers ({error}). Leave dicom out of --write."
            ) from error
    return findings
