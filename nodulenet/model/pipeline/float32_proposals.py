"""Low precision only chooses candidates. Those that matter are then proposed again in float32."""

import torch
from torch import Tensor

from nodulenet.model.boxes import centres_of
from nodulenet.model.pipeline.candidates import candidate_boxes, candidate_scales
from nodulenet.model.pipeline.proposals import ProposalGenerator
from nodulenet.model.pipeline.tiling import TilePlan, one_plan
from nodulenet.ops import box_iou

_SAME_FROM_IOU = 0.1
_PEAK_REACH_VOXELS = 4  # from a box's centre to the cell that proposed it


def _window_around(centre: Tensor, whole: TilePlan, generator: ProposalGenerator) -> TilePlan:
    """One tile of the `whole` plan's region, in which the peaks around `centre[3]` have all their context."""
    reach = generator.halo + _PEAK_REACH_VOXELS
    start = ((centre - reach) / generator.alignment).floor().long() * generator.alignment
    end = ((centre + reach) / generator.alignment).ceil().long() * generator.alignment
    region = torch.stack([start, end]).clamp(*whole.region)
    size = region[1] - region[0]
    return TilePlan(region, torch.ones_like(size), size, size)


def _voxels(plan: TilePlan) -> int:
    return int(plan.counts.prod() * plan.size.prod())


def proposed_again(
    generator: ProposalGenerator, hu: Tensor, spacing: Tensor, bounds: Tensor, table: Tensor, candidates: Tensor
) -> Tensor:
    """For each of `candidates[K, 8]`, what `generator` proposes there in float32; or itself, if that is nothing.

    The other arguments are those of the generator's `forward`.
    """
    generator = generator.in_float32()
    exact = candidates.clone()
    plans = generator.plans(bounds)
    for scale in candidate_scales(candidates).unique().tolist():
        rows = (candidate_scales(candidates) == scale).nonzero()[:, 0]
        whole = one_plan(plans, torch.tensor([scale]))
        centres = centres_of(candidate_boxes(candidates[rows])).cpu() / generator.scales()[scale, 1]
        windows = [_window_around(centre, whole, generator) for centre in centres]
        is_cheaper = sum(map(_voxels, windows)) < _voxels(whole)
        for own, plan in zip(rows.split(1), windows) if is_cheaper else [(rows, whole)]:
            found = generator.in_tiles(hu, spacing, table, scale, plan)
            if len(found):
                overlaps, nearest = box_iou(candidate_boxes(candidates[own]), candidate_boxes(found)).max(1)
                exact[own] = torch.where(overlaps[:, None] > _SAME_FROM_IOU, found[nearest], candidates[own])
    return exact
