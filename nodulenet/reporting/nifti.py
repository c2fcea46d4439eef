"""Writing a volume as NIfTI, on exactly the grid that it came from."""

import gzip
from pathlib import Path

import nibabel
import numpy as np

from nodulenet.base.files import replacing
from nodulenet.core.scan import RAS_TO_LPS, Grid
from nodulenet.reporting.result import Result


def write_nifti(path: Path, values: np.ndarray, grid: Grid, description: str = "") -> None:
    affine = np.eye(4)
    affine[:3] = np.column_stack([grid.steps[::-1].T, grid.origin]) * RAS_TO_LPS[:, None]
    image = nibabel.Nifti1Image(values.T, affine)
    image.set_sform(affine, code="scanner")
    image.set_qform(affine, code="scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description
    with replacing(path) as partial, open(partial, "wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        image.to_stream(packed)


def write_mask(result: Result, path: Path) -> str | None:
    if any(not nodule.mask.size for nodule in result.findings):
        return "Some nodules have no outline, so no mask was written."
    description = "nodulenet, reviewed" if result.findings.review else ""
    write_nifti(path, result.findings.instance_mask(), result.scan.grid, description)
    return None


def write_lungs(result: Result, path: Path) -> str | None:
    if result.findings.lung_mask is None:
        return "These findings were stored without their lungs, so no lung mask was written."
    write_nifti(path, result.findings.lung_mask(), result.scan.grid)
    return None
