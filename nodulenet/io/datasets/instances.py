"""Joining a mask, binary or of instances, with a table of nodules."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from nodulenet.errors import DataError
from nodulenet.findings import sphere_diameter
from nodulenet.io.marks import Annotation
from nodulenet.scan import Grid

_SIZE_FACTOR = 5  # more than any two ways of measuring differ by, and less than centimetres do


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


def match_instances(
    mask: np.ndarray, of_instances: bool, grid: Grid, nodules: tuple[Annotation, ...] | None, case: str
) -> tuple[np.ndarray, tuple[Annotation, ...], tuple[Annotation, ...]]:
    """The instance labels, the nodules with theirs, and the instances that the table does not list."""
    values = np.unique(mask[mask != 0])
    if np.any(values < 0) or np.any(values > 65535) or np.any(values % 1 != 0):
        raise DataError(f"{case}: the mask holds values that are not labels from 0 to 65535. Save it as integers.")
    listed = [nodule.label for nodule in nodules or ()]
    is_binary = len(values) == 1 and not of_instances and listed.count(values[0]) != 1
    labels = (ndimage.label(mask, np.ones((3, 3, 3)))[0] if is_binary else mask).astype(np.uint16)
    instances = describe_instances(labels, grid)
    if nodules is None:
        return labels, tuple(instances.values()), ()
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
    return labels, tuple(matched), tuple(found for label, found in instances.items() if label not in used)
