"""Drawing training patches: which nodule or background each shows, and at what zoom."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nodulenet.core.config import Config
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.io.marks import Annotation
from nodulenet.model.boxes import sizes_of
from nodulenet.model.pipeline.windows import largest_unzoomed
from nodulenet.training import lesions, sites
from nodulenet.training.appearance import paste_nodule, vary_aeration, vary_appearance
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.framing import cut_by_edge, shifted
from nodulenet.training.hard_negatives import EMPTY_POOL, PoolColumns
from nodulenet.training.labels import label_of
from nodulenet.training.patches import Patch, box_of, cut_patch, place
from nodulenet.training.ranges import Range

_RARITY_POWER = 0.3  # At 1, every type would be shown equally often.
_SHOWN_MORE_FROM_MM = 12
_SHOWN_FAR_MORE_MM = Range(25, 50)  # Real masses are rare, and unlike generated ones.
_BOX_DIAMETERS = 1.2  # a finding's longest side
_OVERSIZE_FACTOR = 1.3  # A long finding that outgrows a window by this is cut again, from further off.

_PROPOSAL_ZOOM_SHARE = 0.5  # of the findings that a proposal pass would see
_SEEN_BY_A_PASS = Range(0.35, 1.6)  # a finding's size at that zoom, over the largest that the second stage takes
_LEAST_COARSE_ZOOM = 1.2
_COARSEST_ZOOM_MARGIN = 1.2  # as a factor

_REJECTED_SHARE = 0.3  # of the patches without a nodule, at most
_SHARE_PER_REJECTED_MARK = 0.015
_COARSE_SHARE = 0.55  # of those from anywhere

_ENLARGED_FROM_VOXELS = 10
_ENLARGED_PASTE_FACTOR = 1.5  # Only the larger third of nodules are big enough, so they go more often.
_UNENLARGED_PASTE_FACTOR = 0.5
_CLEAR_LUNG_BELOW_HU = -600

_ENOUGH_NODULES = 30
_MASS_SHARE = 0.6  # of generated lesions
_LESION_ATTEMPTS = 3
_LESION_BOX_DIAMETERS = 1.25
_LEAST_ROOM_VOXELS = 4  # how far a lesion's centre may range, however large it is

_SHIFTED_ONLY_SHARE = 0.5  # of twins; the others are also another scanner's


class _CaseNodule(NamedTuple):
    case: CachedCase
    number: int  # its index among the case's nodules

    @property
    def mark(self) -> Annotation:
        return self.case.nodules[self.number]


def _draw(cumulative: np.ndarray, rng: np.random.Generator) -> int:
    """An index, by the weights that `cumulative` sums up."""
    return int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))


def _weights(marks: list[Annotation]) -> list[float]:
    """Rare types and large nodules are shown more often, though not as often as the common ones."""
    counts = Counter(mark.type for mark in marks if mark.type)
    weights = []
    for mark in marks:
        rarity = max(counts.values()) / counts[mark.type] if mark.type else 1
        diameter_mm = min(mark.diameter_mm, _SHOWN_FAR_MORE_MM.high)
        by_size = max(1, diameter_mm / _SHOWN_MORE_FROM_MM) * max(1, diameter_mm / _SHOWN_FAR_MORE_MM.low) ** 2
        weights.append(rarity**_RARITY_POWER * by_size)
    return weights


class PatchSampler:
    """A patch follows from its turn, its random generator and the hard negatives alone."""

    def __init__(self, cases: list[CachedCase], config: Config) -> None:
        self.cases = cases
        self.config = config
        self.use_hard_negatives(EMPTY_POOL)
        self.nodules = [_CaseNodule(case, index) for case in cases for index in range(len(case.nodules))]
        self.weights = _weights([nodule.mark for nodule in self.nodules])
        self.by_nodule = np.cumsum(self.weights)
        self.by_volume = np.cumsum([case.searched_litres for case in cases])
        self.chests = [case for case in cases if case.has_lungs]
        self.rejected = [(case, mark) for case in cases for mark in case.rejected]
        self.largest = largest_unzoomed(config.model)
        self.coarsest_zoom = max(config.inference.zooms)

    def use_hard_negatives(self, pool: Tensor) -> None:
        """From now on, some of the background patches show these mined false positives."""
        mined = PoolColumns.of(pool)
        self.mined_cases = mined.cases.long().numpy()
        self.mined_centres = mined.centres.numpy()
        self.mined_sizes = mined.sizes.numpy()
        self.by_hardness = np.cumsum(mined.weights.numpy())

    def class_shares(self, output: Output) -> list[float]:
        """How often each of an output's classes is shown, relative to the others."""
        labels = [label_of(nodule.mark, output.name) for nodule in self.nodules]
        real = [sum(weight for weight, label in zip(self.weights, labels) if label == name) for name in output.classes]
        if output != TYPE or not self.chests:
            return real
        share = self._generated_share()
        total = sum(self.weights)
        return [
            (1 - share) * own + share * total * lesions.TYPE_SHARES[name] for own, name in zip(real, output.classes)
        ]

    def patches(self, turns: Sequence[int], rngs: Sequence[np.random.Generator], twins: int) -> list[Patch]:
        """One augmented patch for each turn, followed by second views of up to `twins` of their nodules."""
        patches = []
        second_views: list[Patch] = []
        for slot, (turn, rng) in enumerate(zip(turns, rngs)):
            clean = self._real_or_generated(rng) if self._is_turn_of_a_nodule(turn) else self._background(rng)
            patches.append(self._scanned(clean, rng))
            is_whole = clean.mask is not None and patches[-1].mask is clean.mask
            if is_whole and len(second_views) < twins:
                second_views.append(replace(self._twin(clean, patches[-1], rng), twin_of=slot))
        return patches + second_views

    def _varied(self, clean: Patch, rng: np.random.Generator) -> Patch:
        patch = replace(clean)
        vary_appearance(patch, self.config.augment, patch.zoom * self.config.model.spacing_mm, rng)
        return patch

    def _scanned(self, clean: Patch, rng: np.random.Generator) -> Patch:
        patch = self._varied(clean, rng)
        return cut_by_edge(patch, rng) if rng.random() < self.config.augment.edge else patch

    def _twin(self, clean: Patch, scanned: Patch, rng: np.random.Generator) -> Patch:
        """The same nodule in a second scan."""
        return shifted(scanned if rng.random() < _SHIFTED_ONLY_SHARE else self._varied(clean, rng), rng)

    def _is_turn_of_a_nodule(self, turn: int) -> bool:
        """Nodules are dealt out evenly: batches that are alike keep BatchNorm steady."""
        train = self.config.train
        dealt_before = int(turn * train.nodule_share)
        dealt_after = int((turn + 1) * train.nodule_share)
        return dealt_after > dealt_before

    def _generated_share(self) -> float:
        """A handful of real nodules would be learnt by heart, so then generated ones make up the number."""
        if not self.config.augment.generate:
            return 0.0
        return max(self.config.augment.generate, 1 - len(self.nodules) / _ENOUGH_NODULES)

    def _real_or_generated(self, rng: np.random.Generator) -> Patch:
        if self.chests and rng.random() < self._generated_share():
            generated = self._generated(rng)
            if generated is not None:
                return generated
        return self._nodule(rng) if self.nodules else self._background(rng)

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

    def _size_of(self, mark: Annotation) -> float:
        return _BOX_DIAMETERS * mark.diameter_mm / self.config.model.spacing_mm

    def _is_seen_at(self, size: float, zoom: float) -> bool:
        is_large_enough = zoom == 1 or size / zoom > _SEEN_BY_A_PASS.low * self.largest
        return is_large_enough and size / zoom < _SEEN_BY_A_PASS.high * self.largest

    def _zoom_for(self, size: float, rng: np.random.Generator) -> float:
        """A finding of `size` voxels is seen as the second stage shrinks it, or as a proposal pass sees it."""
        passes = [zoom for zoom in self.config.inference.zooms if self._is_seen_at(size, zoom)]
        if passes and rng.random() < _PROPOSAL_ZOOM_SHARE:
            return passes[rng.integers(len(passes))]
        return max(1.0, size / self.largest)

    def _chest(self, rng: np.random.Generator) -> CachedCase:
        return self.chests[rng.integers(len(self.chests))]

    def _background(self, rng: np.random.Generator) -> Patch:
        if rng.random() < min(_REJECTED_SHARE, _SHARE_PER_REJECTED_MARK * len(self.rejected)):
            return self._rejected(rng)
        if len(self.mined_cases) and rng.random() < self.config.train.mined_share:
            return self._mined(rng)
        if self.chests and self.coarsest_zoom > 1 and rng.random() < _COARSE_SHARE:
            return self._coarse(rng)
        case = self.cases[_draw(self.by_volume, rng)]
        return self._cut(case, sites.anywhere(case, rng), 1.0, rng)

    def _rejected(self, rng: np.random.Generator) -> Patch:
        case, mark = self.rejected[rng.integers(len(self.rejected))]
        zoom = self._zoom_for(self._size_of(mark), rng)
        return self._cut(case, case.grid.to_voxels(mark.center_mm), zoom, rng)

    def _mined(self, rng: np.random.Generator) -> Patch:
        row = _draw(self.by_hardness, rng)
        zoom = self._zoom_for(self.mined_sizes[row], rng)
        return self._cut(self.cases[self.mined_cases[row]], self.mined_centres[row], zoom, rng)

    def _coarse(self, rng: np.random.Generator) -> Patch:
        case = self._chest(rng)
        target = sites.draw_site(sites.CLEAR_SITES, case, rng)
        zoom = Range(_LEAST_COARSE_ZOOM, _COARSEST_ZOOM_MARGIN * self.coarsest_zoom).draw_log(rng)
        return self._cut(case, target, zoom, rng)

    def _nodule(self, rng: np.random.Generator) -> Patch:
        nodule = self.nodules[_draw(self.by_nodule, rng)]
        size = self._size_of(nodule.mark)
        centre = nodule.case.grid.to_voxels(nodule.mark.center_mm)
        zoom = self._zoom_for(size, rng) if size > self.largest else 1.0
        patch = self._cut(nodule.case, centre, zoom, rng, nodule.number)
        longest = zoom * float(sizes_of(patch.boxes[0]).max())
        if longest > _OVERSIZE_FACTOR * max(size, self.largest):
            patch = self._cut(nodule.case, centre, self._zoom_for(longest, rng), rng, nodule.number)
        return self._perhaps_pasted(patch, size, rng)

    def _perhaps_pasted(self, patch: Patch, size: float, rng: np.random.Generator) -> Patch:
        """Moves some nodules into another lung. In lung seen from afar, a nodule is a mass."""
        if patch.mask is None or not self.chests:
            return patch
        share = self.config.augment.paste
        can_be_mass = size > _ENLARGED_FROM_VOXELS and self.coarsest_zoom > 1
        is_mass = can_be_mass and rng.random() < _ENLARGED_PASTE_FACTOR * share
        if not is_mass and rng.random() >= _UNENLARGED_PASTE_FACTOR * share:
            return patch
        chest = self._chest(rng)
        target = sites.anywhere(chest, rng)
        zoom = Range(_LEAST_COARSE_ZOOM, self.coarsest_zoom).draw_log(rng) if is_mass else patch.zoom
        lung = self._cut(chest, target, zoom, rng)
        is_clear = (lung.hu * patch.mask).sum() < _CLEAR_LUNG_BELOW_HU * patch.mask.sum()
        return paste_nodule(patch, lung) if is_clear else patch

    def _generated(self, rng: np.random.Generator) -> Patch | None:
        spacing_mm = self.config.model.spacing_mm
        is_mass = len(self.config.inference.zooms) > 1 and rng.random() < _MASS_SHARE
        diameters_mm = lesions.MASS_DIAMETER_MM if is_mass else lesions.NODULE_DIAMETER_MM
        diameter = diameters_mm.draw_log(rng) / spacing_mm
        size = _LESION_BOX_DIAMETERS * diameter
        for _ in range(_LESION_ATTEMPTS):
            case = self._chest(rng)
            zoom = self._zoom_for(size, rng)
            target = sites.draw_site(sites.MASS_SITES if is_mass else sites.NODULE_SITES, case, rng)
            patch = self._cut(case, target, zoom, rng)
            # A large one stays nearer the middle, or the patch would cut it.
            middle = len(patch.hu) / 2
            room = max(len(patch.hu) - size / zoom, _LEAST_ROOM_VOXELS) / 2
            centre = patch.target.clip(middle - room, middle + room) + rng.uniform(-0.5, 0.5, 3)
            lesion = lesions.add_lesion(patch.hu.numpy(), centre, diameter / zoom, zoom * spacing_mm, rng)
            if lesion is not None and not len(patch.boxes):
                return replace(
                    patch,
                    hu=torch.from_numpy(lesion.hu),
                    boxes=box_of(lesion.mask),
                    labels=lesion.labels,
                    mask=torch.from_numpy(lesion.mask),
                )
        return None
