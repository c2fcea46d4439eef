"""Candidates for the nodule at a known point, whatever its objectness."""

import torch
from torch import Tensor

from nodulenet.model.backbone import round_up
from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.model.heads import box_deltas, objectness_logits
from nodulenet.model.pipeline.candidates import CANDIDATE_COLUMNS, as_candidates, candidate_boxes
from nodulenet.model.pipeline.measures import holds
from nodulenet.model.pipeline.proposals import ProposalGenerator, Scale, scale_of
from nodulenet.model.pipeline.stages import Pipeline

_WINDOW_VOXELS = 48
_POINTS_PER_BATCH = 8
# Where the proposal stage has no box near a point, this stands in.
_GUESS_LOGIT = -12.0
_GUESS_VOXELS = 6.0
_FILLED_SHARE = 0.85  # of a bound that a reader drags around a nodule
# How the scales compete for a point, in logits for each step from fine to coarse.
_CONFIDENT_BONUS = 100.0  # more than any logit
_UNCONFIDENT_PENALTY = 2.0


def _best_near(
    proposal_generator: ProposalGenerator, scale: Scale, hu: Tensor, spacing: Tensor, points: Tensor, reach_mm: float
) -> Tensor:
    """For each point, the best candidate of one scale whose ellipsoid comes within `reach_mm` of it: `[K, 8]`."""
    side = round_up(_WINDOW_VOXELS, proposal_generator.alignment)
    head = proposal_generator.network.proposal_head
    # On the tiles' lattice, so that a nodule scores as it does when it is detected.
    starts = (
        (points / scale.voxel_mm - side / 2) / proposal_generator.alignment
    ).round() * proposal_generator.alignment
    steps = (scale.voxel_mm / spacing).expand_as(starts)
    proposal_map = proposal_generator.proposal_map_of(
        proposal_generator.sampler.windows(hu, starts, steps, side), spacing, scale
    )

    along_side = torch.arange(side // head.stride, device=hu.device)
    cells = torch.cartesian_prod(along_side, along_side, along_side) + starts[:, None] / head.stride
    logits = objectness_logits(proposal_map).flatten(1)
    boxes = head.decode(cells.flatten(0, 1), box_deltas(proposal_map).flatten(0, 3))
    boxes = boxes.unflatten(0, logits.shape) * scale.voxel_mm

    radii = sizes_of(boxes) / 2 + reach_mm
    is_near = ((centres_of(boxes) - points[:, None]) / radii).square().sum(2) <= 1
    is_near &= sizes_of(boxes).amax(2) >= scale.smallest_mm
    best_logits, best_cells = logits.masked_fill(~is_near, _GUESS_LOGIT).max(1)
    best_boxes = boxes[torch.arange(len(points)), best_cells]
    guesses = box_around(points, torch.ones_like(points) * (_GUESS_VOXELS * scale.voxel_mm))
    return as_candidates(best_logits, torch.where(is_near.any(1, keepdim=True), best_boxes, guesses))


def outline_at(
    pipeline: Pipeline, hu: Tensor, spacing: Tensor, points: Tensor, reach_mm: float, diameter_mm: float | None = None
) -> dict[str, Tensor]:
    """What `Pipeline.detect` gives, with a row for each of `points[K, 3]`, in millimetres from the volume's corner.

    With `diameter_mm`, the outline is sought within that size around each point, and not in the model's own box.
    """
    generator = pipeline.proposal_generator.in_float32()
    scales = [scale_of(row) for row in generator.scales()]
    candidates = spacing.new_zeros(len(points), len(scales), CANDIDATE_COLUMNS)
    for first in range(0, len(points), _POINTS_PER_BATCH):
        batch = slice(first, first + _POINTS_PER_BATCH)
        for place, scale in enumerate(scales):
            candidates[batch, place] = _best_near(generator, scale, hu, spacing, points[batch], reach_mm)
    lungs = pipeline.lungs(hu, spacing)
    logits = pipeline.score_candidates(hu, spacing, candidates.flatten(0, 1)).view(len(points), len(scales))

    # A mass with a high score wins over its own parts. One with a low score loses to what is at the point itself.
    is_confident = logits.sigmoid() >= pipeline.merge_threshold
    coarseness = torch.arange(len(scales), device=hu.device)
    is_mass = is_confident & (coarseness > 0)
    # A mass's box may also hold a nodule beside it, so its outline decides.
    masses, _ = pipeline.outline(hu, spacing, candidate_boxes(candidates[is_mass]), lungs)
    own_points = points[is_mass.nonzero()[:, 0]]
    is_confident[is_mass] = holds(masses["masks"], masses["boxes"] * spacing.repeat(2), own_points).diagonal()
    merits = torch.where(is_confident, _CONFIDENT_BONUS * (coarseness + 1), logits - _UNCONFIDENT_PENALTY * coarseness)
    each_point = torch.arange(len(points), device=hu.device)
    chosen = (each_point, merits.argmax(1))

    boxes = candidate_boxes(candidates[chosen])
    if diameter_mm is not None:
        boxes = box_around(points, torch.full_like(points, _FILLED_SHARE * diameter_mm))
    found, _ = pipeline.outline(hu, spacing, boxes, lungs)
    scores = torch.where(is_confident, logits, logits[chosen][:, None]).amax(1).sigmoid()
    return found | {"scores": scores, "lungs": lungs}
