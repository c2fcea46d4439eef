"""The whole detector as one module."""

import copy
import math

import torch
from torch import Tensor, nn

from nodulenet.config import Calibration, InferenceConfig, ModelConfig
from nodulenet.model.heads import sizes_of
from nodulenet.model.network import NoduleNet
from nodulenet.ops import NMS
from nodulenet.pipeline.lungs import LungFinder
from nodulenet.pipeline.refinement import Refiner
from nodulenet.pipeline.resample import extent_of
from nodulenet.pipeline.screening import Screener

SMALLEST_MASS_MM = 25.0


def _within_volume(masks: Tensor, boxes: Tensor, extent: Tensor) -> Tensor:
    """Past the volume's border the network saw a repeated edge; nothing there may count towards a size."""
    cell = sizes_of(boxes)[:, :, None] / masks.size(1)
    starts = boxes[:, :3, None] + torch.arange(masks.size(1), device=masks.device) * cell
    inside = (torch.minimum(starts + cell, extent[:, None]) - starts.clamp(min=0)) / cell
    z, y, x = inside.clamp(0, 1).unbind(1)
    return masks * z[:, :, None, None] * y[:, None, :, None] * x[:, None, None, :]


class Detection(nn.Module):
    """`(hu[D, H, W], spacing[3]) -> (boxes[K, 6], scores[K], masks[K, M, M, M], types[K, 3])`, best first.

    The volume is axial, in LPS order. Boxes are in its voxels, and hold each nodule with a margin.
    """

    def __init__(
        self, network: NoduleNet, model: ModelConfig, config: InferenceConfig, calibration: Calibration
    ) -> None:
        super().__init__()
        network = copy.deepcopy(network).fold()
        self.lungs = LungFinder()
        self.screeners = nn.ModuleList([Screener(network, config, model.spacing_mm, 0.0)])
        if config.mass_zoom:
            self.screeners.append(Screener(network, config, model.spacing_mm * config.mass_zoom, SMALLEST_MASS_MM))
        self.refiner = Refiner(network, model, config)
        self.nms = NMS(config.nms_iou)
        self.slope, self.intercept = calibration.slope, calibration.intercept
        self.has_masks = calibration.has_masks
        self.eval()

    def forward(self, hu: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if hu.dim() != 3 or spacing.dim() != 1 or spacing.size(0) != 3:
            raise ValueError("expected hu of shape [D, H, W] and spacing of shape [3]")
        spacing = spacing.to(hu.device, torch.float32)
        return self.refine(hu, spacing, self.screen(hu, spacing, self.lungs(hu, spacing)))

    def screen(self, hu: Tensor, spacing: Tensor, lungs: Tensor) -> Tensor:
        searched = self.lungs.searched(lungs)
        candidates: list[Tensor] = []
        for screener in self.screeners:
            candidates.append(screener(hu, spacing, searched))
        return torch.cat(candidates)

    def refine(
        self, hu: Tensor, spacing: Tensor, candidates: Tensor, threshold: float = 0.0
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Candidates that score under `threshold` may come without a mask."""
        tight = candidates[:, 1:]
        lowest: float | None = None
        if threshold > 1e-6:  # With a margin, so that rounding cannot cost a reported nodule its mask.
            lowest = (math.log(threshold / (1.001 - threshold)) - 0.01 - self.intercept) / self.slope
        logits, boxes, masks, types = self.refiner(hu, spacing, candidates, lowest)
        if not self.has_masks:
            masks = self._ellipsoids(sizes_of(tight) / sizes_of(boxes), masks.size(1))
        kept = self.nms(tight, logits)
        scores = torch.sigmoid(self.slope * logits + self.intercept)
        boxes = boxes / spacing.repeat(2)
        masks = _within_volume(masks, boxes, extent_of(hu))
        return boxes[kept], scores[kept], masks[kept], types[kept]

    def shrink_tiles(self) -> bool:
        """Shortens the tiles' longest side; false if they are as small as their overlap allows."""
        shrunk = [screener.shrink_tile() for screener in self.modules() if isinstance(screener, Screener)]
        return all(shrunk)

    def _ellipsoids(self, shares: Tensor, side: int) -> Tensor:
        """For a model trained without masks: the ellipsoid in each tight box, which fills `shares` of the mask."""
        reach = (torch.arange(side, device=shares.device) + 0.5) * 2 / side - 1
        z, y, x = (reach / shares[:, :, None]).square().unbind(1)
        radius = (z[:, :, None, None] + y[:, None, :, None] + x[:, None, None, :]).sqrt()
        return (0.5 + (1 - radius) * side / 4).clamp(0, 1)
