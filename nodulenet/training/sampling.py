"""Which patches a step sees. A patch is a pure function of seed, step, rank, slot and the mined pool."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from nodulenet.core.config import Config
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.pipeline.windows import largest_unzoomed
from nodulenet.training import lesions
from nodulenet.training.appearance import paste_nodule, vary_aeration, vary_appearance
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.labels import label_of
from nodulenet.training.patch_batch import PatchBatch
from nodulenet.training.patches import Patch, box_of, cut_patch, place

EMPTY_POOL = torch.zeros(0, 6, dtype=torch.float64)  # a row: case, z, y, x, size, weight
_ENOUGH_NODULES = 30
_REJECTED_SHARE = 0.3  # of the patches without a nodule, at most
_COARSE_SHARE = 0.45  # of those from anywhere
_MASS_SHARE = 0.6  # of generated lesions


def _draw(cumulative: np.ndarray, rng: np.random.Generator) -> int:
    return int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _place_for_mass(case: CachedCase, rng: np.random.Generator) -> np.ndarray:
    """Half lie along the mediastinum and the hila, where they are hardest to tell from what belongs there."""
    if rng.random() < 0.5:
        return case.place(rng)
    places = np.array([case.place(rng, towards_surface=True) for _ in range(24)])
    return places[np.linalg.norm((places - places.mean(0)) * (0.3, 0.5, 1), axis=1).argsort()[rng.integers(3)]]


class PatchSampler(Dataset):
    """Item i is the batch of forward pass i, counted over the whole run."""

    def __init__(
        self,
        cases: list[CachedCase],
        config: Config,
        outputs: Sequence[Output] = (TYPE,),
        rank: int = 0,
        pool: Tensor = EMPTY_POOL,
    ) -> None:
        self.cases = cases
        self.config = config
        self.outputs = outputs
        self.rank = rank
        self.pool = pool.numpy()
        self.nodules = [(case, index) for case in cases for index in range(len(case.nodules))]
        marks = [case.nodules[index] for case, index in self.nodules]
        # Rare types and large nodules are shown more often, though not as often as the common ones.
        counts = Counter(mark.type for mark in marks if mark.type)
        self.weights = [
            ((max(counts.values()) / counts[mark.type]) ** 0.3 if mark.type else 1) * max(1, mark.diameter_mm / 12)
            for mark in marks
        ]
        self.by_nodule = np.cumsum(self.weights)
        self.by_volume = np.cumsum([case.searched_litres for case in cases])
        self.by_hardness = np.cumsum(self.pool[:, 5])
        self.chests = [case for case in cases if case.has_lungs]
        self.rejected = [(case, mark) for case in cases for mark in case.rejected]
        self.largest = largest_unzoomed(config.model)

    def class_shares(self, output: Output) -> list[float]:
        """How often each of an output's classes is shown."""
        labels = [label_of(case.nodules[index], output.name) for case, index in self.nodules]
        real = [sum(weight for weight, label in zip(self.weights, labels) if label == name) for name in output.classes]
        if output != TYPE or not self.chests:
            return real
        share = self.config.augment.generate
        total = sum(self.weights)
        return [
            (1 - share) * own + share * total * lesions.TYPE_SHARES[name] for own, name in zip(real, output.classes)
        ]

    def __getitem__(self, index: int) -> PatchBatch:
        return PatchBatch.of([self.patch(index, slot) for slot in range(self.config.train.batch_size)], self.outputs)

    def patch(self, index: int, slot: int) -> Patch:
        train = self.config.train
        rng = np.random.default_rng([self.config.seed, index, self.rank, slot])
        # Nodules are dealt out evenly: batches that are alike keep BatchNorm steady.
        turn = index * train.batch_size + slot + self.rank
        if int((turn + 1) * train.nodule_share) == int(turn * train.nodule_share):
            patch = self._background(rng)
        else:
            # A handful of real nodules would be learnt by heart, so then generated ones make up the number.
            share = self.config.augment.generate and max(
                self.config.augment.generate, 1 - len(self.nodules) / _ENOUGH_NODULES
            )
            generated = self._generated(rng) if self.chests and rng.random() < share else None
            patch = generated or (self._nodule(rng) if self.nodules else self._background(rng))
        vary_appearance(patch, self.config.augment, patch.zoom * self.config.model.spacing_mm, rng)
        return patch

    def _cut(
        self, case: CachedCase, target: np.ndarray, zoom: float, rng: np.random.Generator, nodule: int | None = None
    ) -> Patch:
        placement = place(case, target, zoom, self.config.train.patch_size, self.config.augment, rng)
        patch = cut_patch(case, placement, nodule)
        # A sub-solid nodule is known by its density, which this would change.
        is_subsolid = nodule is not None and case.nodules[nodule].type not in ("solid", None)
        if rng.random() < self.config.augment.aeration and not is_subsolid:
            vary_aeration(patch, rng)
        return patch

    def _zoom_for(self, size: float, rng: np.random.Generator) -> float:
        """A finding of `size` voxels is seen as the second stage shrinks it, or as a screening pass sees it."""
        passes = [zoom for zoom in self.config.inference.zooms if zoom == 1 or size / zoom > 0.35 * self.largest]
        passes = [zoom for zoom in passes if size / zoom < 1.6 * self.largest]
        return passes[rng.integers(len(passes))] if passes and rng.random() < 0.5 else max(1.0, size / self.largest)

    def _chest(self, rng: np.random.Generator) -> CachedCase:
        return self.chests[rng.integers(len(self.chests))]

    def _background(self, rng: np.random.Generator) -> Patch:
        if rng.random() < min(_REJECTED_SHARE, 0.015 * len(self.rejected)):
            case, mark = self.rejected[rng.integers(len(self.rejected))]
            zoom = self._zoom_for(1.2 * mark.diameter_mm / self.config.model.spacing_mm, rng)
            return self._cut(case, case.grid.to_voxels(mark.center_mm), zoom, rng)
        if len(self.pool) and rng.random() < self.config.train.mined_share:
            index, *centre, size, _ = self.pool[_draw(self.by_hardness, rng)]
            return self._cut(self.cases[int(index)], np.array(centre), self._zoom_for(size, rng), rng)
        coarsest = max(self.config.inference.zooms)
        if self.chests and coarsest > 1 and rng.random() < _COARSE_SHARE:
            case = self._chest(rng)
            return self._cut(case, case.place(rng, True), _log_uniform(1.2, 1.2 * coarsest, rng), rng)
        case = self.cases[_draw(self.by_volume, rng)]
        return self._cut(case, case.place(rng), 1.0, rng)

    def _nodule(self, rng: np.random.Generator) -> Patch:
        case, index = self.nodules[_draw(self.by_nodule, rng)]
        size = 1.2 * case.nodules[index].diameter_mm / self.config.model.spacing_mm
        centre = case.grid.to_voxels(case.nodules[index].center_mm)
        patch = self._cut(case, centre, self._zoom_for(size, rng) if size > self.largest else 1.0, rng, index)
        if patch.mask is None or not self.chests:
            return patch
        # In lung seen from afar, a nodule is a mass. Only the larger third are big enough, so they go more often.
        coarsest = max(self.config.inference.zooms)
        is_mass = size > 10 and coarsest > 1 and rng.random() < 1.5 * self.config.augment.paste
        if not is_mass and rng.random() >= self.config.augment.paste / 2:
            return patch
        chest = self._chest(rng)
        lung = self._cut(chest, chest.place(rng), _log_uniform(1.2, coarsest, rng) if is_mass else patch.zoom, rng)
        is_clear = (lung.hu * patch.mask).sum() < -600 * patch.mask.sum()
        return paste_nodule(patch, lung) if is_clear else patch

    def _generated(self, rng: np.random.Generator) -> Patch | None:
        spacing_mm = self.config.model.spacing_mm
        is_mass = len(self.config.inference.zooms) > 1 and rng.random() < _MASS_SHARE
        sizes = (
            (lesions.SMALLEST_MASS_MM, lesions.LARGEST_MM)
            if is_mass
            else (lesions.SMALLEST_MM, lesions.LARGEST_NODULE_MM)
        )
        diameter = _log_uniform(*sizes, rng) / spacing_mm
        for _ in range(3):
            case = self._chest(rng)
            zoom = self._zoom_for(1.25 * diameter, rng)
            patch = self._cut(case, _place_for_mass(case, rng) if is_mass else case.place(rng), zoom, rng)
            # A large one stays nearer the middle, or the patch would cut it.
            middle = len(patch.hu) / 2
            room = max(len(patch.hu) - 1.25 * diameter / zoom, 4) / 2
            centre = patch.target.clip(middle - room, middle + room) + rng.uniform(-0.5, 0.5, 3)
            lesion = lesions.add_lesion(patch.hu.numpy(), centre, diameter / zoom, zoom * spacing_mm, rng)
            if lesion and not len(patch.boxes):
                hu, mask, labels = lesion
                return replace(
                    patch, hu=torch.from_numpy(hu), boxes=box_of(mask), labels=labels, mask=torch.from_numpy(mask)
                )
        return None
