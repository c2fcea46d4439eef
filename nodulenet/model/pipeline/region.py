"""The region that is searched: the lungs' cells with a margin, or everything if there are none."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.model.pipeline.resample import extent_of

NARROWEST_CHEST_MM = 120.0  # Anything narrower is a crop.


def box_sum(values: Tensor, radius: int) -> Tensor:
    """For each cell of `values[D, H, W]`, the sum of the cube within `radius` cells. Past the border is zero."""
    for axis in range(3):
        later_axes = 2 - axis  # `F.pad` counts from the last.
        padding = [0, 0] * later_axes + [radius + 1, radius]
        running = F.pad(values, padding).cumsum(axis)
        values = running.narrow(axis, 2 * radius + 1, values.size(axis)) - running.narrow(axis, 0, values.size(axis))
    return values


class SearchRegion(nn.Module):
    """Says where to search, on the lungs' grid of `cell_mm`. With `holds_dense_lung`, the lungs are more than air."""

    def __init__(self, cell_mm: float, margin_mm: float, holds_dense_lung: bool) -> None:
        super().__init__()
        self.cell_mm = cell_mm
        self.margin_mm = margin_mm
        self.holds_dense_lung = holds_dense_lung
        self.searched_above_share = 0.25

    def forward(self, lungs: Tensor) -> Tensor:
        """The cells `[D, H, W]` to search, from each lung's share `[L, D, H, W]`. What is in doubt is searched."""
        cells = lungs.sum(0) > self.searched_above_share
        return cells | (cells.sum() == 0)

    def bounds(self, cells: Tensor) -> Tensor:
        """The box around a mask's cells, with the margin, in millimetres: `[2, 3]`."""
        edges: list[Tensor] = []
        for axis in range(3):
            filled = cells.float().sum([(axis + 1) % 3, (axis + 2) % 3]) > 0
            running = filled.long().cumsum(0)
            first = (running == 0).sum()
            end = (running < running[-1]).sum() + 1
            edges.append(torch.stack([first, end]))
        low, high = (torch.stack(edges, 1) * self.cell_mm).unbind(0)
        return torch.stack([low - self.margin_mm, high + self.margin_mm])

    def count_table(self, cells: Tensor) -> Tensor:
        """Running counts `[D + 1, H + 1, W + 1]`, from which `touches` reads any box's count in eight lookups."""
        return F.pad(cells.long(), [1, 0, 1, 0, 1, 0]).cumsum(0).cumsum(1).cumsum(2)

    def touches(self, table: Tensor, boxes_mm: Tensor) -> Tensor:
        """`[K]`: whether each of `boxes_mm[K, 6]` is within the margin of a counted cell."""
        last = extent_of(table) - 1
        boxes_mm = boxes_mm.nan_to_num(0.0)
        low = self._nearest_edges(boxes_mm[:, :3] - self.margin_mm, last)
        high = self._nearest_edges(boxes_mm[:, 3:] + self.margin_mm, last)
        z, y, x = torch.stack([low, high], 2).unbind(1)
        corners = table[z[:, :, None, None], y[:, None, :, None], x[:, None, None, :]]
        for _ in range(3):
            corners = corners[..., 1] - corners[..., 0]
        return corners > 0

    def _nearest_edges(self, points_mm: Tensor, last: Tensor) -> Tensor:
        return torch.minimum((points_mm / self.cell_mm).round().clamp(min=0), last).long()
