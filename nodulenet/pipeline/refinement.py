"""The second look: each candidate is judged, and then outlined, in a window of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nodulenet.core.config import InferenceConfig, ModelConfig
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.boxes import as_rois, box_around, centres_of, sizes_of, with_margin
from nodulenet.ops import ROIAlign3D
from nodulenet.pipeline.loops import RowMap, repeat_in_graph
from nodulenet.pipeline.measures import box_of_mask, solid_share
from nodulenet.pipeline.windows import Views, Windows


def _widened(boxes_mm: Tensor, views: Views) -> Tensor:
    return box_around(centres_of(boxes_mm), sizes_of(with_margin(boxes_mm / views.voxel_mm)) * views.voxel_mm)


class Judge(RowMap):
    """From a candidate to the logit of both stages."""

    def __init__(self, windows: Windows, inference: InferenceConfig) -> None:
        super().__init__(1)
        self.windows = windows
        self.screening_weight = inference.screening_weight

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        views = self.windows(volume, spacing, rows[:, 1:], True)
        logits = self.windows.by_view(self.windows.network.roi_head(views.early, views.rois, views.grain)).mean(0)
        return self.screening_weight * rows[:, :1] + (1 - self.screening_weight) * logits[:, None]


class Outliner(RowMap):
    """From a box to its nodule's mask and outputs.

    The window is centred and sized again on the mask, so that the result belongs to the nodule, and not to where the
    grid or screening's box happened to lie.
    """

    def __init__(
        self, windows: Windows, config: ModelConfig, inference: InferenceConfig, outputs: Sequence[Output]
    ) -> None:
        widths = [6, 6, config.mask_size**3, 1, *(output.width for output in outputs)]
        super().__init__(sum(widths))
        self.widths = widths
        self.windows = windows
        self.one_view = Windows(windows.network, config, inference.model_copy(update={"views": 1}))
        self.slack = 1.16  # An irregular nodule reaches past its ellipsoid, and a box that cuts it would shrink on.
        self.fastest_growth = 1.25
        self.settle = inference.settle
        self.mask_size = config.mask_size
        self.pool_hu = ROIAlign3D(2 * config.mask_size, 1.0, 1)
        self.names = ["tight", "boxes", "masks", "solid_share", *(output.name for output in outputs)]
        self.kinds = [output.kind for output in outputs]
        self.means = [output.mean for output in outputs]
        self.spreads = [output.spread for output in outputs]

    def named(self, rows: Tensor) -> dict[str, Tensor]:
        """Boxes are in millimetres: `tight` on the nodule, and `boxes` with the margin that `masks` span."""
        parts = dict(zip(self.names, rows.split(self.widths, 1)))
        parts["masks"] = parts["masks"].unflatten(1, [self.mask_size, self.mask_size, self.mask_size])
        for name, kind in zip(self.names[4:], self.kinds):
            if kind != "classes":
                parts[name] = parts[name][:, 0]
        return parts

    def map(self, volume: Tensor, spacing: Tensor, rows: Tensor) -> Tensor:
        rows = self._settled(volume, spacing, rows)
        views = self.windows(volume, spacing, rows, self.settle == 0)
        logits, channels = self.windows.network.outline(views.early, views.image, views.rois, views.grain)
        wide = _widened(rows, views)
        masks = self.windows.mirror(self.windows.by_view(logits.sigmoid())).mean(0)
        first = views.rois[: rows.size(0)]
        hu = self.pool_hu(views.hu[:, None], as_rois(first[:, 0], with_margin(first[:, 1:])))[:, 0]
        return torch.cat([rows, wide, masks.flatten(1), solid_share(hu, masks)[:, None], self._values(channels)], 1)

    def _settled(self, hu: Tensor, spacing: Tensor, boxes: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.compiler.is_compiling():  # Unrolled, the steps would be most of an export's graph.
                return self._settled_in_graph(hu, spacing, boxes)
        for _ in range(self.settle):
            boxes = self._centred_on_mask(hu, spacing, boxes)
        return boxes

    def _settled_in_graph(self, hu: Tensor, spacing: Tensor, boxes: Tensor) -> Tensor:
        count = torch.full([], self.settle, device=hu.device)
        boxes = boxes.clone(memory_format=torch.contiguous_format)  # A loop's state must keep its strides.
        return repeat_in_graph(count, lambda _, state: self._centred_on_mask(hu, spacing, state), boxes)

    def _centred_on_mask(self, hu: Tensor, spacing: Tensor, boxes: Tensor) -> Tensor:
        """Many steps with one view come nearer to rest than a few with all."""
        view = self.one_view(hu, spacing, boxes, False)
        wide = as_rois(view.rois[:, 0], with_margin(view.rois[:, 1:]))
        masks = self.one_view.network.mask_head(view.early, view.image, wide, view.grain)[0].sigmoid()
        centres, sizes = box_of_mask(masks, _widened(boxes, view))
        sizes = self.slack * sizes + 0.2 * view.voxel_mm
        # A mask that is all haze would otherwise grow without end.
        return box_around(centres, torch.minimum(sizes, self.fastest_growth * sizes_of(boxes)))

    def _values(self, channels: Tensor) -> Tensor:
        values: list[Tensor] = []
        for part, kind, mean, spread in zip(channels.split(self.widths[4:], 1), self.kinds, self.means, self.spreads):
            if kind == "classes":
                values.append(part.softmax(1))
            elif kind == "probability":
                values.append(part.sigmoid())
            else:
                values.append(part * spread + mean)
        return self.windows.by_view(torch.cat(values, 1)).mean(0)
