"""The same patch as another scan would frame it: off by part of a voxel, or cut by the scan's edge."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nodulenet.model.boxes import centres_of, sizes_of
from nodulenet.training.patches import MASK_LEVEL, Patch, box_of

_AXIS_SHARES_ZYX = (0.7, 0.15, 0.15)  # Most scans that end too soon do so along z.
_SMALLEST_CUT_VOXELS = 7  # Half of anything smaller is like the end of a vessel.
_CUT_FROM_CENTRE = 0.2  # at most, as a share of the nodule's side
_CUT_FROM_TARGET_VOXELS = 3


def _moved(volume: Tensor, offset: np.ndarray) -> Tensor:
    """`volume[D, H, W]`, moved by less than a voxel along each axis, with linear interpolation."""
    for axis, part in enumerate(offset.tolist()):
        indices = torch.arange(volume.size(axis))
        neighbours = (indices - (1 if part > 0 else -1)).clamp(0, len(indices) - 1)
        volume = volume.lerp(volume.index_select(axis, neighbours), abs(part))
    return volume


def shifted(patch: Patch, rng: np.random.Generator) -> Patch:
    """A copy that lies up to half a voxel further along each axis, with its labels."""
    offset = rng.uniform(-0.5, 0.5, 3)
    step = torch.from_numpy(offset).float()
    return replace(
        patch,
        hu=_moved(patch.hu, offset),
        mask=None if patch.mask is None else _moved(patch.mask, offset),
        boxes=patch.boxes + step.repeat(2),
        ignored_centres=patch.ignored_centres + step,
        target=patch.target + offset,
    )


def _place_of_edge(patch: Patch, axis: int, rng: np.random.Generator) -> float | None:
    if not len(patch.boxes):
        return patch.target[axis] + rng.uniform(-1, 1) * _CUT_FROM_TARGET_VOXELS
    sizes = sizes_of(patch.boxes[0])
    if patch.mask is None or len(patch.boxes) > 1 or sizes.min() < _SMALLEST_CUT_VOXELS:
        return None
    return float(centres_of(patch.boxes[0])[axis] + rng.uniform(-1, 1) * _CUT_FROM_CENTRE * sizes[axis])


def cut_by_edge(patch: Patch, rng: np.random.Generator) -> Patch:
    """The scan ends near the middle of the nodule, or at the target of a patch with none. Other patches stay whole.

    Past the edge the last plane repeats, as it does in prediction, and nothing is labelled.
    """
    axis = rng.choice(3, p=_AXIS_SHARES_ZYX)
    edge = _place_of_edge(patch, axis, rng)
    if edge is None:
        return patch
    planes = torch.arange(patch.hu.size(axis))
    last = int(np.clip(edge, 0, len(planes) - 1))
    sources = planes.clamp(max=last) if rng.random() < 0.5 else planes.clamp(min=last)
    hu = patch.hu.index_select(axis, sources)
    if patch.mask is None:
        return replace(patch, hu=hu)
    mask = patch.mask.index_fill(axis, planes[sources != planes], 0)
    if mask.max() <= MASK_LEVEL:
        return patch
    return replace(patch, hu=hu, mask=mask, boxes=box_of(mask.numpy()))
