"""The dense pass: tiles of the volume in, the best candidates out."""

import copy
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import InferenceConfig, ModelConfig
from nodulenet.model.backbone import Backbone, round_up
from nodulenet.model.boxes import box_around, centres_of, sizes_of
from nodulenet.model.heads import box_deltas, objectness_logits, resolution_features
from nodulenet.model.network import DetectionNetwork
from nodulenet.model.pipeline.candidates import CANDIDATE_COLUMNS, as_candidates, candidate_boxes, candidate_logits
from nodulenet.model.pipeline.loops import repeat_in_graph
from nodulenet.model.pipeline.region import SearchRegion
from nodulenet.model.pipeline.resample import LEAST_DYNAMIC_SIZE, Sampler, extent_of, size_from, unravel
from nodulenet.model.pipeline.tiling import Tile, TilePlan, locate_tile, one_plan, plan_tiles
from nodulenet.ops import NMS

_SMALLEST_TILE_HALOS = 3  # one on each side, and as much between them; so a deep network takes a chest whole
_SHORTLIST_PER_CANDIDATE = 8  # More than can be kept, since some will lie outside the lungs.
_MAX_OBJECTNESS_DEVIATION = 0.3  # between int8's logit and float32's, near the threshold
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


class Scale(NamedTuple):
    """One pass over the volume. Each is a scalar on the host."""

    zoom: Tensor  # its voxel's size, over the model's own
    voxel_mm: Tensor
    smallest_mm: Tensor  # of the candidates that it answers for
    core_share: Tensor  # of a box's sides, that must be near a lung


def scale_of(row: Tensor) -> Scale:
    """From a row of `ProposalGenerator.scales`."""
    return Scale(row[0], row[1], row[2], row[3])


def _scale_row(zoom: float, model: ModelConfig, config: InferenceConfig, region: SearchRegion) -> list[float]:
    smallest_mm = 0.0 if zoom == 1 else config.smallest_mass_mm * zoom / config.mass_zoom
    core_share = _MASS_CORE_SHARE if zoom > 1 and region.holds_dense_lung else 1.0
    return [float(zoom), model.spacing_mm * zoom, smallest_mm, core_share]


class ProposalGenerator(nn.Module):
    """Finds candidates at the model's own voxel size, and at coarser ones for masses."""

    def __init__(
        self, network: DetectionNetwork, model: ModelConfig, config: InferenceConfig, region: SearchRegion
    ) -> None:
        super().__init__()
        self.network = network
        self.backbone = network.backbone  # or a faster stand-in, which takes images of `dtype`
        self.dtype = torch.float32
        self.has_low_precision = False
        self.region = region
        self.sampler = Sampler()
        self.nms = NMS(config.nms_iou)
        self.scale_rows = [_scale_row(zoom, model, config, region) for zoom in config.zooms]
        self.least_scanned_share = 0.3  # of a box's side
        self.capacity = config.max_candidates
        self.shortlist = _SHORTLIST_PER_CANDIDATE * config.max_candidates
        self.columns = CANDIDATE_COLUMNS
        self.threshold_logit = math.log(config.proposal_threshold / (1 - config.proposal_threshold))
        self.floor = self.threshold_logit
        # A loop's state has a fixed shape. A row filled with this ranks last, and its empty box suppresses nothing.
        self.padding_logit = -1e4
        self.halo = round_up(config.tile_margin or network.backbone.halo, network.backbone.alignment)
        self.tile = [max(side, _SMALLEST_TILE_HALOS * self.halo) for side in config.tile]
        self.least_tile_blocks = LEAST_DYNAMIC_SIZE
        self.alignment = network.backbone.alignment

    def use_stand_in(self, backbone: Backbone, dtype: torch.dtype) -> None:
        """A backbone of a lower precision, which takes images of `dtype`.

        Candidates just under the threshold are then kept too, since float32 may put them over it.
        """
        self.floor = self.threshold_logit - _MAX_OBJECTNESS_DEVIATION
        self.backbone = backbone
        self.dtype = dtype
        self.has_low_precision = True

    def in_float32(self) -> "ProposalGenerator":
        """The same generator with the network's own backbone. It shares everything else with this one."""
        exact = copy.copy(self)
        vars(exact).update(backbone=self.network.backbone, dtype=torch.float32)
        return exact

    def scales(self) -> Tensor:
        """`[S, 4]`: the fields of each `Scale`, finest first."""
        return torch.tensor(self.scale_rows)

    def forward(self, hu: Tensor, spacing: Tensor, bounds: Tensor, table: Tensor) -> Tensor:
        """Every scale's candidates `[K, 8]` in `hu[D, H, W]`, near the cells that the region's `table` counts.

        `spacing[3]` and the lungs' `bounds[2, 3]` are in millimetres, and on the host, where tiles are planned
        without waiting for a GPU.
        """
        candidates: list[Tensor] = []
        for scale, best in enumerate(self._best_of_each_scale(hu, spacing, bounds, table)):
            candidates.append(self._suppressed(best, scale))
        kept = torch.cat(candidates)
        return kept[~self._is_padding(kept)]

    def _suppressed(self, best: Tensor, scale: int) -> Tensor:
        kept = best.index_select(0, self.nms(candidate_boxes(best), candidate_logits(best)))
        return as_candidates(candidate_logits(kept), candidate_boxes(kept), scale)

    def plans(self, bounds: Tensor) -> TilePlan:
        """Each scale's tiles, for the lungs' `bounds[2, 3]` in millimetres."""
        return plan_tiles(bounds[:, None] / self.scales()[:, 1:2], torch.tensor(self.tile), self.alignment, self.halo)

    def in_tiles(self, hu: Tensor, spacing: Tensor, table: Tensor, scale: int, plan: TilePlan) -> Tensor:
        """The candidates `[K, 8]` of one scale, in the tiles of one plan."""
        kept = self._suppressed(self._best_in(hu, spacing, table, scale_of(self.scales()[scale]), plan), scale)
        return kept[~self._is_padding(kept)]

    def _none_yet(self, hu: Tensor) -> Tensor:
        return torch.full([self.capacity, self.columns], self.padding_logit, device=hu.device)

    def _best_in(self, hu: Tensor, spacing: Tensor, table: Tensor, scale: Scale, plan: TilePlan) -> Tensor:
        best = self._none_yet(hu)
        for index in torch.arange(int(plan.counts.prod())).unbind(0):
            best = self._add_tile(hu, spacing, table, scale, plan, index, best)
        return best

    def proposal_map_of(self, hu: Tensor, spacing: Tensor, scale: Scale) -> Tensor:
        """The proposal map of volumes `[N, D, H, W]` at that scale, cut from a scan of `spacing`."""
        resolution = resolution_features(spacing.new_ones(1) * scale.zoom, spacing[:1] / scale.voxel_mm).to(
            hu.device, non_blocking=True
        )
        maps = self.backbone(self.network.normalise(hu).to(self.dtype))
        return self.network.proposal_head(maps.features.float(), resolution)

    def shrink_tile(self) -> bool:
        """Halves the tile's longest side, as far as the overlap allows; false if it could not be shortened."""
        longest = max(self.tile)
        smallest = _SMALLEST_TILE_HALOS * self.halo
        if longest <= smallest:
            return False
        self.tile[self.tile.index(longest)] = max(longest // 2, smallest)
        return True

    def _is_padding(self, candidates: Tensor) -> Tensor:
        """Every real candidate is over the floor. A NaN is not vacant, so it stays for the caller to see."""
        return candidate_logits(candidates) <= self.floor

    def _best_of_each_scale(self, hu: Tensor, spacing: Tensor, bounds: Tensor, table: Tensor) -> list[Tensor]:
        """Each is `[capacity, 8]`."""
        scales = self.scales()
        plans = self.plans(bounds)
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():  # A loop for each scale would put the network in the graph as often.
                counts = plans.counts[:, 0] * plans.counts[:, 1] * plans.counts[:, 2]
                given = (hu, spacing, table, scales, plans, counts)
                state = self._none_yet(hu).repeat(len(self.scale_rows), 1, 1)
                return list(repeat_in_graph(counts.sum(), self._add_tile_of_any, given, state, self).unbind(0))
        each: list[Tensor] = []
        for place in torch.arange(scales.size(0))[:, None].unbind(0):
            each.append(self._best_in(hu, spacing, table, scale_of(scales[place][0]), one_plan(plans, place)))
        return each

    def _add_tile_of_any(
        self,
        hu: Tensor,
        spacing: Tensor,
        table: Tensor,
        scales: Tensor,
        plans: TilePlan,
        counts: Tensor,
        index: Tensor,
        state: Tensor,
    ) -> Tensor:
        """`index` runs through the `counts[S]` tiles of all scales, and `state` is `[S, capacity, 8]`."""
        is_done = counts.cumsum(0) <= index
        place = is_done.long().sum()[None]
        own_index = index - (counts * is_done).sum()
        scale = scale_of(scales.index_select(0, place)[0])
        best = self._add_tile(
            hu, spacing, table, scale, one_plan(plans, place), own_index, state.index_select(0, place)[0]
        )
        return state.index_put([place], best[None])

    def _add_tile(
        self, hu: Tensor, spacing: Tensor, table: Tensor, scale: Scale, plan: TilePlan, index: Tensor, best: Tensor
    ) -> Tensor:
        """The `best[capacity, 8]` candidates so far, with those of one more tile."""
        tile = locate_tile(index, plan, self.halo)
        blocks = plan.size // self.alignment
        size = [size_from(blocks[axis], self.least_tile_blocks) * self.alignment for axis in range(3)]
        tile_hu = self.sampler(hu, tile.start.float(), scale.voxel_mm / spacing, size, self.dtype)
        proposal_map = self.proposal_map_of(tile_hu[None], spacing, scale)

        shortlist = self._shortlist(proposal_map, tile, scale)
        extent_mm = extent_of(hu) * spacing.to(hu.device, non_blocking=True)
        is_wanted = self._is_wanted(shortlist, extent_mm, table, scale)
        shortlist = as_candidates(candidate_logits(shortlist), _centred_within(candidate_boxes(shortlist), extent_mm))
        rows = torch.cat([best, shortlist.masked_fill(~is_wanted[:, None], self.padding_logit)])
        _, ranking = candidate_logits(rows).topk(self.capacity)
        return rows.index_select(0, ranking) + self._fault(proposal_map)

    def _own_peaks(self, proposal_map: Tensor, tile: Tile) -> Tensor:
        """The tile's logits `[D, H, W]`, vacant but for the peaks that it answers for."""
        peaks = peak_logits(objectness_logits(proposal_map), self.padding_logit)[0]
        for axis in range(3):
            cells = torch.arange(peaks.size(axis), device=peaks.device)
            position = cells * self.network.proposal_head.stride + tile.start[axis]
            is_foreign = (position < tile.own_start[axis]) | (position >= tile.own_end[axis])
            along_axis = [-1 if other == axis else 1 for other in range(3)]
            peaks = peaks.masked_fill(is_foreign.view(along_axis), self.padding_logit)
        return peaks

    def _shortlist(self, proposal_map: Tensor, tile: Tile, scale: Scale) -> Tensor:
        """The tile's best peaks as candidates `[shortlist, 8]`. If there are too few, the last logits are vacant."""
        peaks = self._own_peaks(proposal_map, tile)
        logits, flat = F.pad(peaks.flatten(), [0, self.shortlist], value=self.padding_logit).topk(self.shortlist)
        cells = unravel(flat.clamp(max=peaks.numel() - 1), extent_of(peaks).long())
        codes = box_deltas(proposal_map)[0][cells[:, 0], cells[:, 1], cells[:, 2]]
        first_cell = (tile.start // self.network.proposal_head.stride).to(proposal_map.device, non_blocking=True)
        boxes = self.network.proposal_head.decode(cells + first_cell, codes)
        return as_candidates(logits, boxes * scale.voxel_mm)

    def _is_wanted(self, candidates: Tensor, extent_mm: Tensor, table: Tensor, scale: Scale) -> Tensor:
        centres = centres_of(candidate_boxes(candidates))
        sizes = sizes_of(candidate_boxes(candidates))
        # Of a nodule that the scan's edge halves, even the centre may lie outside.
        scanned_mm = sizes_of(_clipped(candidate_boxes(candidates), extent_mm))
        is_in_volume = (scanned_mm >= self.least_scanned_share * sizes).all(1)
        is_likely = candidate_logits(candidates) > self.floor
        is_large_enough = sizes.amax(1) >= scale.smallest_mm
        is_near_lung = self.region.touches(table, box_around(centres, sizes * scale.core_share))
        return is_in_volume & is_likely & is_large_enough & is_near_lung

    def _fault(self, proposal_map: Tensor) -> Tensor:
        """Zeros `[capacity, 8]`, with a NaN as the best logit if anything in the map is not finite.

        Peaks and thresholds would silently drop such a value.
        """
        zero_or_nan = proposal_map.sum() * 0
        return F.pad(zero_or_nan.view(1, 1), [0, self.columns - 1, 0, self.capacity - 1])
