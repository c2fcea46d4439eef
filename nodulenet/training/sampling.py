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
from nodulenet.model.backbone import EARLY_STRIDE
from nodulenet.model.boxes import sizes_of
from nodulenet.model.pipeline.windows import largest_unzoomed
from nodulenet.training import lesions, sites
from nodulenet.training.appearance import vary_aeration, vary_appearance
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.framing import cut_by_edge, shifted
from nodulenet.training.hard_negatives import EMPTY_POOL, NO_MISSES, PoolColumns
from nodulenet.training.labels import label_of
from nodulenet.training.pasting import paste_nodule
from nodulenet.training.patches import Patch, box_of, centre_within, cut_patch, place
from nodulenet.training.ranges import Range

_RARITY_POWER = 0.3  # At 1, every type would be shown equally often.
_SHOWN_MORE_FROM_MM = 9
_SHOWN_FAR_MORE_MM = Range(25, 50)  # Real masses are rare, and unlike generated ones.
_BOX_DIAMETERS = 1.2  # a finding's longest side

_PROPOSAL_ZOOM_SHARE = 0.5  # of the findings that a proposal pass would see
_SEEN_BY_A_PASS = Range(0.3, 1.33)  # a finding's size at that zoom, over the side of a RoI
_LEAST_COARSE_ZOOM = 1.2
_COARSEST_ZOOM_MARGIN = 1.2  # as a factor

_REJECTED_SHARE = 0.3  # of the patches without a nodule, at most
_SHARE_PER_REJECTED_MARK = 0.015
_COARSE_SHARE = 0.55  # of those from anywhere

_ENLARGED_FROM_VOXELS = 10
_LARGE_PASTE_FACTOR = 2  # Large nodules are few, so they are pasted more often.
_SMALL_PASTE_FACTOR = 0.5
_ENLARGED_SHARE = 0.6  # of those

_ENOUGH_NODULES = 30
_MASS_SHARE = 0.6  # of generated lesions
_LESION_ATTEMPTS = 3
_LESION_BOX_DIAMETERS = 1.25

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
        self.nodules = [_CaseNodule(case, index) for case in cases for index in range(len(case.nodules))]
        self.weights = _weights([nodule.mark for nodule in self.nodules])
        self.use_mined(EMPTY_POOL, NO_MISSES)
        self.by_volume = np.cumsum([case.searched_litres for case in cases])
        self.chests = [case for case in cases if case.has_lungs]
        self.rejected = [(case, mark) for case in cases for mark in case.rejected]
        self.largest = largest_unzoomed(config.model)
        self.coarsest_zoom = max(config.inference.zooms)

    def use_mined(self, pool: Tensor, misses: Tensor) -> None:
        """From now on, some background patches show the `pool`'s false positives, and missed nodules come more often.

        `misses` is empty, or goes from 0 to 1 for each nodule of each case in turn.
        """
        extra = (self.config.train.missed_weight - 1) * misses.numpy() if len(misses) else 0
        self.by_nodule = np.cumsum(np.multiply(self.weights, 1 + extra))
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
        self,
        case: CachedCase,
        target: np.ndarray,
        zoom: float,
        rng: np.random.Generator,
        size: float = 0,
        nodule: int | None = None,
    ) -> Patch:
        placement = place(case, target, zoom, self.config.train.patch_size, self.config.augment, rng, size)
        patch = cut_patch(case, placement, nodule)
        # A sub-solid nodule is known by its density, which this would change.
        is_subsolid = nodule is not None and case.nodules[nodule].type not in ("solid", None)
        if rng.random() < self.config.augment.aeration and not is_subsolid:
            vary_aeration(patch, rng)
        return patch

    def _size_of(self, mark: Annotation) -> float:
        return _BOX_DIAMETERS * mark.diameter_mm / self.config.model.spacing_mm

    def _is_seen_at(self, size: float, zoom: float) -> bool:
        share = size / zoom / (self.config.model.roi_size * EARLY_STRIDE)
        return (zoom == 1 or share > _SEEN_BY_A_PASS.low) and share < _SEEN_BY_A_PASS.high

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
        return self._cut(case, case.grid.to_voxels(mark.center_mm), zoom, rng, self._size_of(mark))

    def _mined(self, rng: np.random.Generator) -> Patch:
        row = _draw(self.by_hardness, rng)
        zoom = self._zoom_for(self.mined_sizes[row], rng)
        return self._cut(self.cases[self.mined_cases[row]], self.mined_centres[row], zoom, rng, self.mined_sizes[row])

    def _coarse(self, rng: np.random.Generator) -> Patch:
        case = self._chest(rng)
        target = sites.draw_site(sites.CLEAR_SITES, case, rng)
        zoom = Range(_LEAST_COARSE_ZOOM, _COARSEST_ZOOM_MARGIN * self.coarsest_zoom).draw_log(rng)
        return self._cut(case, target, zoom, rng)

    def _nodule(self, rng: np.random.Generator) -> Patch:
        nodule = self.nodules[_draw(self.by_nodule, rng)]
        box = nodule.case.nodule_box(nodule.number)
        size = self._size_of(nodule.mark) if nodule.mark.label is None else float((box[3:] - box[:3]).max())
        zoom = self._zoom_for(size, rng) if size > self.largest else 1.0
        patch = self._cut(nodule.case, (box[:3] + box[3:]) / 2, zoom, rng, size, nodule.number)
        return self._pasted(patch, rng) or patch

    def _pasted(self, patch: Patch, rng: np.random.Generator) -> Patch | None:
        """Moves some nodules into another lung. In lung that is zoomed further out, a nodule is a mass."""
        if patch.mask is None or not self.chests:
            return None
        is_large = sizes_of(patch.boxes[0]).max() > _ENLARGED_FROM_VOXELS
        if rng.random() >= self.config.augment.paste * (_LARGE_PASTE_FACTOR if is_large else _SMALL_PASTE_FACTOR):
            return None
        is_mass = is_large and self.coarsest_zoom > patch.zoom and rng.random() < _ENLARGED_SHARE
        zoom = Range(patch.zoom, self.coarsest_zoom).draw_log(rng) if is_mass else patch.zoom
        for _ in range(_LESION_ATTEMPTS):
            chest = self._chest(rng)
            target = sites.draw_site(sites.MASS_SITES if is_mass else sites.NODULE_SITES, chest, rng)
            if pasted := paste_nodule(patch, self._cut(chest, target, zoom, rng), self.config.model.spacing_mm, rng):
                return pasted
        return None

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
            centre = centre_within(patch, size / zoom, rng)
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
