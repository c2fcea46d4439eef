"""Choosing the RoIs that the RoI head and the mask head are trained on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nodulenet.core.config import AugmentConfig, ModelConfig, TrainConfig
from nodulenet.model.backbone import PROPOSAL_STRIDE
from nodulenet.model.boxes import as_rois, box_around, centres_of, sizes_of
from nodulenet.model.heads import slice_voxels_of
from nodulenet.model.pipeline.proposals import peak_logits
from nodulenet.model.pipeline.windows import largest_unzoomed
from nodulenet.model.targets import CellTargets, TargetBatch, jittered
from nodulenet.ops import box_iou

_OVERSIZE_FACTOR = 1.35  # Boxes this much larger than prediction would leave unzoomed are still trained on.
_ROI_BORDER_SLACK_VOXELS = 3
_SHIFT_BORDER_SLACK_VOXELS = 1
_PROPOSED_SHARE = 0.5  # of the RoI head's positives
_LEAST_POSITIVE_IOU = 0.25
_SHORTLIST_PER_NEGATIVE = 2
_MOST_UNKNOWN_SHARE = 0.15  # of the cells in a negative's box, that are on a nodule or an ignored finding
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
        self, batch: TargetBatch, logits: Tensor, boxes: Tensor, cells: CellTargets
    ) -> tuple[Tensor, Tensor]:
        """RoIs `[K, 7]` and their labels `[K]`: the nodules, then the highest false peaks.

        `logits[B, D, H, W]` and `boxes[B, L, 6]` are the proposal head's.
        """
        positives = self._positives(batch, logits.flatten(1), boxes, cells)
        rois = torch.cat([positives, self._negatives(batch, logits, boxes, cells)])
        return rois, (torch.arange(len(rois), device=rois.device) < len(positives)).float()

    def _positives(self, batch: TargetBatch, logits: Tensor, boxes: Tensor, cells: CellTargets) -> Tensor:
        """Jittered true boxes, or the nodules' own proposals, which are much further off for an irregular one."""
        image, nodule = (self._is_usable(batch.boxes, batch.shapes[:, None]) & self.trains_roi_head).nonzero().t()
        true = batch.boxes[image, nodule]
        is_own = (cells.nearest[image] == true[:, None]).all(2) & (cells.regressed[image] > 0)
        proposed = boxes[image, logits[image].masked_fill(~is_own, -torch.inf).argmax(1)]
        is_close = box_iou(proposed, true).diagonal() > _LEAST_POSITIVE_IOU
        is_taken = is_close & (torch.rand_like(true[:, 0]) < _PROPOSED_SHARE)
        return as_rois(image, torch.where(is_taken[:, None], proposed, jittered(true)))

    def _negatives(self, batch: TargetBatch, logits: Tensor, boxes: Tensor, cells: CellTargets) -> Tensor:
        """A peak beside a lesion may propose that lesion's box, which the head must not be taught to reject."""
        count = self.negative_rois if self.trains_roi_head else 0
        allowed = (cells.negative & self._is_usable(boxes, batch.shapes[:, None])).view_as(logits)
        peaks = peak_logits(logits.masked_fill(~allowed, -torch.inf), -torch.inf).flatten()
        best, index = peaks.topk(min(_SHORTLIST_PER_NEGATIVE * count, len(peaks)))
        index = index[best > -torch.inf]
        image = index // boxes.size(1)
        shortlist = boxes.flatten(0, 1)[index]
        offsets = (cells.cells + 0.5) * PROPOSAL_STRIDE - centres_of(shortlist)[:, None]
        is_inside = (offsets.abs() < sizes_of(shortlist)[:, None] / 2).all(2)
        is_clear = (is_inside & ~cells.negative[image]).sum(1) <= _MOST_UNKNOWN_SHARE * is_inside.sum(1)
        return as_rois(image, shortlist)[is_clear][:count]

    def for_mask_head(self, batch: TargetBatch, resolution: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The chosen rows `[K]` of the batch, their jittered boxes `[K, 6]`, and the pairs `[T, 2]` among them.

        From exact boxes the head would learn to trace the box, and a size would then depend on the proposal.
        For the same reason, the two of a pair get different errors and must still agree.
        """
        every_row = torch.arange(len(batch.row_boxes), device=batch.boxes.device)
        is_twin = torch.isin(every_row, batch.pairs[:, 1])
        is_usable = self._is_usable(batch.row_boxes, batch.shapes[batch.row_images]) & self.trains_mask_head
        rows = torch.cat([every_row[is_usable & ~is_twin][: self.mask_rois], every_row[is_usable & is_twin]])
        places = torch.full_like(every_row, -1)
        places[rows] = every_row[: len(rows)]
        pairs = places[batch.pairs]
        pairs = pairs[(pairs >= 0).all(1)]

        boxes = jittered(batch.row_boxes[rows], _MASK_JITTER)
        slice_voxels = slice_voxels_of(resolution[batch.row_images[rows]])
        smear = (slice_voxels - 1) * _SMEARED_SLICES * torch.rand_like(slice_voxels)
        return rows, box_around(centres_of(boxes), sizes_of(boxes) + F.pad(smear[:, None], [0, 2])), pairs
