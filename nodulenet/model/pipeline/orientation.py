"""Checking a scan's stated orientation against its anatomy: the spine lies behind, the apex above, the heart left.

Each sign is a number that is positive where the anatomy agrees, and 0 where the scan does not show it.
scripts/benchmarks/anatomy.py measures them on real scans, as they are and turned.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nodulenet.model.pipeline.cells import indices_along, place_below, quantile_among


class Disagreements(NamedTuple):
    """Each is one bool."""

    spine: Tensor
    heart: Tensor
    apex: Tensor


def _contrast(expected: Tensor, other: Tensor, floor: float) -> Tensor:
    """From -1 to 1."""
    return (expected - other) / (expected + other + floor)


def _midline(lung: Tensor) -> Tensor:
    across = lung.sum([0, 1])
    return (place_below(across, 0.01) + place_below(across, 0.99)) / 2


def _spans(counts: Tensor) -> Tensor:
    """`[N]` bools: from a profile's first count to its last."""
    before = counts.cumsum(0)
    return (before > 0) & (before - counts < counts.sum())


class OrientationCheck(nn.Module):
    """On cells of `cell_mm`: `lung[D, H, W]` is the mask of both lungs, and `hu` has a value for each."""

    def __init__(self, cell_mm: float) -> None:
        super().__init__()
        self.cell_mm = cell_mm
        self.bone_hu = 180
        self.aerated_hu = -400
        self.stray_share = 0.005
        self.spine_reach_mm = 30  # to each side of the midline
        self.sternum_depths = (-0.1, 0.15)  # as shares of the lungs' depth, from their front
        self.spine_depths = (0.75, 1.1)
        self.usual_bone_mm2 = 100  # Less than this says little.
        self.bulk_weight = 2
        self.end_share = 0.15  # of the lungs' volume
        self.shortest_mm = 120
        self.heart_level_share = 0.7  # of its largest area, which each lung has in the slices above the diaphragm
        self.fewest_heart_rows = 40
        self.heart_quantile = 0.85
        self.least_balance = 0.6  # of the smaller lung over the larger: beyond this, disease may have moved the heart
        self.spine_disagrees_below = -0.15
        self.apex_disagrees_below = -0.08
        self.heart_disagrees_below = -0.15

    def forward(self, lung: Tensor, hu: Tensor) -> Disagreements:
        """Positions are the patient's, so a prone scan agrees too."""
        spine = self.spine_sign(lung, hu) < self.spine_disagrees_below
        heart = self.heart_sign(lung) < self.heart_disagrees_below
        return Disagreements(spine, heart & ~spine, self.apex_sign(lung) < self.apex_disagrees_below)

    def spine_sign(self, lung: Tensor, hu: Tensor) -> Tensor:
        """More bone lies between the lungs' backs than between their fronts, and the heart takes from their fronts.

        The middle is left out, where contrast in the heart would pass for bone.
        """
        air = (lung * (hu < self.aerated_hu)).sum(2)
        by_depth = air.sum(0)
        front = place_below(by_depth, self.stray_share)
        depth = place_below(by_depth, 1 - self.stray_share) - front
        is_central = (indices_along(lung, 2) - _midline(lung)).abs() <= self.spine_reach_mm / self.cell_mm + 0.5
        bone = ((hu > self.bone_hu) & is_central).float().sum(2)
        has_lung = _spans(air.sum(1))
        spine = quantile_among(self._between(bone, front, depth, self.spine_depths), has_lung, 0.5)
        sternum = quantile_among(self._between(bone, front, depth, self.sternum_depths), has_lung, 0.5)
        y = indices_along(lung, 1)
        behind = (by_depth * (y > front + 3 * depth / 4)).sum()
        before = (by_depth * (y < front + depth / 4)).sum()
        by_bone = _contrast(spine, sternum, self.usual_bone_mm2 / self.cell_mm**2)
        return by_bone + self.bulk_weight * _contrast(behind, before, 1.0)

    def _between(self, counts: Tensor, front: Tensor, depth: Tensor, shares: tuple[float, float]) -> Tensor:
        """For each slice of `counts[D, H]`, the sum between two depths."""
        y = indices_along(counts, 1)
        first, end = shares
        return (counts * ((y >= (front + first * depth).floor()) & (y < (front + end * depth).floor()))).sum(1)

    def apex_sign(self, lung: Tensor) -> Tensor:
        """How far the lungs' lowest part lies from the midline, against their highest."""
        rows = lung.sum(1)
        areas = rows.sum(1)
        offsets = (rows * (indices_along(lung, 2) - _midline(lung)).abs()).sum(1) / areas.clamp(min=1)
        below = areas.cumsum(0) - areas
        above = areas.sum() - areas.cumsum(0)
        end = self.end_share * areas.sum()
        lowest = (torch.minimum(areas, end - below).clamp(min=0) * offsets).sum()
        highest = (torch.minimum(areas, end - above).clamp(min=0) * offsets).sum()
        is_tall = (_spans(areas).float().sum() - 1) * self.cell_mm >= self.shortest_mm
        return _contrast(lowest, highest, 1.0) * is_tall

    def heart_sign(self, lung: Tensor) -> Tensor:
        """How far the space between the lungs' fronts reaches to the left, against the right."""
        leftwards = indices_along(lung, 2) - _midline(lung).round()
        rows = lung.sum(1)
        areas = torch.stack([(rows * (leftwards >= 0)).sum(1), (rows * (leftwards <= 0)).sum(1)])
        is_balanced = areas.sum(1).min() >= self.least_balance * areas.sum(1).max()
        is_level = (areas >= self.heart_level_share * areas.amax(1, keepdim=True)).all(0)
        is_front = indices_along(lung, 1) < place_below(lung.sum([0, 2]), 0.5)
        to_left = torch.where((lung > 0) & (leftwards >= 0), leftwards, math.inf).amin(2)
        to_right = torch.where((lung > 0) & (leftwards <= 0), -leftwards, math.inf).amin(2)
        has_both = is_level[:, None] & is_front & (to_left + to_right < math.inf)
        left = quantile_among(to_left, has_both, self.heart_quantile)
        right = quantile_among(to_right, has_both, self.heart_quantile)
        return _contrast(left, right, 1.0) * (is_balanced & (has_both.float().sum() >= self.fewest_heart_rows))
