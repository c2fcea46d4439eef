"""Generated chest scans with known nodules, for the demo, smoke runs and tests."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nodulenet.core.scan import AIR_HU, Grid, Scan

_OUTSIDE_HU = -1000
_LUNG_HU = -850.0
_LUNG_BELOW_HU = -300
_TISSUE_HU = 40.0
_BONE_HU = 600.0
_NOISE_HU = 20  # its standard deviation
_EDGE_MM = 1.5  # the width over which one tissue fades into another
_MIDDLE_LPS_MM = (0, 10, -150)

# The anatomy, in shares of the scan's extent, z, y, x, from its middle. The body and the spine run through all slices.
_BODY_RADII = (1, 0.46, 0.48)
_LUNG_RADII = (0.44, 0.33, 0.17)
_LUNG_CENTRES = ((0, 0, -0.22), (0, 0, 0.22))
_SPINE_CENTRE = (0, 0.3, 0)
_SPINE_RADIUS = 0.05  # of the scan's width

# Each lung's trees of vessels. A heading is z, y, x, and starts with 1 towards the lung's side.
_ROOT_SHARE = 0.15  # of the way from the middle to a lung's centre
_ROOT_RISES = (-1.5, -0.5, 0.5, 1.5)  # the z of each tree's heading
_ROOT_SPREAD = 0.6  # the standard deviation of its y
_ROOT_RADII_IN_WIDTH = 110  # so many of a root's radii span the scan
_BRANCHES = 2
_BRANCH_SPREAD = 0.4  # the standard deviation of what is added to a unit heading
_BRANCH_LENGTHS = (0.05, 0.08)  # the least and the most, in shares of the scan's width
_TAPER = 0.7  # a branch's last radius over its first
_BRANCHES_ABOVE_MM = 0.6  # in radius
_OPAQUE_FROM_MM = 1  # in radius; a thinner vessel is fainter
_VESSEL_MARGIN_MM = 2

# Nodules.
_SAMPLES_IN_A_RADIUS = 12
_PLACING_TRIES = 200
_PLACING_REACH = 0.55  # of a lung's radii, from its centre
_CLEARANCE_MM = 2
_CLEAR_BELOW_SHARE = 0.1  # of a voxel that is dense
_LABELLED_FROM_SHARE = 0.5

# The follow-up.
_FOLLOWUP_SPACING_MM = (2.0, 1.0, 1.0)
_EARLIER_DIAMETERS_MM = (8.0, 10.0, 7.0, 0.0)
_LATER_DIAMETERS_MM = (10.1, 10.0, 0.0, 8.0)
_ROOM_MM = 11.0  # the diameter that is kept clear for each
_TABLE_MOVE_MM = np.array([6.0, -14, 85])  # x, y, z
_BREATH = np.array([[1.08], [1.03], [1.01]])  # the stretch along z, y and x


@dataclass(frozen=True)
class Phantom:
    """A generated scan, and the truth about its nodules."""

    scan: Scan
    labels: np.ndarray  # `[z, y, x]`: nodule i has the value i + 1
    centers_mm: np.ndarray  # `[nodules, 3]`: x, y, z in LPS
    diameters_mm: np.ndarray  # `[nodules]`


class _Lung(NamedTuple):
    """An ellipsoid, z, y, x in millimetres from the middle of the volume."""

    centre: np.ndarray
    radii: np.ndarray


def ellipsoid_share(grid: Grid, center_mm: np.ndarray, radii_zyx: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
    """The region that an ellipsoid along the grid's axes touches, and the share of each voxel there that it fills.

    Its centre is x, y, z in LPS, and its radii are millimetres too.
    """
    centre = grid.to_voxels(center_mm)
    reach = radii_zyx / grid.spacing
    low = np.clip(np.floor(centre - reach), 0, grid.shape).astype(int)
    high = np.clip(np.ceil(centre + reach), 0, grid.shape).astype(int)
    sample_mm = radii_zyx.min() / _SAMPLES_IN_A_RADIUS
    samples = np.ceil(grid.spacing / sample_mm).astype(int)  # in a voxel, along each axis

    def in_radii(axis: int) -> np.ndarray:
        indices = np.arange(low[axis] * samples[axis], high[axis] * samples[axis])
        return ((indices + 0.5) / samples[axis] - centre[axis]) / reach[axis]

    z, y, x = map(in_radii, range(3))
    inside = z[:, None, None] ** 2 + y[:, None] ** 2 + x**2 <= 1
    # Each axis becomes two: its voxels, and the samples in each.
    by_voxel = inside.reshape(np.column_stack([high - low, samples]).ravel())
    share = by_voxel.mean(axis=(1, 3, 5), dtype=np.float32)
    return tuple(map(slice, low, high)), share


def _positions(grid: Grid, region: tuple[slice, ...]) -> list[np.ndarray]:
    """Millimetres from the middle of the volume, z, y, x, shaped to broadcast."""
    indices = np.ogrid[region]
    return [
        ((index + 0.5 - size / 2) * step).astype(np.float32)
        for index, size, step in zip(indices, grid.shape, grid.spacing)
    ]


def _faded(depth_mm: np.ndarray) -> np.ndarray:
    """1 well below a surface, a half on it, and 0 well outside it."""
    return np.clip(0.5 + depth_mm / _EDGE_MM, 0, 1)


def _inside(positions: list[np.ndarray], centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """1 within an ellipsoid and 0 outside, with an edge a millimetre or two wide."""
    z, y, x = ((positions[axis] - float(centre[axis])) / float(radii[axis]) for axis in range(3))
    depth_mm = (1 - np.sqrt(z**2 + y**2 + x**2)) * float(radii.min())
    return _faded(depth_mm)


def _draw_vessel(dense: np.ndarray, grid: Grid, start: np.ndarray, end: np.ndarray, start_radius: float) -> None:
    """A straight, tapering branch. Its ends are as `_positions` gives them."""
    ends = np.stack([start, end]) / grid.spacing + np.array(grid.shape) / 2
    margin = (start_radius + _VESSEL_MARGIN_MM) / grid.spacing
    low = np.clip(ends.min(0) - margin, 0, grid.shape).astype(int)
    high = np.clip(ends.max(0) + margin + 1, 0, grid.shape).astype(int)
    region = tuple(map(slice, low, high))

    offsets = [position - origin for position, origin in zip(_positions(grid, region), start)]
    line = end - start
    along = np.clip(sum(offset * step for offset, step in zip(offsets, line)) / (line @ line), 0, 1)
    distance = np.sqrt(sum((offset - along * step) ** 2 for offset, step in zip(offsets, line)))
    end_radius = start_radius * _TAPER
    radius = start_radius + along * (end_radius - start_radius)
    opacity = np.minimum(radius / _OPAQUE_FROM_MM, 1)
    dense[region] = np.maximum(dense[region], _faded(radius - distance) * opacity)


def _draw_tree(
    dense: np.ndarray, grid: Grid, rng: np.random.Generator, start: np.ndarray, heading: np.ndarray, radius: float
) -> None:
    direction = heading / np.linalg.norm(heading)
    end = start + direction * grid.spacing[2] * grid.shape[2] * rng.uniform(*_BRANCH_LENGTHS)
    _draw_vessel(dense, grid, start, end, radius)
    if radius > _BRANCHES_ABOVE_MM:
        for _ in range(_BRANCHES):
            _draw_tree(dense, grid, rng, end, direction + rng.normal(0, _BRANCH_SPREAD, 3), radius * _TAPER)


def _clear_place(dense: np.ndarray, grid: Grid, rng: np.random.Generator, lung: _Lung, diameter: float) -> np.ndarray:
    """A nodule's centre in LPS: away from vessels, the wall and other nodules, if there is room."""
    for _ in range(_PLACING_TRIES):
        offset = lung.centre + rng.uniform(-_PLACING_REACH, _PLACING_REACH, 3) * lung.radii
        centre = grid.to_world(offset / grid.spacing + np.array(grid.shape) / 2)
        around, _ = ellipsoid_share(grid, centre, np.full(3, diameter / 2 + _CLEARANCE_MM))
        if dense[around].max() < _CLEAR_BELOW_SHARE:
            break
    return centre


def _in_hounsfield_units(
    dense: np.ndarray, positions: list[np.ndarray], extent: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """From the share of each voxel that is not lung to int16, with a spine, air around the body, and noise."""
    in_any_slice = [np.zeros((1, 1, 1), np.float32), *positions[1:]]
    spine = _inside(in_any_slice, extent * _SPINE_CENTRE, np.full(3, extent[2] * _SPINE_RADIUS))
    body = _inside(in_any_slice, np.zeros(3), extent * _BODY_RADII)
    hu = _LUNG_HU + (_TISSUE_HU - _LUNG_HU) * dense
    hu += (_BONE_HU - _TISSUE_HU) * spine
    hu = _OUTSIDE_HU + (hu - _OUTSIDE_HU) * body
    hu += rng.standard_normal(dense.shape, np.float32) * _NOISE_HU
    return hu.round().clip(AIR_HU, None).astype(np.int16)


def make_phantom(
    seed: int = 0,
    diameters_mm: tuple[float, ...] = (16.0, 10.0, 7.0),
    extent_mm: tuple[float, float, float] = (220.0, 230.0, 320.0),
    spacing_zyx: tuple[float, float, float] = (1.5, 0.9, 0.9),
) -> Phantom:
    """A body with a spine, two lungs, branching vessels, noise and round solid nodules. `extent_mm` is z, y, x."""
    rng = np.random.default_rng(seed)
    extent = np.array(extent_mm)
    spacing = np.array(spacing_zyx)
    shape = tuple(int(size) for size in np.round(extent / spacing))
    origin = (spacing - extent)[::-1] / 2 + _MIDDLE_LPS_MM
    grid = Grid(shape, origin, np.diag(spacing)[:, ::-1].copy())
    everywhere = _positions(grid, tuple(slice(0, size) for size in shape))
    lungs = [_Lung(extent * centre, extent * _LUNG_RADII) for centre in _LUNG_CENTRES]

    dense = 1 - np.maximum(*(_inside(everywhere, lung.centre, lung.radii) for lung in lungs))
    root_radius = extent[2] / _ROOT_RADII_IN_WIDTH
    for lung in lungs:
        side = np.sign(lung.centre[2])
        for rise in _ROOT_RISES:
            heading = np.array([rise, rng.normal(0, _ROOT_SPREAD), side])
            _draw_tree(dense, grid, rng, lung.centre * _ROOT_SHARE, heading, root_radius)

    labels = np.zeros(shape, np.uint8)
    centres = []
    for index, diameter in enumerate(diameters_mm):
        centre = _clear_place(dense, grid, rng, lungs[index % len(lungs)], diameter)
        region, share = ellipsoid_share(grid, centre, np.full(3, diameter / 2))
        dense[region] = np.maximum(dense[region], share)
        labels[region][share >= _LABELLED_FROM_SHARE] = index + 1
        centres.append(centre)

    hu = _in_hounsfield_units(dense, everywhere, extent, rng)
    scan = Scan(hu, grid, f"phantom-{seed}", "generated phantom")
    return Phantom(scan, labels, np.reshape(centres, (-1, 3)), np.array(diameters_mm, float))


def with_nodules(scan: Scan, centers_mm: np.ndarray, diameters_mm: tuple[float, ...]) -> Scan:
    """A copy with a solid ball at each centre, `[nodules, 3]` in LPS; a diameter of 0 adds none."""
    hu = scan.hu.copy()
    for centre, diameter in zip(centers_mm, diameters_mm):
        if not diameter:
            continue
        region, share = ellipsoid_share(scan.grid, centre, np.full(3, diameter / 2))
        before = hu[region]
        added = np.where(before < _LUNG_BELOW_HU, share * (_TISSUE_HU - _LUNG_HU), 0)
        hu[region] = before + added
    return replace(scan, hu=hu)


def make_followup(
    seed: int = 0, extent_mm: tuple[float, float, float] = (170.0, 180.0, 260.0)
) -> tuple[Scan, Scan, np.ndarray]:
    """Two scans of one chest, and the nodules' centres in the first: one grows, one stays, one goes and one comes.

    The second has a deeper breath, and another table position. The centres are `[4, 3]` in LPS millimetres.
    """
    room_mm = (_ROOM_MM,) * len(_EARLIER_DIAMETERS_MM)
    centres = make_phantom(seed, room_mm, extent_mm, _FOLLOWUP_SPACING_MM).centers_mm
    clear = make_phantom(seed, (), extent_mm, _FOLLOWUP_SPACING_MM).scan
    deeper = replace(clear, grid=Grid(clear.grid.shape, clear.grid.origin + _TABLE_MOVE_MM, clear.grid.steps * _BREATH))
    moved = deeper.grid.to_world(clear.grid.to_voxels(centres))
    earlier = with_nodules(clear, centres, _EARLIER_DIAMETERS_MM)
    later = with_nodules(deeper, moved, _LATER_DIAMETERS_MM)
    return replace(earlier, id="earlier"), replace(later, id="later"), centres
