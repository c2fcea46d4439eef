"""What makes a volume safe to read as a chest CT. Errors here name the cause; `read_scan` adds the file."""

from math import prod

import numpy as np

from nodulenet.errors import ScanError
from nodulenet.scan import Grid

MAX_VOXELS = 2**31  # twice a whole body at 512 x 512 x 4,000
MAX_EXTENT_MM = 4000
MAX_VOLUME_LITRES = 2000  # a whole body in the widest bore is about 1,400
SPACING_MM = (0.05, 15.0)
THICK_SLICE_MM = 3.0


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


def as_hounsfield(values: np.ndarray) -> np.ndarray:
    """The values as int16 or float32, if they look like Hounsfield units."""
    if values.dtype.kind not in "iuf":
        raise ScanError(f"its voxels are {values.dtype}, not plain numbers. Give a CT in Hounsfield units.")
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ScanError("it holds NaN or infinite values. Replace them, with -1024 (air) outside the body.")
    stride = max(1, round((values.size / 2e5) ** (1 / 3)))
    sample = values[::stride, ::stride, ::stride]
    # A scanner pads with one constant, which may pass for air.
    unpadded = sample[sample > low] if np.any(sample > low) else sample
    has_air = np.mean((unpadded > -1100) & (unpadded < -300)) > 0.005
    upper = np.percentile(unpadded, 90)
    if low > -300 or (not has_air and upper > 700) or (upper < -700 and np.percentile(unpadded, 25) < -1200):
        guess = (
            "it seems to be offset by 1024"
            if upper > 700 or upper < -700
            else "it may have been windowed or normalised"
        )
        raise ScanError(
            f"its values ({low:g} to {high:g}) are not Hounsfield units, where air is -1000 and water 0; {guess}. "
            "Give the original CT."
        )
    return values if values.dtype == np.int16 else values.astype(np.float32, copy=False)


def slice_warnings(grid: Grid) -> tuple[str, ...]:
    step = grid.spacing.max()
    if step <= THICK_SLICE_MM + 0.01:
        return ()
    return (f"The slices are {step:.3g} mm apart: small nodules may be missed, and sizes are less exact.",)
