"""A mass is judged once more, when it has been outlined.

Against the heart or a hilum, screening's box is often far off, and the first verdict is then one on the box. From afar,
the heart and the liver look like masses too; but the lungs' segmenter sees the whole chest, and leaves them out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nodulenet.core.config import Calibration, InferenceConfig, ModelConfig
from nodulenet.model.boxes import sizes_of
from nodulenet.pipeline.candidates import candidate_boxes, of_both_stages
from nodulenet.pipeline.windows import largest_unzoomed

_LOWEST_FIRST_LOGIT = -1.5  # uncalibrated; a lower candidate is not worth an outline


class Clues(NamedTuple):
    """What K outlines tell of whether they hold a lesion. Each is `[K]`."""

    verdicts: Tensor  # the second stage's uncalibrated logit, at the outline's own box
    diameters_mm: Tensor
    opacities: Tensor  # the share of the outline that is dense lung; negative where the lungs are not known
    most_lung: Tensor  # the largest share of lung at any place within it; 1 where they are not known


class MassReview(nn.Module):
    """Takes and gives calibrated logits `[K]`, for `candidates[K, 7]`."""

    def __init__(self, model: ModelConfig, config: InferenceConfig, calibration: Calibration) -> None:
        super().__init__()
        is_on = config.review_masses and calibration.has_masks
        self.smallest_mm = largest_unzoomed(model) * model.spacing_mm if is_on else math.inf
        self.screening_weight = config.screening_weight
        self.slope = calibration.slope
        self.intercept = calibration.intercept
        self.lowest_logit = calibration.slope * _LOWEST_FIRST_LOGIT + calibration.intercept
        # The larger a true mass, the more of it the segmenter takes for lung. An outline of the heart stays below this.
        self.neutral_opacity_per_mm = 0.004
        self.logit_per_opacity = 3.5
        # Vessels are dense lung too, so opacity counts only for what is thicker.
        self.opacity_from_mm = 15.0
        self.opacity_fully_from_mm = 30.0

    def is_due(self, candidates: Tensor, logits: Tensor) -> Tensor:
        """`[K]`: which candidates get a new logit, and so must be outlined."""
        is_large = sizes_of(candidate_boxes(candidates)).amax(1) > self.smallest_mm
        return is_large & (logits > self.lowest_logit)

    def forward(self, candidates: Tensor, logits: Tensor, clues: Clues) -> Tensor:
        """The new logit of each candidate that is due, and the others' as they are."""
        span_mm = self.opacity_fully_from_mm - self.opacity_from_mm
        thickness = ((clues.diameters_mm - self.opacity_from_mm) / span_mm).clamp(0, 1)
        excess = clues.opacities - self.neutral_opacity_per_mm * clues.diameters_mm
        evidence = (self.logit_per_opacity * thickness * excess).masked_fill(clues.opacities < 0, 0.0)
        both_stages = of_both_stages(candidates, clues.verdicts, self.screening_weight)
        reviewed = self.slope * (both_stages + evidence) + self.intercept
        return torch.where(self.is_due(candidates, logits), reviewed, logits)
