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


def _padded(marks: list[Tensor]) -> Tensor:
    """`[B, n, ...]` from each patch's marks. n is at least 1, so that there is always a nearest mark."""
    one_mark = torch.zeros(1, *marks[0].shape[1:])
    return pad_sequence([one_mark, *marks], batch_first=True, padding_value=FAR_AWAY)[1:]


@dataclass
class PatchBatch:
    """B patches of P voxels a side, C of them centred on a nodule. Positions are in each patch's voxels."""

    hu: Tensor  # [B, P, P, P]
    grain: Tensor  # [B, 2]
    boxes: Tensor  # [B, n, 6]
    ignored_centres: Tensor  # [B, m, 3]
    ignored_radii: Tensor  # [B, m]
    unlabelled: Tensor  # [B, L], for each of screening's cells
    centred: Tensor  # [C]: the patches that are centred on their first nodule. The rest are of that nodule.
    masks: Tensor  # [C, P, P, P]
    has_mask: Tensor  # [C]
    targets: Tensor  # [C, outputs]; NaN where there is no label
    twins: Tensor  # [T, 2]: pairs of patches that show the same nodule

    @classmethod
    def of(cls, patches: list[Patch], outputs: Sequence[Output], twinned: Sequence[int] = ()) -> "PatchBatch":
        """Stacks patches of one size, and turns their labels into the targets of `outputs`.

        The last patches are the twins of those at the indices `twinned`.
        """
        pairs = list(zip(twinned, range(len(patches) - len(twinned), len(patches))))
        hu = torch.stack([patch.hu for patch in patches])
        centred = [index for index, patch in enumerate(patches) if patch.labels is not None]
        masks = hu.new_zeros(len(centred), *hu.shape[1:])
        targets = torch.full((len(centred), len(outputs)), math.nan)
        for row, patch in enumerate(patches[index] for index in centred):
            labels = patch.labels or {}
            targets[row] = torch.tensor([output.target(labels.get(plain_name(output.name))) for output in outputs])
            if patch.mask is not None:
                masks[row] = patch.mask
        zooms = torch.tensor([patch.zoom for patch in patches]).float()
        slice_voxels = torch.tensor([patch.slice_voxels for patch in patches]).float()
        return cls(
            hu=hu,
            grain=grain_of(zooms, slice_voxels),
            boxes=_padded([patch.boxes for patch in patches]),
            ignored_centres=_padded([patch.ignored_centres for patch in patches]),
            ignored_radii=_padded([patch.ignored_radii for patch in patches]),
            unlabelled=torch.stack([patch.unlabelled for patch in patches]),
            centred=torch.tensor(centred, dtype=torch.long),
            masks=masks,
            has_mask=torch.tensor([patches[index].mask is not None for index in centred], dtype=torch.bool),
            targets=targets,
            twins=torch.tensor(pairs, dtype=torch.long).view(-1, 2),
        )

    def pin_memory(self) -> "PatchBatch":
        """A copy in pinned memory. `DataLoader` calls this by its name."""
        return PatchBatch(*(getattr(self, field.name).pin_memory() for field in fields(self)))

    def to(self, device: torch.device) -> "PatchBatch":
        """The batch on `device`, without waiting for the copy."""
        return PatchBatch(*(getattr(self, field.name).to(device, non_blocking=True) for field in fields(self)))
