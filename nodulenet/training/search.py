"""Running the detector over cached cases, to mine hard negatives and to validate."""

import numpy as np
import torch
from torch import Tensor

from nodulenet.config import Calibration, Config
from nodulenet.evaluation.froc import hits
from nodulenet.io.marks import Prediction
from nodulenet.model.heads import centres_of, sizes_of
from nodulenet.model.network import NoduleNet
from nodulenet.pipeline.detection import Detection
from nodulenet.ranks import Ranks
from nodulenet.training.cache import CachedCase
from nodulenet.training.sampling import EMPTY_POOL

POOL_SIZE = 20_000


def _volume(case: CachedCase, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(case.read("hu")).to(device), torch.tensor(case.grid.spacing).float().to(device)


def _marks(case: CachedCase, boxes: Tensor, scores: Tensor) -> list[Prediction]:
    centres = case.grid.to_world(centres_of(boxes).cpu().numpy())
    return [Prediction(tuple(centre), score) for centre, score in zip(centres.tolist(), scores.tolist())]


@torch.no_grad()
def predict_cases(network: NoduleNet, cases: list[CachedCase], config: Config, ranks: Ranks) -> list[list[Prediction]]:
    """Each case's marks, with uncalibrated scores."""
    detection = Detection(network, config.model, config.inference, Calibration())
    return ranks.map(lambda case: _marks(case, *detection(*_volume(case, ranks.device))[:2]), cases)


@torch.no_grad()
def mine(network: NoduleNet, cases: list[CachedCase], pool: Tensor, config: Config, step: int, ranks: Ranks) -> Tensor:
    """Adds screening's false candidates to the pool. Older ones fade but stay, so that they are not forgotten."""
    wide = {"screening_floor": config.inference.screening_floor * 0.8, "max_candidates": 400}
    detection = Detection(network, config.model, config.inference.model_copy(update=wide), Calibration())

    def false_candidates(index: int) -> Tensor:
        case = cases[index]
        hu, spacing = _volume(case, ranks.device)
        candidates = detection.screen(hu, spacing, detection.lungs(hu, spacing))
        boxes, scores = candidates[:, 1:] / spacing[0], candidates[:, 0].sigmoid()
        is_false = ~hits(_marks(case, boxes, scores), case.nodules + case.ignored).any(1)
        # A crop's cut edge makes false shapes that no whole scan has.
        weights = scores.square() * (2 if case.has_lungs else 1)
        rows = torch.column_stack(
            [torch.full_like(weights, index), centres_of(boxes), sizes_of(boxes).amax(1), weights]
        )
        return rows.double().cpu()[torch.from_numpy(is_false)]

    shuffled = np.random.default_rng([config.seed, step]).permutation(len(cases)).tolist()
    chosen = sorted(shuffled, key=lambda index: not cases[index].has_lungs)[: config.train.mine_cases]
    faded = pool * torch.tensor([1, 1, 1, 1, 1, 0.7])
    pool = torch.cat([EMPTY_POOL, faded, *ranks.map(false_candidates, chosen)])
    return pool[pool[:, 5].argsort(descending=True, stable=True)[:POOL_SIZE]]
