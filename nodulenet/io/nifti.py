"""Reading NIfTI, whose header may state its geometry in three ways that disagree."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.core.scan import RAS_TO_LPS, Grid
from nodulenet.io.checks import check_dimensions, sides_text
from nodulenet.io.volume_file import GZIP_SIGNATURE, TRUNCATED, Geometry, VolumeFile, is_placeholder

_LONGEST_HEADER_BYTES = 540  # NIfTI-2's
_SPACE_UNIT_BITS = 0b111  # of `xyzt_units`
_METRE_CODE = 1
_MICROMETRE_CODE = 3
_MM_IN = {_METRE_CODE: 1e3, _MICROMETRE_CODE: 1e-3}  # Any other code is taken for millimetres.
_SAME_SPACING_SHARE = 0.01
_UNIT_LENGTH_TOLERANCE = 1e-3


def _to_mm(header: Any) -> float:
    unit_code = int(header["xyzt_units"]) & _SPACE_UNIT_BITS
    return _MM_IN.get(unit_code, 1.0)


def _grid(header: Any, affine: np.ndarray | None) -> Grid | None:
    """None if the affine is missing, singular or not a number."""
    if affine is None or not abs(np.linalg.det(affine)) > 0:
        return None
    return Grid.of_ras_affine(affine * _to_mm(header), header.get_data_shape())


def _against_pixdim(header: Any, sform: Grid) -> Geometry:
    pixdim = np.array(header.get_zooms()[2::-1]) * _to_mm(header)
    if not (pixdim > 0).all() or np.allclose(sform.spacing, pixdim, rtol=_SAME_SPACING_SHARE):
        return Geometry(sform)
    disagreement = f"The file's pixdim ({sides_text(pixdim)} mm) and sform ({sides_text(sform.spacing)} mm) disagree;"
    if np.allclose(sform.spacing, 1, rtol=_UNIT_LENGTH_TOLERANCE):
        warning = f"{disagreement} the sform seems to hold only directions, so sizes follow pixdim."
        return Geometry(Grid(sform.shape, sform.origin, sform.axes * pixdim[:, None]), (warning,))
    return Geometry(sform, (f"{disagreement} sizes follow the sform, and may be wrong.",))


def _mend_pixdim(header: Any) -> None:
    """nibabel builds a qform only from a handedness of 1 or -1, and spacings that are not negative."""
    handedness = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"] = [handedness, *np.abs(header["pixdim"][1:])]


def header_geometry(header: Any) -> Geometry:
    """The sform comes first, as the standard's own library has it; it alone can hold a sheared grid."""
    _mend_pixdim(header)
    sform_affine, _ = header.get_sform(coded=True)
    sform = _grid(header, sform_affine)
    qform_affine, _ = header.get_qform(coded=True)
    qform = _grid(header, qform_affine)
    if sform and qform and not sform.matches(qform):
        if is_placeholder(sform) and not is_placeholder(qform):
            warning = "The file's sform and qform disagree; the sform is a placeholder, so the qform was used."
            return Geometry(qform, (warning,))
        grid, warnings = _against_pixdim(header, sform)
        return Geometry(grid, warnings or ("The file's sform and qform disagree; positions follow the sform.",))
    if sform:
        return _against_pixdim(header, sform)
    if qform:
        return Geometry(qform)
    plain = _grid(header, np.diag([*(header.get_zooms()[:3] * RAS_TO_LPS), 1]))
    if plain is None:
        raise ScanError("its header gives no spacing, so every size would be a guess. Export it with its geometry.")
    warning = "The file has neither sform nor qform, so its axes were taken as LPS: left and right may be swapped."
    return Geometry(plain, (warning,))


def open_nifti(path: Path) -> VolumeFile:
    """Reads the header of a NIfTI file, and leaves its voxels for later.

    nibabel's own `load` would go by the suffix, and would put 1 mm in place of a spacing that is missing.
    """
    import nibabel
    from nibabel.volumeutils import apply_read_scaling, array_from_file

    with open(path, "rb") as file:
        is_gzipped = file.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE
    opener: Any = gzip.open if is_gzipped else open
    try:
        with opener(path, "rb") as file:
            block = file.read(_LONGEST_HEADER_BYTES)
        kind = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(block) else nibabel.Nifti1Header
        if not kind.may_contain_header(block):
            raise ValueError("no NIfTI header")
        header = kind(block[: kind.sizeof_hdr], check=False)
        check_dimensions(tuple(int(size) for size in header.get_data_shape()))
        grid, warnings = header_geometry(header)
        scaling = [None if value is None else np.float32(value) for value in header.get_slope_inter()]
        dtype = header.get_data_dtype()
        offset = max(header.get_data_offset(), kind.single_vox_offset)
    except (OSError, EOFError, zlib.error, ValueError, KeyError, nibabel.spatialimages.HeaderDataError) as error:
        raise ScanError(f"it is not a readable NIfTI file ({error}). Copy or export it again.") from error

    def read() -> np.ndarray:
        try:
            with opener(path, "rb") as file:
                stored = array_from_file(grid.shape, dtype, file, offset, "C", mmap=False)
                file.read(1)  # gzip checks its checksum at the end
        except (OSError, EOFError, zlib.error) as error:
            raise ScanError(TRUNCATED.format(str(error).splitlines()[0])) from error
        native = stored.astype(dtype.newbyteorder("="), copy=False)
        is_plain_number = dtype.kind in "iuf"
        return apply_read_scaling(native, *scaling) if is_plain_number else native

    return VolumeFile(grid, read, warnings)
