"""Reading NIfTI, whose header may state its geometry in three ways that disagree."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.core.scan import RAS_TO_LPS, Grid
from nodulenet.io.checks import check_dimensions
from nodulenet.io.volume_file import TRUNCATED, VolumeFile, is_placeholder


def _to_mm(header: Any) -> float:
    return {1: 1e3, 3: 1e-3}.get(int(header["xyzt_units"]) & 7, 1.0)


def _grid(header: Any, affine: np.ndarray | None) -> Grid | None:
    if affine is None or not abs(np.linalg.det(affine)) > 0:
        return None
    lps = affine[:3] * RAS_TO_LPS[:, None] * _to_mm(header)
    return Grid(tuple(int(size) for size in header.get_data_shape()[2::-1]), lps[:, 3], lps[:, 2::-1].T.copy())


def _against_pixdim(sform: Grid, pixdim: np.ndarray) -> tuple[Grid, tuple[str, ...]]:
    if not (pixdim > 0).all() or np.allclose(sform.spacing, pixdim, 0.01):
        return sform, ()
    stated, drawn = (" x ".join(f"{step:.4g}" for step in steps[::-1]) for steps in (pixdim, sform.spacing))
    disagreement = f"The file's pixdim ({stated} mm) and sform ({drawn} mm) disagree;"
    if np.allclose(sform.spacing, 1, 1e-3):
        warning = f"{disagreement} the sform seems to hold only directions, so sizes follow pixdim."
        return Grid(sform.shape, sform.origin, sform.axes * pixdim[:, None]), (warning,)
    return sform, (f"{disagreement} sizes follow the sform, and may be wrong.",)


def _geometry(header: Any) -> tuple[Grid, tuple[str, ...]]:
    """The sform comes first, as the standard's own library has it; it alone can hold a sheared grid."""
    header["pixdim"] = [-1 if header["pixdim"][0] < 0 else 1, *np.abs(header["pixdim"][1:])]
    sform = _grid(header, header.get_sform(coded=True)[0])
    qform = _grid(header, header.get_qform(coded=True)[0])
    if sform and qform and not sform.matches(qform):
        if is_placeholder(sform) and not is_placeholder(qform):
            return qform, ("The file's sform and qform disagree; the sform is a placeholder, so the qform was used.",)
        grid, warnings = _against_pixdim(sform, np.array(header.get_zooms()[2::-1]) * _to_mm(header))
        return grid, warnings or ("The file's sform and qform disagree; positions follow the sform.",)
    if sform:
        return _against_pixdim(sform, np.array(header.get_zooms()[2::-1]) * _to_mm(header))
    if qform:
        return qform, ()
    plain = _grid(header, np.diag([*(header.get_zooms()[:3] * RAS_TO_LPS), 1]))
    if plain is None:
        raise ScanError("its header gives no spacing, so every size would be a guess. Export it with its geometry.")
    return plain, (
        "The file has neither sform nor qform, so its axes were taken as LPS: left and right may be swapped.",
    )


def open_nifti(path: Path) -> VolumeFile:
    """nibabel's own `load` would go by the suffix, and would put 1 mm in place of a spacing that is missing."""
    import nibabel
    from nibabel.volumeutils import apply_read_scaling, array_from_file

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
        grid, warnings = _geometry(header)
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
        return apply_read_scaling(native, *scaling) if dtype.kind in "iuf" else native

    return VolumeFile(grid, read, warnings)
