"""NIfTI, MetaImage and NRRD files."""

import gzip
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.errors import ScanError
from nodulenet.io.checks import check_dimensions, check_grid
from nodulenet.scan import Grid

SUFFIXES = (".nii.gz", ".nii", ".mhd", ".mha", ".nrrd", ".nhdr")
RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])
_TRUNCATED = "its voxels cannot be read, so it is truncated or damaged ({}). Copy or export it again."


@dataclass(frozen=True)
class VolumeFile:
    """A checked header. `read` loads the voxels."""

    grid: Grid
    read: Callable[[], np.ndarray]
    warnings: tuple[str, ...] = ()


def volume_suffix(path: Path) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def open_volume(path: Path) -> VolumeFile:
    volume = _open_nifti(path) if volume_suffix(path) in (".nii", ".nii.gz") else _open_with_itk(path)
    check_grid(volume.grid)
    return volume


def _header_fields(path: Path) -> dict[str, str]:
    """The text header of a MetaImage or NRRD file, with keys in lower case and without spaces."""
    with open(path, "rb") as file:
        lines = file.read(1 << 18).decode(errors="surrogateescape").splitlines()
    separator = "=" if volume_suffix(path) in (".mhd", ".mha") else ":"
    pairs = [line.partition(separator) for line in reversed(lines)]
    return {key.lower().replace(" ", ""): value.strip() for key, _, value in pairs}


def data_file(path: Path) -> Path | None:
    """The file that holds the voxels of a detached header (.mhd, .nhdr), where that is one file."""
    fields = _header_fields(path) if volume_suffix(path) in (".mhd", ".nhdr") else {}
    name = fields.get("elementdatafile") or fields.get("datafile")
    return None if not name or name.split()[0].upper() in ("LOCAL", "LIST") or "%" in name else path.parent / name


def _nifti_grid(header: Any, affine: np.ndarray) -> Grid:
    to_mm = {1: 1e3, 3: 1e-3}.get(int(header["xyzt_units"]) & 7, 1.0)
    lps = affine[:3] * RAS_TO_LPS[:, None] * to_mm
    return Grid(tuple(int(size) for size in header.get_data_shape()[2::-1]), lps[:, 3], lps[:, 2::-1].T.copy())


def _nifti_geometry(header: Any) -> tuple[Grid, tuple[str, ...]]:
    """The sform comes first, as the standard's own library has it; it alone can hold a sheared grid."""
    forms = [header.get_sform(coded=True)[0], header.get_qform(coded=True)[0]]
    grids = [_nifti_grid(header, form) for form in forms if form is not None and abs(np.linalg.det(form)) > 0]
    if not grids:
        plain = np.diag([*(header.get_zooms()[:3] * RAS_TO_LPS), 1])
        warning = "The file has neither sform nor qform, so its axes were taken as LPS: left and right may be swapped."
        return _nifti_grid(header, plain), (warning,)
    if not grids[0].matches(grids[-1]):
        return grids[0], ("The file's sform and qform disagree; positions follow the sform.",)
    return grids[0], ()


def _open_nifti(path: Path) -> VolumeFile:
    import nibabel

    with open(path, "rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    try:
        with opener(path, "rb") as file:
            block = file.read(540)
        kind = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(block) else nibabel.Nifti1Header
        if not kind.may_contain_header(block):
            raise ValueError("no NIfTI header")
        header = kind(block[: kind.sizeof_hdr], check=False)
        check_dimensions(tuple(int(size) for size in header.get_data_shape()))
        grid, warnings = _nifti_geometry(header)
        slope, intercept = header.get_slope_inter()
        dtype = header.get_data_dtype()
    except (OSError, EOFError, zlib.error, ValueError, KeyError, nibabel.spatialimages.HeaderDataError) as error:
        raise ScanError(f"it is not a readable NIfTI file ({error}). Copy or export it again.") from error

    def read() -> np.ndarray:
        stored = np.empty(grid.shape, dtype)
        try:
            with opener(path, "rb") as file:
                file.seek(max(header.get_data_offset(), kind.single_vox_offset))
                if any(file.readinto(plane.view(np.uint8)) != plane.nbytes for plane in stored):
                    raise EOFError("the file ends early")
                file.read(1)  # gzip checks its checksum at the end
        except (OSError, EOFError, zlib.error) as error:
            raise ScanError(_TRUNCATED.format(error)) from error
        if slope is None or (slope, intercept) == (1, 0) or dtype.kind not in "iuf":
            return stored.astype(dtype.newbyteorder("="), copy=False)
        values = stored.astype(np.float32)
        values *= slope
        values += intercept or 0
        return values

    return VolumeFile(grid, read, warnings)


def _itk_cause(error: RuntimeError) -> str:
    return str(error).strip().splitlines()[-1].rpartition("): ")[2].strip()


def itk_grid(image: Any) -> Grid:
    """The checked grid of a `SimpleITK.Image`, or of a reader that has seen its header."""
    is_image = hasattr(image, "GetNumberOfComponentsPerPixel")
    components = image.GetNumberOfComponentsPerPixel() if is_image else image.GetNumberOfComponents()
    check_dimensions(tuple(image.GetSize()) + ((components,) if components > 1 else ()))
    return Grid.of_itk(image)


def _open_with_itk(path: Path) -> VolumeFile:
    import SimpleITK as sitk

    if re.search("[\ud800-\udfff]", str(path)):  # SimpleITK would abort the process.
        raise ScanError("its path is not valid UTF-8, which this format's reader needs. Rename it.")
    raw = data_file(path)
    if raw is not None and not raw.is_file():
        raise ScanError(f"its voxels are in '{raw.name}', which is missing. Put that file beside it.")
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if volume_suffix(path) in (".mhd", ".mha") else "NrrdImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise ScanError(f"its header cannot be read ({_itk_cause(error)}). Copy or export it again.") from error
    grid = itk_grid(reader)
    if not {"elementspacing", "elementsize", "spacedirections", "spacings"} & set(_header_fields(path)):
        raise ScanError("its header gives no spacing, so every size would be a guess. Export it with its geometry.")

    def read() -> np.ndarray:
        try:
            return sitk.GetArrayFromImage(reader.Execute()).reshape(grid.shape)
        except RuntimeError as error:
            raise ScanError(_TRUNCATED.format(_itk_cause(error))) from error

    return VolumeFile(grid, read)
