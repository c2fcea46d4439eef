"""The losses of the three heads on one batch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.config import Config
from nodulenet.model.heads import centres_of, sizes_of, with_margin
from nodulenet.model.network import NoduleNet
from nodulenet.ops import float_function, roi_align
from nodulenet.pipeline.refinement import largest_unzoomed
from nodulenet.pipeline.screening import peak_logits
from nodulenet.training.patches import NO_TYPE
from nodulenet.training.sampling import Batch
from nodulenet.training.targets import CellTargets, cell_targets, jittered


@float_function
def focal_loss(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Summed over cells, with `positive` and `negative` as their weights."""
    probability = logits.sigmoid()
    missed = -F.logsigmoid(logits) * (1 - probability) * positive
    false = -F.logsigmoid(-logits) * probability.square() * negative
    return (missed + false).sum()


@float_function
def mask_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Soft Dice plus cross-entropy, averaged over boxes."""
    probability, truth = logits.sigmoid().flatten(1), targets.flatten(1)
    dice = (2 * (probability * truth).sum(1) + 1) / (probability.square().sum(1) + truth.square().sum(1) + 1)
    entropy = F.binary_cross_entropy_with_logits(logits.flatten(1), truth, reduction="none").mean(1)
    return (1 - dice + 3 * entropy).sum() / max(len(logits), 1)


def _rois(patches: Tensor, boxes: Tensor) -> Tensor:
    return torch.cat([patches[:, None].float(), boxes], 1)


class Objective(nn.Module):
    """A head that is switched off, or has nothing to learn from, runs on no RoIs.

    Its gradients are then zero and not missing, so that ranks never wait for each other.
    """

    type_weights: Tensor

    def __init__(self, network: NoduleNet, config: Config, type_shares: Tensor) -> None:
        super().__init__()
        self.network = network
        self.settings = config.train
        self.mask_size = config.model.mask_size
        self.largest = largest_unzoomed(config.model) * 1.35
        # A RoI far off the patch would be mostly zeros, which prediction never sees.
        self.border = min(config.model.roi_size - 3, config.train.patch_size * (0.5 - config.augment.shift) - 1)
        weights = torch.where(type_shares > 0, type_shares.sum() / (3 * type_shares), 0.0)
        self.register_buffer("type_weights", weights.float(), persistent=False)

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """`progress` is the share of the run that is done."""
        image = self.network.normalise(batch.hu)
        early, features = self.network.backbone(image)
        output = self.network.screening(features)
        targets = cell_targets(batch, self.network.screening.stride)
        return {
            **self._screening_losses(output.flatten(2).transpose(1, 2), targets),
            **self._roi_losses(early, image, output.detach(), targets, batch, progress >= self.settings.roi_start),
            "mask": self._mask_loss(early, image, batch, progress >= self.settings.mask_start),
        }

    def _screening_losses(self, rows: Tensor, targets: CellTargets) -> dict[str, Tensor]:
        nodules = targets.positive.sum().clamp(min=len(rows) / 8)
        patch, cell = targets.regressed.nonzero(as_tuple=True)
        codes = self.network.screening.encode(targets.cells[cell], targets.nearest[patch, cell])
        errors = F.smooth_l1_loss(rows[patch, cell, 1:], codes, reduction="none", beta=0.1).sum(1)
        return {
            "screening": focal_loss(rows[..., 0], targets.positive, targets.negative) / nodules,
            "box": 0.5 * (errors * targets.regressed[patch, cell]).sum() / nodules,
        }

    def _is_usable(self, boxes: Tensor) -> Tensor:
        centres = centres_of(boxes)
        is_central = ((centres >= self.border) & (centres <= self.settings.patch_size - self.border)).all(-1)
        return is_central & (sizes_of(boxes).amax(-1) <= self.largest)

    def _hardest_negatives(self, output: Tensor, targets: CellTargets, count: int) -> Tensor:
        codes = output[:, 1:].flatten(2).transpose(1, 2).flatten(0, 1)
        boxes = self.network.screening.decode(targets.cells.repeat(len(output), 1), codes)
        allowed = targets.negative & self._is_usable(boxes).view_as(targets.negative)
        logits = output[:, 0].masked_fill(~allowed.view_as(output[:, 0]), -torch.inf)
        best, index = peak_logits(logits, -torch.inf).flatten().topk(min(count, len(boxes)))
        index = index[best > -torch.inf]
        return _rois(index // len(targets.cells), boxes[index])

    def _roi_losses(
        self, early: Tensor, image: Tensor, output: Tensor, targets: CellTargets, batch: Batch, on: bool
    ) -> dict[str, Tensor]:
        patch, nodule = (self._is_usable(batch.boxes) & on).nonzero(as_tuple=True)
        negatives = self._hardest_negatives(output, targets, self.settings.negative_rois * on)
        rois = torch.cat([_rois(patch, jittered(batch.boxes[patch, nodule])), negatives])
        logits, types = self.network.roi_head(early, image, rois)
        truth = (torch.arange(len(rois), device=rois.device) < len(patch)).float()
        kinds = batch.types[patch, nodule]
        type_loss = F.cross_entropy(
            types[: len(patch)], kinds, self.type_weights, ignore_index=NO_TYPE, reduction="sum"
        )
        return {
            "roi": 2 * F.binary_cross_entropy_with_logits(logits, truth, reduction="sum") / max(len(rois), 1),
            "type": 0.3 * type_loss / max(len(patch), 1),
        }

    def _mask_loss(self, early: Tensor, image: Tensor, batch: Batch, on: bool) -> Tensor:
        boxes = batch.boxes[batch.masked, 0]
        chosen = self._is_usable(boxes).nonzero()[: self.settings.mask_rois * on, 0]
        boxes = with_margin(jittered(boxes[chosen]))
        truth = roi_align(batch.masks[:, None], _rois(chosen, boxes), self.mask_size, 1.0, 1)[:, 0]
        return mask_loss(self.network.mask_head(early, image, _rois(batch.masked[chosen], boxes)), truth)
