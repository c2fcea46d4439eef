"""Reading a mask as people save it: scaled, cropped, of instances or of classes, with organs or without."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nodulenet.core.errors import DataError
from nodulenet.core.scan import Grid
from nodulenet.io.datasets.choosing import AmbiguousError, Label
from nodulenet.io.datasets.instances import Drawing, check_no_organ, read_instances, with_unlabelled
from nodulenet.io.marks import UNLABELLED, type_named
from nodulenet.io.scans import naming
from nodulenet.io.volumes import open_volume

_HIGHEST_LABEL = UNLABELLED - 1
_SCALING_ERROR = 0.05  # of labels that were stored as scaled integers


@dataclass(frozen=True)
class MaskFile:
    """Outlines in a volume."""

    path: Path
    of_instances: bool = False  # whether a mask with one value is one nodule, and not binary
    drops_balls: bool = False  # whether instances that are all perfect balls only stand for centres and sizes
    pattern: str | None = None  # of the labels that are lesions
    classes: tuple[tuple[int, Label], ...] = ()  # for each value that a side file explains, its class
    ignored: int | None = None  # the value of voxels that nobody has labelled
    regions: tuple[tuple[int, ...], ...] = ()  # values that are parts of one structure

    def read(self, grid: Grid, case: str, read_hu: Callable[[], np.ndarray]) -> tuple[np.ndarray, Drawing]:
        """Instance labels `[D, H, W]` on the scan's grid, and what they show."""
        with naming(self.path):
            volume = open_volume(self.path)
            mask = _as_labels(volume.read(), case)
        mask = _on_grid(mask, volume.grid, grid, f"{case}: the mask {self.path.name}")
        unlabelled = mask == (self.ignored or UNLABELLED)
        mask = np.where(unlabelled, 0, mask)
        classes = dict(self.classes)
        labels = {value: classes.get(value, Label(value)) for value in np.unique(mask[mask != 0]).tolist()}
        if self.pattern is not None:
            labels = {value: label for value, label in labels.items() if label.fits(self.pattern)}
            mask = np.where(np.isin(mask, list(labels)), mask, 0)
        for value, label in labels.items():
            check_no_organ(mask == value, grid, read_hu, f"{case}: the label {label} of {self.path.name}")
        for region in self.regions:
            if self.pattern is None or all(classes[value].fits(self.pattern) for value in region):
                mask = np.where(np.isin(mask, region), np.uint16(min(region)), mask)
        instances, drawing = read_instances(mask, self.of_instances, grid)
        if self.pattern is not None or (classes and not self.of_instances):  # Then it is known what the values mean.
            drawing = replace(drawing, class_values=())
        return with_unlabelled(instances, drawing, unlabelled)

    def values_of(self, instance: int | None) -> dict[str, float | str]:
        """What can be learnt of an instance: its `class`, which may be a type."""
        label = dict(self.classes).get(instance or 0)
        if label is None:
            return {}
        name = label.name or f"class {label.value}"
        return {"class": name, "type": kind} if (kind := type_named(name)) else {"class": name}


def _as_labels(mask: np.ndarray, case: str) -> np.ndarray:
    whole = np.rint(mask) if mask.dtype.kind == "f" else mask
    is_whole = mask.dtype.kind != "f" or np.abs(mask - whole).max() <= _SCALING_ERROR
    if whole.max() == UNLABELLED:  # A binary mask may have its type's largest value.
        whole = np.minimum(whole, _HIGHEST_LABEL)
    if not is_whole or whole.min() < 0 or whole.max() > _HIGHEST_LABEL:
        raise DataError(
            f"{case}: the mask holds values that are not labels from 0 to {_HIGHEST_LABEL}. Save it as integers."
        )
    return whole.astype(np.uint16)


def _on_grid(mask: np.ndarray, own: Grid, grid: Grid, name: str) -> np.ndarray:
    """A mask may cover more or less than its scan, as long as its voxels are the scan's."""
    axial = grid.axial()
    start = np.rint(axial.to_voxels(own.axial().origin) - 0.5).astype(int)
    if not axial.crop(start, own.axial().shape).matches(own.axial()):
        raise DataError(f"{name} is on another grid than its image. Resample it.")
    low = start.clip(0, axial.shape)
    high = (start + own.axial().shape).clip(0, axial.shape)
    placed = np.zeros(axial.shape, mask.dtype)
    placed[tuple(map(slice, low, high))] = own.to_axial(mask)[
        tuple(map(slice, (low - start).clip(0), (high - start).clip(0)))
    ]
    # A mask of the scan's own size that lies elsewhere has a wrong origin, and was not cropped.
    if np.count_nonzero(placed) < np.count_nonzero(mask) or (own.axial().shape == axial.shape and start.any()):
        raise DataError(f"{name} is on another grid than its image: it lies partly outside it. Fix its origin.")
    return grid.from_axial(placed)


def check_values_are_known(drawing: Drawing, case: str) -> None:
    """Raises `AmbiguousError` for a mask of classes, unless a table or a pattern says which are lesions."""
    if drawing.class_values:
        values = ", ".join(map(str, drawing.class_values))
        raise AmbiguousError(
            f"{case}: the mask has the values {values}, and one of them marks separate places, so they are classes."
        )
