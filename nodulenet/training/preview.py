"""A picture of what training sees: augmented patches with their labels."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle

from nodulenet.base.files import replacing
from nodulenet.core.config import Config
from nodulenet.training.data import TrainingData
from nodulenet.training.patches import Patch
from nodulenet.training.sampling import PatchSampler

_ROWS = 4
_COLUMNS = 8


def _draw(axes: Axes, patch: Patch) -> None:
    side = len(patch.hu)
    z = int(np.clip(float(patch.boxes[0, [0, 3]].mean()), 0, side - 1)) if len(patch.boxes) else side // 2
    axes.imshow(patch.hu[z].numpy(), cmap="gray", vmin=-1100, vmax=400, extent=(0, side, side, 0))
    for z1, y1, x1, z2, y2, x2 in patch.boxes.tolist():
        if z1 <= z + 0.5 <= z2:
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="gold"))
    for depth, y, x, radius in patch.ignored.tolist():
        if abs(depth - z - 0.5) < radius:
            axes.add_patch(Circle((x, y), radius, fill=False, color="deepskyblue", linestyle=":"))
    if patch.mask is not None and patch.mask[z].max() > 0.5:
        centres = np.arange(side) + 0.5
        axes.contour(centres, centres, patch.mask[z].numpy(), [0.5], colors="red", linewidths=0.8)
    axes.set(xlim=(0, side), ylim=(side, 0), xticks=[], yticks=[])
    kind = "background" if patch.labels is None else patch.labels.get("type", "nodule")
    axes.set_title(f"{kind}, 1:{patch.zoom:.1f}" if patch.zoom > 1 else str(kind), fontsize=9)


def draw_preview(path: Path, config: Config, data: TrainingData) -> None:
    sampler = PatchSampler(data.train, config)
    figure = Figure(figsize=(1.7 * _COLUMNS, 1.95 * _ROWS), layout="constrained")
    figure.suptitle("The first training patches. Yellow: box. Red: mask. Dotted blue: a finding that is ignored.")
    for index, axes in enumerate(figure.subplots(_ROWS, _COLUMNS).flat):
        _draw(axes, sampler.patch(*divmod(index, config.train.batch_size)))
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
