"""Making a patch look as if another scanner had made it, of another patient. None of this moves a label."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from nodulenet.core.config import AugmentConfig
from nodulenet.training.patches import Patch


def _thick_slices(hu: np.ndarray, thickness: float, phase: float) -> np.ndarray:
    """Averages into slices, then interpolates between them as prediction would."""
    position = np.arange(len(hu)) + 0.5
    centres = np.arange(-phase * thickness, len(hu) + thickness, thickness)
    distance = np.abs(position - centres.clip(0.5, len(hu) - 0.5)[:, None])
    average = np.clip(thickness / 2 + 0.5 - distance, 0, 1)
    interpolate = np.clip(1 - np.abs(position[:, None] - centres) / thickness, 0, 1)
    weights = interpolate @ (average / average.sum(1, keepdims=True))
    return np.einsum("ij,jyx->iyx", weights.astype(np.float32), hu)


def vary_aeration(patch: Patch, rng: np.random.Generator) -> None:
    """Empties the lung, down to the plain air of a physical phantom, or makes it as dense as after breathing out."""
    hu = patch.hu.numpy()
    usual = float(np.clip(np.percentile(hu[::2, ::2, ::2], 20), -950, -750)) + 30
    if rng.random() < 0.7:
        wanted = rng.uniform(-1005, -950)
        levels = [wanted - (usual + 1024) * rng.uniform(0.1, 0.4), wanted, wanted + rng.uniform(15, 60)]
    else:
        wanted = usual + rng.uniform(50, 150)
        levels = [wanted - (usual + 1024), wanted, wanted + 50]
    lung = np.interp(hu, [-1024, usual, usual + 70, -350], [*levels, -350]).astype(np.float32)
    patch.hu = torch.from_numpy(np.where(hu < -350, lung, hu))


def vary_appearance(patch: Patch, config: AugmentConfig, voxel_mm: float, rng: np.random.Generator) -> None:
    hu = patch.hu.numpy()
    if rng.random() < config.blur:
        smooth = ndimage.gaussian_filter(hu, (0, 0.8, 0.8), truncate=2.5)
        hu = smooth + (hu - smooth) * np.float32(rng.uniform(0.2, 2.2))
    if config.noise_hu and rng.random() < 0.5:
        noise = rng.standard_normal(hu.shape, np.float32)
        if rng.random() < 0.6:
            noise = ndimage.gaussian_filter(noise, (rng.uniform(0.3, 1), 0.5, 0.5), truncate=2)
        hu = hu + noise * np.float32(config.noise_hu * rng.random() ** 2 / noise.std())
    thickness = (2 + 3 * rng.random() ** 2) / voxel_mm
    if rng.random() < config.thick_slices and thickness > max(patch.slice_voxels, 1):
        hu = _thick_slices(hu, thickness, rng.random())
        patch.slice_voxels = thickness
    air, tissue = rng.uniform(-config.intensity_hu, config.intensity_hu, 2)
    patch.hu = torch.from_numpy(hu * np.float32(1 + (tissue - air) / 1000) + np.float32(tissue))


def paste_nodule(nodule: Patch, lung: Patch) -> Patch:
    """The first nodule of one patch in the surroundings of another. Its soft edge comes along."""
    assert nodule.mask is not None
    share = torch.from_numpy(ndimage.gaussian_filter(nodule.mask.numpy(), 0.8, truncate=2.5) * 3).clamp(max=1)
    hu = lung.hu + share * (nodule.hu - lung.hu).clamp(min=0)
    return replace(lung, hu=hu, boxes=torch.cat([nodule.boxes[:1], lung.boxes]), labels=nodule.labels, mask=nodule.mask)
