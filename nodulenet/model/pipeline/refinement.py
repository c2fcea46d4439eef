"""The second stage: each candidate is scored, and then outlined, in a window of its own."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nodulenet.core.config import Calibration, InferenceConfig, ModelConfig
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.boxes import box_around, centres_of, rois_with_margin, sizes_of, with_margin
from nodulenet.model.pipeline.calibration import OutputCalibrator, SizeCalibrator
from nodulenet.model.pipeline.candidates import candidate_boxes, candidate_logits
from nodulenet.model.pipeline.loops import RowMap, repeat_in_graph
from nodulenet.model.pipeline.measures import box_of_mask, solid_share, within_volume
from nodulenet.model.pipeline.resample import extent_of
from nodulenet.model.pipeline.windows import Windows
from nodulenet.ops import ROIAlign3D


def _widened(boxes_mm: Tensor, voxel_mm: Tensor) -> Tensor:
    """The boxes `[K, 6]` that masks span, in millimetres. The margin is counted in each window's own voxels."""
    return box_around(centres_of(boxes_mm), sizes_of(with_margin(boxes_mm / voxel_mm)) * voxel_mm)


class RoIScorer(RowMap):
    """From a candidate to the logit of both stages."""

    def __init__(self, windows: Windows, inference: InferenceConfig) -> None:
        super().__init__(width=1)
        self.windows = windows
        self.proposal_weight = inference.proposal_weight

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        """Uncalibrated logits `[B, 1]`, for a batch of candidates `[B, 8]`."""
        views = self.windows(volume, spacing, candidate_boxes(rows), on_lattice=True)
        weight = self.proposal_weight
        return (weight * candidate_logits(rows) + (1 - weight) * self.windows.roi_logits(views))[:, None]


class MaskPredictor(RowMap):
    """From a box to its nodule's mask and outputs.

    The window is centred and sized again on the mask, so that the result belongs to the nodule, and not to where the
    grid or the proposal head's box happened to lie.
    """

    def __init__(
        self,
        windows: Windows,
        config: ModelConfig,
        inference: InferenceConfig,
        outputs: Sequence[Output],
        calibration: Calibration,
    ) -> None:
        # A row's parts and their widths, in the order in which `map` joins them. No output's name is like these.
        own_parts = {"tight": 6, "boxes": 6, "masks": config.mask_size**3, "solid_share": 1}
        output_names = [output.name for output in outputs]
        output_widths = [output.width for output in outputs]
        super().__init__(width=sum(own_parts.values()) + sum(output_widths))
        self.output_names = output_names
        self.output_widths = output_widths
        self.names = [*own_parts, *output_names]
        self.widths = [*own_parts.values(), *output_widths]
        self.windows = windows
        self.one_view = Windows(windows.network, config, inference.model_copy(update={"views": 1}))
        self.slack = 1.16  # An irregular nodule reaches past its ellipsoid, and a box that cuts it would shrink on.
        self.slack_voxels = 0.2
        self.fastest_growth = 1.25  # of a box's sides, in one step
        self.recenter_steps = inference.recenter_steps if calibration.has_masks else 0
        self.is_trained = calibration.has_masks or calibration.has_types or len(outputs) > 1
        self.size_calibrator = SizeCalibrator(calibration.size)
        self.output_calibrator = OutputCalibrator(outputs, calibration)
        self.mask_size = config.mask_size
        self.pool_hu = ROIAlign3D(2 * config.mask_size, spatial_scale=1.0, sampling_ratio=1)
        self.kinds = [output.kind for output in outputs]
        self.means = [output.mean for output in outputs]
        self.spreads = [output.spread for output in outputs]

    def named(self, rows: Tensor) -> dict[str, Tensor]:
        """The parts of `rows[K, width]` by name.

        Boxes `[K, 6]` are in millimetres: `tight` on the nodule, and `boxes` with the margin that `masks[K, M, M, M]`
        span. `solid_share` is `[K, 1]`. An output is `[K]`, or `[K, classes]`.
        """
        parts = dict(zip(self.names, rows.split(self.widths, 1)))
        parts["masks"] = parts["masks"].unflatten(1, [self.mask_size, self.mask_size, self.mask_size])
        for name, kind in zip(self.output_names, self.kinds):
            if kind != "classes":
                parts[name] = parts[name][:, 0]
        return parts

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        """Rows `[B, width]` for `named` to take apart, from a batch of boxes `[B, 6]` in millimetres."""
        if not self.is_trained:
            boxes = torch.cat([rows, _widened(rows, self.windows.voxel_sizes(rows))], 1)
            return F.pad(boxes, [0, self.width - boxes.size(1)])
        tight = self._recentered(volume, spacing, rows)
        views = self.windows(volume, spacing, tight, on_lattice=self.recenter_steps == 0)
        outlines = self.windows.network.outline(views.early, views.image, views.rois, views.resolution)
        masks = self.windows.mirror(self.windows.by_view(outlines.mask_logits.sigmoid())).mean(0)
        wide = self.size_calibrator(masks, _widened(tight, views.voxel_mm))
        unmirrored_rois = views.rois[: tight.size(0)]
        hu = self.pool_hu(views.hu[:, None], rois_with_margin(unmirrored_rois))[:, 0]
        solid = solid_share(hu, masks)
        return torch.cat([tight, wide, masks.flatten(1), solid[:, None], self._values(outlines.channels)], 1)

    def _recentered(self, hu: Tensor, spacing: Tensor, boxes: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():  # Unrolled, the steps would be most of an export's graph.
                return self._recentered_in_graph(hu, spacing, boxes)
        for _ in range(self.recenter_steps):
            boxes = self._centred_on_mask(hu, spacing, boxes)
        return boxes

    def _recentered_in_graph(self, hu: Tensor, spacing: Tensor, boxes: Tensor) -> Tensor:
        count = torch.full([], self.recenter_steps, device=hu.device)
        boxes = boxes.clone(memory_format=torch.contiguous_format)  # A loop's state must keep its strides.
        return repeat_in_graph(count, self._recentering_step, (hu, spacing), boxes, self)

    def _recentering_step(self, hu: Tensor, spacing: Tensor, index: Tensor, boxes: Tensor) -> Tensor:
        return self._centred_on_mask(hu, spacing, boxes)

    def _centred_on_mask(self, hu: Tensor, spacing: Tensor, boxes: Tensor) -> Tensor:
        """Many steps with one view come nearer to rest than a few with all."""
        view = self.one_view(hu, spacing, boxes, on_lattice=False)
        drawn = self.one_view.network.mask_head(view.early, view.image, rois_with_margin(view.rois), view.resolution)
        wide = _widened(boxes, view.voxel_mm)
        # Past the scan's edge its last plane repeats, and a box would wander off along that.
        ellipsoid = box_of_mask(within_volume(drawn.logits.sigmoid(), wide, extent_of(hu) * spacing), wide)
        sizes = self.slack * ellipsoid.sizes + self.slack_voxels * view.voxel_mm
        # A mask that is all haze would otherwise grow without end.
        return box_around(ellipsoid.centres, torch.minimum(sizes, self.fastest_growth * sizes_of(boxes)))

    def _values(self, channels: Tensor) -> Tensor:
        """Each output in its own terms, averaged over the views: `[K, C]` from `channels[views * K, C]`."""
        values: list[Tensor] = []
        parts = self.output_calibrator(channels).split(self.output_widths, 1)
        for part, kind, mean, spread in zip(parts, self.kinds, self.means, self.spreads):
            if kind == "classes":
                values.append(part.softmax(1))
            elif kind == "probability":
                values.append(part.sigmoid())
            else:
                values.append(part * spread + mean)
        return self.windows.by_view(torch.cat(values, 1)).mean(0)
