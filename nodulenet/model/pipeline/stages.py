"""Every stage in its order, as one module."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.core.config import Calibration, InferenceConfig, ModelConfig
from nodulenet.core.densities import can_be_non_solid, can_be_part_solid, can_be_solid, has_ground_glass
from nodulenet.core.errors import NoduleNetError
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.backbone import fold_norms
from nodulenet.model.boxes import centres_of, sizes_of
from nodulenet.model.int8_backbone import Int8UNet
from nodulenet.model.lung_net import LungNet
from nodulenet.model.network import DetectionNetwork
from nodulenet.model.pipeline.air_lungs import AirLungs
from nodulenet.model.pipeline.candidates import candidate_boxes, candidate_logits
from nodulenet.model.pipeline.contact import Contacts, LungContact
from nodulenet.model.pipeline.float32_proposals import proposed_again
from nodulenet.model.pipeline.lungs import LungSegmenter
from nodulenet.model.pipeline.measures import diameters_of, ellipsoids, holds, volumes_of, within_volume
from nodulenet.model.pipeline.proposals import ProposalGenerator
from nodulenet.model.pipeline.refinement import MaskPredictor, RoIScorer
from nodulenet.model.pipeline.region import SearchRegion
from nodulenet.model.pipeline.resample import LEAST_DYNAMIC_SIZE, extent_of, size_from
from nodulenet.model.pipeline.windows import Windows
from nodulenet.ops import NMS

T = TypeVar("T")
_MAX_VIEW_DEVIATION = 1.5  # between one view's uncalibrated logit and that of all
_MAX_PRECISION_DEVIATION = 0.6  # likewise, between int8's and float32's
_NEGLIGIBLE_SCORE = 0.02
_SINGLE_VIEW_GRAPH_BATCH = 8  # at a time


def _best_with_parts(logits: Tensor, has_part: Tensor) -> Tensor:
    """For each of `logits[K]`, the largest of it and those of its parts, as `has_part[K, K]` gives them."""
    of_parts = torch.where(has_part, logits[None], -math.inf)
    of_parts = F.pad(of_parts, [0, 1], value=-math.inf)  # `amax` needs a column, even with no findings.
    return torch.maximum(logits, of_parts.amax(1))


def _agreeing_with_densities(types: Tensor, diameters_mm: Tensor, cores_mm: Tensor) -> Tensor:
    """The probabilities `[K, 3]` of the types, given that the measured cores rule some out."""
    least_probability = 1e-12  # so that what is left can be divided by its sum
    solid, part_solid, non_solid = (types + least_probability).unbind(1)
    is_part_solid = can_be_part_solid(diameters_mm, cores_mm).float()
    has_glass = has_ground_glass(diameters_mm, cores_mm).float()
    # What cannot be part-solid lacks either ground glass or a core, and so is one of the other two.
    solid = (solid + part_solid * (1 - has_glass)) * can_be_solid(diameters_mm, cores_mm).float()
    non_solid = (non_solid + part_solid * (has_glass - is_part_solid)) * can_be_non_solid(
        diameters_mm, cores_mm
    ).float()
    left = torch.stack([solid, part_solid * is_part_solid, non_solid], 1)
    return left / left.sum(1, keepdim=True)


class Pipeline(nn.Module):
    """From `hu[D, H, W]`, axial and in LPS order, and `spacing[3]`, to findings, best first."""

    def __init__(
        self,
        network: DetectionNetwork,
        lungs: LungNet | None,
        model: ModelConfig,
        config: InferenceConfig,
        outputs: Sequence[Output],
        calibration: Calibration,
    ) -> None:
        super().__init__()
        network = fold_norms(copy.deepcopy(network))
        self.lungs = AirLungs() if lungs is None else LungSegmenter(fold_norms(copy.deepcopy(lungs)))
        self.region = SearchRegion(self.lungs.cell_mm, self.lungs.margin_mm, holds_dense_lung=lungs is not None)
        self.proposal_generator = ProposalGenerator(network, model, config, self.region)
        windows = Windows(network, model, config)
        self.scorer = RoIScorer(windows, config)
        # One view is enough to reject most candidates, which saves their test-time augmentation.
        self.single_view_scorer = RoIScorer(Windows(network, model, config.model_copy(update={"views": 1})), config)
        self.single_view_scorer.cpu_batch *= config.views
        self.single_view_scorer.graph_batch = _SINGLE_VIEW_GRAPH_BATCH
        self.max_view_deviation = _MAX_VIEW_DEVIATION * calibration.slope
        self.mask_predictor = MaskPredictor(windows, model, config, outputs, calibration)
        self.contact = LungContact(model.mask_size)
        self.nms = NMS(config.nms_iou)
        self.output_names = [output.name for output in outputs]
        self.slope = calibration.slope
        self.intercept = calibration.intercept
        self.has_masks = calibration.has_masks
        self.has_surface = lungs is not None
        self.merges = config.merge_parts and self.has_masks
        self.merge_threshold = calibration.merge_threshold
        # A box near the lung may hold bowel or heart. A nodule's outline reaches the lung, even on the pleura.
        self.least_lung_share = 0.2
        # The liver and the spleen look like masses that touch the lung. Unlike a mass, they hardly overlap its outline.
        self.large_mass_mm = config.large_mass_mm
        self.large_mass_lung_share = config.large_mass_lung_share
        self.least_whole_to_part = 1.05  # by volume; two outlines of the same thing differ by less
        self.unknown = -1.0
        self.least_overlap_mm = 1  # for a lung cell to count as scanned
        self.least_cells = LEAST_DYNAMIC_SIZE
        self.eval()

    def forward(self, hu: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What exports give: boxes `[K, 6]` in voxels, scores `[K]`, masks `[K, M, M, M]`, types `[K, 3]`."""
        found = self.detect(hu, spacing)
        return found["boxes"], found["scores"], found["masks"], found["type"]

    def detect(self, hu: Tensor, spacing: Tensor, threshold: float = 0.0, whole: bool = False) -> dict[str, Tensor]:
        """Tensors with a row for each finding, and `lungs`. Boxes are in voxels, and hold a nodule with a margin.

        Most candidates under `threshold` are left out, which saves outlining them. `whole` searches past the lungs.
        """
        if hu.dim() != 3 or spacing.dim() != 1 or spacing.size(0) != 3:
            raise ValueError("expected hu of shape [D, H, W] and spacing of shape [3]")
        self.check_can_run(hu)
        hu = hu.contiguous()
        spacing = spacing.to(hu.device, torch.float32)
        lungs = self.lungs(hu, spacing)
        searched = torch.zeros_like(lungs) if whole else lungs
        candidates = self.propose(hu, spacing, searched)

        # Both cuts ask what is too low, and not what is high enough, so that a NaN stays for the caller to see.
        lowest = min(threshold, self.merge_threshold)
        if threshold > 0:
            single_view_logits = self._calibrated(self.single_view_scorer(hu, spacing, candidates))
            upper_bound = single_view_logits + self.max_view_deviation
            candidates = candidates[~(upper_bound.sigmoid() < lowest)]
        logits = self.score_candidates(hu, spacing, candidates)
        if self.proposal_generator.has_low_precision:
            candidates, logits = self._in_float32(hu, spacing, searched, candidates, logits, lowest)
        if threshold > 0:
            wanted = (~(logits.sigmoid() < lowest)).nonzero()[:, 0]
            candidates = candidates[wanted]
            logits = logits[wanted]

        found, contacts = self.outline(hu, spacing, candidate_boxes(candidates), lungs)
        is_sound = (logits + found["masks"].sum([1, 2, 3])).isfinite()  # A fault stays, for the caller to see.
        boxes_mm = found["boxes"] * spacing.repeat(2)
        is_dropped = torch.zeros_like(is_sound)
        if not whole:
            is_dropped = self._is_outside_lungs(contacts, diameters_of(found["masks"], boxes_mm)) & is_sound
        tight = found.pop("tight")
        if self.merges:  # A mass is one finding: it takes the best logit of its parts, and they go.
            has_part = self._has_part(found["masks"], boxes_mm, tight, logits)
            has_part = has_part & ~is_dropped[:, None] & ~is_dropped[None]
            is_dropped = is_dropped | (has_part.long().sum(0) > 0)
            logits = _best_with_parts(logits, has_part)
        kept = self.nms(tight.masked_fill(is_dropped[:, None], 0.0), logits)  # An empty box suppresses nothing.
        kept = kept[~is_dropped[kept]]
        found["scores"] = logits.sigmoid()
        found = {name: values[kept] for name, values in found.items()}
        found["lungs"] = lungs
        return found

    def check_can_run(self, volume: Tensor) -> None:
        """Says what is wrong before an export fails deep inside. `volume` has three dimensions."""
        if self.scorer.windows.signs.dtype != torch.float32:
            raise ValueError("this model runs in float32 only: load it again, and do not cast it with half() or to()")
        if volume.size(0) == 0 or volume.size(1) == 0 or volume.size(2) == 0:
            raise ValueError("the volume is empty: give at least one voxel along each axis")

    def propose(self, hu: Tensor, spacing: Tensor, lungs: Tensor) -> Tensor:
        """Every scale's candidates `[K, 8]` near `lungs`, as `self.lungs` gives them; anywhere if all are zero."""
        on_host, bounds, table = self._where_to_search(hu, spacing, lungs)
        return self.proposal_generator(hu, on_host, bounds, table)

    def _where_to_search(self, hu: Tensor, spacing: Tensor, lungs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `ProposalGenerator` takes besides the volume."""
        searched = self.region(lungs)
        bounds = torch.minimum(self.region.bounds(searched).clamp(min=0), extent_of(hu) * spacing)
        on_host = torch.cat([bounds, spacing[None]]).cpu()  # in one copy, since each waits for a GPU
        return on_host[2], on_host[:2], self.region.count_table(searched)

    @torch.jit.unused
    def _in_float32(
        self, hu: Tensor, spacing: Tensor, lungs: Tensor, candidates: Tensor, logits: Tensor, lowest: float
    ) -> tuple[Tensor, Tensor]:
        """The candidates and their logits. Those that may reach the probability `lowest` become float32's."""
        upper_bound = logits + _MAX_PRECISION_DEVIATION * self.slope
        matters = upper_bound.sigmoid() >= max(lowest, _NEGLIGIBLE_SCORE)
        if matters.any():
            given = self._where_to_search(hu, spacing, lungs)
            candidates[matters] = proposed_again(self.proposal_generator, hu, *given, candidates[matters])
            logits[matters] = self.score_candidates(hu, spacing, candidates[matters])
        is_too_low = candidate_logits(candidates) <= self.proposal_generator.threshold_logit
        return candidates[~is_too_low], logits[~is_too_low]

    def score_candidates(self, hu: Tensor, spacing: Tensor, candidates: Tensor) -> Tensor:
        """Calibrated logits `[K]` of `candidates[K, 8]`."""
        return self._calibrated(self.scorer(hu, spacing, candidates))

    def _calibrated(self, roi_logits: Tensor) -> Tensor:
        return self.slope * roi_logits[:, 0] + self.intercept

    def outline(
        self, hu: Tensor, spacing: Tensor, boxes_mm: Tensor, lungs: Tensor
    ) -> tuple[dict[str, Tensor], Contacts]:
        """The mask and attributes of the nodule in each of `boxes_mm[K, 6]`, and how it lies to the lungs.

        `boxes` are in voxels and `tight` is in millimetres. `pleura_mm` is -1 where it is not known.
        """
        found = self.mask_predictor.named(self.mask_predictor(hu, spacing, boxes_mm))
        boxes = found["boxes"]
        masks = found["masks"]
        if not self.has_masks:
            masks = ellipsoids(sizes_of(found["tight"]) / sizes_of(boxes), masks.size(1))
        extent_mm = extent_of(hu) * spacing
        masks = within_volume(masks, boxes, extent_mm)
        found["boxes"] = boxes / spacing.repeat(2)
        found["masks"] = masks

        measured_share = found.pop("solid_share")[:, 0]
        diameters_mm = diameters_of(masks, boxes)
        cores_mm = diameters_mm * measured_share ** (1 / 3)
        found["type"] = _agreeing_with_densities(found["type"], diameters_mm, cores_mm)
        found["measured_core_mm"] = cores_mm
        by_type = torch.stack([diameters_mm, cores_mm, torch.zeros_like(cores_mm)], 1)
        found["solid_diameter_mm"] = by_type.gather(1, found["type"].argmax(1, keepdim=True))[:, 0]
        contacts = self._contacts(lungs, extent_mm, boxes, masks)
        found["pleura_mm"] = contacts.gaps_mm
        return found, contacts

    def _contacts(self, lungs: Tensor, extent_mm: Tensor, boxes_mm: Tensor, masks: Tensor) -> Contacts:
        if not self.has_surface:
            unknown = torch.full_like(boxes_mm[:, 0], self.unknown)
            return Contacts(unknown, torch.ones_like(unknown), torch.ones_like(unknown))
        cell_mm = torch.full_like(extent_mm, self.lungs.cell_mm)
        inside = lungs.sum(0)
        last_scanned = ((extent_mm - self.least_overlap_mm) / cell_mm).floor().long()
        scanned = (last_scanned + 1).clamp(min=self.least_cells).cpu()
        for axis in range(3):  # Where the scan ends, the lung has no surface.
            cells = torch.arange(size_from(scanned[axis], self.least_cells), device=lungs.device)
            inside = inside.index_select(axis, cells)
        gaps, most, mean = self.contact.of(inside, cell_mm, boxes_mm, masks)
        has_no_lungs = lungs.sum() == 0
        is_unknown = has_no_lungs | self.contact.found_no_surface(gaps)
        gaps = gaps.masked_fill(is_unknown, self.unknown)
        return Contacts(gaps, most.masked_fill(has_no_lungs, 1.0), mean.masked_fill(has_no_lungs, 1.0))

    def _is_outside_lungs(self, contacts: Contacts, diameters_mm: Tensor) -> Tensor:
        is_organ = (diameters_mm > self.large_mass_mm) & (contacts.mean_lung < self.large_mass_lung_share)
        return is_organ | (contacts.most_lung < self.least_lung_share)

    def _has_part(self, masks: Tensor, boxes_mm: Tensor, tight_mm: Tensor, logits: Tensor) -> Tensor:
        """`[K, K]`: whether the row's finding has the column's as a part."""
        volumes = volumes_of(masks, boxes_mm)
        is_larger = volumes[:, None] > self.least_whole_to_part * volumes[None]
        is_confident = (logits[:, None] >= logits[None]) | (logits.sigmoid()[:, None] >= self.merge_threshold)
        return holds(masks, boxes_mm, centres_of(tight_mm)) & is_larger & is_confident

    def use_precision(self, dtype: torch.dtype, int8_backbone: Int8UNet | None = None) -> None:
        """For the lung segmenter and for choosing candidates. Scores and sizes stay those of float32.

        An `int8_backbone` takes the place of `dtype` in the proposal stage, and serves the early rejection too.
        """
        if isinstance(self.lungs, LungSegmenter):
            self.lungs.network.to(dtype)
            self.lungs.dtype = dtype
        generator = self.proposal_generator
        if int8_backbone is not None:
            generator.use_stand_in(int8_backbone, torch.float32)
            self.single_view_scorer.windows.backbone = int8_backbone
        elif dtype != torch.float32:
            generator.use_stand_in(copy.deepcopy(generator.backbone).to(dtype), dtype)

    def shrink_tiles(self) -> bool:
        """Shortens the tiles' longest side; false if they are as small as their overlap allows."""
        return self.proposal_generator.shrink_tile()


def within_memory(pipeline: Pipeline, run: Callable[[], T]) -> T:
    """Tiles change no result, so when a GPU's memory runs out they are halved, and stay so."""
    while True:
        try:
            return run()
        except torch.OutOfMemoryError as error:
            if not pipeline.shrink_tiles():
                raise NoduleNetError("The device is out of memory at the smallest tile. Use the CPU.") from error
        torch.cuda.empty_cache()
