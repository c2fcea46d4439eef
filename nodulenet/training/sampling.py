"""Which patches a step sees. A patch is a pure function of seed, step, rank, slot and the mined pool."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from nodulenet.config import Config
from nodulenet.findings import NODULE_TYPES
from nodulenet.pipeline.refinement import largest_unzoomed
from nodulenet.training.appearance import paste_nodule, vary_appearance
from nodulenet.training.cache import CachedCase
from nodulenet.training.patches import NO_TYPE, Patch, cut_patch, place

FAR_AWAY = -1e4  # pads the labels of a batch to one length
EMPTY_POOL = torch.zeros(0, 6, dtype=torch.float64)  # a row: case, z, y, x, size, weight


@dataclass
class Batch:
    hu: Tensor  # [B, P, P, P]
    boxes: Tensor  # [B, n, 6]
    types: Tensor  # [B, n]
    ignored: Tensor  # [B, m, 4]
    masks: Tensor  # [B', P, P, P], of the first nodule of the patches in `masked`
    masked: Tensor  # [B']

    @classmethod
    def of(cls, patches: list[Patch]) -> "Batch":
        def padded(name: str, blank: Tensor, value: float) -> Tensor:
            return pad_sequence([blank, *(getattr(patch, name) for patch in patches)], True, value)[1:]

        hu = torch.stack([patch.hu for patch in patches])
        masks = {index: patch.mask for index, patch in enumerate(patches) if patch.mask is not None}
        return cls(
            hu,
            padded("boxes", torch.zeros(1, 6), FAR_AWAY),
            padded("types", torch.zeros(1, dtype=torch.long), NO_TYPE),
            padded("ignored", torch.zeros(1, 4), FAR_AWAY),
            torch.stack(list(masks.values())) if masks else hu[:0],
            torch.tensor(list(masks), dtype=torch.long),
        )

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(getattr(self, field.name).to(device, non_blocking=True) for field in fields(self)))


def _draw(cumulative: np.ndarray, rng: np.random.Generator) -> int:
    return int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))


class PatchSampler(Dataset):
    """Item i is the batch of forward pass i, counted over the whole run."""

    def __init__(self, cases: list[CachedCase], config: Config, rank: int = 0, pool: Tensor = EMPTY_POOL) -> None:
        self.cases, self.config, self.rank, self.pool = cases, config, rank, pool.numpy()
        self.nodules = [(case, index) for case in cases for index in range(len(case.nodules))]
        kinds = [case.nodules[index].type for case, index in self.nodules]
        # Rare types are shown more often, though not as often as the common one.
        counts = {kind: kinds.count(kind) for kind in NODULE_TYPES}
        weights = [(max(counts.values()) / counts[kind]) ** 0.3 if kind else 1.0 for kind in kinds]
        self.by_nodule = np.cumsum(weights)
        self.type_shares = np.array([sum(w for w, k in zip(weights, kinds) if k == kind) for kind in NODULE_TYPES])
        self.by_volume = np.cumsum([case.searched_litres for case in cases])
        self.by_hardness = np.cumsum(self.pool[:, 5])
        self.chests = [case for case in cases if case.has_lungs]

    def __getitem__(self, index: int) -> Batch:
        return Batch.of([self.patch(index, slot) for slot in range(self.config.train.batch_size)])

    def patch(self, index: int, slot: int) -> Patch:
        train = self.config.train
        rng = np.random.default_rng([self.config.seed, index, self.rank, slot])
        # Nodules are dealt out evenly: batches that are alike keep BatchNorm steady.
        turn = index * train.batch_size + slot + self.rank
        if int((turn + 1) * train.nodule_share) > int(turn * train.nodule_share):
            patch = self._nodule(rng)
        elif len(self.pool) and rng.random() < train.mined_share:
            case, *centre, size, _ = self.pool[_draw(self.by_hardness, rng)]
            patch = self._cut(self.cases[int(case)], np.array(centre), self._zoom_for(size, rng), rng)
        elif self.chests and self.config.inference.mass_zoom and rng.random() < 0.2:
            patch = self._anywhere(self.chests[rng.integers(len(self.chests))], self.config.inference.mass_zoom, rng)
        else:
            patch = self._anywhere(self.cases[_draw(self.by_volume, rng)], 1.0, rng)
        vary_appearance(patch, self.config.augment, rng)
        return patch

    def _cut(
        self, case: CachedCase, target: np.ndarray, zoom: float, rng: np.random.Generator, nodule: int | None = None
    ) -> Patch:
        return cut_patch(
            case, place(case, target, zoom, self.config.train.patch_size, self.config.augment, rng), nodule
        )

    def _zoom_for(self, size: float, rng: np.random.Generator) -> float:
        """A large finding is seen as screening sees it, or shrunk as the second stage does."""
        zoom = max(1.0, size / largest_unzoomed(self.config.model))
        return zoom if zoom > 1.6 or rng.random() < 0.6 else 1.0

    def _anywhere(self, case: CachedCase, zoom: float, rng: np.random.Generator) -> Patch:
        return self._cut(case, case.place(rng), zoom, rng)

    def _nodule(self, rng: np.random.Generator) -> Patch:
        case, index = self.nodules[_draw(self.by_nodule, rng)]
        size = 1.2 * case.nodules[index].diameter_mm / self.config.model.spacing_mm
        patch = self._cut(
            case, case.grid.to_voxels(case.nodules[index].center_mm), self._zoom_for(size, rng), rng, index
        )
        if patch.mask is None or not self.chests:
            return patch
        # In lung seen from afar, a nodule is a mass. Only the larger third are big enough, so they go more often.
        is_mass = size > 10 and self.config.inference.mass_zoom > 0 and rng.random() < 1.5 * self.config.augment.paste
        if not is_mass and rng.random() >= self.config.augment.paste / 2:
            return patch
        zoom = self.config.inference.mass_zoom * rng.uniform(0.65, 1.2) if is_mass else 1.0
        lung = self._anywhere(self.chests[rng.integers(len(self.chests))], zoom, rng)
        is_clear = (lung.hu * patch.mask).sum() < -600 * patch.mask.sum()
        return paste_nodule(patch, lung) if is_clear else patch
