"""Writing a volume as NIfTI, on exactly the grid that it came from."""

import gzip
from pathlib import Path

import nibabel
import numpy as np

from nodulenet.files import replacing
from nodulenet.io.volumes import RAS_TO_LPS
from nodulenet.scan import Grid


def write_nifti(path: Path, values: np.ndarray, grid: Grid) -> None:
    affine = np.eye(4)
    affine[:3] = np.column_stack([grid.steps[::-1].T, grid.origin]) * RAS_TO_LPS[:, None]
    image = nibabel.Nifti1Image(values.T, affine)
    image.set_sform(affine, code="scanner")
    image.set_qform(affine, code="scanner")
    image.header.set_xyzt_units("mm")
    with replacing(path) as partial, open(partial, "wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        image.to_stream(packed)
