"""What each head should say about a batch. Shapes: B patches, L cells of a patch, n nodules of a patch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.ops import float_function
from nodulenet.training.patch_batch import PatchBatch


@dataclass
class CellTargets:
    cells: Tensor  # [L, 3]
    nearest: Tensor  # [B, L, 6]: the box of the nearest nodule
    positive: Tensor  # [B, L]: weights that sum to 1 for each nodule
    regressed: Tensor  # [B, L]: likewise, over the cells whose peak would report that nodule
    negative: Tensor  # [B, L]: whether the cell is known to be clear of every nodule and ignored finding


def _distances(points: Tensor, centres: Tensor) -> Tensor:
    return (points[None, :, None] - centres[:, None]).norm(dim=3)


def _share(chosen: Tensor) -> Tensor:
    return (chosen / chosen.sum(1, keepdim=True).clamp(min=1)).sum(2)


@float_function
def cell_targets(batch: PatchBatch, stride: int) -> CellTargets:
    side = batch.hu.size(1) // stride
    index = torch.arange(side, device=batch.hu.device)
    cells = torch.cartesian_prod(index, index, index)
    points = (cells + 0.5) * stride
    centres = centres_of(batch.boxes)
    radii = sizes_of(batch.boxes).mean(2)[:, None] / 2
    distances = _distances(points, centres)
    closest = distances.argmin(2)
    in_patch = ((centres >= 0) & (centres < side * stride)).all(2)[:, None]
    own = (closest[..., None] == torch.arange(centres.size(1), device=closest.device)) & in_patch
    # Cells about as near as the nearest all count, since which of them wins is chance.
    central = distances <= torch.maximum(distances.amin(1, keepdim=True) + stride / 8, radii / 3)
    reach = sizes_of(batch.boxes).amax(2)[:, None] / 2 + stride * 0.75
    on_ignored = _distances(points, batch.ignored[..., :3]) < batch.ignored[:, None, :, 3] + stride / 2
    return CellTargets(
        cells,
        batch.boxes.gather(1, closest[..., None].expand(-1, -1, 6)),
        _share(own & central),
        _share(own & (central | (distances < (radii * 0.8).clamp(min=stride * 1.1)))),
        ~(central & in_patch | (distances < reach)).any(2) & ~on_ignored.any(2) & ~batch.unlabelled,
    )


@float_function
def jittered(boxes: Tensor, times: float = 1.0) -> Tensor:
    """True boxes with some `times` screening's errors."""
    sizes = sizes_of(boxes)
    centres = centres_of(boxes) + torch.randn_like(sizes) * (0.35 + 0.035 * sizes) * times
    errors = torch.randn_like(sizes) * 0.07 + torch.randn_like(sizes[:, :1]) * 0.09
    return box_around(centres, sizes * (errors * times).exp())
