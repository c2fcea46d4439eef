"""The second look: each candidate is judged and outlined in a window of its own.

A window is cut from the volume, not from a tile's features. So a score does not depend on tiles or on how
much of the scan there is, mirrored views are cheap, and a mass can be shrunk to a size that training saw.
"""

from functools import partial

import torch
from torch import Tensor, nn

from nodulenet.config import InferenceConfig, ModelConfig
from nodulenet.findings import NODULE_TYPES
from nodulenet.model.backbone import EARLY_STRIDE
from nodulenet.model.heads import box_around, centres_of, sizes_of, with_margin
from nodulenet.model.network import NoduleNet
from nodulenet.pipeline.loops import repeat_in_graph
from nodulenet.pipeline.resample import resample

_MIRRORS = [[], [0, 1], [0, 2], [1, 2], [0, 1, 2], [2], [1], [0]]


def largest_unzoomed(config: ModelConfig) -> float:
    """The size, in voxels, above which a nodule is shrunk to fit its window."""
    return config.roi_size * EARLY_STRIDE * 5 / 6


class Refiner(nn.Module):
    signs: Tensor

    def __init__(self, network: NoduleNet, config: ModelConfig, inference: InferenceConfig) -> None:
        super().__init__()
        self.network = network
        self.voxel_mm = config.spacing_mm
        self.largest = largest_unzoomed(config)
        self.window = config.roi_size * EARLY_STRIDE + 8
        self.window += -self.window % network.backbone.alignment
        self.screening_weight = inference.screening_weight
        self.views = inference.views
        self.mirrored = [[axis in mirror for axis in range(3)] for mirror in _MIRRORS[: self.views]]
        self.register_buffer("signs", 1 - 2 * torch.tensor(self.mirrored).float())
        self.mask_size = config.mask_size
        self.types = len(NODULE_TYPES)

    def forward(
        self, hu: Tensor, spacing: Tensor, candidates: Tensor, lowest: float | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each candidate: both stages' logit, its mask's box, and the probabilities of its mask and its types.

        A mask is a third of the work, so one may be left blank if its logit is under `lowest`.
        """
        side = self.mask_size
        blank = spacing.new_zeros(candidates.size(0), 7 + self.types + side * side * side)
        rows = self._over_candidates(hu, spacing, candidates, lowest, blank)
        logits, boxes, types, masks = rows.split([1, 6, self.types, side * side * side], 1)
        return logits[:, 0], boxes, masks.unflatten(1, [side, side, side]), types

    def _over_candidates(
        self, hu: Tensor, spacing: Tensor, candidates: Tensor, lowest: float | None, rows: Tensor
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():
                count = torch.ones_like(candidates[:, 0], dtype=torch.long).sum()
                return repeat_in_graph(count, partial(self._with_row, hu, spacing, candidates), rows)
        for index in range(candidates.size(0)):
            rows[index] = self._refine(hu, spacing, candidates[index : index + 1], lowest)
        return rows

    def _with_row(self, hu: Tensor, spacing: Tensor, candidates: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        row = self._refine(hu, spacing, candidates.index_select(0, index[None]), None)
        return rows.index_put([index[None]], row[None])

    def _mirror(self, volumes: Tensor) -> Tensor:
        """Mirrors each of `[views, D, H, W]` in its own way. Twice is the identity."""
        views: list[Tensor] = []
        for index, mirrored in enumerate(self.mirrored):
            view = volumes[index]
            for axis in range(3):
                view = view.flip(axis) if mirrored[axis] else view
            views.append(view)
        return torch.stack(views)

    def _refine(self, hu: Tensor, spacing: Tensor, candidate: Tensor, lowest: float | None) -> Tensor:
        box_mm = candidate[:, 1:]
        voxel_mm = (sizes_of(box_mm).max() / self.largest).clamp(min=self.voxel_mm)
        box = box_mm / voxel_mm
        # On the tiles' own lattice, so that a volume already at this spacing is not interpolated at all.
        middle = centres_of(box).round()
        window = resample(hu, middle[0] - self.window // 2, voxel_mm / spacing, [self.window, self.window, self.window])
        image = self.network.normalise(self._mirror(window.expand(self.views, -1, -1, -1)))
        early = self.network.backbone.early(image)

        boxes = box_around(self.window // 2 + self.signs * (centres_of(box) - middle), sizes_of(box))
        batch = torch.arange(self.views, dtype=torch.float32, device=hu.device)[:, None]
        logits, types = self.network.roi_head(early, image, torch.cat([batch, boxes], 1))
        logit = self.screening_weight * candidate[:, 0] + (1 - self.screening_weight) * logits.mean()
        if lowest is not None and bool(logit < lowest):
            mask = logit.new_zeros(self.mask_size * self.mask_size * self.mask_size)
        else:
            masks = self.network.mask_head(early, image, torch.cat([batch, with_margin(boxes)], 1))
            mask = self._mirror(masks.sigmoid()).mean(0).flatten()
        return torch.cat([logit, with_margin(box)[0] * voxel_mm, types.softmax(1).mean(0), mask])
