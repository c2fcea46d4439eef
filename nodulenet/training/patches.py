"""Cutting a turned, scaled and mirrored patch out of a cached case, with its labels moved the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from nodulenet.core.config import AugmentConfig
from nodulenet.core.nodule_outputs import Value
from nodulenet.io.marks import Annotation
from nodulenet.model.backbone import PROPOSAL_STRIDE
from nodulenet.training.cached_case import CachedCase, Region

MASK_LEVEL = 0.5  # the share of a voxel above which it counts as inside a mask

_SMALLEST_SEEN_VOXELS = 4.0  # From afar, a smaller nodule is neither asked for nor counted as false.
_NEAR_VOXELS = 4  # A finding this far outside a patch still bears on its cells.
_TILT_SPREAD_RADIANS = 0.12
_MARGIN_BEFORE_BOX_VOXELS = 2
_MARGIN_AFTER_BOX_VOXELS = 3  # one more, since both ends are rounded down
_SOURCE_MARGIN = 1.14  # as a factor: room for most of a turned patch's corners
_SOURCE_GROWS_FROM_ZOOM = 1.3
_SOURCE_READS_PER_VOXEL = 2  # along each axis of a patch that is seen from afar
_CROP_REACH_MM = (15, 30)  # from the target to each face
_CROPPED_BELOW_ZOOM = 3
_LEAST_ROOM_VOXELS = 4  # how far a lesion's centre may range, however large it is


@dataclass
class Patch:
    """A cube of P voxels a side, with its labels. Positions are in the patch's voxels."""

    hu: Tensor  # [P, P, P]
    boxes: Tensor  # [n, 6]: the nodules in or near the patch; the one that it is centred on comes first
    ignored_centres: Tensor  # [m, 3]
    ignored_radii: Tensor  # [m]
    unlabelled: Tensor  # for each cell of the proposal map, whether it may lie in a nodule that nobody listed
    target: np.ndarray  # what it was cut around
    zoom: float
    slice_voxels: float
    reference: str  # of the scan that it was cut from
    labels: Mapping[str, Value] | None = None  # of the first nodule, if it is centred on one
    mask: Tensor | None = None  # likewise, if that nodule has one
    twin_of: int | None = None  # the place in the batch of another view of the same nodule


@dataclass(frozen=True)
class Placement:
    """A case's voxel is `centre + matrix @ (a patch's voxel - size / 2)`."""

    centre: np.ndarray
    matrix: np.ndarray
    size: int
    source: Region  # Only this much is read, from afar with a step; beyond it the edge repeats.
    target: np.ndarray
    nominal_zoom: float  # without the random scaling, which stands for a nodule of another size

    @cached_property
    def zoom(self) -> float:
        """How many of the case's voxels one of the patch's is long, on average."""
        return float(np.cbrt(abs(np.linalg.det(self.matrix))))

    @cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.inv(self.matrix)

    @property
    def stride(self) -> int:
        """The step, in the case's voxels, with which `source` is read."""
        return self.source[0].step

    def to_patch(self, voxels: np.ndarray) -> np.ndarray:
        """Where the case's `voxels[..., 3]` lie in the patch."""
        return (voxels - self.centre) @ self._inverse.T + self.size / 2

    def box_to_patch(self, box: np.ndarray) -> np.ndarray:
        """`[6]`: the patch's box around the ellipsoid that fills the case's `box[6]`."""
        centre = self.to_patch((box[:3] + box[3:]) / 2)
        reach = np.linalg.norm(self._inverse * (box[3:] - box[:3]) / 2, axis=1)
        return np.concatenate([centre - reach, centre + reach])

    def to_case(self, voxels: np.ndarray) -> np.ndarray:
        """Where the patch's `voxels[..., 3]` lie in the case."""
        return self.centre + (voxels - self.size / 2) @ self.matrix.T

    def sample(self, values: np.ndarray, box: np.ndarray | None = None) -> Tensor:
        """`[P, P, P]` from the `values` of `source`. With a `box[6]`, it is zero away from that, which saves time."""
        starts = [part.start for part in self.source]
        centre = (self.centre - 0.5 - starts) / self.stride + 0.5
        offsets = np.arange(self.size, dtype=np.float32) + 0.5 - self.size / 2
        is_on_lattice = np.count_nonzero(self.matrix) == len(self.matrix) and self.zoom == 1
        if is_on_lattice:
            return self._copied(values, centre, offsets)
        return self._interpolated(values, centre, offsets, self._around(box))

    def _around(self, box: np.ndarray | None) -> Region:
        if box is None:
            return tuple(slice(0, self.size) for _ in range(3))
        low = np.clip(box[:3] - _MARGIN_BEFORE_BOX_VOXELS, 0, self.size).astype(int)
        high = np.clip(box[3:] + _MARGIN_AFTER_BOX_VOXELS, 0, self.size).astype(int)
        return tuple(slice(start, stop) for start, stop in zip(low, high))

    def _copied(self, values: np.ndarray, centre: np.ndarray, offsets: np.ndarray) -> Tensor:
        for axis, sign in enumerate(self.matrix.sum(1)):
            indices = np.floor(centre[axis] + sign * offsets).astype(int)
            values = values.take(indices, axis, mode="clip")
        axes = np.abs(self.matrix).argmax(0)
        return torch.from_numpy(values.transpose(axes).astype(np.float32, order="C"))

    def _interpolated(self, values: np.ndarray, centre: np.ndarray, offsets: np.ndarray, region: Region) -> Tensor:
        # grid_sample takes x, y, z, each from -1 to 1.
        half = np.array(values.shape) / 2
        steps = (self.matrix / self.stride / half[:, None])[::-1].T.astype(np.float32)
        middle = (centre / half - 1)[::-1].astype(np.float32)
        z, y, x = (offsets[part, None] * step for part, step in zip(region, steps))
        # Whole planes are added as flat rows, since numpy is slow over a last axis of three.
        plane = (y[:, None] + x + middle).ravel()
        points = np.tile(z, len(y) * len(x)) + plane
        grid = torch.from_numpy(points.reshape(1, len(z), len(y), len(x), 3))
        volume = torch.from_numpy(values.astype(np.float32))[None, None]
        patch = torch.zeros(self.size, self.size, self.size)
        patch[region] = F.grid_sample(volume, grid, padding_mode="border", align_corners=False)[0, 0]
        return patch


class _Spheres(NamedTuple):
    """Findings, in a patch's voxels."""

    centres: np.ndarray  # [n, 3]
    radii: np.ndarray  # [n]

    def are_near(self, size: int) -> np.ndarray:
        return np.abs(self.centres - size / 2).max(1) < size / 2 + self.radii + _NEAR_VOXELS

    def joined(self, other: "_Spheres") -> "_Spheres":
        return _Spheres(np.concatenate([self.centres, other.centres]), np.concatenate([self.radii, other.radii]))

    def only(self, chosen: np.ndarray) -> "_Spheres":
        return _Spheres(self.centres[chosen], self.radii[chosen])


def _random_turn(config: AugmentConfig, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < config.tumble:
        tilt = Rotation.from_quat(rng.normal(size=4))
    else:
        tilt = Rotation.from_rotvec(rng.normal(0, _TILT_SPREAD_RADIANS, 3))
    about_z = Rotation.from_rotvec([rng.uniform(0, 2 * np.pi), 0, 0])
    return (about_z * tilt).as_matrix()


def _mirrored(matrix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each axis may be reversed, and y and x may change places."""
    axes = [0, *rng.permutation([1, 2])]
    signs = rng.choice([-1, 1], 3)
    return matrix[:, axes] * signs


def _source(
    case: CachedCase,
    target: np.ndarray,
    zoom: float,
    size: int,
    config: AugmentConfig,
    finding_voxels: float,
    rng: np.random.Generator,
) -> Region:
    # Whole scans are cut as tightly as small crops are, or the repeated edge would tell a crop's nodule from lung.
    reach = np.full([2, 3], size * (0.5 + config.shift) * _SOURCE_MARGIN * max(1, zoom / _SOURCE_GROWS_FROM_ZOOM))
    if rng.random() < config.crop and zoom < _CROPPED_BELOW_ZOOM:
        cropped = rng.uniform(*_CROP_REACH_MM, reach.shape) / case.grid.spacing
        reach = np.minimum(reach, np.maximum(cropped, finding_voxels / 2 + _NEAR_VOXELS))
    shape = np.array(case.grid.shape)
    low = np.clip(np.round(target - reach[0]), 0, shape - 1).astype(int)
    high = np.clip(np.round(target + reach[1]), low + 1, shape).astype(int)
    stride = max(1, round(zoom / _SOURCE_READS_PER_VOXEL))
    return tuple(slice(start, stop, stride) for start, stop in zip(low, high))


def place(
    case: CachedCase,
    target: np.ndarray,
    zoom: float,
    size: int,
    config: AugmentConfig,
    rng: np.random.Generator,
    finding_voxels: float = 0,
) -> Placement:
    """A random placement of a patch of `size` voxels a side, around the case's voxel `target[3]`.

    A crop leaves a finding there whole, if it is `finding_voxels` long.
    """
    matrix = np.eye(3)
    nominal_zoom = zoom
    if rng.random() < config.rotate:
        stretch = rng.normal(0, config.stretch, 3)
        matrix = np.exp(stretch - stretch.mean())[:, None] * _random_turn(config, rng)
        zoom *= np.exp(rng.uniform(*np.log(config.scale)))
    if config.flip:
        matrix = _mirrored(matrix, rng)
    centre = target + zoom * matrix @ rng.uniform(-config.shift, config.shift, 3) * size
    if zoom == 1:  # Stay on the lattice, as prediction does: interpolation would blur every patch.
        centre = centre.round()
    source = _source(case, target, zoom, size, config, finding_voxels, rng)
    return Placement(centre, matrix * zoom, size, source, target, nominal_zoom)


def centre_within(patch: Patch, side: float, rng: np.random.Generator) -> np.ndarray:
    """`[3]`: where to put a lesion that is `side` voxels long. A large one stays nearer the middle, to be whole."""
    middle = len(patch.hu) / 2
    room = max(len(patch.hu) - side, _LEAST_ROOM_VOXELS) / 2
    return patch.target.clip(middle - room, middle + room) + rng.uniform(-0.5, 0.5, 3)


def _spheres(case: CachedCase, marks: Sequence[Annotation], placement: Placement) -> _Spheres:
    centres_mm = np.reshape([mark.center_mm for mark in marks], (-1, 3))
    radii = np.array([mark.diameter_mm for mark in marks]) / (2 * case.grid.spacing[0] * placement.zoom)
    return _Spheres(placement.to_patch(case.grid.to_voxels(centres_mm)), radii)


def box_of(mask: np.ndarray) -> Tensor:
    """`[1, 6]`: the box, in voxels, around a soft `mask[D, H, W]`."""
    voxels = np.argwhere(mask > MASK_LEVEL)
    return torch.from_numpy(np.append(voxels.min(0), voxels.max(0) + 1)).float()[None]


def _box_and_mask(case: CachedCase, placement: Placement, label: int) -> tuple[np.ndarray, Tensor] | None:
    inside = case.labels(placement.source) == label
    if not inside.any():
        return None
    indices = np.stack(np.unravel_index(np.flatnonzero(inside), inside.shape), 1) * placement.stride
    voxels = placement.to_patch(indices + [part.start + 0.5 for part in placement.source])
    half = 0.5 * placement.stride / placement.zoom
    box = np.append(voxels.min(0) - half, voxels.max(0) + half)
    return box, placement.sample(inside, box)


def _cell_centres(size: int) -> np.ndarray:
    """`[L, 3]`: the proposal head's cells, in the patch's voxels."""
    side = size // PROPOSAL_STRIDE
    cells = np.indices((side, side, side)).reshape(3, -1).T
    return (cells + 0.5) * PROPOSAL_STRIDE


def cut_patch(case: CachedCase, placement: Placement, nodule: int | None) -> Patch:
    """Reads a patch and its labels. `nodule` is the index of the one that the patch is centred on, if any."""
    spheres = _spheres(case, case.nodules, placement)
    is_other = np.arange(len(case.nodules)) != nodule
    is_faint = (placement.nominal_zoom > 1) & (2 * spheres.radii < _SMALLEST_SEEN_VOXELS) & is_other
    asked_for = np.flatnonzero(spheres.are_near(placement.size) & ~is_faint)
    own_first = sorted(asked_for.tolist(), key=lambda index: index != nodule)
    boxes = np.reshape([placement.box_to_patch(case.nodule_box(index)) for index in own_first], (-1, 6))

    own = None if nodule is None else case.nodules[nodule]
    mask = None
    if own and own.label is not None and (drawn := _box_and_mask(case, placement, own.label)):
        boxes[0], mask = drawn

    ignored = _spheres(case, case.ignored, placement).joined(spheres.only(is_faint))
    ignored = ignored.only(ignored.are_near(placement.size))
    return Patch(
        hu=placement.sample(case.hu(placement.source)),
        boxes=torch.from_numpy(boxes).float(),
        ignored_centres=torch.from_numpy(ignored.centres).float(),
        ignored_radii=torch.from_numpy(ignored.radii).float(),
        unlabelled=torch.from_numpy(case.is_unlabelled(placement.to_case(_cell_centres(placement.size)))),
        target=placement.to_patch(placement.target),
        zoom=placement.nominal_zoom,
        slice_voxels=case.slice_mm / case.grid.spacing[0] / placement.nominal_zoom,
        reference=case.reference,
        labels=own.values if own else None,
        mask=mask,
    )
