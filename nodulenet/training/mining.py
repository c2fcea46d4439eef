"""Hard example mining: the false proposals of a model on its training cases, and the nodules that it misses."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nodulenet.core.config import Config
from nodulenet.core.ranks import Ranks
from nodulenet.evaluation.froc import hits
from nodulenet.io.marks import Prediction
from nodulenet.model.boxes import centres_of, sizes_of
from nodulenet.model.pipeline.candidates import candidate_boxes, candidate_logits
from nodulenet.model.pipeline.devices import fastest_half_precision
from nodulenet.model.pipeline.stages import Pipeline, within_memory
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.hard_negatives import PoolColumns

POOL_SIZE = 20_000  # candidates
# Weights are found in single precision, and fade by a factor of the same precision.
_FADING = float(np.float32(0.7))  # the share of its weight that a candidate keeps at each new search
_CHEST_WEIGHT = 2  # against 1 for a crop, whose cut edge makes false shapes that no whole scan has
# A chest has hundreds of small false proposals and few large ones, such as the heart, while masses are shown often.
_WEIGHED_UP_FROM_VOXELS = 9
_MOST_SIZE_WEIGHT = 12
_HALF_MISSED_LOGIT = 2.0  # uncalibrated; about what the best false mark of a scan gets


class Mined(NamedTuple):
    """What the sampler shows more often."""

    pool: Tensor  # [n, 6], as `PoolColumns` reads it
    misses: Tensor  # [N]: from 0 to 1 for each nodule of each case in turn; empty before the first search


def _search(pipeline: Pipeline, case: CachedCase, index: int, device: torch.device) -> Mined:
    """Of one case, whose `index` goes into the pool."""
    half = fastest_half_precision(device)
    hu = torch.from_numpy(case.hu()).to(device)
    spacing = torch.tensor(case.grid.spacing).float().to(device)
    with torch.autocast(device.type, half, enabled=half is not None):
        candidates = within_memory(pipeline, lambda: pipeline.propose(hu, spacing, pipeline.lungs(hu, spacing)))
    boxes = candidate_boxes(candidates).cpu() / case.grid.spacing[0]
    centres = centres_of(boxes)
    scores = candidate_logits(candidates).cpu().sigmoid()
    marks = [Prediction(tuple(centre), 1) for centre in case.grid.to_world(centres.numpy()).tolist()]

    on_nodule = torch.from_numpy(hits(marks, case.nodules))
    is_true = on_nodule.any(1)
    logits = pipeline.single_view_scorer(hu, spacing, candidates[is_true.to(device)]).cpu()
    best = F.pad(torch.where(on_nodule[is_true], logits, -torch.inf), [0, 0, 0, 1], value=-torch.inf).amax(0)

    # An irregular nodule reaches far beyond a ball of its volume.
    extents = torch.from_numpy(np.reshape([case.nodule_box(each) for each in range(len(case.nodules))], (-1, 6)))
    is_part = ((centres[:, None] - centres_of(extents)).abs() < sizes_of(extents) / 2).all(2).any(1)
    is_unknown = torch.from_numpy(hits(marks, case.ignored).any(1) | case.is_unlabelled(centres.numpy()))
    sizes = sizes_of(boxes).amax(1)
    weights = scores.square() * (sizes / _WEIGHED_UP_FROM_VOXELS).clamp(1, _MOST_SIZE_WEIGHT)
    weights *= _CHEST_WEIGHT if case.has_lungs else 1
    found = PoolColumns(torch.full_like(weights, index), centres, sizes, weights)
    return Mined(found.rows()[~(is_true | is_part | is_unknown)], (_HALF_MISSED_LOGIT - best).sigmoid())


@torch.no_grad()
def mine(pipeline: Pipeline, cases: list[CachedCase], old: Mined, config: Config, step: int, ranks: Ranks) -> Mined:
    """Searches some of the cases. Older findings lose weight but stay, so that they are not forgotten."""
    shuffled = np.random.default_rng([config.seed, step]).permutation(len(cases)).tolist()
    chosen = sorted(shuffled, key=lambda index: not cases[index].has_lungs)[: config.train.mine_cases]
    results = ranks.map(lambda index: _search(pipeline, cases[index], index, ranks.device), chosen)

    counts = [len(case.nodules) for case in cases]
    misses = list((old.misses if len(old.misses) else torch.zeros(sum(counts))).split(counts))
    for index, result in zip(chosen, results):
        misses[index] = torch.maximum(result.misses, misses[index] * _FADING)

    columns = PoolColumns.of(old.pool)
    faded = columns._replace(weights=columns.weights * _FADING)
    pool = torch.cat([faded.rows(), *(result.pool for result in results)])
    hardest_first = PoolColumns.of(pool).weights.argsort(descending=True, stable=True)
    return Mined(pool[hardest_first[:POOL_SIZE]], torch.cat(misses))
