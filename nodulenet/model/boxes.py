"""Boxes as `(z1, y1, x1, z2, y2, x2)` in the last dimension."""

import torch
from torch import Tensor


def box_around(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def centres_of(boxes: Tensor) -> Tensor:
    return (boxes[..., :3] + boxes[..., 3:]) / 2


def sizes_of(boxes: Tensor) -> Tensor:
    return boxes[..., 3:] - boxes[..., :3]


def with_margin(boxes: Tensor) -> Tensor:
    """The box that a mask is drawn in: wide enough for screening's errors of place and size."""
    return box_around(centres_of(boxes), sizes_of(boxes) * 1.25 + 3)


def as_rois(images: Tensor, boxes: Tensor) -> Tensor:
    """Puts before each box the index of its image."""
    return torch.cat([images[:, None].float(), boxes], 1)
