"""Boxes as `(z1, y1, x1, z2, y2, x2)` in the last dimension, and RoIs, which have an image's index before that."""

import torch
from torch import Tensor

MARGIN_SCALE = 1.25
MARGIN_VOXELS = 3


def box_around(centres: Tensor, sizes: Tensor) -> Tensor:
    """Boxes `[..., 6]` from centres and side lengths `[..., 3]`, all in one unit."""
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def centres_of(boxes: Tensor) -> Tensor:
    """Centres `[..., 3]` of boxes `[..., 6]`, in the boxes' unit."""
    return (boxes[..., :3] + boxes[..., 3:]) / 2


def sizes_of(boxes: Tensor) -> Tensor:
    """Side lengths `[..., 3]` of boxes `[..., 6]`, in the boxes' unit."""
    return boxes[..., 3:] - boxes[..., :3]


def with_margin(boxes: Tensor, scale: float = MARGIN_SCALE, extra_voxels: int = MARGIN_VOXELS) -> Tensor:
    """The boxes `[..., 6]`, in voxels, that masks are drawn in: wide enough for the proposal head's errors."""
    return box_around(centres_of(boxes), sizes_of(boxes) * scale + extra_voxels)


def as_rois(images: Tensor, boxes: Tensor) -> Tensor:
    """RoIs `[K, 7]`: each of `boxes[K, 6]` after the index of its image, from `images[K]`."""
    return torch.cat([images[:, None].float(), boxes], 1)


def roi_images(rois: Tensor) -> Tensor:
    """The index `[K]`, as a float, of the image of each of `rois[K, 7]`."""
    return rois[:, 0]


def roi_boxes(rois: Tensor) -> Tensor:
    """The boxes `[K, 6]` of `rois[K, 7]`, in voxels."""
    return rois[:, 1:]


def rois_with_margin(rois: Tensor) -> Tensor:
    """`with_margin` for `rois[K, 7]`."""
    return as_rois(roi_images(rois), with_margin(roi_boxes(rois)))
