"""A mass is scored again, when it has been outlined.

Against the heart or a hilum, the proposal's box is often far off, which makes the first score unreliable. Zoomed out,
the heart and the liver look like masses too; but the lung segmenter sees the whole chest, and leaves them out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nodulenet.core.config import Calibration, InferenceConfig, ModelConfig
from nodulenet.model.boxes import sizes_of
from nodulenet.model.pipeline.candidates import candidate_boxes, combined_logits
from nodulenet.model.pipeline.windows import largest_unzoomed

_LOWEST_FIRST_LOGIT = -1.5  # uncalibrated; a lower candidate is not worth an outline


class MaskStatistics(NamedTuple):
    """What K outlines tell of whether they hold a lesion. Each is `[K]`."""

    roi_logits: Tensor  # the RoI head's uncalibrated logit, at the outline's own box
    diameters_mm: Tensor
    opacities: Tensor  # the share of the outline that is dense lung; negative where the lungs are not known
    most_lung: Tensor  # the largest share of lung at any place within it; 1 where they are not known


class MassRescorer(nn.Module):
    """Takes and gives calibrated logits `[K]`, for `candidates[K, 8]`."""

    def __init__(self, model: ModelConfig, config: InferenceConfig, calibration: Calibration) -> None:
        super().__init__()
        is_on = config.rescore_masses and calibration.has_masks
        self.smallest_mm = largest_unzoomed(model) * model.spacing_mm if is_on else math.inf
        self.proposal_weight = config.proposal_weight
        self.slope = calibration.slope
        self.intercept = calibration.intercept
        self.lowest_logit = calibration.slope * _LOWEST_FIRST_LOGIT + calibration.intercept
        # The larger a true mass, the more of it the segmenter takes for lung. An outline of the heart stays below this.
        self.neutral_opacity_per_mm = 0.004
        self.logit_per_opacity = 3.5
        # Vessels are dense lung too, so opacity counts only for what is thicker.
        self.opacity_from_mm = 15.0
        self.opacity_fully_from_mm = 30.0

    def applies_to(self, candidates: Tensor, logits: Tensor) -> Tensor:
        """`[K]`: which candidates get a new logit, and so must be outlined."""
        is_large = sizes_of(candidate_boxes(candidates)).amax(1) > self.smallest_mm
        return is_large & (logits > self.lowest_logit)

    def forward(self, candidates: Tensor, logits: Tensor, statistics: MaskStatistics) -> Tensor:
        """The new logit of each candidate that is due, and the others' as they are."""
        span_mm = self.opacity_fully_from_mm - self.opacity_from_mm
        thickness = ((statistics.diameters_mm - self.opacity_from_mm) / span_mm).clamp(0, 1)
        excess = statistics.opacities - self.neutral_opacity_per_mm * statistics.diameters_mm
        evidence = (self.logit_per_opacity * thickness * excess).masked_fill(statistics.opacities < 0, 0.0)
        combined = combined_logits(candidates, statistics.roi_logits, self.proposal_weight)
        rescored = self.slope * (combined + evidence) + self.intercept
        return torch.where(self.applies_to(candidates, logits), rescored, logits)
