"""The losses of all heads on one batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import Config
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.boxes import as_rois, box_around, centres_of, sizes_of, with_margin
from nodulenet.model.heads import slice_voxels_of
from nodulenet.model.network import NoduleNet
from nodulenet.ops import float_function, roi_align
from nodulenet.pipeline.measures import volumes_of
from nodulenet.pipeline.screening import peak_logits
from nodulenet.pipeline.windows import largest_unzoomed
from nodulenet.training.patch_batch import PatchBatch
from nodulenet.training.targets import CellTargets, cell_targets, jittered

# Weights in the total, beside 1 for screening's and the mask's losses.
_BOX_WEIGHT = 0.5
_ROI_WEIGHT = 2
_OUTPUT_WEIGHT = 0.3
_AGREEMENT_WEIGHT = 1
# Weights in the mask's loss, beside 1 for Dice.
_ENTROPY_WEIGHT = 3
_VOLUME_WEIGHT = 0.5
# Errors below these count by their square.
_BOX_CODE_BETA = 0.1
_LOG_VOLUME_BETA = 0.2
_AGREEMENT_BETA = 0.01

_SMOOTHING_VOXELS = 1  # keeps an empty mask's loss finite
_FEWEST_NODULES_PER_PATCH = 1 / 8  # that losses are divided by, so that a batch with none does not weigh more
_OVERSIZE_FACTOR = 1.35  # Boxes this much larger than prediction would leave unzoomed are still trained on.
_ROI_BORDER_SLACK_VOXELS = 3
_SHIFT_BORDER_SLACK_VOXELS = 1
_OUTLINE_JITTER = 1.8  # times screening's errors
_SMEARED_SLICES = 0.6  # how much longer along z thick slices can make a settled box


class _CellOutputs(NamedTuple):
    """Screening's map by name, for B patches of L cells."""

    logits: Tensor  # [B, D, H, W]
    codes: Tensor  # [B, L, 6]: each cell's box, encoded

    @classmethod
    def of(cls, screening_map: Tensor) -> "_CellOutputs":
        return cls(logits=screening_map[:, 0], codes=screening_map[:, 1:].flatten(2).transpose(1, 2))


@float_function
def focal_loss(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Summed over the cells of `logits[B, L]`, with `positive` and `negative` as their weights."""
    probability = logits.sigmoid()
    missed = -F.logsigmoid(logits) * (1 - probability) * positive
    false = -F.logsigmoid(-logits) * probability.square() * negative
    return (missed + false).sum()


@float_function
def mask_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Soft Dice, cross-entropy and the error in volume, averaged over the boxes of `logits[n, M, M, M]`."""
    probability = logits.sigmoid().flatten(1)
    truth = targets.flatten(1)
    overlap = 2 * (probability * truth).sum(1) + _SMOOTHING_VOXELS
    dice = overlap / (probability.square().sum(1) + truth.square().sum(1) + _SMOOTHING_VOXELS)
    entropy = F.binary_cross_entropy_with_logits(logits.flatten(1), truth, reduction="none").mean(1)
    log_volume = (probability.sum(1) + _SMOOTHING_VOXELS).log()
    true_log_volume = (truth.sum(1) + _SMOOTHING_VOXELS).log()
    volume = F.smooth_l1_loss(log_volume, true_log_volume, reduction="none", beta=_LOG_VOLUME_BETA)
    return (1 - dice + _ENTROPY_WEIGHT * entropy + _VOLUME_WEIGHT * volume).sum() / max(len(logits), 1)


@float_function
def agreement_loss(logits: Tensor, boxes: Tensor, slice_voxels: Tensor, pairs: Tensor) -> Tensor:
    """How far the volumes differ in `pairs[T, 2]` of the masks `logits[n, M, M, M]`, which span `boxes[n, 6]`.

    Of two, the one with the thinner `slice_voxels[n]` is not moved: it would only take on the other's errors.
    """
    log_volumes = (volumes_of(logits.sigmoid(), boxes) + _SMOOTHING_VOXELS).log()[pairs]
    is_thinner = slice_voxels[pairs] < slice_voxels[pairs].flip(1)
    first, second = torch.where(is_thinner, log_volumes.detach(), log_volumes).unbind(1)
    return F.smooth_l1_loss(first, second, reduction="sum", beta=_AGREEMENT_BETA) / max(len(pairs), 1)


@float_function
def output_loss(output: Output, channels: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor:
    """Of `channels[n, width]` against `targets[n]`, summed over nodules. A NaN target adds nothing."""
    # A weight of zero, unlike a mask, lets a non-finite loss through to stop the step.
    weights = targets.isfinite().float()
    targets = targets.nan_to_num(0)
    if output.kind == "classes":
        losses = F.cross_entropy(channels, targets.long(), class_weights, reduction="none")
    elif output.kind == "probability":
        losses = F.binary_cross_entropy_with_logits(channels[:, 0], targets, reduction="none")
    else:
        losses = F.smooth_l1_loss(channels[:, 0], targets, reduction="none")
    return (losses * weights).sum()


def _outlined_boxes(boxes: Tensor, grain: Tensor, pairs: Tensor) -> Tensor:
    """From exact boxes the mask head would learn to trace the box, and a size would then depend on screening's guess.

    Twins get the same errors, so that their masks differ by their images alone.
    """
    errors = jittered(boxes, _OUTLINE_JITTER) - boxes
    errors[pairs[:, 1]] = errors[pairs[:, 0]]
    smear = (slice_voxels_of(grain) - 1) * _SMEARED_SLICES * torch.rand_like(grain[:, 0])
    erring = boxes + errors
    return box_around(centres_of(erring), sizes_of(erring) + F.pad(smear[:, None], [0, 2]))


def _balancing(shares: list[float]) -> list[float]:
    """Weights under which every class that is shown counts alike."""
    if not shares:  # An output without classes has one channel.
        return [1.0]
    return [sum(shares) / (len(shares) * share) if share else 1.0 for share in shares]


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
        self.largest = largest_unzoomed(config.model) * _OVERSIZE_FACTOR
        # A RoI far off the patch would be mostly zeros, which prediction never sees.
        self.border = min(
            config.model.roi_size - _ROI_BORDER_SLACK_VOXELS,
            config.train.patch_size * (0.5 - config.augment.shift) - _SHIFT_BORDER_SLACK_VOXELS,
        )
        self.outputs = outputs
        weights = [weight for shares in class_shares for weight in _balancing(shares)]
        self.register_buffer("class_weights", torch.tensor(weights), persistent=False)

    def forward(self, batch: PatchBatch, progress: float) -> dict[str, Tensor]:
        """Each head's weighted loss, by name. `progress` is the share of the run that is done."""
        image, early, screening_map = self.network.look(batch.hu, batch.grain)
        targets = cell_targets(batch, self.network.screening.stride)
        trains_rois = progress >= self.settings.roi_start
        trains_outlines = progress >= self.settings.mask_start
        return {
            **self._screening_losses(_CellOutputs.of(screening_map), targets),
            "roi": self._roi_loss(early, _CellOutputs.of(screening_map.detach()), targets, batch, trains_rois),
            **self._outline_losses(early, image, batch, trains_outlines),
        }

    def _screening_losses(self, said: _CellOutputs, targets: CellTargets) -> dict[str, Tensor]:
        nodules = targets.positive.sum().clamp(min=len(said.logits) * _FEWEST_NODULES_PER_PATCH)
        patch, cell = targets.regressed.nonzero(as_tuple=True)
        codes = self.network.screening.encode(targets.cells[cell], targets.nearest[patch, cell])
        errors = F.smooth_l1_loss(said.codes[patch, cell], codes, reduction="none", beta=_BOX_CODE_BETA).sum(1)
        return {
            "screening": focal_loss(said.logits.flatten(1), targets.positive, targets.negative.float()) / nodules,
            "box": _BOX_WEIGHT * (errors * targets.regressed[patch, cell]).sum() / nodules,
        }

    def _is_usable(self, boxes: Tensor) -> Tensor:
        centres = centres_of(boxes)
        is_central = ((centres >= self.border) & (centres <= self.settings.patch_size - self.border)).all(-1)
        return is_central & (sizes_of(boxes).amax(-1) <= self.largest)

    def _hardest_negatives(self, said: _CellOutputs, targets: CellTargets, count: int) -> Tensor:
        boxes = self.network.screening.decode(targets.cells.repeat(len(said.codes), 1), said.codes.flatten(0, 1))
        allowed = targets.negative & self._is_usable(boxes).view_as(targets.negative)
        logits = said.logits.masked_fill(~allowed.view_as(said.logits), -torch.inf)
        best, index = peak_logits(logits, -torch.inf).flatten().topk(min(count, len(boxes)))
        index = index[best > -torch.inf]
        return as_rois(index // len(targets.cells), boxes[index])

    def _roi_loss(
        self, early: Tensor, said: _CellOutputs, targets: CellTargets, batch: PatchBatch, is_on: bool
    ) -> Tensor:
        patch, nodule = (self._is_usable(batch.boxes) & is_on).nonzero(as_tuple=True)
        negatives = self._hardest_negatives(said, targets, self.settings.negative_rois if is_on else 0)
        positives = as_rois(patch, jittered(batch.boxes[patch, nodule]))
        rois = torch.cat([positives, negatives])
        patch_of_roi = rois[:, 0].long()
        logits = self.network.roi_head(early, rois, batch.grain[patch_of_roi])
        truth = (torch.arange(len(rois), device=rois.device) < len(positives)).float()
        return _ROI_WEIGHT * F.binary_cross_entropy_with_logits(logits, truth, reduction="sum") / max(len(rois), 1)

    def _outline_losses(self, early: Tensor, image: Tensor, batch: PatchBatch, is_on: bool) -> dict[str, Tensor]:
        boxes = batch.boxes[batch.centred, 0]
        most = self.settings.mask_rois
        is_twin = torch.isin(batch.centred, batch.twins[:, 1])
        is_usable = self._is_usable(boxes) & is_on
        chosen = torch.cat([(is_usable & ~is_twin).nonzero()[:most, 0], (is_usable & is_twin).nonzero()[:, 0]])
        patches = batch.centred[chosen]
        row_of_patch = patches.new_full([len(batch.hu)], -1)
        row_of_patch[patches] = torch.arange(len(patches), device=patches.device)
        pairs = row_of_patch[batch.twins]
        pairs = pairs[(pairs >= 0).all(1)]
        boxes = _outlined_boxes(boxes[chosen], batch.grain[patches], pairs)
        drawn = batch.has_mask[chosen]
        masks, channels = self.network.outline(early, image, as_rois(patches, boxes), batch.grain[patches])
        wide = as_rois(chosen, with_margin(boxes))
        truth = roi_align(batch.masks[:, None], wide, self.mask_size, spatial_scale=1.0, sampling_ratio=1)[:, 0]
        slice_voxels = slice_voxels_of(batch.grain[patches])
        return {
            "mask": mask_loss(masks[drawn], truth[drawn]),
            "mask/agreement": _AGREEMENT_WEIGHT * agreement_loss(masks, with_margin(boxes), slice_voxels, pairs),
            **self._output_losses(channels, batch.targets[chosen]),
        }

    def _output_losses(self, channels: Tensor, targets: Tensor) -> dict[str, Tensor]:
        widths = [output.width for output in self.outputs]
        by_output = zip(self.outputs, channels.split(widths, 1), targets.unbind(1), self.class_weights.split(widths))
        losses = {}
        for output, own_channels, own_targets, class_weights in by_output:
            summed = output_loss(output, own_channels, own_targets, class_weights)
            losses[output.name] = _OUTPUT_WEIGHT * summed / max(len(targets), 1)
        return losses
