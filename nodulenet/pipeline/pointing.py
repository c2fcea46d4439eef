"""Candidates for the nodule at a known point, whatever screening thinks of it."""

import torch
from torch import Tensor

from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.pipeline.screening import Screener
from nodulenet.pipeline.stages import Pipeline

_WINDOW = 48
_HOPELESS = -12.0
_GUESS_VOXELS = 6.0


def _best_near(screener: Screener, hu: Tensor, spacing: Tensor, points: Tensor, reach_mm: float) -> Tensor:
    """For each point, the best candidate of one scale whose ellipsoid comes within `reach_mm` of it."""
    side = _WINDOW + -_WINDOW % screener.alignment
    stride = screener.network.screening.stride
    # On the tiles' lattice, so that a nodule scores as it does when it is detected.
    starts = ((points / screener.voxel_mm - side / 2) / screener.alignment).round() * screener.alignment
    steps = (screener.voxel_mm / spacing).expand_as(starts)
    output = screener.look(screener.sampler.windows(hu, starts, steps, side), spacing)
    cells = torch.cartesian_prod(*[torch.arange(side // stride, device=hu.device)] * 3)
    rows = output.flatten(2).transpose(1, 2)
    boxes = screener.network.screening.decode(
        (cells + starts[:, None] / stride).flatten(0, 1), rows[..., 1:].flatten(0, 1)
    )
    boxes = boxes.unflatten(0, rows.shape[:2]) * screener.voxel_mm
    is_near = ((centres_of(boxes) - points[:, None]) / (sizes_of(boxes) / 2 + reach_mm)).square().sum(2) <= 1
    is_near &= sizes_of(boxes).amax(2) >= screener.smallest_mm
    logits, best = rows[..., 0].masked_fill(~is_near, _HOPELESS).max(1)
    guess = box_around(points, torch.full_like(points, _GUESS_VOXELS * screener.voxel_mm))
    chosen = torch.where(is_near.any(1, keepdim=True), boxes[torch.arange(len(points)), best], guess)
    return torch.cat([logits[:, None], chosen], 1)


def outline_at(pipeline: Pipeline, hu: Tensor, spacing: Tensor, points: Tensor, reach_mm: float) -> dict[str, Tensor]:
    """What `Pipeline.detect` gives, with a row for each point. Points are in millimetres from the volume's corner."""
    screeners = [module for module in pipeline.modules() if isinstance(module, Screener)]
    rows = [
        torch.stack([_best_near(screener, hu, spacing, some, reach_mm) for screener in screeners], 1)
        for some in points.split(8)
        if len(some)
    ]
    candidates = torch.cat([spacing.new_zeros(0, len(screeners), 7), *rows])
    logits = pipeline.judged(hu, spacing, candidates.flatten(0, 1)).view(len(points), len(screeners))
    # A mass that is believed wins over its own parts. One that is doubted loses to whatever is at the point itself.
    is_believed = logits.sigmoid() >= pipeline.sure_whole
    scales = torch.arange(len(screeners), device=hu.device)
    best = torch.where(is_believed, 100.0 * (scales + 1), logits - 2.0 * scales).argmax(1)
    chosen = torch.arange(len(points), device=hu.device), best
    lungs = pipeline.lungs(hu, spacing)
    found = pipeline.outline(hu, spacing, candidates[chosen][:, 1:], lungs)
    scores = torch.where(is_believed[chosen], logits.amax(1), logits[chosen]).sigmoid()
    return found | {"scores": scores, "lungs": lungs}
