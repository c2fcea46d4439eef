"""From a box and its mask to a measured nodule on the scan's own grid."""

from itertools import product

import numpy as np
import torch

from nodulenet.findings import Nodule, Point, sphere_diameter
from nodulenet.inference.lungs import Lungs
from nodulenet.inference.shape import measure_shape
from nodulenet.ops import roi_align
from nodulenet.scan import Scan


def _point(values: np.ndarray) -> Point:
    x, y, z = np.round(values, 3).tolist()
    return x, y, z


def _voxel_mask(
    box: np.ndarray, shares: np.ndarray, count: int, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The `count` voxels that the nodule fills most, in a tight array, and where that starts."""
    low = np.clip(np.floor(box[:3]), 0, np.subtract(shape, 1))
    high = np.clip(np.ceil(box[3:]), low + 1, shape)
    roi = (np.stack([low, high]) - box[:3]) * shares.shape / (box[3:] - box[:3]) + 1
    padded = torch.from_numpy(np.pad(shares, 1))[None, None]
    filled = roi_align(padded, torch.tensor([[0, *roi.ravel()]]), (high - low).astype(int).tolist(), 1.0, 0)[
        0, 0
    ].numpy()
    chosen = np.stack(np.unravel_index(np.argsort(-filled, None, "stable")[: max(count, 1)], filled.shape), 1)
    mask = np.zeros(np.ptp(chosen, axis=0) + 1, bool)
    mask[tuple((chosen - chosen.min(0)).T)] = True
    return mask, low.astype(int) + chosen.min(0)


def border_warnings(nodules: tuple[Nodule, ...], shape: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(
        f"Nodule {nodule.label} reaches the edge of the scan, so it may be larger than measured."
        for nodule in nodules
        if any(part.start == 0 or part.stop == size for part, size in zip(nodule.mask_region, shape))
    )


def measure_nodule(
    scan: Scan, lungs: Lungs, label: int, probability: float, kind: str | None, box: np.ndarray, shares: np.ndarray
) -> Nodule:
    """`box` is in the voxels of `scan.axial()`, and `shares` are the mask's probabilities over it."""
    axial = scan.axial()
    box = box.astype(float)
    cell = (box[3:] - box[:3]) / shares.shape
    shape = measure_shape(shares, cell * axial.grid.spacing)
    weights = shares.astype(float) ** 2 + 1e-12
    centroid = (np.indices(shares.shape) * weights).sum((1, 2, 3)) / weights.sum() + 0.5
    centre = axial.grid.to_world(box[:3] + centroid * cell)

    mask, start = _voxel_mask(box, shares, round(shape.volume_mm3 / axial.grid.voxel_volume), axial.grid.shape)
    values = axial.hu[tuple(map(slice, start, start + mask.shape))][mask]
    corners = axial.grid.to_world(list(product(*zip(start, start + mask.shape))))
    diameter = sphere_diameter(shape.volume_mm3)
    return Nodule(
        label=label,
        probability=probability,
        type=kind,
        center_mm=_point(centre),
        box_mm=(_point(corners.min(0)), _point(corners.max(0))),
        diameter_mm=round(diameter, 2),
        volume_mm3=round(shape.volume_mm3),
        long_axis_mm=round(shape.long_axis_mm, 1),
        short_axis_mm=round(shape.short_axis_mm, 1),
        mean_diameter_mm=round((shape.long_axis_mm + shape.short_axis_mm) / 2, 1),
        mean_hu=round(float(values.mean()), 1),
        min_hu=round(float(values.min()), 1),
        max_hu=round(float(values.max()), 1),
        lung=lungs.side_of(centre, diameter),
        slice_number=scan.slice_number(centre),
        mask=scan.grid.from_axial(mask).copy(),
        mask_start=tuple(scan.grid.to_voxels(corners).min(0).round().astype(int).tolist()),
    )
