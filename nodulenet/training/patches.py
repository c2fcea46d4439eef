"""Cutting a turned, scaled and mirrored patch out of a cached case, with its labels moved the same way."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from nodulenet.core.config import AugmentConfig
from nodulenet.core.nodule_outputs import Value
from nodulenet.model.backbone import SCREENING_STRIDE
from nodulenet.training.cached_case import CachedCase

_SMALLEST_SEEN = 4.0  # voxels: from afar, a smaller nodule is neither asked for nor counted as false


@dataclass
class Patch:
    """Positions are in the patch's voxels."""

    hu: Tensor
    boxes: Tensor  # [n, 6]: the nodules in or near the patch; the one that it is centred on comes first
    ignored: Tensor  # [m, 4]: centre and radius
    unlabelled: Tensor  # for each of screening's cells, whether it may lie in a nodule that nobody listed
    target: np.ndarray  # what it was cut around
    zoom: float
    slice_voxels: float
    labels: Mapping[str, Value] | None = None  # of the first nodule, if it is centred on one
    mask: Tensor | None = None  # likewise


@dataclass(frozen=True)
class Placement:
    """A case's voxel is `centre + matrix @ (a patch's voxel - size / 2)`."""

    centre: np.ndarray
    matrix: np.ndarray
    size: int
    source: tuple[slice, ...]  # Only this much is read, from afar with a step; beyond it the edge repeats.
    target: np.ndarray
    nominal_zoom: float  # without the random scaling, which stands for a nodule of another size

    @property
    def zoom(self) -> float:
        return float(np.linalg.norm(self.matrix[0]))

    def to_patch(self, voxels: np.ndarray) -> np.ndarray:
        return (voxels - self.centre) @ np.linalg.inv(self.matrix).T + self.size / 2

    def to_case(self, voxels: np.ndarray) -> np.ndarray:
        return self.centre + (voxels - self.size / 2) @ self.matrix.T

    def sample(self, values: np.ndarray, box: np.ndarray | None = None) -> Tensor:
        """`values` are those of `source`. With a `box`, the patch is zero away from it, which saves time."""
        stride = self.source[0].step
        centre = (self.centre - 0.5 - [part.start for part in self.source]) / stride + 0.5
        offsets = np.arange(self.size, dtype=np.float32) + 0.5 - self.size / 2
        if np.count_nonzero(self.matrix) == 3 and self.zoom == 1:
            for axis, sign in enumerate(self.matrix.sum(1)):
                values = values.take(np.floor(centre[axis] + sign * offsets).astype(int), axis, mode="clip")
            return torch.from_numpy(values.transpose(np.abs(self.matrix).argmax(0)).astype(np.float32, order="C"))
        edges = np.array([0, 0, 0, self.size, self.size, self.size]) if box is None else box
        region = tuple(map(slice, *np.clip([edges[:3] - 2, edges[3:] + 3], 0, self.size).astype(int)))
        half = np.array(values.shape) / 2
        steps = (self.matrix / stride / half[:, None])[::-1].T.astype(np.float32)
        z, y, x = (offsets[part, None] * step for part, step in zip(region, steps))
        plane = (y[:, None] + x + (centre / half - 1)[::-1].astype(np.float32)).ravel()
        grid = torch.from_numpy((np.tile(z, len(y) * len(x)) + plane).reshape(1, len(z), len(y), len(x), 3))
        volume = torch.from_numpy(values.astype(np.float32))[None, None]
        patch = torch.zeros(self.size, self.size, self.size)
        patch[region] = F.grid_sample(volume, grid, padding_mode="border", align_corners=False)[0, 0]
        return patch


def place(
    case: CachedCase, target: np.ndarray, zoom: float, size: int, config: AugmentConfig, rng: np.random.Generator
) -> Placement:
    matrix = np.eye(3)
    nominal_zoom = zoom
    if rng.random() < config.rotate:
        tumbles = rng.random() < config.tumble
        turn = Rotation.from_quat(rng.normal(size=4)) if tumbles else Rotation.from_rotvec(rng.normal(0, 0.12, 3))
        matrix = (Rotation.from_rotvec([rng.uniform(0, 2 * np.pi), 0, 0]) * turn).as_matrix()
        zoom *= np.exp(rng.uniform(*np.log(config.scale)))
    if config.flip:
        matrix = matrix[:, [0, *rng.permutation([1, 2])]] * rng.choice([-1, 1], 3)
    centre = target + zoom * matrix @ rng.uniform(-config.shift, config.shift, 3) * size
    if zoom == 1:  # Stay on the lattice, as prediction does: interpolation would blur every patch.
        centre = centre.round()
    # Whole scans are cut as tightly as small crops are, or the repeated edge would tell a crop's nodule from lung.
    reach = size * (0.5 + config.shift) * 1.14 * max(1, zoom / 1.3)
    shape = np.array(case.grid.shape)
    low = np.clip(np.round(target - reach), 0, shape - 1).astype(int)
    high = np.clip(np.round(target + reach), low + 1, shape).astype(int)
    source = tuple(slice(start, stop, max(1, round(zoom / 2))) for start, stop in zip(low, high))
    return Placement(centre, matrix * zoom, size, source, target, nominal_zoom)


def _spheres(case: CachedCase, marks: tuple, placement: Placement) -> np.ndarray:
    centres = placement.to_patch(case.grid.to_voxels(np.reshape([mark.center_mm for mark in marks], (-1, 3))))
    radii = np.array([mark.diameter_mm for mark in marks]) / (2 * case.grid.spacing[0] * placement.zoom)
    return np.column_stack([centres, radii])


def _is_near(spheres: np.ndarray, size: int) -> np.ndarray:
    return np.abs(spheres[:, :3] - size / 2).max(1) < size / 2 + spheres[:, 3] + 4


def box_of(mask: np.ndarray) -> Tensor:
    """`[1, 6]`"""
    voxels = np.argwhere(mask > 0.5)
    return torch.from_numpy(np.append(voxels.min(0), voxels.max(0) + 1)).float()[None]


def _box_and_mask(case: CachedCase, placement: Placement, label: int) -> tuple[np.ndarray, Tensor] | None:
    inside = case.labels(placement.source) == label
    if not inside.any():
        return None
    stride = placement.source[0].step
    indices = np.stack(np.unravel_index(np.flatnonzero(inside), inside.shape), 1) * stride
    voxels = placement.to_patch(indices + [part.start + 0.5 for part in placement.source])
    half = 0.5 * stride / placement.zoom
    box = np.append(voxels.min(0) - half, voxels.max(0) + half)
    return box, placement.sample(inside, box)


def cut_patch(case: CachedCase, placement: Placement, nodule: int | None) -> Patch:
    """`nodule` is the index of the one that the patch is centred on, if any."""
    spheres = _spheres(case, case.nodules, placement)
    is_faint = (placement.nominal_zoom > 1) & (2 * spheres[:, 3] < _SMALLEST_SEEN) & (np.arange(len(spheres)) != nodule)
    near = sorted(np.flatnonzero(_is_near(spheres, placement.size) & ~is_faint), key=lambda index: index != nodule)
    boxes = np.hstack([spheres[near, :3] - spheres[near, 3:], spheres[near, :3] + spheres[near, 3:]])
    own = None if nodule is None else case.nodules[nodule]
    mask = None
    if own and own.label is not None and (drawn := _box_and_mask(case, placement, own.label)):
        boxes[0], mask = drawn
    ignored = np.vstack([_spheres(case, case.ignored, placement), spheres[is_faint]])
    cells = (np.indices([placement.size // SCREENING_STRIDE] * 3).reshape(3, -1).T + 0.5) * SCREENING_STRIDE
    return Patch(
        hu=placement.sample(case.hu(placement.source)),
        boxes=torch.from_numpy(boxes).float(),
        ignored=torch.from_numpy(ignored[_is_near(ignored, placement.size)]).float(),
        unlabelled=torch.from_numpy(case.is_unlabelled(placement.to_case(cells))),
        target=placement.to_patch(placement.target),
        zoom=placement.nominal_zoom,
        slice_voxels=case.slice_mm / case.grid.spacing[0] / placement.nominal_zoom,
        labels=own.values if own else None,
        mask=mask,
    )
