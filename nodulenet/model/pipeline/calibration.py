"""Applying a model's calibration to sizes and to outputs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nodulenet.core.config import Calibration, OutputCalibration, SizeCalibration
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.pipeline.measures import centroids_of, diameters_of


class SizeCalibrator(nn.Module):
    """Scales each mask's box about the mask's centre, so that the outline and every size agree."""

    def __init__(self, calibration: SizeCalibration) -> None:
        super().__init__()
        self.small_mm, self.large_mm = calibration.diameters_mm
        self.small_factor, large_factor = calibration.factors
        self.exponent = math.log(large_factor / self.small_factor) / math.log(self.large_mm / self.small_mm)

    def forward(self, masks: Tensor, boxes_mm: Tensor) -> Tensor:
        """The new boxes `[K, 6]` of `masks[K, M, M, M]`."""
        diameters_mm = diameters_of(masks, boxes_mm).clamp(self.small_mm, self.large_mm)
        factors = self.small_factor * (diameters_mm / self.small_mm) ** self.exponent
        return boxes_mm + (boxes_mm - centroids_of(masks, boxes_mm).repeat(1, 2)) * (factors[:, None] - 1)


class OutputCalibrator(nn.Module):
    """Scales and shifts the logits `[K, C]` of all outputs."""

    scales: Tensor
    biases: Tensor

    def __init__(self, outputs: Sequence[Output], calibration: Calibration) -> None:
        super().__init__()
        fits = [calibration.outputs.get(each.name, OutputCalibration(biases=(0,) * each.width)) for each in outputs]
        self.register_buffer("scales", torch.tensor([fit.scale for fit in fits for _ in fit.biases]))
        self.register_buffer("biases", torch.tensor([bias for fit in fits for bias in fit.biases]))

    def forward(self, channels: Tensor) -> Tensor:
        """The calibrated logits."""
        return channels * self.scales + self.biases
