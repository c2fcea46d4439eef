"""ROIAlign in plain PyTorch. No size and no loop depends on a tensor's values, so every tracer can follow it."""

import torch
from torch import Tensor

from nodulenet.ops.amp import to_float32
from nodulenet.ops.torch_private import is_transformed


def _positions(start: Tensor, length: Tensor, bins: int) -> Tensor:
    """Where each bin starts: `[K, bins, 1]`."""
    index = torch.arange(bins, dtype=start.dtype, device=start.device)
    return (start[:, None] + index * (length / bins)[:, None]).unsqueeze(2)


def _counts(position: Tensor, size: int) -> Tensor:
    """With the kernels' slack, so that a sample exactly on the border counts however it is rounded."""
    slack_cells = 1e-4  # kBorderSlack in csrc/common/roi_align.h
    return (position >= -1 - slack_cells) & (position - slack_cells <= size)


def _taps(start: Tensor, length: Tensor, bins: int, size: int, ratio: int) -> tuple[Tensor, Tensor]:
    """The cells that each bin reads along one axis, and their weights: both `[K, bins, 2 * ratio]`."""
    sample = torch.arange(ratio, dtype=start.dtype, device=start.device) + 0.5
    position = _positions(start, length, bins) + sample * (length / bins / ratio)[:, None, None]
    share = _counts(position, size).to(start.dtype) / ratio
    inside = position.clamp(0, size - 1)
    low = inside.floor()
    cells = torch.cat([low, (low + 1).clamp(max=size - 1)], 2).long()
    past_low = inside - low
    return cells, torch.cat([(1 - past_low) * share, past_low * share], 2)


def _gather(input: Tensor, batch: Tensor, start: Tensor, length: Tensor, size: list[int], ratio: int) -> Tensor:
    """A small fixed ratio: one lookup a tap, each the size of the output, whatever the size of the volume."""
    depth = input.size(2)
    height = input.size(3)
    width = input.size(4)
    z, z_weight = _taps(start[:, 0], length[:, 0], size[0], depth, ratio)
    y, y_weight = _taps(start[:, 1], length[:, 1], size[1], height, ratio)
    x, x_weight = _taps(start[:, 2], length[:, 2], size[2], width, ratio)
    z = z + batch[:, None, None] * depth
    table = input.permute(0, 2, 3, 4, 1).flatten(0, 3)
    total = start.new_zeros(start.size(0), size[0], size[1], size[2], input.size(1))
    # Shaped outside the loops, since each step inside them is many nodes of an exported graph.
    planes = (z * height * width)[:, :, None, None].unbind(4)
    plane_weights = z_weight[:, :, None, None, None].unbind(5)
    rows = (y * width)[:, None, :, None].unbind(4)
    row_weights = y_weight[:, None, :, None, None].unbind(5)
    columns = x[:, None, None].unbind(4)
    column_weights = x_weight[:, None, None, :, None].unbind(5)
    for i in range(2 * ratio):
        for j in range(2 * ratio):
            row = planes[i] + rows[j]
            row_weight = plane_weights[i] * row_weights[j]
            for k in range(2 * ratio):
                total = torch.addcmul(total, torch.embedding(table, row + columns[k]), row_weight * column_weights[k])
    return total.permute(0, 4, 1, 2, 3)


def bin_weights(start: Tensor, length: Tensor, bins: int, size: int, ratio: int) -> Tensor:
    """The weight of every cell in every bin: `[K, bins, size]`."""
    # Adaptive samples lie more than half a cell apart, so a run of six covers all that can touch a cell.
    least_step_cells = 0.5
    adaptive_run = 6
    is_adaptive = ratio <= 0

    if is_adaptive:
        count = (length / bins).ceil()
        count = count - ((count - 1) * bins >= length).to(count.dtype)  # A GPU makes 21 / 7 a little more than 3.
    else:
        count = torch.full_like(length, ratio)
    count = count[:, None, None]
    step = (length / bins)[:, None, None] / count.clamp(min=1)
    first = _positions(start, length, bins)
    cell = torch.arange(size, dtype=start.dtype, device=start.device)

    # The sample with which each cell's run starts.
    if is_adaptive:
        earliest = ((cell - 1 - first) / step.clamp(min=least_step_cells) - 0.5).floor().clamp(min=0) * (count > 1)
    else:
        earliest = torch.zeros_like(cell - first)
    weight = torch.zeros_like(earliest)
    for offset in range(adaptive_run if is_adaptive else ratio):
        position = first + (earliest + offset + 0.5) * step
        counted = (earliest + offset < count) & _counts(position, size)
        nearness = (1 - (position.clamp(0, size - 1) - cell).abs()).clamp(min=0)
        weight = weight + nearness * counted
    return weight / count.clamp(min=1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matrix product. Autocast leaves in-place operations alone, in TorchScript too."""
    if is_transformed():  # `vmap` cannot widen a tensor in place.
        return left @ right
    return left.new_zeros(left.size(0), left.size(1), right.size(2)).baddbmm_(left, right)


def _multiply(volume: Tensor, batch: Tensor, start: Tensor, length: Tensor, size: list[int], ratio: int) -> Tensor:
    """Any sampling of `volume[N, D, H, W, C]`: a matrix product an axis, holding one slice for each RoI."""
    count = start.size(0)
    height = volume.size(2)
    width = volume.size(3)
    channels = volume.size(4)
    own_item = batch[:, None] == torch.arange(volume.size(0), device=batch.device)
    z = bin_weights(start[:, 0], length[:, 0], size[0], volume.size(1), ratio)
    z = (z.unsqueeze(2) * own_item[:, None, :, None]).flatten(2)  # over the slices of the whole batch
    y = bin_weights(start[:, 1], length[:, 1], size[1], height, ratio)
    x = bin_weights(start[:, 2], length[:, 2], size[2], width, ratio)
    planes: list[Tensor] = []
    for d in range(size[0]):
        plane = _product(z[None, :, d], volume.flatten(2).flatten(0, 1)[None]).view(count, height, width * channels)
        rows = _product(y, plane).view(count, size[1], width, channels).transpose(1, 2).flatten(2)
        planes.append(_product(x, rows).view(count, size[2], size[1], channels))
    return torch.stack(planes, 1).permute(0, 4, 1, 3, 2)


@torch.jit.script_if_tracing
def _multiply_in_chunks(
    volume: Tensor, batch: Tensor, start: Tensor, length: Tensor, size: list[int], ratio: int
) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_compiling():  # A graph for any K cannot loop over K.
            return _multiply(volume, batch, start, length, size, ratio)
    values_per_chunk = 1 << 24
    values_per_slice = max(1, volume.size(2) * volume.size(3) * volume.size(4))
    chunk = max(1, values_per_chunk // values_per_slice)
    parts: list[Tensor] = []
    for items, starts, lengths in zip(batch.split(chunk), start.split(chunk), length.split(chunk)):
        parts.append(_multiply(volume, items, starts, lengths, size, ratio))
    return torch.cat(parts)


def roi_align_fallback(
    input: Tensor, rois: Tensor, size: list[int], spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    """`roi_align` of `input[N, C, D, H, W]` and `rois[K, 7]`, already checked: `[K, C, *size]`."""
    farthest_cells = 1 << 20  # kMaxCoordinate in csrc/common/roi_align.h
    largest_gathered_ratio = 3
    features = to_float32(input)
    rois = rois.detach().to(features.dtype)
    index = rois[:, 0]
    valid = (index >= 0) & (index < input.size(0)) & (index == index.floor())
    valid = valid & ((rois[:, 1:] * spatial_scale).abs() <= farthest_cells).all(1)
    rois = torch.where(valid[:, None], rois, torch.zeros_like(rois))
    batch = rois[:, 0].long()
    start = rois[:, 1:4] * spatial_scale - (0.5 if aligned else 0.0)
    length = (rois[:, 4:] - rois[:, 1:4]) * spatial_scale
    if not aligned:
        length = length.clamp(min=1)
    if not torch.jit.is_tracing() and input.size(0) == 0:  # Invalid RoIs read item 0, and are then overwritten.
        features = torch.cat([features, features.sum(0, keepdim=True)])
    if sampling_ratio > 0 and sampling_ratio <= largest_gathered_ratio:
        pooled = _gather(features, batch, start, length, size, sampling_ratio)
    else:
        volume = features.permute(0, 2, 3, 4, 1).contiguous()
        pooled = _multiply_in_chunks(volume, batch, start, length, size, sampling_ratio)
    return pooled.masked_fill(~valid[:, None, None, None, None], float("nan")).to(input.dtype)
