"""Making a patch look as if another scanner had made it, of another patient. None of this moves a label."""

import numpy as np
import torch
from scipy import ndimage

from nodulenet.core.config import AugmentConfig
from nodulenet.core.scan import AIR_HU
from nodulenet.training.patches import Patch
from nodulenet.training.ranges import Range

# A patch's usual lung value is a low percentile of its voxels, raised a little.
_LUNG_PERCENTILE = 20
_LUNG_PERCENTILE_HU = Range(-950, -750)
_LUNG_ABOVE_PERCENTILE_HU = 30
_FAINT_VESSEL_CONTRAST_HU = 70
_AERATED_BELOW_HU = -350  # Nothing denser changes with a breath.
_EMPTIED_SHARE = 0.7
_EMPTIED_LUNG_HU = Range(-1005, -950)
_EMPTIED_TEXTURE_KEPT = Range(0.1, 0.4)  # of the contrast between lung and air
_EMPTIED_VESSEL_CONTRAST_HU = Range(15, 60)
_EXHALED_RISE_HU = Range(50, 150)
_EXHALED_VESSEL_CONTRAST_HU = 50

_BLUR_VOXELS = 0.8
_BLUR_TRUNCATE_SIGMAS = 2.5
_DETAIL_GAIN = Range(0.2, 2.2)  # Under 1 blurs, and over 1 sharpens.

_NOISY_SHARE = 0.5
_GRAINY_SHARE = 0.6  # of noisy patches; the others have white noise
_GRAIN_ALONG_Z_VOXELS = Range(0.3, 1)
_GRAIN_IN_PLANE_VOXELS = 0.5
_GRAIN_TRUNCATE_SIGMAS = 2

_THICK_SLICE_MM = Range(2, 5.6)
_AIR_TO_WATER_HU = 1000


def _thick_slices(hu: np.ndarray, thickness: float, phase: float) -> np.ndarray:
    """Averages into slices, then interpolates between them as prediction would."""
    position = np.arange(len(hu)) + 0.5
    centres = np.arange(-phase * thickness, len(hu) + thickness, thickness)
    distance = np.abs(position - centres.clip(0.5, len(hu) - 0.5)[:, None])
    average = np.clip(thickness / 2 + 0.5 - distance, 0, 1)
    interpolate = np.clip(1 - np.abs(position[:, None] - centres) / thickness, 0, 1)
    weights = interpolate @ (average / average.sum(1, keepdims=True))
    return np.einsum("ij,jyx->iyx", weights.astype(np.float32), hu)


def usual_lung_hu(hu: np.ndarray) -> float:
    """The value of aerated lung in a patch."""
    every_other_voxel = hu[::2, ::2, ::2]
    dark_hu = np.percentile(every_other_voxel, _LUNG_PERCENTILE)
    return float(np.clip(dark_hu, *_LUNG_PERCENTILE_HU)) + _LUNG_ABOVE_PERCENTILE_HU


def vary_aeration(patch: Patch, rng: np.random.Generator) -> None:
    """Empties the lung, down to the plain air of a physical phantom, or makes it as dense as after breathing out."""
    hu = patch.hu.numpy()
    usual_hu = usual_lung_hu(hu)
    if rng.random() < _EMPTIED_SHARE:
        lung_hu = _EMPTIED_LUNG_HU.draw(rng)
        air_hu = lung_hu - (usual_hu - AIR_HU) * _EMPTIED_TEXTURE_KEPT.draw(rng)
        vessel_hu = lung_hu + _EMPTIED_VESSEL_CONTRAST_HU.draw(rng)
    else:
        lung_hu = usual_hu + _EXHALED_RISE_HU.draw(rng)
        air_hu = lung_hu - (usual_hu - AIR_HU)
        vessel_hu = lung_hu + _EXHALED_VESSEL_CONTRAST_HU
    before = [AIR_HU, usual_hu, usual_hu + _FAINT_VESSEL_CONTRAST_HU, _AERATED_BELOW_HU]
    after = [air_hu, lung_hu, vessel_hu, _AERATED_BELOW_HU]
    changed = np.interp(hu, before, after).astype(np.float32)
    patch.hu = torch.from_numpy(np.where(hu < _AERATED_BELOW_HU, changed, hu))


def _with_another_kernel(hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    smooth = ndimage.gaussian_filter(hu, (0, _BLUR_VOXELS, _BLUR_VOXELS), truncate=_BLUR_TRUNCATE_SIGMAS)
    return smooth + (hu - smooth) * np.float32(_DETAIL_GAIN.draw(rng))


def _with_noise(hu: np.ndarray, largest_spread_hu: float, rng: np.random.Generator) -> np.ndarray:
    noise = rng.standard_normal(hu.shape, np.float32)
    if rng.random() < _GRAINY_SHARE:
        sigmas = (_GRAIN_ALONG_Z_VOXELS.draw(rng), _GRAIN_IN_PLANE_VOXELS, _GRAIN_IN_PLANE_VOXELS)
        noise = ndimage.gaussian_filter(noise, sigmas, truncate=_GRAIN_TRUNCATE_SIGMAS)
    spread_hu = Range(0, largest_spread_hu).draw_mostly_low(rng)
    return hu + noise * np.float32(spread_hu / noise.std())


def _with_shifted_values(hu: np.ndarray, largest_shift_hu: float, rng: np.random.Generator) -> np.ndarray:
    air_shift, tissue_shift = rng.uniform(-largest_shift_hu, largest_shift_hu, 2)
    slope = 1 + (tissue_shift - air_shift) / _AIR_TO_WATER_HU
    return hu * np.float32(slope) + np.float32(tissue_shift)


def vary_appearance(patch: Patch, config: AugmentConfig, voxel_mm: float, rng: np.random.Generator) -> None:
    """Changes the patch's sharpness, noise, slice thickness and values, in place."""
    hu = patch.hu.numpy()
    if rng.random() < config.blur:
        hu = _with_another_kernel(hu, rng)
    if config.noise_hu and rng.random() < _NOISY_SHARE:
        hu = _with_noise(hu, config.noise_hu, rng)
    thickness = _THICK_SLICE_MM.draw(rng) / voxel_mm
    if rng.random() < config.thick_slices and thickness > max(patch.slice_voxels, 1):
        hu = _thick_slices(hu, thickness, phase=rng.random())
        patch.slice_voxels = thickness
    patch.hu = torch.from_numpy(_with_shifted_values(hu, config.intensity_hu, rng))
