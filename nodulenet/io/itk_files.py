"""Reading MetaImage and NRRD. ITK reads the voxels; it ignores some of what their headers say of geometry."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.core.scan import Grid
from nodulenet.io.checks import check_dimensions
from nodulenet.io.volume_file import TRUNCATED, VolumeFile

_MM_IN = {"mm": 1.0, "millimeter": 1.0, "cm": 10.0, "centimeter": 10.0, "m": 1e3, "meter": 1e3}
_MM_IN |= dict.fromkeys(("um", "µm", "μm", "micron", "micrometer"), 1e-3)
_PATIENT_SPACES = ("left-posterior-superior", "right-anterior-superior", "left-anterior-superior", "lps", "ras", "las")
# MetaImage names the side that an axis starts from.
_AWAY_FROM = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "I": (0, 0, 1), "S": (0, 0, -1)}
_NO_SPACING = "its header gives no spacing{}, so every size would be a guess. Export it with its geometry."


def _is_metaimage(path: Path) -> bool:
    return path.suffix.lower() in (".mhd", ".mha")


def _header_fields(path: Path) -> dict[str, str]:
    """The text header, with keys in lower case and without spaces."""
    with open(path, "rb") as file:
        lines = file.read(1 << 18).decode(errors="surrogateescape").splitlines()
    pairs = [line.partition("=" if _is_metaimage(path) else ":") for line in reversed(lines)]
    return {key.lower().replace(" ", ""): value.strip() for key, _, value in pairs}


def data_file(path: Path) -> Path | None:
    """The file that holds the voxels of a detached header (.mhd, .nhdr), where that is one file."""
    fields = _header_fields(path) if path.suffix.lower() in (".mhd", ".nhdr") else {}
    name = fields.get("elementdatafile") or fields.get("datafile")
    return None if not name or name.split()[0].upper() in ("LOCAL", "LIST") or "%" in name else path.parent / name


def _millimetres(units: str, field: str) -> np.ndarray:
    """For x, y and z; `units` names one for each, or for all."""
    names = [name.lower().replace("metre", "meter").removesuffix("s") for name in re.findall(r'[^"\s?]+', units)][:3]
    if unknown := [name for name in names if name not in _MM_IN]:
        raise ScanError(f"its header's `{field}` names the unknown unit '{unknown[0]}'. Export it in millimetres.")
    return np.resize([_MM_IN[name] for name in names or ["mm"]], 3)


def _nrrd_geometry(grid: Grid, fields: dict[str, str]) -> tuple[Grid, tuple[str, ...]]:
    if "spacedirections" in fields:
        stated = re.findall(r"\([^)]*\)", fields["spacedirections"])
    else:
        stated = fields.get("spacings", "").split()
    if len([step for step in stated if "nan" not in step.lower()]) < 3:
        raise ScanError(_NO_SPACING.format(" for some axis (in `space directions` or `spacings`)"))
    world, axes = (_millimetres(fields.get(name.replace(" ", ""), ""), name) for name in ("space units", "units"))
    grid = Grid(grid.shape, grid.origin * world, grid.steps * world * axes[::-1, None])
    if fields.get("space", "").lower().replace(" ", "-") in _PATIENT_SPACES and "spacedirections" in fields:
        return grid, ()
    return grid, ("The file names no patient `space`, so its axes were taken as LPS: left and right may be swapped.",)


def _metaimage_geometry(grid: Grid, fields: dict[str, str]) -> tuple[Grid, tuple[str, ...]]:
    stated = fields.get("elementspacing") or fields.get("elementsize") or ""
    if len([step for step in stated.split() if re.search("[1-9]", step)]) < 3:
        raise ScanError(_NO_SPACING.format(" (`ElementSpacing`)"))
    scale = _millimetres(fields.get("distanceunits", ""), "DistanceUnits")
    grid = Grid(grid.shape, grid.origin * scale, grid.steps * scale)
    code = fields.get("anatomicalorientation", "").upper()
    named = np.array([_AWAY_FROM.get(letter, (0, 0, 0)) for letter in code[2::-1].ljust(3)])
    if not np.linalg.det(named) or not np.array_equal(grid.axes[::-1], np.eye(3)) or code == "RAI":
        return grid, ()
    if {"transformmatrix", "rotation", "orientation"} & set(fields):
        return grid, (f"The file's matrix and its AnatomicalOrientation, {code[:3]}, disagree; the matrix was used.",)
    warning = (
        f"The file has no matrix, so its axes follow AnatomicalOrientation, {code[:3]}, as ITK means it (RAI is LPS). "
        "Some programs mean the opposite: left and right may be swapped."
    )
    return Grid(grid.shape, grid.origin, named * grid.spacing[:, None]), (warning,)


def _cause(error: RuntimeError) -> str:
    if "allocate" in str(error):
        raise MemoryError from error
    return str(error).strip().splitlines()[-1].rpartition("): ")[2].strip()


def itk_grid(image: Any) -> Grid:
    """The checked grid of a `SimpleITK.Image`, or of a reader that has seen its header."""
    is_image = hasattr(image, "GetNumberOfComponentsPerPixel")
    components = image.GetNumberOfComponentsPerPixel() if is_image else image.GetNumberOfComponents()
    check_dimensions(tuple(image.GetSize()) + ((components,) if components > 1 else ()))
    return Grid.of_itk(image)


def open_with_itk(path: Path) -> VolumeFile:
    import SimpleITK as sitk

    if re.search("[\ud800-\udfff]", str(path)):  # SimpleITK would abort the process.
        raise ScanError("its path is not valid UTF-8, which this format's reader needs. Rename it.")
    raw = data_file(path)
    if raw is not None and not raw.is_file():
        raise ScanError(f"its voxels are in '{raw.name}', which is missing. Put that file beside it.")
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if _is_metaimage(path) else "NrrdImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise ScanError(f"its header cannot be read ({_cause(error)}). Copy or export it again.") from error
    geometry = _metaimage_geometry if _is_metaimage(path) else _nrrd_geometry
    grid, warnings = geometry(itk_grid(reader), _header_fields(path))

    def read() -> np.ndarray:
        try:
            return sitk.GetArrayFromImage(reader.Execute()).reshape(grid.shape)
        except RuntimeError as error:
            raise ScanError(TRUNCATED.format(_cause(error))) from error

    return VolumeFile(grid, read, warnings)
