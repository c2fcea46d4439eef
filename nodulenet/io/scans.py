"""Reading one scan, from any of the forms that it may come in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from nodulenet.base.errors import ScanError, listing
from nodulenet.core.scan import Scan
from nodulenet.io.cases import Case, find_cases
from nodulenet.io.checks import check_grid, grid_warnings
from nodulenet.io.dicom.files import read_headers
from nodulenet.io.hounsfield import as_hounsfield
from nodulenet.io.itk_files import itk_grid
from nodulenet.io.volumes import open_volume


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts the file's name before the cause of any failure to read it."""
    try:
        yield
    except (ScanError, OSError) as error:
        raise ScanError(f"{source}: {error}") from error
    except MemoryError as error:
        raise ScanError(f"{source}: there is not enough memory to read it. Free some, or use more.") from error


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


def read_scan(source: Any, series: str | None = None) -> Scan:
    """Reads and checks one CT: a DICOM folder, zip or file, NIfTI, MHD, MHA, NRRD, a `SimpleITK.Image` or a `Scan`.

    Args:
        series: the UID of the DICOM series to read, instead of the best axial chest CT.

    Raises:
        ScanError: with the cause, also if the path holds more than one scan.
    """
    if isinstance(source, Scan):
        with naming(source.source or source.id):
            return _checked(source)
    if isinstance(source, str | os.PathLike):
        cases = find_cases(Path(source), series)
        if len(cases) > 1:
            names = listing([case.id for case in cases])
            raise ScanError(f"{source}: it holds {len(cases)} scans ({names}). Give one of them, or its series UID.")
        return read_case(cases[0])

    import SimpleITK as sitk

    if not isinstance(source, sitk.Image):
        raise TypeError(
            f"expected a path, a SimpleITK.Image or a Scan, not {type(source).__name__}; "
            "an array needs its geometry: Scan.from_array(hu, spacing_zyx=...)"
        )
    with naming("the image"):
        grid = itk_grid(source)
        return _checked(Scan(sitk.GetArrayFromImage(source).reshape(grid.shape), grid))
