"""Writing a volume as NIfTI, on exactly the grid that it came from."""

from pathlib import Path

import nibabel
import numpy as np
from zlib_ng import gzip_ng  # six times as fast as Python's own on a mask

from nodulenet.core.files import replacing
from nodulenet.core.findings import Findings
from nodulenet.core.scan import Grid
from nodulenet.reporting.result import NotWritten, Result

_FAST_LEVEL = 2


def write_nifti(path: Path, values: np.ndarray, grid: Grid, description: str = "") -> None:
    """Writes a volume as compressed NIfTI. The same values give the same bytes.

    Args:
        path: The file, ending in `.nii.gz`. An existing one is replaced.
        values: An array with the axes z, y, x.
        grid: Where its voxels lie, such as `scan.grid`.
        description: For the header.
    """
    affine = grid.ras_affine
    image = nibabel.Nifti1Image(values.T, affine)
    image.set_sform(affine, code="scanner")
    image.set_qform(affine, code="scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description
    with (
        replacing(path) as partial,
        open(partial, "wb") as file,
        gzip_ng.GzipNGFile("", "wb", _FAST_LEVEL, file, mtime=0) as packed,
    ):
        image.to_stream(packed)


def in_input_order(values: np.ndarray, findings: Findings) -> tuple[np.ndarray, Grid]:
    """A volume on the findings' grid, with its slices in the order in which ITK reads the input; and its grid."""
    return (
        (values[::-1], findings.grid.reversed()) if findings.source.get("frames_reversed") else (values, findings.grid)
    )


def write_mask(result: Result, path: Path) -> None:
    """Each nodule's label."""
    findings = result.findings
    if any(not nodule.mask.size for nodule in findings):
        raise NotWritten("Some nodules have no outline, so no mask was written.")
    write_nifti(
        path, *in_input_order(findings.instance_mask(), findings), "nodulenet, reviewed" if findings.review else ""
    )


def write_lungs(result: Result, path: Path) -> None:
    """1 is the left lung, and 2 the right."""
    if result.findings.lung_mask is None:
        raise NotWritten("These findings were stored without their lungs, so no lung mask was written.")
    write_nifti(path, *in_input_order(result.findings.lung_mask(), result.findings))


def write_lobes(result: Result, path: Path) -> None:
    """1 to 5 are RUL, RML, RLL, LUL and LLL."""
    anatomy = result.findings.anatomy
    if anatomy is None or anatomy.heights is None:
        raise NotWritten("No lobes are known for these findings, so no mask of them was written.")
    write_nifti(path, *in_input_order(anatomy.lobe_labels(), result.findings))
