"""How each finding lies to the lungs: how far from their surface, and whether in them at all."""

from typing import NamedTuple

import torch
from torch import Tensor

from nodulenet.model.boxes import sizes_of
from nodulenet.model.pipeline.loops import RowMap
from nodulenet.model.pipeline.measures import box_of_mask, cell_centres, outer_sum
from nodulenet.model.pipeline.resample import cut_windows, extent_of, unravel


class Contacts(NamedTuple):
    """Of K findings."""

    gaps_mm: Tensor  # [K], to the lung's surface
    most_lung: Tensor  # [K]: the largest share of lung at any place within the outline
    mean_lung: Tensor  # [K]: the share of the finding's volume that is inside the lungs


class LungContact(RowMap):
    """Holds each mask against the lungs' coarse cells."""

    def __init__(self, mask_size: int) -> None:
        super().__init__(width=3)
        self.mask_size = mask_size
        self.cpu_batch = 1
        self.gpu_batch = 16
        self.edge_share = 0.5  # of a lung's cell or a mask's, where the surface passes through its centre
        self.outlined_above_share = 0.25  # of a mask's peak
        self.interior_above_share = 0.75
        self.unreachable_mm = 1e4  # Added to the lung's interior, so that it is nearest only if there is nothing else.
        self.shortest_heading_mm = 1e-3
        self.least_mask_sum = 1e-6  # so that an empty mask can be divided by

    def of(self, lung_shares: Tensor, cell_mm: Tensor, boxes_mm: Tensor, masks: Tensor) -> Contacts:
        """From `lung_shares[D, H, W]` in cubes of `cell_mm[3]`, and `masks[K, M, M, M]` over `boxes_mm[K, 6]`."""
        results = self.forward(lung_shares, cell_mm, torch.cat([boxes_mm, masks.flatten(1)], 1))
        return Contacts(results[:, 0], results[:, 1], results[:, 2])

    def found_no_surface(self, gaps_mm: Tensor) -> Tensor:
        """`[K]`: whether a gap means nothing, because every cell was inside the lung."""
        return gaps_mm > self.unreachable_mm / 2

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        """`[B, 3]`: the fields of `Contacts`, for a batch of the rows that `of` makes."""
        side = self.mask_size
        boxes = rows[:, :6]
        masks = rows[:, 6:].unflatten(1, [side, side, side])
        gaps_mm = self._gaps_mm(volume, spacing[0], boxes, masks)
        most, mean = self._lung_shares(volume, spacing[0], boxes, masks)
        return torch.stack([gaps_mm, most, mean], 1)

    def _lung_shares(self, volume: Tensor, cell_mm: Tensor, boxes: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        step_mm = sizes_of(boxes) / self.mask_size
        lung = cut_windows(volume, boxes[:, :3] / step_mm, step_mm / cell_mm, self.mask_size).flatten(1)
        masks = masks.flatten(1)
        most = (lung * (masks >= self.outlined_above_share * masks.amax(1, keepdim=True))).amax(1)
        return most, (lung * masks).sum(1) / masks.sum(1).clamp(min=self.least_mask_sum)

    def _gaps_mm(self, volume: Tensor, cell_mm: Tensor, boxes: Tensor, masks: Tensor) -> Tensor:
        centres, sizes = box_of_mask(masks, boxes)
        z, y, x = [
            ((torch.arange(volume.size(axis), device=boxes.device) + 0.5) * cell_mm - centres[:, axis, None]).square()
            for axis in range(3)
        ]
        to_cells = (z[:, :, None, None] + y[:, None, :, None] + x[:, None, None, :]).sqrt()
        # The segmenter may take a calcified core for bone, and the edge of that hole is no pleura.
        to_cells = to_cells.masked_fill(to_cells < sizes.amin(1)[:, None, None, None] / 2, self.unreachable_mm)
        # The surface lies beyond the centre of a cell that is mostly lung, and short of one that is mostly not.
        beyond = (volume - self.edge_share) * cell_mm
        beyond = beyond.masked_fill(volume > self.interior_above_share, self.unreachable_mm)
        distance, flat = (to_cells + beyond).flatten(1).min(1)
        nearest = unravel(flat, extent_of(volume).long())
        reach = self._reach_towards((nearest + 0.5) * cell_mm, centres, boxes, masks)
        return (distance - reach).clamp(min=0)

    def _reach_towards(self, targets: Tensor, centres: Tensor, boxes: Tensor, masks: Tensor) -> Tensor:
        """`[K]`: how many millimetres each mask extends from its centre in the direction of its target."""
        side = self.mask_size
        heading = targets - centres
        heading = heading / heading.square().sum(1, keepdim=True).sqrt().clamp(min=self.shortest_heading_mm)
        along = outer_sum((cell_centres(boxes, side) - centres[:, :, None]) * heading[:, :, None])
        beyond = (masks - self.edge_share) * sizes_of(boxes).mean(1)[:, None, None, None] / side
        return ((along + beyond) * (masks > self.edge_share)).flatten(1).amax(1)
