"""Joining a mask, binary or of instances, with a table of nodules."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from nodulenet.base.errors import DataError
from nodulenet.core.nodule import sphere_diameter
from nodulenet.core.scan import Grid
from nodulenet.io.marks import Annotation

_SIZE_FACTOR = 5  # more than any two ways of measuring differ by, and less than centimetres do


@dataclass(frozen=True)
class Drawing:
    """What a mask or the readers' XML holds, short of its voxels. It does not depend on any table."""

    instances: tuple[Annotation, ...]
    ignored: tuple[Annotation, ...] = ()
    whole: Annotation | None = None  # A mask of one value, with that label, if all its parts are one nodule.
    is_balls: bool = False


@dataclass(frozen=True)
class Marks:
    nodules: tuple[Annotation, ...]
    ignored: tuple[Annotation, ...]
    only_label: int | None = None  # The label of all that is drawn, if it is one nodule.

    def relabelled(self, labels: np.ndarray) -> np.ndarray:
        return labels if self.only_label is None else (labels > 0) * np.uint16(self.only_label)


def describe_instances(labels: np.ndarray, grid: Grid) -> dict[int, Annotation]:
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
    is_close = label is not None and distances[label] <= max(nodule.diameter_mm, instances[label].diameter_mm) / 2 + 2
    return label if is_close else None


def _are_balls(labels: np.ndarray, grid: Grid) -> bool:
    """Whether no voxel of any instance is clearly farther from its centre than one that is left out."""
    for label, region in enumerate(ndimage.find_objects(labels), 1):
        if region is not None:
            inside = np.pad(labels[region] == label, 1)
            voxels = np.moveaxis(np.indices(inside.shape), 0, -1)
            distances = np.linalg.norm((voxels - voxels[inside].mean(0)) @ grid.steps, axis=-1)
            if distances[inside].max() > distances[~inside].min() + 0.5 * grid.spacing.mean():
                return False
    return True


def read_instances(mask: np.ndarray, of_instances: bool, grid: Grid, case: str) -> tuple[np.ndarray, Drawing]:
    """A mask of one value is binary, and falls into its connected parts, unless it is known to be `of_instances`."""
    values = np.unique(mask[mask != 0])
    if np.any(values < 0) or np.any(values > 65535) or np.any(values % 1 != 0):
        raise DataError(f"{case}: the mask holds values that are not labels from 0 to 65535. Save it as integers.")
    labels = mask.astype(np.uint16)
    whole = None
    if len(values) == 1 and not of_instances:
        whole = describe_instances(labels, grid)[int(values[0])]
        labels = ndimage.label(mask, np.ones((3, 3, 3)))[0].astype(np.uint16)
    instances = tuple(describe_instances(labels, grid).values())
    return labels, Drawing(instances, whole=whole, is_balls=of_instances and _are_balls(labels, grid))


def match_instances(drawing: Drawing, nodules: tuple[Annotation, ...], case: str) -> Marks:
    """Gives the listed nodules their labels. Instances that the table does not list are ignored."""
    whole = drawing.whole
    is_one_nodule = whole is not None and [nodule.label for nodule in nodules].count(whole.label) == 1
    is_binary = whole is not None and not is_one_nodule
    instances = {found.label or 0: found for found in ([whole] if whole and is_one_nodule else drawing.instances)}
    matched = []
    for nodule in nodules:
        # A label that is far from its nodule is a class or a stale number; the nodule then has no mask.
        named = not is_binary and nodule.label in instances
        own = {label: found for label, found in instances.items() if named and label == nodule.label}
        matched.append(replace(nodule, label=_nearest(nodule, own) or _nearest(nodule, instances)))
    for nodule in matched:
        if nodule.label is None:
            continue
        drawn = instances[nodule.label].diameter_mm
        if not 1 / _SIZE_FACTOR < nodule.diameter_mm / drawn < _SIZE_FACTOR:
            raise DataError(
                f"{case}: the nodule at {nodule.place} is {nodule.diameter_mm:.3g} mm in the table and "
                f"{drawn:.3g} mm in the mask. Diameters must be in millimetres."
            )
    used = {nodule.label for nodule in matched}
    unlisted = tuple(found for label, found in instances.items() if label not in used)
    return Marks(tuple(matched), unlisted, whole.label if whole and is_one_nodule else None)
