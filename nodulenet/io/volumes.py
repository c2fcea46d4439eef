"""NIfTI, MetaImage and NRRD files."""

from dataclasses import replace
from pathlib import Path

from nodulenet.io.checks import check_grid
from nodulenet.io.itk_files import open_with_itk
from nodulenet.io.nifti import open_nifti
from nodulenet.io.volume_file import VolumeFile, is_placeholder

_NIFTI_SUFFIXES = (".nii.gz", ".nii")
SUFFIXES = (*_NIFTI_SUFFIXES, ".mhd", ".mha", ".nrrd", ".nhdr")
PLACEHOLDER = (
    "The file's spacing of 1 x 1 x 1 mm at origin 0 looks like a placeholder: sizes, positions and sides cannot be "
    "trusted, and nodules may be missed. Export it with its geometry."
)


def volume_suffix(path: Path) -> str | None:
    """Which of `SUFFIXES` a path has, in any letter case; None if it has none."""
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def open_volume(path: Path) -> VolumeFile:
    """Reads and checks a volume's header, and leaves its voxels for later."""
    volume = open_nifti(path) if volume_suffix(path) in _NIFTI_SUFFIXES else open_with_itk(path)
    check_grid(volume.grid)
    if is_placeholder(volume.grid):
        return replace(volume, warnings=(*volume.warnings, PLACEHOLDER))
    return volume
