"""What follows from masks `[K, M, M, M]`, each of which spans its box."""

import torch
from torch import Tensor

from nodulenet.model.boxes import sizes_of
from nodulenet.pipeline.loops import RowMap
from nodulenet.pipeline.resample import extent_of


def _cell_centres(boxes: Tensor, side: int) -> Tensor:
    """`[K, 3, side]`"""
    return boxes[:, :3, None] + (torch.arange(side, device=boxes.device) + 0.5) * sizes_of(boxes)[:, :, None] / side


def _outer(along: Tensor) -> Tensor:
    """`[K, 3, M]` to `[K, M, M, M]`, by adding the three axes' values."""
    z, y, x = along.unbind(1)
    return z[:, :, None, None] + y[:, None, :, None] + x[:, None, None, :]


def box_of_mask(masks: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and sides of the ellipsoid with each mask's spread. Unlike its bounds, they change smoothly."""
    weights = masks**3 + 1e-12
    profiles = torch.stack([weights.sum([2, 3]), weights.sum([1, 3]), weights.sum([1, 2])], 1)
    profiles = profiles / profiles.sum(2, keepdim=True)
    places = _cell_centres(boxes, masks.size(1))
    centres = (profiles * places).sum(2)
    variances = (profiles * (places - centres[:, :, None]).square()).sum(2)
    return centres, (20 * variances).sqrt()  # An ellipsoid's variance is a fifth of its radius squared.


def ellipsoids(shares: Tensor, side: int) -> Tensor:
    """For a model trained without masks: the ellipsoid in each tight box, which fills `shares` of the mask's sides."""
    reach = (torch.arange(side, device=shares.device) + 0.5) * 2 / side - 1
    radius = _outer((reach / shares[:, :, None]).square()).sqrt()
    return (0.5 + (1 - radius) * side / 4).clamp(0, 1)


def within_volume(masks: Tensor, boxes: Tensor, extent: Tensor) -> Tensor:
    """Past the volume's border the network saw a repeated edge; nothing there may count towards a size."""
    cell = sizes_of(boxes)[:, :, None] / masks.size(1)
    starts = _cell_centres(boxes, masks.size(1)) - cell / 2
    inside = (torch.minimum(starts + cell, extent[:, None]) - starts.clamp(min=0)) / cell
    z, y, x = inside.clamp(0, 1).unbind(1)
    return masks * z[:, :, None, None] * y[:, None, :, None] * x[:, None, None, :]


def volumes_of(masks: Tensor, boxes: Tensor) -> Tensor:
    return masks.mean([1, 2, 3]) * sizes_of(boxes).prod(1)


def solid_share(hu: Tensor, masks: Tensor) -> Tensor:
    """The share of each mask that stands out from its own ground glass. `hu` is twice as fine."""
    for axis in range(1, 4):
        masks = torch.stack([masks, masks], axis + 1).flatten(axis, axis + 1)
    hu = hu.flatten(1)
    masks = masks.flatten(1)
    glassy = masks**8 * ((-200 - hu) / 100).clamp(0, 1)
    glass_hu = ((glassy * hu).sum(1) - 600) / (glassy.sum(1) + 1)
    glass_hu = glass_hu.clamp(-650, -400)[:, None]
    # A little under halfway, and gradual, since blur shrinks a small core.
    solid = (((hu - glass_hu) / (30 - glass_hu) - 0.2) / 0.42).clamp(0, 1)
    return (masks * solid).sum(1) / (masks.sum(1) + 1e-6)


def holds(masks: Tensor, boxes: Tensor, points: Tensor) -> Tensor:
    """`[K, L]`: whether each mask holds each point."""
    side = masks.size(1)
    cells = ((points[None] - boxes[:, None, :3]) / sizes_of(boxes)[:, None] * side).floor()
    z, y, x = cells.nan_to_num(0.0).clamp(0, side - 1).long().unbind(2)
    return (masks.flatten(1).gather(1, (z * side + y) * side + x) > 0.3) & ((cells >= 0) & (cells < side)).all(2)


class PleuraDistance(RowMap):
    """From the lungs' shares and rows of a box and its mask, to the gap between nodule and lung surface."""

    def __init__(self, mask_size: int) -> None:
        super().__init__(1)
        self.mask_size = mask_size
        self.cpu_batch = 1
        self.gpu_batch = 16

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        side = self.mask_size
        cell_mm = spacing[0]
        boxes = rows[:, :6]
        masks = rows[:, 6:].unflatten(1, [side, side, side])
        centres = box_of_mask(masks, boxes)[0]
        z, y, x = [
            ((torch.arange(volume.size(axis), device=rows.device) + 0.5) * cell_mm - centres[:, axis, None]).square()
            for axis in range(3)
        ]
        # The surface lies beyond the centre of a cell that is mostly lung, and short of one that is mostly not.
        beyond = ((volume - 0.5) * cell_mm).masked_fill(volume > 0.75, 1e4)
        to_cells = (z[:, :, None, None] + y[:, None, :, None] + x[:, None, None, :]).sqrt()
        distance, flat = (to_cells + beyond).flatten(1).min(1)
        sides = extent_of(volume).long()
        nearest = torch.stack([flat // (sides[1] * sides[2]), flat // sides[2] % sides[1], flat % sides[2]], 1)
        heading = (nearest + 0.5) * cell_mm - centres
        heading = heading / heading.square().sum(1, keepdim=True).sqrt().clamp(min=1e-3)
        along = _outer((_cell_centres(boxes, side) - centres[:, :, None]) * heading[:, :, None])
        reach = (along + (masks - 0.5) * sizes_of(boxes).mean(1)[:, None, None, None] / side) * (masks > 0.5)
        return (distance - reach.flatten(1).amax(1)).clamp(min=0)[:, None]
