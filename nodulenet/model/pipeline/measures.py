"""What follows from masks `[K, M, M, M]`, each of which spans its box."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nodulenet.model.boxes import sizes_of


class Ellipsoids(NamedTuple):
    """Ellipsoids along the axes, in the unit of the boxes that they come from."""

    centres: Tensor  # [K, 3]
    sizes: Tensor  # [K, 3], whole diameters


def cell_centres(boxes: Tensor, side: int) -> Tensor:
    """`[K, 3, side]`: where the centres of a mask's cells lie along each axis."""
    in_cells = torch.arange(side, device=boxes.device) + 0.5
    return boxes[:, :3, None] + in_cells * sizes_of(boxes)[:, :, None] / side


def outer_sum(along: Tensor) -> Tensor:
    """`[K, 3, M]` to `[K, M, M, M]`, by adding the three axes' values."""
    z, y, x = along.unbind(1)
    return z[:, :, None, None] + y[:, None, :, None] + x[:, None, None, :]


def box_of_mask(masks: Tensor, boxes: Tensor) -> Ellipsoids:
    """The ellipsoid with the spread of each mask over `boxes[K, 6]`. Unlike a mask's bounds, it changes smoothly."""
    sharpening_power = 3  # so that haze counts for little
    least_weight = 1e-12  # so that an empty mask can be divided by its sum
    squared_diameter_per_variance = 20  # An ellipsoid's variance is a fifth of its radius squared.

    weights = masks**sharpening_power + least_weight
    profiles = torch.stack([weights.sum([2, 3]), weights.sum([1, 3]), weights.sum([1, 2])], 1)
    profiles = profiles / profiles.sum(2, keepdim=True)
    places = cell_centres(boxes, masks.size(1))
    centres = (profiles * places).sum(2)
    variances = (profiles * (places - centres[:, :, None]).square()).sum(2)
    return Ellipsoids(centres, (squared_diameter_per_variance * variances).sqrt())


def centroids_of(masks: Tensor, boxes: Tensor) -> Tensor:
    """Each mask's centre `[K, 3]`, in the unit of `boxes[K, 6]`. Its shares are squared, so that haze counts less."""
    least_weight = 1e-30  # so that an empty mask has a centre
    weights = masks.square() + least_weight
    profiles = torch.stack([weights.sum([2, 3]), weights.sum([1, 3]), weights.sum([1, 2])], 1)
    return (profiles * cell_centres(boxes, masks.size(1))).sum(2) / profiles.sum(2)


def ellipsoids(shares: Tensor, side: int) -> Tensor:
    """For a model trained without masks: `[K, side, side, side]`, with ellipsoids that fill `shares[K, 3]` of it."""
    edge_cells = 2  # over which an ellipsoid that fills its mask fades from 1 to 0
    reach = (torch.arange(side, device=shares.device) + 0.5) * 2 / side - 1
    radius = outer_sum((reach / shares[:, :, None]).square()).sqrt()
    depth_cells = (1 - radius) * side / 2
    return (0.5 + depth_cells / edge_cells).clamp(0, 1)


def within_volume(masks: Tensor, boxes: Tensor, extent: Tensor) -> Tensor:
    """The masks, cut to the volume's `extent[3]`, in the unit of `boxes[K, 6]`.

    Past the volume's border the network saw a repeated edge; nothing there may count towards a size.
    """
    cell = sizes_of(boxes)[:, :, None] / masks.size(1)
    starts = cell_centres(boxes, masks.size(1)) - cell / 2
    inside = (torch.minimum(starts + cell, extent[:, None]) - starts.clamp(min=0)) / cell
    z, y, x = inside.clamp(0, 1).unbind(1)
    return masks * z[:, :, None, None] * y[:, None, :, None] * x[:, None, None, :]


def volumes_of(masks: Tensor, boxes: Tensor) -> Tensor:
    """Each mask's volume `[K]`, in the unit of `boxes[K, 6]` cubed."""
    return masks.mean([1, 2, 3]) * sizes_of(boxes).prod(1)


def diameters_of(masks: Tensor, boxes: Tensor) -> Tensor:
    """`[K]`: the diameter of a ball of each mask's volume, in the unit of `boxes[K, 6]`."""
    return (volumes_of(masks, boxes) * (6 / math.pi)) ** (1 / 3)


def _glass_hu(hu: Tensor, masks: Tensor) -> Tensor:
    """`[K]`: the density of each nodule's ground glass, from flat `hu` and `masks`, both `[K, V]`."""
    interior_power = 8  # The mask's edge is partly lung.
    glass_below_hu = -200
    fade_hu = 100
    usual_glass_hu = -600  # It counts as one more cell, for a nodule that has no glass.
    thinnest_glass_hu = -650
    densest_glass_hu = -400

    glassy = masks**interior_power * ((glass_below_hu - hu) / fade_hu).clamp(0, 1)
    mean_hu = ((glassy * hu).sum(1) + usual_glass_hu) / (glassy.sum(1) + 1)
    return mean_hu.clamp(thinnest_glass_hu, densest_glass_hu)


def solid_share(hu: Tensor, masks: Tensor) -> Tensor:
    """`[K]`: the share of each mask that stands out from its own ground glass. `hu` is `[K, 2M, 2M, 2M]`."""
    for axis in range(1, 4):
        masks = torch.stack([masks, masks], axis + 1).flatten(axis, axis + 1)
    hu = hu.flatten(1)
    masks = masks.flatten(1)

    tissue_hu = 30
    # From glass to tissue, a cell turns solid a little under halfway, and gradually, since blur shrinks a small core.
    ramp_start = 0.2
    ramp_length = 0.42
    least_mask_cells = 1e-6
    glass_hu = _glass_hu(hu, masks)[:, None]
    towards_tissue = (hu - glass_hu) / (tissue_hu - glass_hu)
    solid = ((towards_tissue - ramp_start) / ramp_length).clamp(0, 1)
    return (masks * solid).sum(1) / (masks.sum(1) + least_mask_cells)


def holds(masks: Tensor, boxes: Tensor, points: Tensor, above: float = 0.3) -> Tensor:
    """`[K, L]`: whether each mask is over `above` at each of `points[L, 3]`, in the unit of `boxes[K, 6]`."""
    side = masks.size(1)
    cells = ((points[None] - boxes[:, None, :3]) / sizes_of(boxes)[:, None] * side).floor()
    is_in_box = ((cells >= 0) & (cells < side)).all(2)
    z, y, x = cells.nan_to_num(0.0).clamp(0, side - 1).long().unbind(2)
    values = masks.flatten(1).gather(1, (z * side + y) * side + x)
    return (values > above) & is_in_box
