"""The dense pass: tiles of the volume in, the best candidates out."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import InferenceConfig, ModelConfig
from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.model.heads import grain_of
from nodulenet.model.network import NoduleNet
from nodulenet.ops import NMS
from nodulenet.pipeline.loops import repeat_in_graph
from nodulenet.pipeline.region import SearchRegion
from nodulenet.pipeline.resample import Sampler, extent_of, size_from
from nodulenet.pipeline.tiling import locate_tile, plan_tiles

# A deep network may see farther, but training patches never show it that much, and tiles must be able to shrink.
WIDEST_HALO = 64
Plan = tuple[Tensor, Tensor, Tensor, Tensor]


def peak_logits(logits: Tensor, lowest: float) -> Tensor:
    """Keeps the local maxima of `logits[N, D, H, W]`, and sets the rest to `lowest`."""
    largest = F.pad(logits, [1, 1, 1, 1, 1, 1], value=lowest)
    largest = torch.maximum(torch.maximum(largest[:, :-2], largest[:, 2:]), largest[:, 1:-1])
    largest = torch.maximum(torch.maximum(largest[:, :, :-2], largest[:, :, 2:]), largest[:, :, 1:-1])
    largest = torch.maximum(torch.maximum(largest[..., :-2], largest[..., 2:]), largest[..., 1:-1])
    return logits.masked_fill(logits < largest, lowest)


class Screener(nn.Module):
    """Screens at one voxel size. A candidate is a row: its logit, then its box in millimetres."""

    def __init__(
        self, network: NoduleNet, model: ModelConfig, config: InferenceConfig, region: SearchRegion, zoom: float
    ) -> None:
        super().__init__()
        self.network = network
        self.backbone = network.backbone  # or a copy of it in `dtype`
        self.dtype = torch.float32
        self.region = region
        self.sampler = Sampler()
        self.nms = NMS(config.nms_iou)
        self.zoom = float(zoom)
        self.voxel_mm = model.spacing_mm * zoom
        self.smallest_mm = 0.0 if zoom == 1 else config.smallest_mass_mm * zoom / config.mass_zoom
        # From afar, the liver's dome and the heart look like masses, and their boxes touch lung. Their cores do not.
        self.core = 0.4 if zoom > 1 and region.holds_dense_lung else 1.0
        self.capacity = config.max_candidates
        self.floor = math.log(config.screening_floor / (1 - config.screening_floor))
        self.dropped = -1e4
        self.tile = list(config.tile)
        self.alignment = network.backbone.alignment
        self.halo = min(network.backbone.halo, WIDEST_HALO + -WIDEST_HALO % self.alignment)

    def forward(self, hu: Tensor, spacing: Tensor, bounds: Tensor, table: Tensor) -> Tensor:
        """`spacing` and the lungs' `bounds` are on the host, where tiles are planned without waiting for a GPU."""
        plan = plan_tiles(bounds / self.voxel_mm, torch.tensor(self.tile), self.alignment, self.halo)
        best = self._over_tiles(
            hu, spacing, table, plan, torch.full([self.capacity, 7], self.dropped, device=hu.device)
        )
        # Unused rows are empty boxes, so they suppress nothing.
        kept = best.index_select(0, self.nms(best[:, 1:], best[:, 0]))
        return kept[~(kept[:, 0] <= self.floor)]  # A NaN stays, for the caller to see.

    def look(self, hu: Tensor, spacing: Tensor) -> Tensor:
        """The screening map of volumes `[N, D, H, W]` at this scale, cut from a scan of `spacing`."""
        grain = grain_of(spacing.new_full([1], self.zoom), spacing[:1] / self.voxel_mm).to(hu.device)
        features = self.backbone(self.network.normalise(hu).to(self.dtype))[1]
        return self.network.screening(features.float(), grain)

    def shrink_tile(self) -> bool:
        longest = max(self.tile)
        smallest = 3 * self.halo
        self.tile[self.tile.index(longest)] = max(longest // 2, min(smallest, longest))
        return longest > smallest

    def _over_tiles(self, hu: Tensor, spacing: Tensor, table: Tensor, plan: Plan, best: Tensor) -> Tensor:
        count = plan[1][0] * plan[1][1] * plan[1][2]
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():
                return repeat_in_graph(count, partial(self._add_tile, hu, spacing, table, plan), best)
        for index in torch.arange(int(count)).unbind(0):
            best = self._add_tile(hu, spacing, table, plan, index, best)
        return best

    def _add_tile(self, hu: Tensor, spacing: Tensor, table: Tensor, plan: Plan, index: Tensor, best: Tensor) -> Tensor:
        start, low, high = locate_tile(index, plan, self.halo)
        size = [size_from(plan[3][axis] // self.alignment, 2) * self.alignment for axis in range(3)]
        output = self.look(self.sampler(hu, start.float(), self.voxel_mm / spacing, size, self.dtype)[None], spacing)
        stride = self.network.screening.stride

        peaks = peak_logits(output[:, 0], self.dropped)[0]
        for axis in range(3):
            position = torch.arange(peaks.size(axis), device=hu.device) * stride + start[axis]
            foreign = (position < low[axis]) | (position >= high[axis])
            peaks = peaks.masked_fill(foreign.view([-1 if other == axis else 1 for other in range(3)]), self.dropped)
        # More than can be kept, since some will lie outside the lungs.
        shortlist = 8 * self.capacity
        logits, flat = F.pad(peaks.flatten(), [0, shortlist], value=self.dropped).topk(shortlist)
        flat = flat.clamp(max=peaks.numel() - 1)
        sides = extent_of(peaks).long()
        cells = torch.stack([flat // (sides[1] * sides[2]), flat // sides[2] % sides[1], flat % sides[2]], 1)
        codes = output[0].permute(1, 2, 3, 0)[cells[:, 0], cells[:, 1], cells[:, 2]][:, 1:]
        boxes = self.network.screening.decode(cells + (start // stride).to(hu.device), codes) * self.voxel_mm

        inside = ((centres_of(boxes) >= 0) & (centres_of(boxes) <= extent_of(hu) * spacing.to(hu.device))).all(1)
        wanted = inside & (logits > self.floor) & (sizes_of(boxes).amax(1) >= self.smallest_mm)
        wanted = wanted & self.region.touches(table, box_around(centres_of(boxes), sizes_of(boxes) * self.core))
        rows = torch.cat([best, torch.cat([logits[:, None], boxes], 1).masked_fill(~wanted[:, None], self.dropped)])
        # Peaks and thresholds would silently drop what is not finite, so it takes the place of the best logit.
        fault = F.pad((output.sum() * 0).view(1, 1), [0, 6, 0, self.capacity - 1])
        return rows.index_select(0, rows[:, 0].topk(self.capacity)[1]) + fault
