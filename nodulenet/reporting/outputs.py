"""Writing one scan's result files. Each writer is imported only if it is asked for."""

from collections.abc import Collection
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from nodulenet.errors import NoduleNetError, UsageError
from nodulenet.files import StrPath, write_json, write_text
from nodulenet.findings import Findings
from nodulenet.reporting import DEFAULT_OUTPUTS, OUTPUTS
from nodulenet.reporting.json_result import result_document
from nodulenet.reporting.slicer import markups_document
from nodulenet.scan import Scan


def check_outputs(write: Collection[str]) -> None:
    if unknown := [name for name in write if name not in OUTPUTS]:
        raise UsageError(f"Cannot write '{unknown[0]}'. Choose from {','.join(OUTPUTS)}.")
    if "dicom" in write and find_spec("highdicom") is None:
        raise UsageError("Writing DICOM needs highdicom: pip install highdicom")


def write_results(
    folder: StrPath, scan: Scan, findings: Findings, write: Collection[str] = DEFAULT_OUTPUTS, identify: bool = False
) -> Findings:
    """Returns the findings, with a note of anything that could not be written for this kind of scan."""
    check_outputs(write)
    folder = Path(folder)
    if "dicom" in write and scan.dicom is None:
        findings = replace(findings, notes=(*findings.notes, "The input is not DICOM, so no SEG or SR was written."))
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
