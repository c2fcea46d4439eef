"""From the caller's targets to what each head should predict.

Shapes: B images, L cells of the proposal map, n boxes of an image, R boxes of the batch that have a mask or a label.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nodulenet.core.errors import UsageError
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.model.backbone import PROPOSAL_STRIDE
from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.ops import float_function

Target = Mapping[str, Tensor]
_FAR_AWAY = -1e4  # pads the boxes of a batch to one length

# Distances from a nodule's centre, in cells or in its radii.
_CENTRAL_TIE_CELLS = 1 / 8
_CENTRAL_PARTS_OF_RADIUS = 3  # The innermost is central.
_REGRESSED_RADII = 0.8
_REGRESSED_LEAST_CELLS = 1.1
# Distances from a finding's surface, beyond which a cell is negative.
_NODULE_MARGIN_CELLS = 0.75
IGNORED_MARGIN_CELLS = 0.5

# The spreads of the proposal head's errors.
_CENTRE_ERROR_VOXELS = 0.35
_CENTRE_ERROR_PER_SIZE = 0.035
_LOG_SIDE_ERROR = 0.07  # of each side alone
_LOG_SCALE_ERROR = 0.09  # of all three together


def target_key(output: Output) -> str:
    """The key of an output's labels in a target."""
    return "types" if output == TYPE else output.name


def cell_indices(shape: Sequence[int], device: torch.device | None = None) -> Tensor:
    """`[L, 3]`: the index of each cell of the proposal map of an image of `shape`."""
    return torch.cartesian_prod(*(torch.arange(side // PROPOSAL_STRIDE, device=device) for side in shape))


def on_device(values: Sequence[object], device: torch.device) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not make the host wait for a GPU."""
    return torch.tensor(values).to(device, non_blocking=True)


def _field(target: Target, key: str, shape: Sequence[int], device: torch.device) -> Tensor | None:
    """One entry of a target as a plain tensor on `device`, or None if it is absent. In `shape`, -1 is any length."""
    if key not in target:
        return None
    value = torch.as_tensor(target[key], device=device).as_subclass(Tensor)
    if not value.numel() and shape[0] <= 0:
        return value.reshape(0, *shape[1:])
    if value.dim() != len(shape) or any(side not in (-1, given) for side, given in zip(shape, value.shape)):
        wanted = ", ".join("N" if side < 0 else str(side) for side in shape)
        raise UsageError(f"A target's '{key}' must have the shape [{wanted}], and has {list(value.shape)}.")
    return value


def _boxes(target: Target, key: str, device: torch.device) -> Tensor:
    boxes = _field(target, key, [-1, 6], device)
    boxes = torch.zeros(0, 6, device=device) if boxes is None else boxes.float()
    if not (boxes.isfinite().all() and (sizes_of(boxes) > 0).all()):
        raise UsageError(f"A target's '{key}' must be (z1, y1, x1, z2, y2, x2), with positive and finite sides.")
    return boxes


def _labels(target: Target, output: Output, count: int, device: torch.device) -> Tensor:
    """`[count]`, in the units that the network learns; NaN where there is none."""
    key = target_key(output)
    values = _field(target, key, [count], device)
    if values is None:
        return torch.full([count], math.nan, device=device)
    if output.kind != "classes":
        return (values.float() - output.mean) / output.spread
    if (values >= len(output.classes)).any():
        raise UsageError(f"A target's '{key}' are indices into {output.classes}, or -1 where the class is unknown.")
    return values.float().masked_fill(values < 0, math.nan)


def _ignored_cells(target: Target, own_shape: Sequence[int], shape: Sequence[int], device: torch.device) -> Tensor:
    """`[L]`: the cells in the regions to ignore, and those beyond the image's `own_shape`, which are padding."""
    points = (cell_indices(shape, device) + 0.5) * PROPOSAL_STRIDE
    ignored = (points > on_device(own_shape, points.device)).any(1)
    boxes = _boxes(target, "ignore_boxes", device)
    reach = sizes_of(boxes) / 2 + IGNORED_MARGIN_CELLS * PROPOSAL_STRIDE
    ignored |= ((points[:, None] - centres_of(boxes)).abs() < reach).all(2).any(1)
    if (mask := _field(target, "ignore_mask", own_shape, device)) is not None:
        ignored |= F.max_pool3d(padded_to(mask.float(), shape)[None], PROPOSAL_STRIDE).flatten() > 0
    return ignored


def padded_to(volume: Tensor, shape: Sequence[int], mode: str = "constant") -> Tensor:
    """`volume[..., D, H, W]`, extended at the end of each axis to `shape`."""
    padding = [amount for own, side in zip(volume.shape[-3:], shape) for amount in (side - own, 0)]
    return F.pad(volume, padding[::-1], mode) if any(padding) else volume


@dataclass
class TargetBatch:
    """The targets of a batch, checked and stacked. Boxes are in voxels."""

    shapes: Tensor  # [B, 3]: each image's own, before padding
    boxes: Tensor  # [B, n, 6]; n is at least 1, so that every cell has a nearest box
    ignored: Tensor  # [B, L]
    row_images: Tensor  # [R]: the image of each box that has a mask or a label
    row_boxes: Tensor  # [R, 6]
    masks: list[Tensor | None]  # R of [D, H, W]
    labels: Tensor  # [R, outputs]; NaN where there is none
    pairs: Tensor  # [T, 2]: rows that show the same nodule; the second of each is the twin

    @classmethod
    def of(
        cls,
        targets: Sequence[Target],
        shapes: Sequence[Sequence[int]],
        shape: Sequence[int],
        outputs: Sequence[Output],
        device: torch.device,
    ) -> "TargetBatch":
        """From the targets of images of `shapes`, which are all padded to `shape`. Raises `UsageError`."""
        if len(targets) != len(shapes) or not all("boxes" in target for target in targets):
            raise UsageError(f"Give one target for each of the {len(shapes)} images, each with 'boxes'.")
        boxes = [_boxes(target, "boxes", device) for target in targets]
        images: list[int] = []
        row_boxes = []
        labels = []
        masks: list[Tensor | None] = []
        for image, (target, own, own_shape) in enumerate(zip(targets, boxes, shapes)):
            own_masks = _field(target, "masks", [len(own), *own_shape], device)
            own_labels = torch.stack([_labels(target, output, len(own), device) for output in outputs], 1)
            # An empty mask stands for a nodule that was not outlined.
            has_mask = torch.zeros(len(own), dtype=torch.bool, device=device)
            if own_masks is not None:
                has_mask = own_masks.flatten(1).any(1).bool()
            rows = (has_mask | own_labels.isfinite().any(1)).nonzero()[:, 0]
            images += [image] * len(rows)
            row_boxes.append(own[rows])
            labels.append(own_labels[rows])
            outlined = has_mask.tolist()
            masks += [own_masks[row] if own_masks is not None and outlined[row] else None for row in rows.tolist()]
        twins = [(int(target["twin_of"]), image) for image, target in enumerate(targets) if "twin_of" in target]
        pairs = [[images.index(image) for image in pair] for pair in twins if set(pair) <= set(images)]
        one_box = torch.zeros(1, 6, device=device)
        return cls(
            shapes=on_device(shapes, device),
            boxes=pad_sequence([one_box, *boxes], batch_first=True, padding_value=_FAR_AWAY)[1:],
            ignored=torch.stack([_ignored_cells(target, own, shape, device) for target, own in zip(targets, shapes)]),
            row_images=on_device(images, device).long(),
            row_boxes=torch.cat(row_boxes),
            masks=masks,
            labels=torch.cat(labels),
            pairs=on_device(pairs, device).long().view(-1, 2),
        )


@dataclass
class CellTargets:
    """What the proposal head should predict at each cell. Boxes are in voxels."""

    cells: Tensor  # [L, 3]
    nearest: Tensor  # [B, L, 6]: the box of the nearest nodule
    positive: Tensor  # [B, L]: weights that sum to 1 for each nodule
    regressed: Tensor  # [B, L]: likewise, over the cells whose peak would report that nodule
    negative: Tensor  # [B, L]: whether the cell is known to be clear of every nodule and ignored finding


def _distances(points: Tensor, centres: Tensor) -> Tensor:
    """`[B, L, n]` from `points[L, 3]` to `centres[B, n, 3]`."""
    return (points[None, :, None] - centres[:, None]).norm(dim=3)


def _share(chosen: Tensor) -> Tensor:
    """`[B, L]`: a weight of 1 for each nodule, spread over the cells that `chosen[B, L, n]` gives it."""
    cells_per_nodule = chosen.sum(1, keepdim=True).clamp(min=1)
    return (chosen.float() / cells_per_nodule).sum(2)


@float_function
def cell_targets(batch: TargetBatch, shape: Sequence[int]) -> CellTargets:
    """The proposal head's targets, for images that are padded to `shape`."""
    stride = PROPOSAL_STRIDE
    cells = cell_indices(shape, batch.boxes.device)
    points = (cells + 0.5) * stride
    centres = centres_of(batch.boxes)
    radii = sizes_of(batch.boxes).mean(2)[:, None] / 2
    distances = _distances(points, centres)
    closest = distances.argmin(2)
    in_patch = ((centres >= 0) & (centres < batch.shapes[:, None])).all(2)[:, None]
    own = (closest[..., None] == torch.arange(centres.size(1), device=closest.device)) & in_patch

    # Cells about as near as the nearest all count, since which of them wins is chance.
    about_nearest = distances.amin(1, keepdim=True) + stride * _CENTRAL_TIE_CELLS
    central = distances <= torch.maximum(about_nearest, radii / _CENTRAL_PARTS_OF_RADIUS)
    inner = distances < (radii * _REGRESSED_RADII).clamp(min=stride * _REGRESSED_LEAST_CELLS)

    reach = sizes_of(batch.boxes).amax(2)[:, None] / 2 + stride * _NODULE_MARGIN_CELLS
    on_nodule = (central & in_patch) | (distances < reach)
    return CellTargets(
        cells=cells,
        nearest=batch.boxes.gather(1, closest[..., None].expand(-1, -1, batch.boxes.size(2))),
        positive=_share(own & central),
        regressed=_share(own & (central | inner)),
        negative=~on_nodule.any(2) & ~batch.ignored,
    )


@float_function
def jittered(boxes: Tensor, times: float = 1.0) -> Tensor:
    """True `boxes[n, 6]`, in voxels, with random errors that are `times` as large as the proposal head's."""
    sizes = sizes_of(boxes)
    centre_spread = _CENTRE_ERROR_VOXELS + _CENTRE_ERROR_PER_SIZE * sizes
    centres = centres_of(boxes) + torch.randn_like(sizes) * centre_spread * times
    side_errors = torch.randn_like(sizes) * _LOG_SIDE_ERROR
    scale_errors = torch.randn_like(sizes[:, :1]) * _LOG_SCALE_ERROR
    return box_around(centres, sizes * ((side_errors + scale_errors) * times).exp())
