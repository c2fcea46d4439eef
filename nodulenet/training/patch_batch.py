"""Patches, stacked into the tensors that one forward pass sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nodulenet.core.nodule_outputs import Output
from nodulenet.io.tables import plain_name
from nodulenet.model.heads import grain_of
from nodulenet.training.patches import Patch

FAR_AWAY = -1e4  # pads the marks of a batch to one length


@dataclass
class PatchBatch:
    hu: Tensor  # [B, P, P, P]
    grain: Tensor  # [B, 2]
    boxes: Tensor  # [B, n, 6]
    ignored: Tensor  # [B, m, 4]
    unlabelled: Tensor  # [B, L], for each of screening's cells
    centred: Tensor  # [C]: the patches that are centred on their first nodule. The rest are of that nodule.
    masks: Tensor  # [C, P, P, P]
    has_mask: Tensor  # [C]
    targets: Tensor  # [C, outputs]; NaN where there is no label

    @classmethod
    def of(cls, patches: list[Patch], outputs: Sequence[Output]) -> "PatchBatch":
        def padded(rows: list[Tensor], width: int) -> Tensor:
            return pad_sequence([torch.zeros(1, width), *rows], True, FAR_AWAY)[1:]

        hu = torch.stack([patch.hu for patch in patches])
        centred = [index for index, patch in enumerate(patches) if patch.labels is not None]
        masks = hu.new_zeros(len(centred), *hu.shape[1:])
        targets = torch.full((len(centred), len(outputs)), math.nan)
        for row, patch in enumerate(patches[index] for index in centred):
            labels = patch.labels or {}
            targets[row] = torch.tensor([output.target(labels.get(plain_name(output.name))) for output in outputs])
            if patch.mask is not None:
                masks[row] = patch.mask
        return cls(
            hu=hu,
            grain=grain_of(*torch.tensor([[patch.zoom, patch.slice_voxels] for patch in patches]).float().T),
            boxes=padded([patch.boxes for patch in patches], 6),
            ignored=padded([patch.ignored for patch in patches], 4),
            unlabelled=torch.stack([patch.unlabelled for patch in patches]),
            centred=torch.tensor(centred, dtype=torch.long),
            masks=masks,
            has_mask=torch.tensor([patches[index].mask is not None for index in centred], dtype=torch.bool),
            targets=targets,
        )

    def pin_memory(self) -> "PatchBatch":
        return PatchBatch(*(getattr(self, field.name).pin_memory() for field in fields(self)))

    def to(self, device: torch.device) -> "PatchBatch":
        return PatchBatch(*(getattr(self, field.name).to(device, non_blocking=True) for field in fields(self)))
