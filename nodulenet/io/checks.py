"""What makes a volume safe to read as a chest CT. Errors here name the cause; `read_scan` adds the file."""

from math import prod

import numpy as np

from nodulenet.base.errors import ScanError
from nodulenet.core.scan import Grid

MAX_VOXELS = 2**31  # twice a whole body at 512 x 512 x 4,000
MAX_EXTENT_MM = 4000
MAX_VOLUME_LITRES = 2000  # a whole body in the widest bore is about 1,400
SPACING_MM = (0.05, 15.0)
THICK_SLICE_MM = 3.0
CHECK_SPACING = "If its spacing is wrong, so is every size, and nodules may be missed."
_FIELD_MM = (100, 820)  # what scanners reconstruct
_TALLEST_MM = 2300


def check_dimensions(sizes: tuple[int, ...]) -> None:
    """`sizes` are x, y, z and any further axes."""
    if any(size > 1 for size in sizes[3:]):
        raise ScanError(f"it has shape {sizes}: a time series or several channels. Save one 3D volume.")
    if len(sizes) < 3 or min(sizes[:3]) < 2:
        raise ScanError("it is a single slice. Give the whole series or volume.")
    if prod(sizes) > MAX_VOXELS:
        raise ScanError(f"it claims {sizes} voxels, and the limit is {MAX_VOXELS:,} in all. Check the header.")


def check_grid(grid: Grid) -> None:
    """Needs only a header, so it runs before any voxel is allocated."""
    check_dimensions(grid.shape[::-1])
    if not (np.isfinite(grid.steps).all() and np.isfinite(grid.origin).all()):
        raise ScanError("its position or spacing is not a finite number. Mend the header.")
    if grid.spacing.min() < SPACING_MM[0] or grid.spacing.max() > SPACING_MM[1]:
        raise ScanError(
            f"its spacing of {_sides(grid.spacing)} mm is implausible: outside {SPACING_MM[0]} to {SPACING_MM[1]} mm. "
            "Check the header's units."
        )
    extent = grid.spacing * grid.shape
    if extent.max() > MAX_EXTENT_MM or extent.prod() > MAX_VOLUME_LITRES * 1e6:
        raise ScanError(
            f"it spans {_sides(extent)} mm; the limits are {MAX_EXTENT_MM} mm a side and {MAX_VOLUME_LITRES} litres. "
            "Check the spacing in its header."
        )
    if np.abs(grid.axes @ grid.axes.T - np.eye(3)).max() > 0.6:
        raise ScanError("its axes are far from perpendicular. Mend the header's direction matrix.")


def _sides(zyx: np.ndarray) -> str:
    return " x ".join(f"{side:.4g}" for side in zyx[::-1])


def grid_warnings(grid: Grid) -> tuple[str, ...]:
    warnings = []
    if grid.spacing.max() > THICK_SLICE_MM + 0.01:
        warnings.append(
            f"The slices are {grid.spacing.max():.3g} mm apart: small nodules may be missed, and sizes are less exact."
        )
    axial = grid.axial()
    extent = axial.spacing * axial.shape
    is_tiny = extent[1:].max() < _FIELD_MM[0] and (min(axial.shape[1:]) >= 256 or axial.spacing[1:].max() < 0.2)
    if is_tiny or extent[1:].max() > _FIELD_MM[1] or extent[0] > _TALLEST_MM:
        warnings.append(f"The scan comes out {_sides(extent)} mm, an impossible size for a chest CT. {CHECK_SPACING}")
    return tuple(warnings)
