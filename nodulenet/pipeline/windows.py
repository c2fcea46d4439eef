"""A small cube of the volume around each candidate, in mirrored views.

A window is cut from the volume, not from a tile's features. So a score does not depend on tiles or on how
much of the scan there is, mirrored views are cheap, and a mass can be shrunk to a size that training saw.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nodulenet.core.config import InferenceConfig, ModelConfig
from nodulenet.model.backbone import EARLY_STRIDE, Backbone
from nodulenet.model.boxes import as_rois, box_around, centres_of, sizes_of
from nodulenet.model.heads import grain_of
from nodulenet.model.network import NoduleNet
from nodulenet.pipeline.resample import Sampler

_MIRRORS = [[], [0, 1], [0, 2], [1, 2], [0, 1, 2], [2], [1], [0]]


def largest_unzoomed(config: ModelConfig) -> float:
    """The size, in voxels, above which a nodule is shrunk to fit its window."""
    return config.roi_size * EARLY_STRIDE * 5 / 6


def full_window(config: ModelConfig, backbone: Backbone) -> int:
    """The side of a window in which the heads see just what they would in the whole scan."""
    widest_roi = max(1.4 * largest_unzoomed(config), 1.25 * largest_unzoomed(config) + 3)
    # A RoI may be a cell off the middle, and its samples reach into the next cell.
    return math.ceil(widest_roi) + 2 * (2 * EARLY_STRIDE + backbone.early_reach)


class Views(NamedTuple):
    """All but `hu` and `voxel_mm` have a row for each view of each box: first every box as it is, then mirrored."""

    hu: Tensor
    voxel_mm: Tensor
    image: Tensor
    early: Tensor
    rois: Tensor
    grain: Tensor


class Windows(nn.Module):
    signs: Tensor

    def __init__(self, network: NoduleNet, config: ModelConfig, inference: InferenceConfig) -> None:
        super().__init__()
        self.network = network
        self.sampler = Sampler()
        self.voxel_mm = config.spacing_mm
        self.largest = largest_unzoomed(config)
        self.side = inference.window or full_window(config, network.backbone)
        self.side += -self.side % network.backbone.alignment
        self.views = inference.views
        self.mirrored = [[axis in mirror for axis in range(3)] for mirror in _MIRRORS[: self.views]]
        self.register_buffer("signs", 1 - 2 * torch.tensor(self.mirrored).float()[:, None])

    def forward(self, hu: Tensor, spacing: Tensor, boxes_mm: Tensor, on_lattice: bool) -> Views:
        """On the tiles' own lattice, a volume that is already at this spacing is not interpolated at all."""
        voxel_mm = (sizes_of(boxes_mm).amax(1, keepdim=True) / self.largest).clamp(min=self.voxel_mm)
        boxes = boxes_mm / voxel_mm
        middles = centres_of(boxes).round() if on_lattice else centres_of(boxes)
        windows = self.sampler.windows(hu, middles - self.side // 2, voxel_mm / spacing, self.side)
        image = self.network.normalise(self.mirror(windows.expand(self.views, -1, -1, -1, -1)).flatten(0, 1))
        centres = self.side // 2 + self.signs * (centres_of(boxes) - middles)
        boxes = box_around(centres, sizes_of(boxes)).flatten(0, 1)
        rois = as_rois(torch.arange(boxes.size(0), device=hu.device), boxes)
        grain = grain_of(voxel_mm[:, 0] / self.voxel_mm, spacing[0] / voxel_mm[:, 0]).repeat(self.views, 1)
        return Views(windows, voxel_mm, image, self.network.backbone.early(image), rois, grain)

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
        return rows.unflatten(0, [self.views, -1])
