"""Reading MetaImage and NRRD. ITK reads the voxels; it ignores some of what their headers say of geometry."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.core.scan import Grid
from nodulenet.io.checks import check_dimensions
from nodulenet.io.volume_file import TRUNCATED, Geometry, VolumeFile

_LONGEST_HEADER_BYTES = 256 * 2**10
_MM_IN = {
    **dict.fromkeys(("m", "meter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 10.0),
    **dict.fromkeys(("mm", "millimeter"), 1.0),
    **dict.fromkeys(("um", "µm", "μm", "micron", "micrometer"), 1e-3),
}
_PATIENT_SPACES = ("left-posterior-superior", "right-anterior-superior", "left-anterior-superior", "lps", "ras", "las")
# MetaImage names the side that an axis starts from.
_AWAY_FROM = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "I": (0, 0, 1), "S": (0, 0, -1)}
_MATRIX_FIELDS = ("transformmatrix", "rotation", "orientation")
_NO_SPACING = "its header gives no spacing{}, so every size would be a guess. Export it with its geometry."


def _is_metaimage(path: Path) -> bool:
    return path.suffix.lower() in (".mhd", ".mha")


def _header_fields(path: Path) -> dict[str, str]:
    """The text header, with keys in lower case and without spaces."""
    with open(path, "rb") as file:
        lines = file.read(_LONGEST_HEADER_BYTES).decode(errors="surrogateescape").splitlines()
    separator = "=" if _is_metaimage(path) else ":"
    fields: dict[str, str] = {}
    for line in lines:
        key, _, value = line.partition(separator)
        fields.setdefault(key.lower().replace(" ", ""), value.strip())  # The first counts: voxels may follow.
    return fields


def data_file(path: Path) -> Path | None:
    """The file that holds the voxels of a detached header (.mhd, .nhdr), where that is one file."""
    if path.suffix.lower() not in (".mhd", ".nhdr"):
        return None
    fields = _header_fields(path)
    name = fields.get("elementdatafile") or fields.get("datafile")
    if not name:
        return None
    is_keyword = name.split()[0].upper() in ("LOCAL", "LIST")
    is_pattern = "%" in name
    return None if is_keyword or is_pattern else path.parent / name


def _millimetres(units: str, field: str) -> np.ndarray:
    """Millimetres in a unit, for x, y and z; `units` names one for each, or for all."""
    words = re.findall(r'[^"\s?]+', units)[:3]
    names = [word.lower().replace("metre", "meter").removesuffix("s") for word in words]
    if unknown := [name for name in names if name not in _MM_IN]:
        raise ScanError(f"its header's `{field}` names the unknown unit '{unknown[0]}'. Export it in millimetres.")
    return np.resize([_MM_IN[name] for name in names or ["mm"]], 3)


def _nrrd_geometry(grid: Grid, fields: dict[str, str]) -> Geometry:
    has_directions = "spacedirections" in fields
    if has_directions:
        stated = re.findall(r"\([^)]*\)", fields["spacedirections"])
    else:
        stated = fields.get("spacings", "").split()
    known_steps = [step for step in stated if "nan" not in step.lower()]
    if len(known_steps) < 3:
        raise ScanError(_NO_SPACING.format(" for some axis (in `space directions` or `spacings`)"))
    world_scale = _millimetres(fields.get("spaceunits", ""), "space units")
    axis_scale = _millimetres(fields.get("units", ""), "units")
    grid = Grid(grid.shape, grid.origin * world_scale, grid.steps * world_scale * axis_scale[::-1, None])
    space = fields.get("space", "").lower().replace(" ", "-")
    if has_directions and space in _PATIENT_SPACES:
        return Geometry(grid)
    warning = "The file names no patient `space`, so its axes were taken as LPS: left and right may be swapped."
    return Geometry(grid, (warning,))


def _metaimage_geometry(grid: Grid, fields: dict[str, str]) -> Geometry:
    stated = fields.get("elementspacing") or fields.get("elementsize") or ""
    nonzero_steps = [step for step in stated.split() if re.search("[1-9]", step)]
    if len(nonzero_steps) < 3:
        raise ScanError(_NO_SPACING.format(" (`ElementSpacing`)"))
    scale = _millimetres(fields.get("distanceunits", ""), "DistanceUnits")
    grid = Grid(grid.shape, grid.origin * scale, grid.steps * scale)

    code = fields.get("anatomicalorientation", "").upper()
    letters_zyx = code[2::-1].ljust(3)
    named_axes = np.array([_AWAY_FROM.get(letter, (0, 0, 0)) for letter in letters_zyx])
    names_three_axes = np.linalg.det(named_axes) != 0
    is_identity = np.array_equal(grid.axes[::-1], np.eye(3))
    if not names_three_axes or not is_identity or code == "RAI":
        return Geometry(grid)
    if any(name in fields for name in _MATRIX_FIELDS):
        warning = f"The file's matrix and its AnatomicalOrientation, {code[:3]}, disagree; the matrix was used."
        return Geometry(grid, (warning,))
    warning = (
        f"The file has no matrix, so its axes follow AnatomicalOrientation, {code[:3]}, as ITK means it (RAI is LPS). "
        "Some programs mean the opposite: left and right may be swapped."
    )
    return Geometry(Grid(grid.shape, grid.origin, named_axes * grid.spacing[:, None]), (warning,))


def _cause(error: RuntimeError) -> str:
    """ITK's message, less the place in its source. A failed allocation is raised as a `MemoryError`."""
    if "allocate" in str(error):
        raise MemoryError from error
    last_line = str(error).strip().splitlines()[-1]
    _, _, cause = last_line.rpartition("): ")
    return cause.strip()


def itk_grid(image: Any) -> Grid:
    """The checked grid of a `SimpleITK.Image`, or of a reader that has seen its header."""
    is_image = hasattr(image, "GetNumberOfComponentsPerPixel")
    components = image.GetNumberOfComponentsPerPixel() if is_image else image.GetNumberOfComponents()
    sizes = tuple(image.GetSize())
    if components > 1:
        sizes += (components,)
    check_dimensions(sizes)
    return Grid.of_itk(image)


def _reader(path: Path) -> Any:
    """One that has read the header."""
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
    return reader


def _voxels(reader: Any) -> np.ndarray:
    import SimpleITK as sitk

    try:
        return sitk.GetArrayFromImage(reader.Execute())
    except RuntimeError as error:
        raise ScanError(TRUNCATED.format(_cause(error))) from error


def nrrd_keys(path: Path) -> dict[str, str]:
    """A NRRD header's fields, and its own keys and values."""
    reader = _reader(path)
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def read_layers(path: Path) -> tuple[np.ndarray, Grid]:
    """`[layers, z, y, x]` and their grid, from a NRRD file that may have a list axis and may be one voxel thick."""
    reader = _reader(path)
    grid = _nrrd_geometry(Grid.of_itk(reader), _header_fields(path)).grid
    return np.moveaxis(_voxels(reader).reshape(*grid.shape, -1), 3, 0), grid


def open_with_itk(path: Path) -> VolumeFile:
    """Reads the header of a MetaImage or NRRD file, and leaves its voxels for later."""
    reader = _reader(path)
    geometry = _metaimage_geometry if _is_metaimage(path) else _nrrd_geometry
    grid, warnings = geometry(itk_grid(reader), _header_fields(path))
    return VolumeFile(grid, lambda: _voxels(reader).reshape(grid.shape), warnings)
