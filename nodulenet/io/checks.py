"""What makes a volume safe to read as a chest CT. Errors here name the cause; `read_scan` adds the file."""

from math import prod

import numpy as np

from nodulenet.core.errors import ScanError
from nodulenet.core.scan import Grid
from nodulenet.io import plausibility
from nodulenet.io.limits import MAX_EXTENT_MM, MAX_SPACING_MM, MAX_VOLUME_LITRES, MIN_SPACING_MM

MAX_VOXELS = 2**31  # twice a whole body at 512 x 512 x 4,000
CHECK_SPACING = "If its spacing is wrong, so is every size, and nodules may be missed."


def sides_text(zyx: np.ndarray) -> str:
    """Three lengths as messages give them: x first, and with no unit."""
    return " x ".join(f"{side:.4g}" for side in zyx[::-1])


def check_dimensions(sizes: tuple[int, ...]) -> None:
    """Refuses all but one 3D volume of a readable size. `sizes` are voxels along x, y, z and any further axes."""
    if any(size > 1 for size in sizes[3:]):
        raise ScanError(f"it has shape {sizes}: a time series or several channels. Save one 3D volume.")
    if len(sizes) < 3 or min(sizes[:3]) < 2:
        raise ScanError("it is a single slice. Give the whole series or volume.")
    if prod(sizes) > MAX_VOXELS:
        raise ScanError(f"it claims {sizes} voxels, and the limit is {MAX_VOXELS:,} in all. Check the header.")


def check_grid(grid: Grid) -> None:
    """Refuses a grid that no CT has. It needs only a header, so it runs before any voxel is allocated."""
    check_dimensions(grid.shape[::-1])
    if not (plausibility.is_finite(grid.steps) and plausibility.is_finite(grid.origin)):
        raise ScanError("its position or spacing is not a finite number. Correct the header.")
    if not plausibility.has_plausible_spacing(grid.spacing):
        raise ScanError(
            f"its spacing of {sides_text(grid.spacing)} mm is implausible: "
            f"outside {MIN_SPACING_MM} to {MAX_SPACING_MM} mm. Check the header's units."
        )
    extent = grid.spacing * grid.shape
    if not plausibility.fits_a_scanner(extent):
        raise ScanError(
            f"it spans {sides_text(extent)} mm; the limits are {MAX_EXTENT_MM} mm a side "
            f"and {MAX_VOLUME_LITRES} litres. Check the spacing in its header."
        )
    if not plausibility.is_nearly_perpendicular(grid.steps):
        raise ScanError("its axes are far from perpendicular. Correct the header's direction matrix.")


def grid_warnings(grid: Grid) -> tuple[str, ...]:
    """What is doubtful about a grid that `check_grid` accepts: thick slices, or a size that no chest CT has."""
    warnings = []
    if plausibility.has_thick_slices(grid.spacing):
        warnings.append(
            f"The slices are {grid.spacing.max():.3g} mm apart: small nodules may be missed, and sizes are less exact."
        )
    axial = grid.axial()
    extent = axial.spacing * axial.shape
    if plausibility.has_impossible_extent(np.array(axial.shape), axial.spacing):
        warnings.append(
            f"The scan comes out {sides_text(extent)} mm, an impossible size for a chest CT. {CHECK_SPACING}"
        )
    return tuple(warnings)
