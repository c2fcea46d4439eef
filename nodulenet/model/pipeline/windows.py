"""A small cube of the volume around each candidate, in mirrored views.

A window is cut from the volume, not from a tile's features. So a score does not depend on tiles or on how
much of the scan there is, mirrored views are cheap, and a mass can be shrunk to a size that training saw.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nodulenet.core.config import InferenceConfig, ModelConfig
from nodulenet.model.backbone import EARLY_STRIDE, Backbone, round_up
from nodulenet.model.boxes import MARGIN_SCALE, MARGIN_VOXELS, as_rois, box_around, centres_of, sizes_of
from nodulenet.model.heads import ROI_CONTEXT_SCALE, resolution_features
from nodulenet.model.network import DetectionNetwork
from nodulenet.model.pipeline.resample import Sampler, evenly_blurred

# The axes that each view flips. The first 2, the first 4 and all 8 are each closed under repeated flipping.
_MIRRORS = [[], [0, 1], [0, 2], [1, 2], [0, 1, 2], [2], [1], [0]]
_LARGEST_ROI_SHARE = Fraction(5, 6)  # of a RoI's side that a nodule may fill
_ROI_SLACK_CELLS = 2  # A RoI may be a cell off the middle, and its samples reach into the next cell.


def largest_unzoomed(config: ModelConfig) -> float:
    """The size, in voxels, above which a nodule is shrunk to fit its window."""
    return config.largest_box or float(config.roi_size * EARLY_STRIDE * _LARGEST_ROI_SHARE)


def full_window(config: ModelConfig, backbone: Backbone) -> int:
    """The side, in voxels, of a window in which the heads see just what they would in the whole scan."""
    largest = largest_unzoomed(config)
    widest_roi = max(
        config.roi_size * EARLY_STRIDE, ROI_CONTEXT_SCALE * largest, MARGIN_SCALE * largest + MARGIN_VOXELS
    )
    border = _ROI_SLACK_CELLS * EARLY_STRIDE + backbone.early_reach
    return math.ceil(widest_roi) + 2 * border


class Views(NamedTuple):
    """K boxes in V views, of S voxels a side. Rows go view by view: first every box as it is, then mirrored."""

    hu: Tensor  # [K, S, S, S]
    voxel_mm: Tensor  # [K, 1]
    image: Tensor  # [V * K, 1, S, S, S]
    early: Tensor  # [V * K, C, S / 2, S / 2, S / 2]
    rois: Tensor  # [V * K, 7], tight, in the window's voxels
    resolution: Tensor  # [V * K, 2]


class Windows(nn.Module):
    """Cuts and mirrors the windows, and runs the backbone's early part on them."""

    signs: Tensor

    def __init__(self, network: DetectionNetwork, config: ModelConfig, inference: InferenceConfig) -> None:
        super().__init__()
        self.network = network
        self.backbone = network.backbone  # or a faster stand-in
        self.sampler = Sampler()
        self.voxel_mm = config.spacing_mm
        self.largest = largest_unzoomed(config)
        self.side = round_up(inference.window or full_window(config, network.backbone), network.backbone.alignment)
        self.views = inference.views
        self.mirrored = [[axis in mirror for axis in range(3)] for mirror in _MIRRORS[: self.views]]
        self.register_buffer("signs", torch.where(torch.tensor(self.mirrored), -1.0, 1.0)[:, None])

    def forward(self, hu: Tensor, spacing: Tensor, boxes_mm: Tensor, on_lattice: bool) -> Views:
        """The views of `boxes_mm[K, 6]` in `hu[D, H, W]`, whose `spacing[3]` is in millimetres.

        On the tiles' own lattice, a volume that is already at this spacing is not interpolated at all.
        """
        voxel_mm = self.voxel_sizes(boxes_mm)
        boxes = boxes_mm / voxel_mm
        middles = centres_of(boxes).round() if on_lattice else centres_of(boxes)
        starts = middles - self.side // 2
        windows = self.sampler.windows(hu, starts, voxel_mm / spacing, self.side)
        if not on_lattice:
            windows = evenly_blurred(windows, starts, voxel_mm / spacing)
        mirrored = self.mirror(windows.expand(self.views, -1, -1, -1, -1))
        image = self.network.normalise(mirrored.flatten(0, 1))
        centres = self.side // 2 + self.signs * (centres_of(boxes) - middles)
        boxes = box_around(centres, sizes_of(boxes)).flatten(0, 1)
        rois = as_rois(torch.arange(boxes.size(0), device=hu.device), boxes)
        zoom = voxel_mm[:, 0] / self.voxel_mm
        slice_voxels = spacing[0] / voxel_mm[:, 0]
        resolution = resolution_features(zoom, slice_voxels).repeat(self.views, 1)
        return Views(windows, voxel_mm, image, self.backbone.early(image), rois, resolution)

    def voxel_sizes(self, boxes_mm: Tensor) -> Tensor:
        """`[K, 1]`: the side, in millimetres, of a voxel of each box's window."""
        return (sizes_of(boxes_mm).amax(1, keepdim=True) / self.largest).clamp(min=self.voxel_mm)

    def roi_logits(self, views: Views) -> Tensor:
        """The RoI head's uncalibrated logits `[K]`, averaged over the views."""
        return self.by_view(self.network.roi_head(views.early, views.rois, views.resolution)).mean(0)

    def embeddings(self, views: Views) -> Tensor:
        """`[K, C]`: the RoI head's last feature map, averaged over space and over the views."""
        features = self.network.roi_head.features(views.early, views.rois, views.resolution)
        return self.by_view(features.mean([2, 3, 4])).mean(0)

    def mirror(self, volumes: Tensor) -> Tensor:
        """Mirrors each view of `[views, K, D, H, W]` in its own way. Twice is the identity."""
        views: list[Tensor] = []
        for index, mirrored in enumerate(self.mirrored):
            axes: list[int] = []
            for axis in range(3):
                if mirrored[axis]:
                    axes.append(axis + 1)
            views.append(volumes[index].flip(axes) if len(axes) > 0 else volumes[index])
        return torch.stack(views)

    def by_view(self, rows: Tensor) -> Tensor:
        """`[views * K, ...]` as `[views, K, ...]`."""
        return rows.unflatten(0, [self.views, -1])
