"""Copy-paste augmentation: a real nodule, warped, in another lung. Generated lesions are too regular to replace it."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from nodulenet.model.boxes import centres_of, sizes_of
from nodulenet.training.appearance import usual_lung_hu
from nodulenet.training.lesions import AIRY_BELOW_HU, SOFT_TISSUE_HU, main_part, outside_lung
from nodulenet.training.patches import MASK_LEVEL, Patch, box_of, centre_within

_WARP_NODES = 5  # along each side of a patch
_WARP_SPREAD = 0.1  # at most, as a share of the nodule's longest side
_EDGE_BLUR_VOXELS = 0.8
_EDGE_GAIN = 3  # on the blurred mask, so that the nodule itself is pasted in full
_SURROUNDINGS_BLUR_VOXELS = 2.2  # Spicules and a ground-glass halo lie outside the readers' outline.
_SURROUNDINGS_GAIN = 6
_FAINTEST_SURROUNDINGS_HU = 70  # above the lung; anything fainter may be noise
_WIDEST_VESSEL_VOXELS = 5  # that is not taken for the wall, and so stays inside the mask
_LEAST_IN_AIR = 0.6  # of the nodule's volume
_SMALL_LEAST_IN_AIR = 0.85  # or what shows of it is a bump on a vessel
_SMALL_BELOW_VOXELS = 150


def _warped(nodule: Patch, centre: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The patch's HU and mask under an elastic deformation that also moves its nodule to `centre[3]`."""
    assert nodule.mask is not None
    side = len(nodule.hu)
    spread = rng.uniform(0, _WARP_SPREAD) * float(sizes_of(nodule.boxes[0]).max())
    nodes = torch.from_numpy(rng.normal(0, spread, (3, *[_WARP_NODES] * 3))).float()
    shift: Tensor = centres_of(nodule.boxes[0]) - torch.from_numpy(centre).float()
    nodes += torch.from_numpy(np.indices(nodes.shape[1:]) / (_WARP_NODES - 1) * (side - 1)).float()
    nodes += shift[:, None, None, None]
    # grid_sample takes x, y, z, each from -1 to 1.
    grid = F.interpolate((nodes.flip(0) * (2 / (side - 1)) - 1)[None], side, mode="trilinear", align_corners=True)
    both = torch.stack([nodule.hu, nodule.mask])[None]
    hu, mask = F.grid_sample(both, grid.permute(0, 2, 3, 4, 1), padding_mode="border", align_corners=True)[0]
    return hu.numpy(), mask.numpy()


def _excess_hu(hu: np.ndarray, mask: np.ndarray, lung_hu: float, voxel_mm: float) -> np.ndarray:
    """How much denser than lung the nodule and its surroundings are, without the chest wall beside it."""
    own = np.minimum(ndimage.gaussian_filter(mask, _EDGE_BLUR_VOXELS, truncate=2.5) * _EDGE_GAIN, 1)
    near = np.minimum(ndimage.gaussian_filter(mask, _SURROUNDINGS_BLUR_VOXELS, truncate=2.5) * _SURROUNDINGS_GAIN, 1)
    wall = outside_lung(np.where(mask > MASK_LEVEL, np.float32(lung_hu), hu), voxel_mm)
    excess = hu - np.float32(lung_hu)
    surroundings = near * (1 - wall) * np.maximum(excess - _FAINTEST_SURROUNDINGS_HU, 0)
    return np.maximum(np.maximum(mask, own * (1 - wall)) * excess, surroundings)


def paste_nodule(nodule: Patch, lung: Patch, spacing_mm: float, rng: np.random.Generator) -> Patch | None:
    """The first nodule of one patch at the target of another. None if too little of it is in aerated lung there.

    It keeps its size in voxels, so in a patch that is zoomed further out it becomes a mass.
    """
    centre = centre_within(lung, float(sizes_of(nodule.boxes[0]).max()), rng)
    hu, whole = _warped(nodule, centre, rng)
    host = lung.hu.numpy()
    in_lung = whole * (1 - outside_lung(host, lung.zoom * spacing_mm))
    mask = np.minimum(whole, ndimage.grey_closing(in_lung, _WIDEST_VESSEL_VOXELS))
    if mask.max() <= MASK_LEVEL:
        return None
    mask *= main_part(mask, centre)
    least_in_air = _LEAST_IN_AIR if whole.sum() > _SMALL_BELOW_VOXELS else _SMALL_LEAST_IN_AIR
    if len(lung.boxes) or mask[host < AIRY_BELOW_HU].sum() < least_in_air * whole.sum():
        return None
    lung_hu = usual_lung_hu(hu)
    # Only air is filled, so vessels show through ground glass, and the wall stays as it is.
    air = np.clip((SOFT_TISSUE_HU - host) / np.float32(SOFT_TISSUE_HU - lung_hu), 0, None)
    pasted = host + air * _excess_hu(hu, whole, lung_hu, nodule.zoom * spacing_mm)
    return replace(
        lung, hu=torch.from_numpy(pasted), boxes=box_of(mask), labels=nodule.labels, mask=torch.from_numpy(mask)
    )
