"""The losses of all heads on one batch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import Config
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.boxes import as_rois, centres_of, sizes_of, with_margin
from nodulenet.model.network import NoduleNet
from nodulenet.ops import float_function, roi_align
from nodulenet.pipeline.screening import peak_logits
from nodulenet.pipeline.windows import largest_unzoomed
from nodulenet.training.patch_batch import PatchBatch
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
    """Soft Dice, cross-entropy and the error in volume, averaged over boxes."""
    probability = logits.sigmoid().flatten(1)
    truth = targets.flatten(1)
    dice = (2 * (probability * truth).sum(1) + 1) / (probability.square().sum(1) + truth.square().sum(1) + 1)
    entropy = F.binary_cross_entropy_with_logits(logits.flatten(1), truth, reduction="none").mean(1)
    volume = F.smooth_l1_loss((probability.sum(1) + 1).log(), (truth.sum(1) + 1).log(), reduction="none", beta=0.2)
    return (1 - dice + 3 * entropy + 0.3 * volume).sum() / max(len(logits), 1)


@float_function
def output_loss(output: Output, channels: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
    """Summed over nodules. A NaN target adds nothing."""
    known = targets.isfinite()
    targets = targets.nan_to_num(0)
    if output.kind == "classes":
        losses = F.cross_entropy(channels, targets.long(), class_weights, reduction="none")
    elif output.kind == "probability":
        losses = F.binary_cross_entropy_with_logits(channels[:, 0], targets, reduction="none")
    else:
        losses = F.smooth_l1_loss(channels[:, 0], targets, reduction="none")
    return (losses * known).sum()


def _balancing(shares: list[float]) -> list[float]:
    """Weights under which every class that is shown counts alike."""
    return [sum(shares) / (len(shares) * share) if share else 1.0 for share in shares] or [1.0]


class Objective(nn.Module):
    """A head that is switched off, or has nothing to learn from, runs on no RoIs.

    Its gradients are then zero and not missing, so that ranks never wait for each other.
    """

    class_weights: Tensor

    def __init__(
        self, network: NoduleNet, config: Config, outputs: Sequence[Output], class_shares: list[list[float]]
    ) -> None:
        super().__init__()
        self.network = network
        self.settings = config.train
        self.mask_size = config.model.mask_size
        self.largest = largest_unzoomed(config.model) * 1.35
        # A RoI far off the patch would be mostly zeros, which prediction never sees.
        self.border = min(config.model.roi_size - 3, config.train.patch_size * (0.5 - config.augment.shift) - 1)
        self.outputs = outputs
        weights = [weight for shares in class_shares for weight in _balancing(shares)]
        self.register_buffer("class_weights", torch.tensor(weights), persistent=False)

    def forward(self, batch: PatchBatch, progress: float) -> dict[str, Tensor]:
        """`progress` is the share of the run that is done."""
        image, early, output = self.network.look(batch.hu, batch.grain)
        targets = cell_targets(batch, self.network.screening.stride)
        return {
            **self._screening_losses(output.flatten(2).transpose(1, 2), targets),
            "roi": self._roi_loss(early, output.detach(), targets, batch, progress >= self.settings.roi_start),
            **self._outline_losses(early, image, batch, progress >= self.settings.mask_start),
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
        return as_rois(index // len(targets.cells), boxes[index])

    def _roi_loss(self, early: Tensor, output: Tensor, targets: CellTargets, batch: PatchBatch, on: bool) -> Tensor:
        patch, nodule = (self._is_usable(batch.boxes) & on).nonzero(as_tuple=True)
        negatives = self._hardest_negatives(output, targets, self.settings.negative_rois * on)
        rois = torch.cat([as_rois(patch, jittered(batch.boxes[patch, nodule])), negatives])
        logits = self.network.roi_head(early, rois, batch.grain[rois[:, 0].long()])
        truth = (torch.arange(len(rois), device=rois.device) < len(patch)).float()
        return 2 * F.binary_cross_entropy_with_logits(logits, truth, reduction="sum") / max(len(rois), 1)

    def _outline_losses(self, early: Tensor, image: Tensor, batch: PatchBatch, on: bool) -> dict[str, Tensor]:
        boxes = batch.boxes[batch.centred, 0]
        chosen = self._is_usable(boxes).nonzero()[: self.settings.mask_rois * on, 0]
        # From exact boxes the head would learn to trace the box, and a size would then depend on screening's guess.
        patches = batch.centred[chosen]
        boxes = jittered(boxes[chosen], 1.8)
        drawn = batch.has_mask[chosen]
        masks, channels = self.network.outline(early, image, as_rois(patches, boxes), batch.grain[patches])
        truth = roi_align(batch.masks[:, None], as_rois(chosen, with_margin(boxes)), self.mask_size, 1.0, 1)[:, 0]
        losses = {"mask": mask_loss(masks[drawn], truth[drawn])}
        widths = [output.width for output in self.outputs]
        for output, *parts in zip(
            self.outputs, channels.split(widths, 1), batch.targets[chosen].unbind(1), self.class_weights.split(widths)
        ):
            losses[output.name] = 0.3 * output_loss(output, *parts) / max(len(chosen), 1)
        return losses
