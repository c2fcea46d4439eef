"""Joining a mask, binary or of instances, with a table of nodules."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from nodulenet.base.errors import DataError
from nodulenet.core.nodule import sphere_diameter
from nodulenet.core.scan import Grid
from nodulenet.io.marks import Annotation

_SIZE_FACTOR = 5  # more than any two ways of measuring differ by, and less than centimetres do
_MATCH_MARGIN_MM = 2
_BALL_TOLERANCE_VOXELS = 0.5
_HIGHEST_LABEL = np.iinfo(np.uint16).max


@dataclass(frozen=True)
class Drawing:
    """What a mask or the readers' XML holds, short of its voxels. It does not depend on any table."""

    instances: tuple[Annotation, ...]
    ignored: tuple[Annotation, ...] = ()
    whole: Annotation | None = None  # A mask of one value, with that label, if all its parts are one nodule.
    is_balls: bool = False


@dataclass(frozen=True)
class Marks:
    """A case's findings once its tables and its drawing are joined."""

    nodules: tuple[Annotation, ...]
    ignored: tuple[Annotation, ...]
    only_label: int | None = None  # The label of all that is drawn, if it is one nodule.

    def relabelled(self, labels: np.ndarray) -> np.ndarray:
        """The drawing's `labels[D, H, W]`, numbered as these nodules are."""
        if self.only_label is None:
            return labels
        return np.where(labels > 0, np.uint16(self.only_label), np.uint16(0))


def describe_instances(labels: np.ndarray, grid: Grid) -> dict[int, Annotation]:
    """By label, the centre and the equal-volume diameter of each instance in `labels[D, H, W]`, in millimetres."""
    found = {}
    for label, region in enumerate(ndimage.find_objects(labels), 1):
        if region is not None:
            voxels = np.argwhere(labels[region] == label) + [part.start + 0.5 for part in region]
            centre = tuple(grid.to_world(voxels.mean(0)).tolist())
            found[label] = Annotation(centre, sphere_diameter(len(voxels) * grid.voxel_volume), label)
    return found


def _nearest(nodule: Annotation, instances: dict[int, Annotation]) -> int | None:
    distances = {
        label: np.linalg.norm(np.subtract(nodule.center_mm, found.center_mm)) for label, found in instances.items()
    }
    label = min(distances, key=lambda label: distances[label], default=None)
    if label is None:
        return None
    radius_mm = max(nodule.diameter_mm, instances[label].diameter_mm) / 2
    return label if distances[label] <= radius_mm + _MATCH_MARGIN_MM else None


def _are_balls(labels: np.ndarray, grid: Grid) -> bool:
    """Whether no voxel of any instance is clearly farther from its centre than one that is left out."""
    for label, region in enumerate(ndimage.find_objects(labels), 1):
        if region is not None:
            inside = np.pad(labels[region] == label, 1)
            voxels = np.moveaxis(np.indices(inside.shape), 0, -1)
            distances = np.linalg.norm((voxels - voxels[inside].mean(0)) @ grid.steps, axis=-1)
            if distances[inside].max() > distances[~inside].min() + _BALL_TOLERANCE_VOXELS * grid.spacing.mean():
                return False
    return True


def read_instances(mask: np.ndarray, of_instances: bool, grid: Grid, case: str) -> tuple[np.ndarray, Drawing]:
    """A mask of one value is binary, and falls into its connected parts, unless it is known to be `of_instances`."""
    values = np.unique(mask[mask != 0])
    if np.any(values < 0) or np.any(values > _HIGHEST_LABEL) or np.any(values % 1 != 0):
        raise DataError(
            f"{case}: the mask holds values that are not labels from 0 to {_HIGHEST_LABEL}. Save it as integers."
        )
    labels = mask.astype(np.uint16)
    whole = None
    if len(values) == 1 and not of_instances:
        whole = describe_instances(labels, grid)[int(values[0])]
        parts, _ = ndimage.label(mask, np.ones((3, 3, 3)))
        labels = parts.astype(np.uint16)
    instances = tuple(describe_instances(labels, grid).values())
    return labels, Drawing(instances, whole=whole, is_balls=of_instances and _are_balls(labels, grid))


def _check_size(nodule: Annotation, drawn: Annotation, case: str) -> None:
    if not 1 / _SIZE_FACTOR < nodule.diameter_mm / drawn.diameter_mm < _SIZE_FACTOR:
        raise DataError(
            f"{case}: the nodule at {nodule.place} is {nodule.diameter_mm:.3g} mm in the table and "
            f"{drawn.diameter_mm:.3g} mm in the mask. Diameters must be in millimetres."
        )


def _as_one_nodule(drawing: Drawing, nodules: tuple[Annotation, ...]) -> Annotation | None:
    """All that a mask of one value shows, if exactly one listed nodule has that value as its label."""
    if drawing.whole is None:
        return None
    labels = [nodule.label for nodule in nodules]
    return drawing.whole if labels.count(drawing.whole.label) == 1 else None


def match_instances(drawing: Drawing, nodules: tuple[Annotation, ...], case: str) -> Marks:
    """Gives the listed nodules their labels. Instances that the table does not list are ignored."""
    only = _as_one_nodule(drawing, nodules)
    is_binary = drawing.whole is not None and only is None
    drawn = (only,) if only else drawing.instances
    instances = {found.label or 0: found for found in drawn}
    matched = []
    for nodule in nodules:
        label = None
        if not is_binary and nodule.label in instances:
            label = _nearest(nodule, {nodule.label: instances[nodule.label]})
        # A label that is far from its nodule is a class or a stale number, so the place decides.
        label = label or _nearest(nodule, instances)
        if label is not None:
            _check_size(nodule, instances[label], case)
        matched.append(replace(nodule, label=label))
    used = {nodule.label for nodule in matched}
    unlisted = tuple(found for label, found in instances.items() if label not in used)
    return Marks(tuple(matched), unlisted, only.label if only else None)
