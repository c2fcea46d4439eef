"""Every stage in its order, as one module."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nodulenet.base.errors import NoduleNetError
from nodulenet.core.config import Calibration, InferenceConfig, ModelConfig
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.backbone import fold_norms
from nodulenet.model.boxes import centres_of, sizes_of
from nodulenet.model.lung_net import LungNet
from nodulenet.model.network import NoduleNet
from nodulenet.ops import NMS
from nodulenet.pipeline.air_lungs import AirLungs
from nodulenet.pipeline.lungs import LungSegmenter
from nodulenet.pipeline.measures import PleuraDistance, ellipsoids, holds, volumes_of, within_volume
from nodulenet.pipeline.refinement import Judge, Outliner
from nodulenet.pipeline.region import SearchRegion
from nodulenet.pipeline.resample import extent_of, size_from
from nodulenet.pipeline.screening import Screener
from nodulenet.pipeline.windows import Windows

T = TypeVar("T")


class Pipeline(nn.Module):
    """From `hu[D, H, W]`, axial and in LPS order, and `spacing[3]`, to findings, best first."""

    def __init__(
        self,
        network: NoduleNet,
        lungs: LungNet | None,
        model: ModelConfig,
        config: InferenceConfig,
        outputs: Sequence[Output],
        calibration: Calibration,
    ) -> None:
        super().__init__()
        network = fold_norms(copy.deepcopy(network))
        self.lungs = AirLungs() if lungs is None else LungSegmenter(fold_norms(copy.deepcopy(lungs)))
        self.region = SearchRegion(self.lungs.cell_mm, self.lungs.margin_mm, lungs is not None)
        self.screeners = nn.ModuleList(Screener(network, model, config, self.region, zoom) for zoom in config.zooms)
        windows = Windows(network, model, config)
        self.judge = Judge(windows, config)
        # Most candidates are hopeless at first sight, and are spared their other views.
        self.glance = Judge(Windows(network, model, config.model_copy(update={"views": 1})), config)
        self.glance.cpu_batch *= config.views
        self.widest_disagreement = 1.5 * calibration.slope  # between one view's logit and that of all
        self.outliner = Outliner(windows, model, config, outputs)
        self.pleura = PleuraDistance(model.mask_size)
        self.nms = NMS(config.nms_iou)
        self.output_names = [output.name for output in outputs]
        self.slope = calibration.slope
        self.intercept = calibration.intercept
        self.has_masks = calibration.has_masks
        self.has_surface = lungs is not None
        if not self.has_masks:
            self.outliner.settle = 0
        self.merges = config.merge_parts and self.has_masks
        self.sure_whole = 0.3  # A finding with this score takes in its parts, even those that score higher.
        self.ball = math.pi / 6
        self.eval()

    def forward(self, hu: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """An export's default signature."""
        found = self.detect(hu, spacing)
        return found["boxes"], found["scores"], found["masks"], found["type"]

    def detect(self, hu: Tensor, spacing: Tensor, threshold: float = 0.0, whole: bool = False) -> dict[str, Tensor]:
        """Tensors with a row for each finding, and `lungs`. Boxes are in voxels, and hold a nodule with a margin.

        Most candidates under `threshold` are left out, which saves outlining them. `whole` searches past the lungs.
        """
        if hu.dim() != 3 or spacing.dim() != 1 or spacing.size(0) != 3:
            raise ValueError("expected hu of shape [D, H, W] and spacing of shape [3]")
        hu, spacing = hu.contiguous(), spacing.to(hu.device, torch.float32)
        lungs = self.lungs(hu, spacing)
        candidates = self.screen(hu, spacing, torch.zeros_like(lungs) if whole else lungs)
        lowest = min(threshold, self.sure_whole)
        if threshold > 0:  # Written so that a NaN stays, for the caller to see.
            glances = self.slope * self.glance(hu, spacing, candidates)[:, 0] + self.intercept
            candidates = candidates[~((glances + self.widest_disagreement).sigmoid() < lowest)]
        logits = self.judged(hu, spacing, candidates)
        if threshold > 0:
            wanted = (~(logits.sigmoid() < lowest)).nonzero()[:, 0]
            candidates = candidates[wanted]
            logits = logits[wanted]
        found = self.outline(hu, spacing, candidates[:, 1:], lungs)
        tight = found.pop("tight")
        if self.merges:
            logits = self._with_parts_merged(found["masks"], found["boxes"] * spacing.repeat(2), tight, logits)
            tight = tight * (logits > -1e3)[:, None]  # An empty box suppresses nothing.
        kept = self.nms(tight, logits)
        kept = kept[~(logits[kept] < -1e3)]
        found["scores"] = logits.sigmoid()
        found = {name: values[kept] for name, values in found.items()}
        found["lungs"] = lungs
        return found

    def screen(self, hu: Tensor, spacing: Tensor, lungs: Tensor) -> Tensor:
        searched = self.region(lungs)
        bounds = torch.minimum(self.region.bounds(searched).clamp(min=0), extent_of(hu) * spacing).cpu()
        spacing = spacing.cpu()
        table = self.region.count_table(searched)
        candidates: list[Tensor] = []
        for screener in self.screeners:
            candidates.append(screener(hu, spacing, bounds, table))
        return torch.cat(candidates)

    def judged(self, hu: Tensor, spacing: Tensor, candidates: Tensor) -> Tensor:
        """Calibrated logits."""
        return self.slope * self.judge(hu, spacing, candidates)[:, 0] + self.intercept

    def outline(self, hu: Tensor, spacing: Tensor, boxes_mm: Tensor, lungs: Tensor) -> dict[str, Tensor]:
        """All that is said of the nodule in each box, but its score."""
        found = self.outliner.named(self.outliner(hu, spacing, boxes_mm))
        boxes = found["boxes"]
        masks = found["masks"]
        if not self.has_masks:
            masks = ellipsoids(sizes_of(found["tight"]) / sizes_of(boxes), masks.size(1))
        masks = within_volume(masks, boxes, extent_of(hu) * spacing)
        found["boxes"] = boxes / spacing.repeat(2)
        found["masks"] = masks

        kinds = found["type"].argmax(1)  # solid, part-solid, non-solid
        solid = (kinds == 0) + (kinds == 1) * found.pop("solid_share")[:, 0]
        found["solid_diameter_mm"] = (solid * volumes_of(masks, boxes) / self.ball) ** (1 / 3)
        found["pleura_mm"] = self._pleura_gaps(lungs, extent_of(hu) * spacing, boxes, masks)
        return found

    def _pleura_gaps(self, lungs: Tensor, extent_mm: Tensor, boxes_mm: Tensor, masks: Tensor) -> Tensor:
        """-1 where it is not known."""
        if not self.has_surface:
            return torch.full_like(boxes_mm[:, 0], -1.0)
        cell_mm = torch.full_like(extent_mm, self.lungs.cell_mm)
        inside = lungs.sum(0)
        scanned = (((extent_mm - 1) / cell_mm).floor().long() + 1).clamp(min=2).cpu()
        for axis in range(3):  # Where the scan ends, the lung has no surface.
            inside = inside.index_select(axis, torch.arange(size_from(scanned[axis], 2), device=lungs.device))
        gaps = self.pleura(inside, cell_mm, torch.cat([boxes_mm, masks.flatten(1)], 1))[:, 0]
        return gaps.masked_fill((lungs.sum() == 0) | (gaps > 1e3), -1.0)

    def _with_parts_merged(self, masks: Tensor, boxes: Tensor, tight: Tensor, logits: Tensor) -> Tensor:
        """A mass is one finding: it takes the best logit of its parts, and they get a hopeless one."""
        volumes = volumes_of(masks, boxes)
        is_believed = (logits[:, None] >= logits[None]) | (logits.sigmoid()[:, None] >= self.sure_whole)
        has_part = holds(masks, boxes, centres_of(tight)) & (volumes[:, None] > 1.5 * volumes[None]) & is_believed
        best_part = F.pad(torch.where(has_part, logits[None], -1e4), [0, 1], value=-1e4).amax(1)
        return torch.maximum(logits, best_part).masked_fill(has_part.long().sum(0) > 0, -1e4)

    def use_precision(self, dtype: torch.dtype) -> None:
        """For the dense passes alone: the second look, which sets sizes and most of a score, stays exact."""
        screeners = [module for module in self.modules() if isinstance(module, Screener)]
        backbone = copy.deepcopy(screeners[0].backbone).to(dtype)
        for screener in screeners:
            screener.backbone = backbone
            screener.dtype = dtype
        if isinstance(self.lungs, LungSegmenter):
            self.lungs.network.to(dtype)
            self.lungs.dtype = dtype

    def shrink_tiles(self) -> bool:
        """Shortens the tiles' longest side; false if they are as small as their overlap allows."""
        shrunk = [screener.shrink_tile() for screener in self.modules() if isinstance(screener, Screener)]
        return all(shrunk)


def within_memory(pipeline: Pipeline, run: Callable[[], T]) -> T:
    """Tiles change no result, so when a GPU's memory runs out they are halved, and stay so."""
    while True:
        try:
            return run()
        except torch.OutOfMemoryError as error:
            if not pipeline.shrink_tiles():
                raise NoduleNetError("The device is out of memory at the smallest tile. Use the CPU.") from error
        torch.cuda.empty_cache()
