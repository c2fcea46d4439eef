"""Scans from the image objects of nibabel, MONAI and SimpleITK."""

from typing import Any

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.core.scan import RAS_TO_LPS, Scan, as_array
from nodulenet.io.checks import check_dimensions
from nodulenet.io.itk_files import itk_grid
from nodulenet.io.nifti import header_geometry


def _from_nibabel(image: Any) -> Scan:
    import nibabel

    if image.affine is None:
        raise ScanError("it has no affine, so every size would be a guess.")
    check_dimensions(image.shape)
    voxels = np.asanyarray(image.dataobj).reshape(image.shape[:3])
    if not isinstance(image.header, nibabel.Nifti1Header):
        return Scan.from_array(voxels, affine=image.affine)
    # A new image has its own header, which agrees with the affine. That also gives the units, as in a file.
    grid, warnings = header_geometry(type(image)(image.dataobj, image.affine, image.header).header)
    return Scan(voxels.T, grid, warnings=warnings)


def _from_meta_tensor(image: Any) -> Scan:
    voxels = as_array(image)
    affine = as_array(image.affine)
    if voxels.size != np.prod(voxels.shape[-3:]) or voxels.ndim < 3 or affine.size != 16:
        raise ScanError(f"it has shape {voxels.shape}. Give one volume, with at most one channel before its axes.")
    affine = affine.reshape(4, 4)
    if image.meta.get("space") in ("LPS", ["LPS"]):  # A batch has a list.
        affine = np.append(RAS_TO_LPS, 1)[:, None] * affine
    return Scan.from_array(voxels.reshape(voxels.shape[-3:]), affine=affine)


def scan_of_image(image: Any) -> Scan:
    """The scan of a nibabel image, a MONAI `MetaTensor` or a `SimpleITK.Image`. Raises `TypeError` for any other."""
    if hasattr(image, "dataobj"):
        return _from_nibabel(image)
    if hasattr(image, "meta") and hasattr(image, "affine"):
        return _from_meta_tensor(image)

    import SimpleITK as sitk

    if not isinstance(image, sitk.Image):
        raise TypeError(
            f"expected a path, a Scan, or an image of nibabel, MONAI or SimpleITK, not {type(image).__name__}; "
            "an array needs its geometry: give affine=..., or use Scan.from_array(hu, spacing_zyx=...)"
        )
    grid = itk_grid(image)
    return Scan(sitk.GetArrayFromImage(image).reshape(grid.shape), grid)
