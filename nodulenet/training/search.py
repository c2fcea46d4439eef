"""Running the detector over cached cases, to mine hard negatives and to validate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nodulenet.core.config import Config
from nodulenet.core.nodule_outputs import Output
from nodulenet.core.ranks import Ranks
from nodulenet.evaluation.froc import Froc, ScanOutcome, hits, match_scan
from nodulenet.io.marks import Prediction
from nodulenet.model.boxes import centres_of, sizes_of
from nodulenet.model.pipeline.candidates import candidate_boxes, candidate_logits
from nodulenet.model.pipeline.devices import fastest_half_precision
from nodulenet.model.pipeline.stages import Pipeline, within_memory
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.hard_negatives import PoolColumns
from nodulenet.training.metrics import Measured, measured, metrics_of

POOL_SIZE = 20_000  # candidates
# Weights are found in single precision, and fade by a factor of the same precision.
_FADING = float(np.float32(0.7))  # the share of its weight that a candidate keeps at each new search
_CHEST_WEIGHT = 2  # against 1 for a crop, whose cut edge makes false shapes that no whole scan has


def _volume(case: CachedCase, device: torch.device) -> tuple[Tensor, Tensor]:
    hu = torch.from_numpy(case.hu()).to(device)
    spacing = torch.tensor(case.grid.spacing).float().to(device)
    return hu, spacing


def _marks(case: CachedCase, boxes: Tensor, scores: Tensor) -> list[Prediction]:
    centres = case.grid.to_world(centres_of(boxes).cpu().numpy())
    return [Prediction(tuple(centre), score) for centre, score in zip(centres.tolist(), scores.tolist())]


def outcome_of(case: CachedCase, marks: list[Prediction]) -> ScanOutcome:
    """In a partly labelled case, a mark in the lungs that hits no listed nodule is not known to be false."""
    centres_mm = np.reshape([mark.center_mm for mark in marks], (-1, 3))
    is_unknown = case.is_unlabelled(case.grid.to_voxels(centres_mm)) & ~hits(marks, case.nodules).any(1)
    counted = [mark for mark, unknown in zip(marks, is_unknown) if not unknown]
    return match_scan(counted, case.nodules, case.ignored, case.counts_false_marks)


def froc_of(cases: Sequence[CachedCase], marks: Sequence[list[Prediction]]) -> Froc:
    """The curve of some cases, from a list of marks for each."""
    return Froc([outcome_of(case, found) for case, found in zip(cases, marks)])


class Predicted(NamedTuple):
    """What a model makes of some cases."""

    marks: list[list[Prediction]]  # each case's, in millimetres
    metrics: dict[str, float]  # of the nodules that it finds


@torch.no_grad()
def predict_cases(pipeline: Pipeline, cases: list[CachedCase], outputs: Sequence[Output], ranks: Ranks) -> Predicted:
    """The ranks share the work, and all get the result."""

    def predict(case: CachedCase) -> tuple[list[Prediction], list[Measured]]:
        found = within_memory(pipeline, lambda: pipeline.detect(*_volume(case, ranks.device)))
        marks = _marks(case, found["boxes"], found["scores"])
        del found["lungs"]
        nodules = []
        for nodule, is_hit in zip(case.nodules, hits(marks, case.nodules).T):
            if is_hit.any():  # Marks come best first.
                row = {name: values[int(is_hit.argmax())].cpu().numpy() for name, values in found.items()}
                nodules.append(measured(case, nodule, row, outputs))
        return marks, nodules

    predicted = ranks.map(predict, cases)
    return Predicted(
        [marks for marks, _ in predicted], metrics_of([each for _, own in predicted for each in own], outputs)
    )


@torch.no_grad()
def mine(pipeline: Pipeline, cases: list[CachedCase], pool: Tensor, config: Config, step: int, ranks: Ranks) -> Tensor:
    """Adds false proposals to the pool. Older ones lose weight but stay, so that they are not forgotten."""
    half = fastest_half_precision(ranks.device)

    def false_candidates(index: int) -> Tensor:
        case = cases[index]
        hu, spacing = _volume(case, ranks.device)
        with torch.autocast(ranks.device.type, half, enabled=half is not None):
            candidates = within_memory(pipeline, lambda: pipeline.propose(hu, spacing, pipeline.lungs(hu, spacing)))
        candidates = candidates.cpu()
        boxes = candidate_boxes(candidates) / case.grid.spacing[0]
        scores = candidate_logits(candidates).sigmoid()
        is_false = ~hits(_marks(case, boxes, scores), case.nodules + case.ignored).any(1)
        is_false &= ~case.is_unlabelled(centres_of(boxes).numpy())
        weights = scores.square() * (_CHEST_WEIGHT if case.has_lungs else 1)
        found = PoolColumns(torch.full_like(weights, index), centres_of(boxes), sizes_of(boxes).amax(1), weights)
        return found.rows()[torch.from_numpy(is_false)]

    shuffled = np.random.default_rng([config.seed, step]).permutation(len(cases)).tolist()
    chests_first = sorted(shuffled, key=lambda index: not cases[index].has_lungs)
    chosen = chests_first[: config.train.mine_cases]
    old = PoolColumns.of(pool)
    faded = old._replace(weights=old.weights * _FADING)
    pool = torch.cat([faded.rows(), *ranks.map(false_candidates, chosen)])
    hardest_first = PoolColumns.of(pool).weights.argsort(descending=True, stable=True)
    return pool[hardest_first[:POOL_SIZE]]
