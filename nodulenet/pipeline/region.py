"""The region that is searched: the lungs' cells with a margin, or everything if there are none."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.pipeline.resample import extent_of

NARROWEST_CHEST_MM = 120.0  # Anything narrower is a crop.


def box_sum(values: Tensor, radius: int) -> Tensor:
    for axis in range(3):
        padding = [0, 0] * (2 - axis) + [radius + 1, radius]
        running = F.pad(values, padding).cumsum(axis)
        values = running.narrow(axis, 2 * radius + 1, values.size(axis)) - running.narrow(axis, 0, values.size(axis))
    return values


class SearchRegion(nn.Module):
    def __init__(self, cell_mm: float, margin_mm: float, holds_dense_lung: bool) -> None:
        super().__init__()
        self.cell_mm = cell_mm
        self.margin_mm = margin_mm
        self.holds_dense_lung = holds_dense_lung

    def forward(self, lungs: Tensor) -> Tensor:
        """The cells to search, from each lung's share of them. What is in doubt is searched."""
        cells = lungs.sum(0) > 0.25
        return cells | (cells.sum() == 0)

    def bounds(self, cells: Tensor) -> Tensor:
        """The box around a mask's cells, with the margin, in millimetres: `[2, 3]`."""
        edges: list[Tensor] = []
        for axis in range(3):
            filled = cells.float().sum([(axis + 1) % 3, (axis + 2) % 3]) > 0
            running = filled.long().cumsum(0)
            edges.append(torch.stack([(running == 0).sum(), (running < running[-1]).sum() + 1]))
        low, high = (torch.stack(edges, 1) * self.cell_mm).unbind(0)
        return torch.stack([low - self.margin_mm, high + self.margin_mm])

    def count_table(self, cells: Tensor) -> Tensor:
        """Running counts, from which `touches` reads any box's count in eight lookups."""
        return F.pad(cells.long(), [1, 0, 1, 0, 1, 0]).cumsum(0).cumsum(1).cumsum(2)

    def touches(self, table: Tensor, boxes_mm: Tensor) -> Tensor:
        """Whether each box is within the margin of a counted cell."""
        last = extent_of(table) - 1
        boxes_mm = boxes_mm.nan_to_num(0.0)
        low = torch.minimum(((boxes_mm[:, :3] - self.margin_mm) / self.cell_mm).round().clamp(min=0), last).long()
        high = torch.minimum(((boxes_mm[:, 3:] + self.margin_mm) / self.cell_mm).round().clamp(min=0), last).long()
        z, y, x = torch.stack([low, high], 2).unbind(1)
        corners = table[z[:, :, None, None], y[:, None, :, None], x[:, None, None, :]]
        for _ in range(3):
            corners = corners[..., 1] - corners[..., 0]
        return corners > 0
