"""Choosing the RoIs that the RoI head and the mask head are trained on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nodulenet.core.config import AugmentConfig, ModelConfig, TrainConfig
from nodulenet.model.boxes import as_rois, box_around, centres_of, sizes_of
from nodulenet.model.heads import slice_voxels_of
from nodulenet.model.pipeline.proposals import peak_logits
from nodulenet.model.pipeline.windows import largest_unzoomed
from nodulenet.model.targets import TargetBatch, jittered

_OVERSIZE_FACTOR = 1.35  # Boxes this much larger than prediction would leave unzoomed are still trained on.
_ROI_BORDER_SLACK_VOXELS = 3
_SHIFT_BORDER_SLACK_VOXELS = 1
_MASK_JITTER = 1.8  # times the proposal head's errors
_SMEARED_SLICES = 0.6  # how much longer along z thick slices can make a recentered box


@dataclass
class RoISampler:
    """A head that is switched off gets no RoIs, so its gradients are zero and not missing."""

    config: ModelConfig
    trains_roi_head: bool = True
    trains_mask_head: bool = True
    negative_rois: int = TrainConfig.model_fields["negative_rois"].default
    mask_rois: int | None = None  # the most in a batch
    shift: float = AugmentConfig.model_fields["shift"].default  # Nodules this far off an image's middle are used.

    def _is_usable(self, boxes: Tensor, shapes: Tensor) -> Tensor:
        """A RoI far off its image would be mostly zeros, and prediction shrinks a large one, so it sees neither."""
        border = (shapes * (0.5 - self.shift) - _SHIFT_BORDER_SLACK_VOXELS).clamp(
            max=self.config.roi_size - _ROI_BORDER_SLACK_VOXELS
        )
        centres = centres_of(boxes)
        is_central = ((centres >= border) & (centres <= shapes - border)).all(-1)
        return is_central & (sizes_of(boxes).amax(-1) <= largest_unzoomed(self.config) * _OVERSIZE_FACTOR)

    def for_roi_head(
        self, batch: TargetBatch, logits: Tensor, boxes: Tensor, negative: Tensor
    ) -> tuple[Tensor, Tensor]:
        """RoIs `[K, 7]` and their labels `[K]`: the jittered nodules, then the highest false peaks.

        `logits[B, D, H, W]` and `boxes[B, L, 6]` are the proposal head's, and `negative[B, L]` marks the background.
        """
        shapes = batch.shapes[:, None]
        image, nodule = (self._is_usable(batch.boxes, shapes) & self.trains_roi_head).nonzero(as_tuple=True)
        allowed = (negative & self._is_usable(boxes, shapes)).view_as(logits)
        peaks = peak_logits(logits.masked_fill(~allowed, -torch.inf), -torch.inf).flatten()
        best, index = peaks.topk(min(self.negative_rois if self.trains_roi_head else 0, len(peaks)))
        index = index[best > -torch.inf]
        negatives = as_rois(index // boxes.size(1), boxes.flatten(0, 1)[index])
        rois = torch.cat([as_rois(image, jittered(batch.boxes[image, nodule])), negatives])
        return rois, (torch.arange(len(rois), device=rois.device) < len(image)).float()

    def for_mask_head(self, batch: TargetBatch, resolution: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The chosen rows `[K]` of the batch, their jittered boxes `[K, 6]`, and the pairs `[T, 2]` among them.

        From exact boxes the head would learn to trace the box, and a size would then depend on the proposal.
        The two of a pair get the same errors, so that their masks differ by their images alone.
        """
        every_row = torch.arange(len(batch.row_boxes), device=batch.boxes.device)
        is_twin = torch.isin(every_row, batch.pairs[:, 1])
        is_usable = self._is_usable(batch.row_boxes, batch.shapes[batch.row_images]) & self.trains_mask_head
        rows = torch.cat([every_row[is_usable & ~is_twin][: self.mask_rois], every_row[is_usable & is_twin]])
        places = torch.full_like(every_row, -1)
        places[rows] = every_row[: len(rows)]
        pairs = places[batch.pairs]
        pairs = pairs[(pairs >= 0).all(1)]

        boxes = batch.row_boxes[rows]
        errors = jittered(boxes, _MASK_JITTER) - boxes
        errors[pairs[:, 1]] = errors[pairs[:, 0]]
        slice_voxels = slice_voxels_of(resolution[batch.row_images[rows]])
        smear = (slice_voxels - 1) * _SMEARED_SLICES * torch.rand_like(slice_voxels)
        boxes = boxes + errors
        return rows, box_around(centres_of(boxes), sizes_of(boxes) + F.pad(smear[:, None], [0, 2])), pairs
