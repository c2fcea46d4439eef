"""Training patches for a `DataLoader`, in the form that `NoduleNet` takes."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from nodulenet.core.config import Config
from nodulenet.core.nodule_outputs import Output
from nodulenet.core.scan import reference_number
from nodulenet.io.columns import plain_name
from nodulenet.io.datasets import read_dataset
from nodulenet.model.backbone import PROPOSAL_STRIDE
from nodulenet.model.targets import IGNORED_MARGIN_CELLS, cell_indices, target_key
from nodulenet.training.data import TrainingData, prepare_data
from nodulenet.training.hard_negatives import EMPTY_POOL, NO_MISSES
from nodulenet.training.labels import declare_outputs
from nodulenet.training.patches import Patch
from nodulenet.training.sampling import PatchSampler

Sample = tuple[Tensor, dict[str, Tensor]]


def _ignore_mask(patch: Patch) -> Tensor:
    """The proposal head's cells that are unlabelled or on an ignored finding, as voxels."""
    points = (cell_indices(patch.hu.shape) + 0.5) * PROPOSAL_STRIDE
    reach = patch.ignored_radii + IGNORED_MARGIN_CELLS * PROPOSAL_STRIDE
    is_ignored = ((points[:, None] - patch.ignored_centres).norm(dim=2) < reach).any(1) | patch.unlabelled
    side = len(patch.hu) // PROPOSAL_STRIDE
    return is_ignored.view(side, 1, side, 1, side, 1).expand(*[side, PROPOSAL_STRIDE] * 3).reshape(patch.hu.shape)


def _labels(patch: Patch, output: Output) -> Tensor:
    """For each box. Only the nodule that the patch is centred on has labels."""
    label = (patch.labels or {}).get(plain_name(output.name))
    if output.kind == "classes":
        labels = torch.full([len(patch.boxes)], -1)
        labels[:1] = output.classes.index(label) if label in output.classes else -1
    else:
        labels = torch.full([len(patch.boxes)], math.nan)
        labels[:1] = label if isinstance(label, float | int) else math.nan
    return labels


class PatchDataset(Dataset[Sample]):
    """Augmented patches of a config's training split: nodules, real and generated, and background.

    An item is `(image, target)`, as `NoduleNet.forward` describes them. The image is `[1, P, P, P]` in Hounsfield
    units, where P is `train.patch_size`. Every access draws a new patch, from torch's random generator.

    Args:
        config: Its `data`, `augment` and `train` sections say what is drawn. Scans are resampled into the cache once.
        length: The patches in an epoch. By default, an epoch shows each nodule once on average.
        outputs: What the targets have labels for. By default, the type and the columns of `model.outputs`.
        data: The prepared cases, if they are at hand.

    Attributes:
        outputs: As above. Give them to `NoduleNet` to learn more than the type.
    """

    def __init__(
        self,
        config: Config,
        length: int | None = None,
        outputs: Sequence[Output] | None = None,
        data: TrainingData | None = None,
    ) -> None:
        self.config = config
        self.data = data or prepare_data(config, read_dataset(config.data))
        nodules = [nodule for case in self.data.train for nodule in case.nodules]
        self.outputs = tuple(outputs or declare_outputs(config.model.outputs, nodules, ()))
        self.sampler = PatchSampler(self.data.train, config)
        train = config.train
        self.length = length or max(math.ceil(len(nodules) / (train.nodule_share or 1)), train.batch_size)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        if not -self.length <= index < self.length:
            raise IndexError(f"There are {self.length} patches in an epoch.")
        return self._sample(self.sampler.patches(*self._draws([index]), twins=0)[0])

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """A `DataLoader` fetches a batch with this. The twins of `train.twins` follow the patches asked for."""
        return list(map(self._sample, self.sampler.patches(*self._draws(indices), twins=self.config.train.twins)))

    def _draws(self, indices: Sequence[int]) -> tuple[list[int], list[np.random.Generator]]:
        """For each patch, its turn, which decides whether it shows a nodule, and its random generator."""
        return list(indices), [np.random.default_rng([int(torch.randint(2**62, ())), abs(index)]) for index in indices]

    def _sample(self, patch: Patch) -> Sample:
        masks = patch.hu.new_zeros(len(patch.boxes), *patch.hu.shape)
        if patch.mask is not None:
            masks[0] = patch.mask
        target = {
            "boxes": patch.boxes,
            "masks": masks,
            **{target_key(output): _labels(patch, output) for output in self.outputs},
            "ignore_mask": _ignore_mask(patch),
            "zoom": torch.tensor(float(patch.zoom)),
            "slice_mm": torch.tensor(float(patch.slice_voxels * patch.zoom * self.config.model.spacing_mm)),
            "scan_id": torch.tensor(reference_number(patch.reference)),
        }
        if patch.twin_of is not None:
            target["twin_of"] = torch.tensor(patch.twin_of)
        return patch.hu[None], target


class ScheduledPatches(PatchDataset):
    """The patches of one rank over a whole run. Each follows from its index alone, so a resumed run sees the same."""

    def __init__(
        self,
        config: Config,
        data: TrainingData,
        length: int,
        outputs: Sequence[Output] | None = None,
        rank: int = 0,
        hard_negatives: Tensor = EMPTY_POOL,
        misses: Tensor = NO_MISSES,
    ) -> None:
        super().__init__(config, length, outputs, data)
        self.sampler.use_mined(hard_negatives, misses)
        self.rank = rank

    def _draws(self, indices: Sequence[int]) -> tuple[list[int], list[np.random.Generator]]:
        places = (divmod(index, self.config.train.batch_size) for index in indices)
        rngs = [np.random.default_rng([self.config.seed, batch, self.rank, slot]) for batch, slot in places]
        return [index + self.rank for index in indices], rngs

    def patch(self, index: int) -> Patch:
        """The patch that the item `index` is made from."""
        return self.sampler.patches(*self._draws([index]), twins=0)[0]


def _in_one_storage(targets: Sequence[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Makes the tensors of each dtype views of one tensor. A worker hands over every storage in a slow exchange."""
    packed = [dict(target) for target in targets]
    places = defaultdict(list)
    for target in packed:
        for key, value in target.items():
            if type(value) is Tensor:
                places[value.dtype].append((target, key))
    for group in places.values():
        values = [target[key] for target, key in group]
        pieces = torch.cat([value.flatten() for value in values]).split([value.numel() for value in values])
        for (target, key), value, piece in zip(group, values, pieces):
            target[key] = piece.view(value.shape)
    return packed


def collate(samples: Sequence[Sample]) -> tuple[Tensor, list[dict[str, Tensor]]]:
    """The `collate_fn` for a `DataLoader`.

    Args:
        samples: Pairs of an image `[1, D, H, W]` and its target. The images have one size.

    Returns:
        The images `[B, 1, D, H, W]`, and the list of targets.
    """
    return torch.stack([image for image, _ in samples]), _in_one_storage([target for _, target in samples])
