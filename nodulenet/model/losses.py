"""The losses. docs/methods.md gives their formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nodulenet.core.config import LossConfig
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.targets import on_device

# Errors below these count by their square.
_BOX_BETA = 0.1
_LOG_VOLUME_BETA = 0.2
_AGREEMENT_BETA = 0.01
_SMOOTHING_VOXELS = 1  # keeps an empty mask's loss finite
_FEWEST_NODULES_PER_IMAGE = 1 / 8  # that losses are divided by, so that a batch with none does not weigh more


class NoduleNetLoss:
    """One method for each loss. To change one, subclass this and name the subclass in `loss.criterion`.

    `NoduleNet` calls each method in float32 with autocast off, and multiplies the scalar by its weight in `config`.
    A head with nothing to learn from gives empty tensors, and its loss must then be a zero that depends on them:
    that keeps every parameter's gradient defined, which `DistributedDataParallel` needs.

    Args:
        config: The weights.

    Attributes:
        class_weights: By an output's name, the weight of each of its classes in the cross-entropy. The default is 1.
    """

    def __init__(self, config: LossConfig) -> None:
        self.config = config
        self.class_weights: dict[str, list[float]] = {}

    def proposal(self, logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        """The focal loss of the objectness.

        Args:
            logits: `[B, L]`, for the L cells of each image.
            positive: `[B, L]`, weights that sum to 1 for each nodule.
            negative: `[B, L]`, 1 for the cells that are known to be background.

        Returns:
            The sum over the cells, divided by the number of nodules.
        """
        probability = logits.sigmoid()
        missed = -F.logsigmoid(logits) * (1 - probability) * positive
        false = -F.logsigmoid(-logits) * probability.square() * negative
        return (missed + false).sum() / self._nodule_count(positive)

    def box(self, deltas: Tensor, targets: Tensor, weights: Tensor, positive: Tensor) -> Tensor:
        """The smooth L1 loss of the boxes.

        Args:
            deltas: `[K, 6]`, the predicted offsets and log sizes of the K cells that lie inside a nodule.
            targets: `[K, 6]`, the true ones.
            weights: `[K]`, which sum to 1 for each nodule.
            positive: `[B, L]`, as for `proposal`.

        Returns:
            The weighted sum, divided by the number of nodules.
        """
        errors = F.smooth_l1_loss(deltas, targets, reduction="none", beta=_BOX_BETA).sum(1)
        return (errors * weights).sum() / self._nodule_count(positive)

    def roi(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The binary cross-entropy of the RoI head.

        Args:
            logits: `[K]`, for the nodules and the hardest false proposals.
            labels: `[K]`, 1 for a nodule and 0 otherwise.

        Returns:
            The mean over the RoIs.
        """
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / max(len(logits), 1)

    def mask(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Soft Dice, cross-entropy and the error in log volume.

        Args:
            logits: `[K, M, M, M]`, on a grid that spans each RoI.
            targets: `[K, M, M, M]`, the share of each cell that is nodule.

        Returns:
            The mean over the RoIs.
        """
        probability = logits.sigmoid().flatten(1)
        truth = targets.flatten(1)
        overlap = 2 * (probability * truth).sum(1) + _SMOOTHING_VOXELS
        dice = overlap / (probability.square().sum(1) + truth.square().sum(1) + _SMOOTHING_VOXELS)
        entropy = F.binary_cross_entropy_with_logits(logits.flatten(1), truth, reduction="none").mean(1)
        log_volume = (probability.sum(1) + _SMOOTHING_VOXELS).log()
        true_log_volume = (truth.sum(1) + _SMOOTHING_VOXELS).log()
        volume = F.smooth_l1_loss(log_volume, true_log_volume, reduction="none", beta=_LOG_VOLUME_BETA)
        losses = 1 - dice + self.config.mask_cross_entropy * entropy + self.config.mask_volume * volume
        return losses.sum() / max(len(logits), 1)

    def agreement(self, volumes: Tensor, slice_voxels: Tensor) -> Tensor:
        """How far the volumes of one nodule differ between two views of it.

        The view with the thinner slices gets no gradient, since it would only take on the other's errors.

        Args:
            volumes: `[T, 2]`, the predicted volumes of each pair, in voxels.
            slice_voxels: `[T, 2]`, the thickness of their slices.

        Returns:
            The mean over the pairs.
        """
        log_volumes = (volumes + _SMOOTHING_VOXELS).log()
        is_thinner = slice_voxels < slice_voxels.flip(1)
        first, second = torch.where(is_thinner, log_volumes.detach(), log_volumes).unbind(1)
        return F.smooth_l1_loss(first, second, reduction="sum", beta=_AGREEMENT_BETA) / max(len(volumes), 1)

    def output(self, output: Output, channels: Tensor, targets: Tensor) -> Tensor:
        """The loss of the type or of an extra output: cross-entropy, or smooth L1 for a number.

        Args:
            output: Which one, with its `name` and `kind`.
            channels: `[K, output.width]`, logits or the standardised number.
            targets: `[K]`, class indices, probabilities or standardised numbers. A NaN adds nothing.

        Returns:
            The sum over the labelled nodules, divided by K.
        """
        # A weight of zero, unlike a mask, lets a non-finite loss through to stop the step.
        weights = targets.isfinite().float()
        targets = targets.nan_to_num(0)
        if output.kind == "classes":
            class_weights = on_device(
                self.class_weights.get(output.name, [1.0] * output.width), channels.device
            ).float()
            losses = F.cross_entropy(channels, targets.long(), class_weights, reduction="none")
        elif output.kind == "probability":
            losses = F.binary_cross_entropy_with_logits(channels[:, 0], targets, reduction="none")
        else:
            losses = F.smooth_l1_loss(channels[:, 0], targets, reduction="none")
        return (losses * weights).sum() / max(len(targets), 1)

    def _nodule_count(self, positive: Tensor) -> Tensor:
        return positive.sum().clamp(min=len(positive) * _FEWEST_NODULES_PER_IMAGE)
