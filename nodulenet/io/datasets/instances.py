"""Joining a mask, binary or of instances, with a table of nodules."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from nodulenet.core.errors import DataError
from nodulenet.core.nodule import sphere_diameter
from nodulenet.core.scan import Grid
from nodulenet.io.datasets.choosing import AmbiguousError
from nodulenet.io.marks import UNLABELLED, Annotation

_SIZE_FACTOR = 5  # more than any two ways of measuring differ by, and less than centimetres do
_MATCH_MARGIN_MM = 2
_BALL_TOLERANCE_VOXELS = 0.5
_TOUCHING = np.ones((3, 3, 3))
_NEAR_MM = 5  # Parts of one lesion lie no further apart.
_SMALLEST_PLACE_MM = 3
_MM3_IN_A_ML = 1000
_LARGEST_LESION_ML = 1800  # a ball of 150 mm
_LARGEST_AIRY_ML = 150
_AIRY_HU = -600


@dataclass(frozen=True)
class Drawing:
    """What a mask or the readers' XML holds, short of its voxels. It does not depend on any table."""

    instances: tuple[Annotation, ...]
    ignored: tuple[Annotation, ...] = ()
    whole: Annotation | None = None  # A mask of one value, with that label, if all its parts are one nodule.
    is_balls: bool = False
    class_values: tuple[int, ...] = ()  # of a mask whose values cannot be instances, and of which nothing else is known
    has_unlabelled: bool = False  # whether some voxels are `UNLABELLED`
    open_labels: tuple[int, ...] = ()  # of the instances that touch such voxels, and so may go on in them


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
        return np.where((labels > 0) & (labels != UNLABELLED), np.uint16(self.only_label), labels)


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


def check_no_organ(mask: np.ndarray, grid: Grid, read_hu: Callable[[], np.ndarray], name: str) -> None:
    """Raises `AmbiguousError` if a label is too large for a lesion, or large and full of air."""
    volume_ml = np.count_nonzero(mask) * grid.voxel_volume / _MM3_IN_A_ML
    if volume_ml > _LARGEST_LESION_ML or (volume_ml > _LARGEST_AIRY_ML and np.median(read_hu()[mask]) < _AIRY_HU):
        raise AmbiguousError(
            f"{name} covers {volume_ml:.0f} mL, so it is an organ such as the lungs, and not a lesion."
        )


def separate_places(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Numbers the parts of `mask[D, H, W]` from 1, the largest first.

    Near parts are one, and specks go with the largest.
    """
    reach = np.maximum(np.round(_NEAR_MM / grid.spacing), 1).astype(int)
    places, count = ndimage.label(ndimage.maximum_filter(mask, reach), _TOUCHING)
    sizes = np.bincount(places[mask], minlength=count + 1)
    ranks = np.empty(count + 1, np.uint16)
    ranks[np.argsort(-sizes, kind="stable")] = np.arange(1, count + 2)
    ranks[np.array([sphere_diameter(size * grid.voxel_volume) for size in sizes]) < _SMALLEST_PLACE_MM] = 1
    return np.where(mask, ranks[places], 0)


def _with_places_apart(labels: np.ndarray, grid: Grid) -> np.ndarray:
    """Of a value that marks separate places, the largest keeps it, and the others get new ones."""
    apart = labels.copy()
    last = int(labels.max())
    for value, region in enumerate(ndimage.find_objects(labels), 1):
        places = np.zeros(0) if region is None else separate_places(labels[region] == value, grid)
        if places.any():
            apart[region] = np.where(places > 1, last + places - 1, apart[region])
            last += int(places.max()) - 1
    return apart


def read_instances(labels: np.ndarray, of_instances: bool, grid: Grid) -> tuple[np.ndarray, Drawing]:
    """Unless it is known to be `of_instances`, a mask of one value falls into its connected parts, and one of several
    values into its separate places."""
    values = np.unique(labels[labels != 0]).tolist()
    whole = None
    if len(values) == 1 and not of_instances:
        whole = describe_instances(labels, grid)[values[0]]
        labels = ndimage.label(labels, _TOUCHING)[0].astype(np.uint16)
    elif not of_instances:
        labels = _with_places_apart(labels, grid)
    instances = tuple(describe_instances(labels, grid).values())
    is_of_classes = len(instances) > len(values) > 1
    is_balls = of_instances and _are_balls(labels, grid)
    return labels, Drawing(instances, (), whole, is_balls, class_values=tuple(values) if is_of_classes else ())


def with_unlabelled(labels: np.ndarray, drawing: Drawing, unlabelled: np.ndarray) -> tuple[np.ndarray, Drawing]:
    """Marks the voxels of which nothing is known, given as a boolean `[D, H, W]`."""
    if not unlabelled.any():
        return labels, drawing
    open_labels = []
    for label, region in enumerate(ndimage.find_objects(labels), 1):
        around = tuple(slice(max(part.start - 1, 0), part.stop + 1) for part in region or ())
        if region and (ndimage.binary_dilation(labels[around] == label) & unlabelled[around]).any():
            open_labels.append(label)
    drawing = replace(drawing, has_unlabelled=True, open_labels=tuple(open_labels))
    return np.where(unlabelled, np.uint16(UNLABELLED), labels), drawing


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
        if label is not None and not nodule.has_size:
            nodule = replace(nodule, diameter_mm=instances[label].diameter_mm, has_size=True)
        if label is not None:
            _check_size(nodule, instances[label], case)
        matched.append(replace(nodule, label=label))
    used = {nodule.label for nodule in matched}
    unlisted = tuple(found for label, found in instances.items() if label not in used)
    return Marks(tuple(matched), unlisted, only.label if only else None)
