"""The dense pass: tiles of the volume in, the best candidates out."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import InferenceConfig, ModelConfig
from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.model.heads import grain_of, screening_codes, screening_logits
from nodulenet.model.network import NoduleNet
from nodulenet.ops import NMS
from nodulenet.pipeline.candidates import CANDIDATE_COLUMNS, as_candidates, candidate_boxes, candidate_logits
from nodulenet.pipeline.loops import repeat_in_graph
from nodulenet.pipeline.region import SearchRegion
from nodulenet.pipeline.resample import LEAST_DYNAMIC_SIZE, Sampler, extent_of, size_from, unravel
from nodulenet.pipeline.tiling import Tile, TilePlan, locate_tile, plan_tiles

_SMALLEST_TILE_HALOS = 3  # one on each side, and as much between them; so a deep network takes a chest whole
_SHORTLIST_PER_CANDIDATE = 8  # More than can be kept, since some will lie outside the lungs.
# From afar, the liver's dome and the heart look like masses, and their boxes touch lung. Their cores do not.
_MASS_CORE_SHARE = 0.4  # of a box's sides


def peak_logits(logits: Tensor, lowest: float) -> Tensor:
    """Keeps the local maxima of `logits[N, D, H, W]`, and sets the rest to `lowest`."""
    largest = F.pad(logits, [1, 1, 1, 1, 1, 1], value=lowest)
    largest = torch.maximum(torch.maximum(largest[:, :-2], largest[:, 2:]), largest[:, 1:-1])
    largest = torch.maximum(torch.maximum(largest[:, :, :-2], largest[:, :, 2:]), largest[:, :, 1:-1])
    largest = torch.maximum(torch.maximum(largest[..., :-2], largest[..., 2:]), largest[..., 1:-1])
    return logits.masked_fill(logits < largest, lowest)


def _clipped(boxes_mm: Tensor, extent_mm: Tensor) -> Tensor:
    return torch.minimum(boxes_mm.clamp(min=0), extent_mm.repeat(2))


def _centred_within(boxes_mm: Tensor, extent_mm: Tensor) -> Tensor:
    """Those of `boxes_mm[K, 6]` whose centre lies beyond the volume's `extent_mm[3]` are cut to it."""
    centres = centres_of(boxes_mm)
    is_within = ((centres >= 0) & (centres <= extent_mm)).all(1, keepdim=True)
    return torch.where(is_within, boxes_mm, _clipped(boxes_mm, extent_mm))


class Screener(nn.Module):
    """Screens at one voxel size, which is `zoom` times the model's own."""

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
        self.core_share = _MASS_CORE_SHARE if zoom > 1 and region.holds_dense_lung else 1.0
        self.least_scanned_share = 0.3  # of a box's side
        self.capacity = config.max_candidates
        self.shortlist = _SHORTLIST_PER_CANDIDATE * config.max_candidates
        self.columns = CANDIDATE_COLUMNS
        self.floor = math.log(config.screening_floor / (1 - config.screening_floor))
        # A loop's state has a fixed shape. A row filled with this ranks last, and its empty box suppresses nothing.
        self.vacant = -1e4
        self.halo = network.backbone.halo
        self.tile = [max(side, _SMALLEST_TILE_HALOS * self.halo) for side in config.tile]
        self.least_tile_blocks = LEAST_DYNAMIC_SIZE
        self.alignment = network.backbone.alignment

    def forward(self, hu: Tensor, spacing: Tensor, bounds: Tensor, table: Tensor) -> Tensor:
        """Candidates `[K, 7]` in `hu[D, H, W]`, best first, near the cells that the region's `table` counts.

        `spacing[3]` and the lungs' `bounds[2, 3]` are in millimetres, and on the host, where tiles are planned
        without waiting for a GPU.
        """
        plan = plan_tiles(bounds / self.voxel_mm, torch.tensor(self.tile), self.alignment, self.halo)
        best = torch.full([self.capacity, self.columns], self.vacant, device=hu.device)
        best = self._over_tiles(hu, spacing, table, plan, best)
        kept = best.index_select(0, self.nms(candidate_boxes(best), candidate_logits(best)))
        return kept[~self._is_vacant(kept)]

    def look(self, hu: Tensor, spacing: Tensor) -> Tensor:
        """The screening map of volumes `[N, D, H, W]` at this scale, cut from a scan of `spacing`."""
        slice_voxels = spacing[:1] / self.voxel_mm
        grain = grain_of(spacing.new_full([1], self.zoom), slice_voxels).to(hu.device, non_blocking=True)
        maps = self.backbone(self.network.normalise(hu).to(self.dtype))
        return self.network.screening(maps.features.float(), grain)

    def shrink_tile(self) -> bool:
        """Halves the tile's longest side, as far as the overlap allows; false if it could not be shortened."""
        longest = max(self.tile)
        smallest = _SMALLEST_TILE_HALOS * self.halo
        if longest <= smallest:
            return False
        self.tile[self.tile.index(longest)] = max(longest // 2, smallest)
        return True

    def _is_vacant(self, candidates: Tensor) -> Tensor:
        """Every real candidate is over the floor. A NaN is not vacant, so it stays for the caller to see."""
        return candidate_logits(candidates) <= self.floor

    def _over_tiles(self, hu: Tensor, spacing: Tensor, table: Tensor, plan: TilePlan, best: Tensor) -> Tensor:
        count = plan.counts[0] * plan.counts[1] * plan.counts[2]
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():
                return repeat_in_graph(count, self._add_tile, (hu, spacing, table, plan), best, self)
        for index in torch.arange(int(count)).unbind(0):
            best = self._add_tile(hu, spacing, table, plan, index, best)
        return best

    def _add_tile(
        self, hu: Tensor, spacing: Tensor, table: Tensor, plan: TilePlan, index: Tensor, best: Tensor
    ) -> Tensor:
        """The `best[capacity, 7]` candidates so far, with those of one more tile."""
        tile = locate_tile(index, plan, self.halo)
        blocks = plan.size // self.alignment
        size = [size_from(blocks[axis], self.least_tile_blocks) * self.alignment for axis in range(3)]
        tile_hu = self.sampler(hu, tile.start.float(), self.voxel_mm / spacing, size, self.dtype)
        screening = self.look(tile_hu[None], spacing)

        shortlist = self._shortlist(screening, tile)
        extent_mm = extent_of(hu) * spacing.to(hu.device, non_blocking=True)
        is_wanted = self._is_wanted(shortlist, extent_mm, table)
        shortlist = as_candidates(candidate_logits(shortlist), _centred_within(candidate_boxes(shortlist), extent_mm))
        rows = torch.cat([best, shortlist.masked_fill(~is_wanted[:, None], self.vacant)])
        _, ranking = candidate_logits(rows).topk(self.capacity)
        return rows.index_select(0, ranking) + self._fault(screening)

    def _own_peaks(self, screening: Tensor, tile: Tile) -> Tensor:
        """The tile's logits `[D, H, W]`, vacant but for the peaks that it answers for."""
        peaks = peak_logits(screening_logits(screening), self.vacant)[0]
        for axis in range(3):
            cells = torch.arange(peaks.size(axis), device=peaks.device)
            position = cells * self.network.screening.stride + tile.start[axis]
            is_foreign = (position < tile.own_start[axis]) | (position >= tile.own_end[axis])
            along_axis = [-1 if other == axis else 1 for other in range(3)]
            peaks = peaks.masked_fill(is_foreign.view(along_axis), self.vacant)
        return peaks

    def _shortlist(self, screening: Tensor, tile: Tile) -> Tensor:
        """The tile's best peaks as candidates `[shortlist, 7]`. If there are too few, the last logits are vacant."""
        peaks = self._own_peaks(screening, tile)
        logits, flat = F.pad(peaks.flatten(), [0, self.shortlist], value=self.vacant).topk(self.shortlist)
        cells = unravel(flat.clamp(max=peaks.numel() - 1), extent_of(peaks).long())
        codes = screening_codes(screening)[0][cells[:, 0], cells[:, 1], cells[:, 2]]
        first_cell = (tile.start // self.network.screening.stride).to(screening.device, non_blocking=True)
        boxes = self.network.screening.decode(cells + first_cell, codes)
        return as_candidates(logits, boxes * self.voxel_mm)

    def _is_wanted(self, candidates: Tensor, extent_mm: Tensor, table: Tensor) -> Tensor:
        centres = centres_of(candidate_boxes(candidates))
        sizes = sizes_of(candidate_boxes(candidates))
        # Of a nodule that the scan's edge halves, even the centre may lie outside.
        scanned_mm = sizes_of(_clipped(candidate_boxes(candidates), extent_mm))
        is_in_volume = (scanned_mm >= self.least_scanned_share * sizes).all(1)
        is_likely = candidate_logits(candidates) > self.floor
        is_large_enough = sizes.amax(1) >= self.smallest_mm
        is_near_lung = self.region.touches(table, box_around(centres, sizes * self.core_share))
        return is_in_volume & is_likely & is_large_enough & is_near_lung

    def _fault(self, screening: Tensor) -> Tensor:
        """Zeros `[capacity, 7]`, with a NaN as the best logit if anything in the map is not finite.

        Peaks and thresholds would silently drop such a value.
        """
        zero_or_nan = screening.sum() * 0
        return F.pad(zero_or_nan.view(1, 1), [0, self.columns - 1, 0, self.capacity - 1])
