"""Where the findings lie: their lobes, and their voxels on the input's own grid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.model.pipeline.cells import indices_along
from nodulenet.model.pipeline.geometry import AxialLayout, flat_indices
from nodulenet.model.pipeline.loops import RowMap, repeat_in_graph
from nodulenet.model.pipeline.resample import size_from
from nodulenet.ops.roi_align_fallback import bin_weights


class LobeFinder(RowMap):
    """Gives a nodule the lobe of the lung around it. The nearest cells count the most."""

    def __init__(self, cell_mm: float) -> None:
        super().__init__(width=6)
        self.cpu_batch = 1
        self.gpu_batch = 16
        self.cell_mm = cell_mm
        self.near_mm = 25.0  # A finding farther than this from any lung has no lobe.
        self.half_power = 2  # Weights fall with the fourth power of the distance.
        self.least_weight = 1e-20

    def lobes(self, lungs: Tensor, heights: Tensor, centres_mm: Tensor, diameters_mm: Tensor) -> tuple[Tensor, Tensor]:
        """Each nodule's lobe `[K]`, from 1, or 0 if no lung is near; and its probability."""
        lung = lungs[0] + lungs[1] > 0.5
        is_left = lungs[0] >= lungs[1]
        parts = torch.cat([heights * (lung & ~is_left), heights * (lung & is_left)])
        reaches = (diameters_mm / 2 + self.near_mm)[:, None]
        sums = self.forward(parts, centres_mm.new_zeros(3), torch.cat([centres_mm, reaches], 1) / self.cell_mm)
        right = sums[:, :3]
        left = torch.stack([sums[:, 3] + sums[:, 4], sums[:, 5]], 1)  # The lingula is the upper lobe's.
        is_on_left = left.sum(1, keepdim=True) >= right.sum(1, keepdim=True)
        chances = torch.cat([right * ~is_on_left, left * is_on_left], 1)
        chances = F.pad(chances, [1, 0], value=self.least_weight)  # for no lobe
        lobes = chances.argmax(1)
        return lobes, chances.amax(1) / chances.sum(1) * (lobes > 0)

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        """The sums `[B, 6]` of `volume[6, D, H, W]` around each row's centre, within its reach; both are in cells."""
        z, y, x = [(indices_along(volume, axis + 1) + 0.5 - rows[:, axis, None]).square() for axis in range(3)]
        squares = (z[:, :, None, None] + y[:, None, :, None] + x[:, None, None, :]).flatten(1)
        weights = (squares < rows[:, 3:].square()) / (1 + squares**self.half_power)
        return weights @ volume.flatten(1).t()


def fill_voxels(box: Tensor, shares: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    """The voxels that a finding fills most, as many as its volume has.

    Args:
        box: `[6]`, in the voxels of a volume of `shape[3]`.
        shares: `[M, M, M]`, the mask's probabilities over that box.

    Returns:
        The first voxel `[3]` of a part of the volume, and the boolean mask `[d, h, w]` of that part.
    """
    start, end = box.view(2, 3).unbind(0)
    low = torch.minimum(start.floor(), shape - 2).clamp(min=0)
    sides = (torch.minimum(end.ceil(), shape) - low).clamp(min=2).long()
    size = [size_from(sides[axis], 2) for axis in range(3)]
    cells_a_voxel = shares.size(0) / (end - start)
    firsts = (low - start) * cells_a_voxel + 0.5  # among the cells of the mask with its border
    z, y, x = [
        bin_weights(firsts[axis, None], (sides * cells_a_voxel)[axis, None], size[axis], shares.size(0) + 2, 0)[0]
        for axis in range(3)
    ]
    filled = (z @ (y @ (F.pad(shares, [1, 1, 1, 1, 1, 1]) @ x.t())).flatten(1)).flatten()
    _, fullest_first = torch.sort(filled, stable=True, dim=0, descending=True)
    count = (shares.mean() * (end - start).prod()).round().clamp(min=1)
    is_taken = (indices_along(filled, 0) < count).float()
    return low.long(), torch.zeros_like(filled).scatter(0, fullest_first, is_taken).view(size) > 0


class Painter(nn.Module):
    """Gives each finding the voxels that it fills most, as many as its volume has. Of two, the better one shows."""

    def forward(self, voxels: Tensor, layout: AxialLayout, boxes: Tensor, masks: Tensor) -> Tensor:
        """Labels from 1 in the shape of `voxels`, for `masks[K, M, M, M]` over `boxes[K, 6]` in axial voxels."""
        labels = torch.zeros([voxels.numel()], dtype=torch.int16, device=voxels.device)
        boxes = boxes.nan_to_num(0.0, 0.0, 0.0)
        count = torch.ones_like(boxes[:, 0], dtype=torch.long).sum()
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():
                return repeat_in_graph(count, self._with_one, (layout, boxes, masks), labels).view_as(voxels)
        for index in torch.arange(boxes.size(0), device=voxels.device).unbind(0):
            indices, values = self._changes(layout, boxes, masks, index, labels)
            labels.index_put_([indices], values)
        return labels.view_as(voxels)

    def _with_one(self, layout: AxialLayout, boxes: Tensor, masks: Tensor, index: Tensor, labels: Tensor) -> Tensor:
        indices, values = self._changes(layout, boxes, masks, index, labels)
        return labels.scatter(0, indices, values)

    def _changes(
        self, layout: AxialLayout, boxes: Tensor, masks: Tensor, index: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The flat indices of one finding's box, and what the labels become there."""
        low, is_filled = fill_voxels(
            boxes.index_select(0, index[None])[0], masks.index_select(0, index[None])[0], layout.shape
        )
        indices = flat_indices(layout, low, list(is_filled.shape)).flatten().long()
        before = labels.index_select(0, indices).int()
        is_own = is_filled.flatten() & (before == 0)
        return indices, (before + is_own * (index + 1)).to(torch.int16)
