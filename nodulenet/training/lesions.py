"""Generated lesions with exact masks, for what real data has too little of: masses, and sub-solid nodules."""

import numpy as np
from scipy import ndimage

from nodulenet.core.nodule_outputs import Value
from nodulenet.training.shapes import random_shape

SMALLEST_MM = 4.0
LARGEST_NODULE_MM = 26.0
SMALLEST_MASS_MM = 18.0
LARGEST_MM = 125.0
TYPE_SHARES = {"solid": 0.68, "part-solid": 0.13, "non-solid": 0.19}  # about what comes out


def _mottle(shape: tuple[int, ...], voxels: float, rng: np.random.Generator) -> np.ndarray:
    """Noise of unit spread, with blobs about `voxels` wide."""
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), voxels / 2, mode="wrap", truncate=2)
    return noise / noise.std()


def _share(depth: np.ndarray, edge: float) -> np.ndarray:
    return np.clip(0.5 + depth / np.float32(edge), 0, 1)


def _outside_lung(hu: np.ndarray, voxel_mm: float) -> np.ndarray:
    """The share of each voxel that is wall, mediastinum or diaphragm: dense, and too thick for a vessel."""
    dense = np.clip((hu + 700) / 550, 0, 1)
    is_thick = ndimage.gaussian_filter(dense, max(2.5 / voxel_mm, 0.9), truncate=2) > 0.7
    return dense * ndimage.maximum_filter(is_thick, 3)


def _main_part(mask: np.ndarray) -> np.ndarray:
    """A lesion is one piece, and does not go on beyond a wall."""
    parts, count = ndimage.label(mask > 0.5)
    if count < 2:
        return np.ones_like(mask, bool)
    return ndimage.maximum_filter(parts == np.bincount(parts.ravel())[1:].argmax() + 1, 3)


def _kind(diameter_mm: float, rng: np.random.Generator) -> str:
    subsolid = 0.5 if diameter_mm < 30 else 0.1 * (diameter_mm < 50)
    if rng.random() >= subsolid:
        return "solid"
    return "part-solid" if diameter_mm > 7 and rng.random() < 0.5 else "non-solid"


def add_lesion(
    hu: np.ndarray, centre: np.ndarray, diameter: float, voxel_mm: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, dict[str, Value]] | None:
    """The voxels with a lesion of `diameter` voxels, its mask and its labels; None if too little of it is in lung."""
    shape = random_shape(hu.shape, centre, diameter, rng)
    kind = _kind(diameter * voxel_mm, rng)
    edge = max(rng.uniform(0.8, 2.0) / voxel_mm, rng.uniform(0.5, 1))
    is_plain = rng.random() < 0.3
    is_large = diameter * voxel_mm > 15
    depth = shape.depth
    if is_large and not is_plain and rng.random() < 0.65:  # Cancers are ragged, and creep along vessels and walls.
        density = ndimage.gaussian_filter(np.clip((hu + 800) / 800, 0, 1), rng.uniform(0.6, 2), truncate=2)
        ragged = _mottle(hu.shape, rng.uniform(2, 6), rng) * rng.uniform(0.03, 0.13)
        depth = depth + diameter * (ragged + (density - 0.2) * rng.uniform(0, 0.25))
    share = _share(depth, edge)
    wall = _outside_lung(hu, voxel_mm)
    in_lung = (share * (1 - wall)).sum() / max(share.sum(), 1)
    if in_lung < 0.25:
        return None
    # Most lesions take the shape of the wall that they lie against. Some masses grow through it.
    mask = _share(depth, 1.0)
    if kind != "solid" or in_lung < 0.5 or diameter * voxel_mm < 25 or rng.random() < (0.4 if is_plain else 0.8):
        mask = mask * (1 - wall)
        share = share * (hu < 40) * (1 - wall**4)
    own = _main_part(mask)
    mask = mask * own
    share = share * own
    if (mask > 0.5).sum() < 8:
        return None

    noise = rng.standard_normal(hu.shape, np.float32) * rng.uniform(4, 25)
    mottle = np.zeros_like(hu) if is_plain else _mottle(hu.shape, rng.uniform(1.5, 5), rng)
    is_calcified = kind == "solid" and diameter * voxel_mm < 15 and rng.random() < 0.08
    solid = rng.uniform(350, 900) if is_calcified else rng.normal(35, 35) + mottle * rng.uniform(3, 25)
    lung_hu = float(np.percentile(hu[mask > 0.5], 40))
    if kind == "solid":
        if not is_plain and rng.random() < 0.3:  # A rim of ground glass, or of lung that is pressed together.
            rim = _share(depth + 1 + mottle, 4) * (hu < -500)
            hu = hu + rim * np.float32(rng.uniform(50, 300))
        if not is_plain and is_large and rng.random() < 0.15:  # a cavity
            hollow = random_shape(hu.shape, centre + rng.normal(0, diameter / 12, 3), diameter * 0.4, rng)
            solid = solid - 950 * _share(np.minimum(hollow.depth, depth - 1.5), edge)
        if not is_plain and is_large and rng.random() < 0.3:  # bronchi that stay open
            solid = solid - 800 * _share(_mottle(hu.shape, 1.6, rng) - rng.uniform(1.7, 2.6), 0.8)
        hu = hu + share * (solid + noise - hu)
    else:
        if lung_hu > -620:
            return None
        glass = rng.uniform(max(lung_hu + 130, -820), -420) + mottle * rng.uniform(10, 50) + noise
        if not is_plain:
            share = np.minimum(_share(depth, edge * rng.uniform(1, 2.5)), ndimage.maximum_filter(share, 3))
        # Vessels show through ground glass.
        hu = hu + share * (glass - lung_hu) * np.clip((40 - hu) / (40 - lung_hu), 0, 1.2)
        if kind == "part-solid":
            core_diameter = max(diameter * rng.uniform(0.25, 0.65), 3 / voxel_mm)
            core = random_shape(hu.shape, centre + rng.normal(0, diameter / 14, 3), core_diameter, rng)
            hu = hu + _share(core.depth, edge) * mask * (solid + noise - hu)
    labels: dict[str, Value] = {"type": kind, "calcified": float(is_calcified)}
    if is_plain or shape.is_spiculated:  # Readers would differ over the others.
        labels["spiculated"] = float(shape.is_spiculated)
    return hu.astype(np.float32), mask.astype(np.float32), labels
