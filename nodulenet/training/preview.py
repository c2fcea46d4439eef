"""A picture of what training sees: augmented patches with their labels."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle

from nodulenet.core.config import Config
from nodulenet.core.nodule_outputs import TYPE
from nodulenet.model.boxes import centres_of
from nodulenet.training.data import TrainingData
from nodulenet.training.dataset import ScheduledPatches
from nodulenet.training.patches import MASK_LEVEL, Patch
from nodulenet.training.ranges import Range

_ROWS = 4
_COLUMNS = 8
_TILE_WIDTH_INCHES = 1.7
_TILE_HEIGHT_INCHES = 2.1
_DOTS_PER_INCH = 100
_WINDOW_HU = Range(-1100, 400)
_OUTLINE_POINTS = 0.8
_TITLE_POINTS = 9


def _shown_slice(patch: Patch) -> int:
    """The one through the first nodule, or else the middle one."""
    side = len(patch.hu)
    if not len(patch.boxes):
        return side // 2
    z, _, _ = centres_of(patch.boxes[0]).tolist()
    return int(np.clip(z, 0, side - 1))


def _draw(axes: Axes, patch: Patch, spacing_mm: float) -> None:
    side = len(patch.hu)
    z = _shown_slice(patch)
    axes.imshow(patch.hu[z].numpy(), cmap="gray", vmin=_WINDOW_HU.low, vmax=_WINDOW_HU.high, extent=(0, side, side, 0))
    for z1, y1, x1, z2, y2, x2 in patch.boxes.tolist():
        if z1 <= z + 0.5 <= z2:
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="gold"))
    for (depth, y, x), radius in zip(patch.ignored_centres.tolist(), patch.ignored_radii.tolist()):
        if abs(depth - z - 0.5) < radius:
            axes.add_patch(Circle((x, y), radius, fill=False, color="deepskyblue", linestyle=":"))
    if patch.mask is not None and patch.mask[z].max() > MASK_LEVEL:
        centres = np.arange(side) + 0.5
        axes.contour(centres, centres, patch.mask[z].numpy(), [MASK_LEVEL], colors="red", linewidths=_OUTLINE_POINTS)
    axes.set(xlim=(0, side), ylim=(side, 0), xticks=[], yticks=[])
    kind = "background" if patch.labels is None else patch.labels.get("type", "nodule")
    axes.set_title(f"{kind}\n{patch.zoom * spacing_mm:.1f} mm voxels", fontsize=_TITLE_POINTS)


def draw_preview(path: Path, config: Config, data: TrainingData) -> None:
    """Writes a PNG with one slice of each patch. Synthetic lesions would hide the labels, so only one row has them."""
    only_real = config.model_copy(update={"augment": config.augment.model_copy(update={"generate": 0, "paste": 0})})
    real, mixed = (ScheduledPatches(each, data, _ROWS * _COLUMNS, (TYPE,)) for each in (only_real, config))
    figure = Figure(figsize=(_TILE_WIDTH_INCHES * _COLUMNS, _TILE_HEIGHT_INCHES * _ROWS), layout="constrained")
    figure.suptitle("Augmented training patches. Yellow: box. Red: mask. Dotted blue: a finding that is ignored.")
    for row, tiles in enumerate(figure.subplots(_ROWS, _COLUMNS)):
        patches, label = (mixed, "with synthetic lesions") if row == _ROWS - 1 else (real, "your labels")
        tiles[0].set_ylabel(label)
        for index, axes in enumerate(tiles, row * _COLUMNS):
            _draw(axes, patches.patch(index), config.model.spacing_mm)
    figure.savefig(path, format="png", dpi=_DOTS_PER_INCH)
