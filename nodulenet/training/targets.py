"""What each head should say about a batch. Shapes: B patches, L cells of a patch, n nodules of a patch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.ops import float_function
from nodulenet.training.patch_batch import PatchBatch

# Distances from a nodule's centre, in cells or in its radii.
_CENTRAL_TIE_CELLS = 1 / 8
_CENTRAL_PARTS_OF_RADIUS = 3  # The innermost is central.
_REGRESSED_RADII = 0.8
_REGRESSED_LEAST_CELLS = 1.1
# Distances from a finding's surface, beyond which a cell is negative.
_NODULE_MARGIN_CELLS = 0.75
_IGNORED_MARGIN_CELLS = 0.5

# The spreads of screening's errors.
_CENTRE_ERROR_VOXELS = 0.35
_CENTRE_ERROR_PER_SIZE = 0.035
_LOG_SIDE_ERROR = 0.07  # of each side alone
_LOG_SCALE_ERROR = 0.09  # of all three together


@dataclass
class CellTargets:
    """What screening should say at each cell. Boxes are in the patch's voxels."""

    cells: Tensor  # [L, 3]
    nearest: Tensor  # [B, L, 6]: the box of the nearest nodule
    positive: Tensor  # [B, L]: weights that sum to 1 for each nodule
    regressed: Tensor  # [B, L]: likewise, over the cells whose peak would report that nodule
    negative: Tensor  # [B, L]: whether the cell is known to be clear of every nodule and ignored finding


def _distances(points: Tensor, centres: Tensor) -> Tensor:
    """`[B, L, n]` from `points[L, 3]` to `centres[B, n, 3]`."""
    return (points[None, :, None] - centres[:, None]).norm(dim=3)


def _share(chosen: Tensor) -> Tensor:
    """`[B, L]`: a weight of 1 for each nodule, spread over the cells that `chosen[B, L, n]` gives it."""
    cells_per_nodule = chosen.sum(1, keepdim=True).clamp(min=1)
    return (chosen.float() / cells_per_nodule).sum(2)


@float_function
def cell_targets(batch: PatchBatch, stride: int) -> CellTargets:
    """The targets of cells that are `stride` voxels a side."""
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
    about_nearest = distances.amin(1, keepdim=True) + stride * _CENTRAL_TIE_CELLS
    central = distances <= torch.maximum(about_nearest, radii / _CENTRAL_PARTS_OF_RADIUS)
    inner = distances < (radii * _REGRESSED_RADII).clamp(min=stride * _REGRESSED_LEAST_CELLS)

    reach = sizes_of(batch.boxes).amax(2)[:, None] / 2 + stride * _NODULE_MARGIN_CELLS
    on_nodule = (central & in_patch) | (distances < reach)
    ignored_reach = batch.ignored_radii[:, None] + stride * _IGNORED_MARGIN_CELLS
    on_ignored = _distances(points, batch.ignored_centres) < ignored_reach
    return CellTargets(
        cells=cells,
        nearest=batch.boxes.gather(1, closest[..., None].expand(-1, -1, batch.boxes.size(2))),
        positive=_share(own & central),
        regressed=_share(own & (central | inner)),
        negative=~on_nodule.any(2) & ~on_ignored.any(2) & ~batch.unlabelled,
    )


@float_function
def jittered(boxes: Tensor, times: float = 1.0) -> Tensor:
    """True `boxes[n, 6]`, in voxels, with some `times` screening's errors."""
    sizes = sizes_of(boxes)
    centre_spread = _CENTRE_ERROR_VOXELS + _CENTRE_ERROR_PER_SIZE * sizes
    centres = centres_of(boxes) + torch.randn_like(sizes) * centre_spread * times
    side_errors = torch.randn_like(sizes) * _LOG_SIDE_ERROR
    scale_errors = torch.randn_like(sizes[:, :1]) * _LOG_SCALE_ERROR
    return box_around(centres, sizes * ((side_errors + scale_errors) * times).exp())
