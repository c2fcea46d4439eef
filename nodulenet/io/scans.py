"""Reading one scan, from any of the forms that it may come in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from nodulenet.core.errors import ScanError, UsageError, listing
from nodulenet.core.scan import Scan
from nodulenet.io.cases import Case, find_cases
from nodulenet.io.checks import check_grid, grid_warnings
from nodulenet.io.dicom.files import read_headers
from nodulenet.io.hounsfield import as_hounsfield
from nodulenet.io.memory import scan_of_image
from nodulenet.io.volume_file import is_placeholder
from nodulenet.io.volumes import PLACEHOLDER, open_volume


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts the file's name before the cause of any failure to read it."""
    try:
        yield
    except (ScanError, OSError) as error:
        raise ScanError(f"{source}: {error}") from error
    except MemoryError as error:
        raise ScanError(
            f"{source}: there is not enough memory to read it. Free some, or use a larger computer."
        ) from error


def _checked(scan: Scan) -> Scan:
    if scan.checked:
        return scan
    check_grid(scan.grid)
    hu, value_warnings = as_hounsfield(scan.hu, scan.grid)
    warnings = tuple(dict.fromkeys(scan.warnings + grid_warnings(scan.grid) + value_warnings))
    return replace(scan, hu=hu, warnings=warnings).marked_checked()


def read_case(case: Case) -> Scan:
    """Reads and checks one scan that `find_cases` found. A `ScanError` names its path and the cause."""
    with naming(case.path):
        if case.problem:
            raise ScanError(case.problem)
        if case.locations:
            from nodulenet.io.dicom.volume import read_study

            # A damaged file names no series, so it may be a slice of this one.
            if case.damaged:
                raise ScanError(case.damaged[0])
            scan = read_study(list(case.headers) or read_headers(list(case.locations)).files)
        else:
            volume = open_volume(case.path)
            scan = Scan(volume.read(), volume.grid, warnings=volume.warnings)
        return _checked(replace(scan, id=case.id, source=str(case.path), warnings=case.warnings + scan.warnings))


def read_scan(source: Any, series: str | None = None, *, affine: ArrayLike | None = None) -> Scan:
    """Reads and checks one CT.

    Args:
        source: The path of a DICOM folder, zip or file, or of a NIfTI, MHD, MHA or NRRD file; a nibabel image, a MONAI
            `MetaTensor` or a `SimpleITK.Image`; a `Scan`; or, with `affine`, an array or a tensor `[I, J, K]`.
        series: The UID of the DICOM series to read, instead of the best axial chest CT.
        affine: For an array or a tensor, `[4, 4]` from its indices to RAS millimetres, as in nibabel.

    Returns:
        The scan, in Hounsfield units, with warnings of whatever is doubtful about it.

    Raises:
        ScanError: With the cause, also if the path holds more than one scan.
    """
    if affine is not None and isinstance(source, Scan | str | os.PathLike):
        raise UsageError("An affine is for an array or a tensor. A file or a Scan has its own geometry.")
    if isinstance(source, Scan):
        with naming(source.source or source.id):
            return _checked(source)
    if isinstance(source, str | os.PathLike):
        cases = find_cases(Path(source), series)
        if len(cases) > 1:
            names = listing([case.id for case in cases])
            raise ScanError(f"{source}: it holds {len(cases)} scans ({names}). Give one of them, or its series UID.")
        return read_case(cases[0])
    with naming("the image"):
        scan = scan_of_image(source) if affine is None else Scan.from_array(source, affine=affine)
        # A header or an affine that was never set looks valid, and gives wrong sizes.
        return _checked(replace(scan, warnings=(*scan.warnings, PLACEHOLDER)) if is_placeholder(scan.grid) else scan)
