"""Cutting a turned, scaled and mirrored patch out of a cached case, with its labels moved the same way."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from nodulenet.config import AugmentConfig
from nodulenet.findings import NODULE_TYPES
from nodulenet.training.cache import CachedCase

NO_TYPE = -1


@dataclass
class Patch:
    """Positions are in the patch's voxels."""

    hu: Tensor
    boxes: Tensor  # [n, 6]: the nodules in or near the patch; the one that it is centred on comes first
    types: Tensor
    ignored: Tensor  # [m, 4]: centre and radius
    mask: Tensor | None  # of the first nodule


@dataclass(frozen=True)
class Placement:
    """A case's voxel is `centre + matrix @ (a patch's voxel - size / 2)`."""

    centre: np.ndarray
    matrix: np.ndarray
    size: int
    source: tuple[slice, ...]  # Only this much is read; beyond it the edge repeats.

    @property
    def zoom(self) -> float:
        return float(np.linalg.norm(self.matrix[0]))

    def to_patch(self, voxels: np.ndarray) -> np.ndarray:
        return (voxels - self.centre) @ np.linalg.inv(self.matrix).T + self.size / 2

    def sample(self, values: np.ndarray, box: np.ndarray | None = None) -> Tensor:
        """`values` are those of `source`. With a `box`, the patch is zero away from it, which saves time."""
        centre = self.centre - [part.start for part in self.source]
        offsets = np.arange(self.size, dtype=np.float32) + 0.5 - self.size / 2
        if np.count_nonzero(self.matrix) == 3 and self.zoom == 1:
            for axis, sign in enumerate(self.matrix.sum(1)):
                values = values.take(np.floor(centre[axis] + sign * offsets).astype(int), axis, mode="clip")
            return torch.from_numpy(values.transpose(np.abs(self.matrix).argmax(0)).astype(np.float32, order="C"))
        edges = np.array([0, 0, 0, self.size, self.size, self.size]) if box is None else box
        region = tuple(map(slice, *np.clip([edges[:3] - 2, edges[3:] + 3], 0, self.size).astype(int)))
        half = np.array(values.shape) / 2
        steps = (self.matrix / half[:, None])[::-1].T.astype(np.float32)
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
    return Placement(centre, matrix * zoom, size, tuple(map(slice, low, high)))


def _spheres(case: CachedCase, marks: tuple, placement: Placement) -> np.ndarray:
    centres = placement.to_patch(case.grid.to_voxels(np.reshape([mark.center_mm for mark in marks], (-1, 3))))
    radii = np.array([mark.diameter_mm for mark in marks]) / (2 * case.grid.spacing[0] * placement.zoom)
    return np.column_stack([centres, radii])


def _is_near(spheres: np.ndarray, size: int) -> np.ndarray:
    return np.abs(spheres[:, :3] - size / 2).max(1) < size / 2 + spheres[:, 3] + 4


def cut_patch(case: CachedCase, placement: Placement, nodule: int | None) -> Patch:
    """`nodule` is the index of the one that the patch is centred on, if any."""
    spheres = _spheres(case, case.nodules, placement)
    near = sorted(np.flatnonzero(_is_near(spheres, placement.size)), key=lambda index: index != nodule)
    boxes = np.hstack([spheres[near, :3] - spheres[near, 3:], spheres[near, :3] + spheres[near, 3:]])
    mask = None
    if nodule is not None and case.nodules[nodule].label is not None:
        inside = case.read("labels", placement.source) == case.nodules[nodule].label
        if inside.any():
            indices = np.stack(np.unravel_index(np.flatnonzero(inside), inside.shape), 1)
            voxels = placement.to_patch(indices + [part.start + 0.5 for part in placement.source])
            boxes[0] = np.append(voxels.min(0) - 0.5 / placement.zoom, voxels.max(0) + 0.5 / placement.zoom)
            mask = placement.sample(inside, boxes[0])
    kinds = [case.nodules[index].type for index in near]
    ignored = _spheres(case, case.ignored, placement)
    return Patch(
        placement.sample(case.read("hu", placement.source)),
        torch.from_numpy(boxes).float(),
        torch.tensor([NODULE_TYPES.index(kind) if kind else NO_TYPE for kind in kinds], dtype=torch.long),
        torch.from_numpy(ignored[_is_near(ignored, placement.size)]).float(),
        mask,
    )
