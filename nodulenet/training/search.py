"""Running the detector over cached cases, to mine hard negatives and to validate."""

import numpy as np
import torch
from torch import Tensor

from nodulenet.base.ranks import Ranks
from nodulenet.core.config import Config
from nodulenet.evaluation.froc import ScanOutcome, hits, match_scan
from nodulenet.io.marks import Prediction
from nodulenet.model.boxes import centres_of, sizes_of
from nodulenet.pipeline.devices import fastest_half_precision
from nodulenet.pipeline.stages import Pipeline, within_memory
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.sampling import EMPTY_POOL

POOL_SIZE = 20_000


def _volume(case: CachedCase, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(case.hu()).to(device), torch.tensor(case.grid.spacing).float().to(device)


def _marks(case: CachedCase, boxes: Tensor, scores: Tensor) -> list[Prediction]:
    centres = case.grid.to_world(centres_of(boxes).cpu().numpy())
    return [Prediction(tuple(centre), score) for centre, score in zip(centres.tolist(), scores.tolist())]


def outcome_of(case: CachedCase, marks: list[Prediction]) -> ScanOutcome:
    """In a partly labelled case, a mark in the lungs that hits no listed nodule is not known to be false."""
    unlabelled = case.is_unlabelled(case.grid.to_voxels(np.reshape([mark.center_mm for mark in marks], (-1, 3))))
    judged = [mark for mark, unknown in zip(marks, unlabelled & ~hits(marks, case.nodules).any(1)) if not unknown]
    return match_scan(judged, case.nodules, case.ignored, case.counts_false_marks)


@torch.no_grad()
def predict_cases(pipeline: Pipeline, cases: list[CachedCase], ranks: Ranks) -> list[list[Prediction]]:
    def predict(case: CachedCase) -> list[Prediction]:
        found = within_memory(pipeline, lambda: pipeline.detect(*_volume(case, ranks.device)))
        return _marks(case, found["boxes"], found["scores"])

    return ranks.map(predict, cases)


@torch.no_grad()
def mine(pipeline: Pipeline, cases: list[CachedCase], pool: Tensor, config: Config, step: int, ranks: Ranks) -> Tensor:
    """Adds screening's false candidates to the pool. Older ones fade but stay, so that they are not forgotten."""
    half = fastest_half_precision(ranks.device)

    def false_candidates(index: int) -> Tensor:
        case = cases[index]
        hu, spacing = _volume(case, ranks.device)
        with torch.autocast(ranks.device.type, half, enabled=half is not None):
            candidates = within_memory(pipeline, lambda: pipeline.screen(hu, spacing, pipeline.lungs(hu, spacing)))
        candidates = candidates.cpu()
        boxes = candidates[:, 1:] / case.grid.spacing[0]
        scores = candidates[:, 0].sigmoid()
        is_false = ~hits(_marks(case, boxes, scores), case.nodules + case.ignored).any(1)
        is_false &= ~case.is_unlabelled(centres_of(boxes).numpy())
        # A crop's cut edge makes false shapes that no whole scan has.
        weights = scores.square() * (2 if case.has_lungs else 1)
        rows = [torch.full_like(weights, index), centres_of(boxes), sizes_of(boxes).amax(1), weights]
        return torch.column_stack(rows).double()[torch.from_numpy(is_false)]

    shuffled = np.random.default_rng([config.seed, step]).permutation(len(cases)).tolist()
    chosen = sorted(shuffled, key=lambda index: not cases[index].has_lungs)[: config.train.mine_cases]
    faded = pool * torch.tensor([1, 1, 1, 1, 1, 0.7])
    pool = torch.cat([EMPTY_POOL, faded, *ranks.map(false_candidates, chosen)])
    return pool[pool[:, 5].argsort(descending=True, stable=True)[:POOL_SIZE]]
