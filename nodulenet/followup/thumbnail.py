"""What registration needs of a scan: its lungs on coarse cells, small enough to keep for many."""

from dataclasses import dataclass

import numpy as np
import scipy  # It loads its parts on first use, which most runs are spared.

from nodulenet.core.scan import Grid, Scan

CELL_MM = 4.0
LUNG_HU = -850  # Every thumbnail's lung is brought to this: it is denser after breathing out, which is no motion.
_AIR_HU = -1000.0
_BONE_HU = 200.0
_DENSEST_LUNG_HU = -500
_AIR_BELOW_LUNG_HU = 200
_MARGIN_CELLS = 6


@dataclass(frozen=True)
class Thumbnail:
    """The lungs' box, with a margin."""

    hu: np.ndarray  # `[D, H, W]`, in whole HU
    is_lung: np.ndarray
    cells: Grid


def _averaged(hu: np.ndarray, spacing: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cells of `CELL_MM`. Picking voxels would keep noise, and lose vessels."""
    weights = []
    for voxels, step, cells in zip(hu.shape, spacing, shape):
        distance = np.abs((np.arange(cells)[:, None] + 0.5) * CELL_MM - (np.arange(voxels) + 0.5) * step)
        tent = np.clip(1 - distance / max(CELL_MM, step), np.finfo(np.float32).eps, None).astype(np.float32)
        weights.append(tent / tent.sum(1, keepdims=True))
    planes = np.stack([weights[1] @ plane.clip(_AIR_HU, _BONE_HU).astype(np.float32) @ weights[2].T for plane in hu])
    return np.tensordot(weights[0], planes, 1)


def thumbnail_of(scan: Scan, is_lung: np.ndarray) -> Thumbnail:
    """`is_lung` is on `scan.axial()`'s grid of `CELL_MM`. Where there is none, as in a crop, all of it counts."""
    axial = scan.axial()
    cells = axial.grid.isotropic(CELL_MM)
    is_lung = is_lung if is_lung.any() else np.ones(cells.shape, bool)
    (box,) = scipy.ndimage.find_objects(is_lung.astype(np.uint8))
    region = tuple(slice(max(part.start - _MARGIN_CELLS, 0), part.stop + _MARGIN_CELLS) for part in box)
    hu = _averaged(axial.hu, axial.grid.spacing, cells.shape)[region]
    own_lung_hu = min(float(np.median(hu[is_lung[region]])), _DENSEST_LUNG_HU)
    own_levels = [own_lung_hu - _AIR_BELOW_LUNG_HU, own_lung_hu, 0, _BONE_HU]
    levelled = np.interp(hu, own_levels, [LUNG_HU - _AIR_BELOW_LUNG_HU, LUNG_HU, 0, _BONE_HU])
    corner = [part.start for part in region]
    return Thumbnail(levelled.round().astype(np.int16), is_lung[region], cells.crop(corner, hu.shape))
