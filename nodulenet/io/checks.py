"""What makes a volume safe to read as a chest CT. Errors here name the cause; `read_scan` adds the file."""

from math import prod

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.core.scan import Grid

MAX_VOXELS = 2**31  # twice a whole body at 512 x 512 x 4,000
MAX_EXTENT_MM = 4000
MAX_VOLUME_LITRES = 2000  # a whole body in the widest bore is about 1,400
MIN_SPACING_MM = 0.05
MAX_SPACING_MM = 15.0
THICK_SLICE_MM = 3.0
CHECK_SPACING = "If its spacing is wrong, so is every size, and nodules may be missed."
MM3_IN_A_LITRE = 1e6
MAX_AXIS_COSINE = 0.6  # between any two axes; a tilted gantry gives up to 0.5
SPACING_ROUNDING_MM = 0.01
# What scanners reconstruct.
NARROWEST_FIELD_MM = 100
WIDEST_FIELD_MM = 820
TALLEST_MM = 2300
# A narrow field may be a crop, unless it has as many pixels as a whole slice, or finer ones than a scanner's.
WHOLE_SLICE_PIXELS = 256
FINEST_PIXEL_MM = 0.2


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
    if not (np.isfinite(grid.steps).all() and np.isfinite(grid.origin).all()):
        raise ScanError("its position or spacing is not a finite number. Mend the header.")
    if grid.spacing.min() < MIN_SPACING_MM or grid.spacing.max() > MAX_SPACING_MM:
        raise ScanError(
            f"its spacing of {sides_text(grid.spacing)} mm is implausible: "
            f"outside {MIN_SPACING_MM} to {MAX_SPACING_MM} mm. Check the header's units."
        )
    extent = grid.spacing * grid.shape
    if extent.max() > MAX_EXTENT_MM or extent.prod() > MAX_VOLUME_LITRES * MM3_IN_A_LITRE:
        raise ScanError(
            f"it spans {sides_text(extent)} mm; the limits are {MAX_EXTENT_MM} mm a side "
            f"and {MAX_VOLUME_LITRES} litres. Check the spacing in its header."
        )
    if np.abs(grid.axes @ grid.axes.T - np.eye(3)).max() > MAX_AXIS_COSINE:
        raise ScanError("its axes are far from perpendicular. Mend the header's direction matrix.")


def grid_warnings(grid: Grid) -> tuple[str, ...]:
    """What is doubtful about a grid that `check_grid` accepts: thick slices, or a size that no chest CT has."""
    warnings = []
    if grid.spacing.max() > THICK_SLICE_MM + SPACING_ROUNDING_MM:
        warnings.append(
            f"The slices are {grid.spacing.max():.3g} mm apart: small nodules may be missed, and sizes are less exact."
        )
    axial = grid.axial()
    extent = axial.spacing * axial.shape
    field_mm = extent[1:].max()
    is_no_crop = min(axial.shape[1:]) >= WHOLE_SLICE_PIXELS or axial.spacing[1:].max() < FINEST_PIXEL_MM
    is_tiny = field_mm < NARROWEST_FIELD_MM and is_no_crop
    is_huge = field_mm > WIDEST_FIELD_MM or extent[0] > TALLEST_MM
    if is_tiny or is_huge:
        warnings.append(
            f"The scan comes out {sides_text(extent)} mm, an impossible size for a chest CT. {CHECK_SPACING}"
        )
    return tuple(warnings)
