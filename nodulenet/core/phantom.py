"""Generated chest scans with known nodules, for the demo, smoke runs and tests."""

from dataclasses import dataclass, replace

import numpy as np

from nodulenet.core.scan import Grid, Scan

_LUNG_HU = -850.0
_TISSUE_HU = 40.0
_BONE_HU = 600.0
_TABLE_MOVE_MM = np.array([6.0, -14, 85])
_BREATH = np.array([[1.08], [1.03], [1.01]])


@dataclass(frozen=True)
class Phantom:
    scan: Scan
    labels: np.ndarray  # nodule i has the value i + 1
    centers_mm: np.ndarray
    diameters_mm: np.ndarray


def ellipsoid_share(grid: Grid, center_mm: np.ndarray, radii_zyx: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
    """The region that an ellipsoid along the grid's axes touches, and the share of each voxel there that it fills."""
    centre = grid.to_voxels(center_mm)
    reach = radii_zyx / grid.spacing
    low, high = np.clip([np.floor(centre - reach), np.ceil(centre + reach)], 0, grid.shape).astype(int)
    fine = np.ceil(grid.spacing / (radii_zyx.min() / 12)).astype(int)
    z, y, x = (((np.arange(a * n, b * n) + 0.5) / n - c) / r for a, b, n, c, r in zip(low, high, fine, centre, reach))
    inside = z[:, None, None] ** 2 + y[:, None] ** 2 + x**2 <= 1
    share = inside.reshape(np.stack([high - low, fine], 1).ravel()).mean((1, 3, 5), dtype=np.float32)
    return tuple(map(slice, low, high)), share


def _positions(grid: Grid, region: tuple[slice, ...]) -> list[np.ndarray]:
    """Millimetres from the middle of the volume, z, y, x, shaped to broadcast."""
    indices = np.ogrid[region]
    return [
        ((index + 0.5 - size / 2) * step).astype(np.float32)
        for index, size, step in zip(indices, grid.shape, grid.spacing)
    ]


def _inside(positions: list[np.ndarray], centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """1 within an ellipsoid and 0 outside, with an edge a millimetre or two wide."""
    z, y, x = ((p - float(c)) / float(r) for p, c, r in zip(positions, centre, radii))
    return np.clip(0.5 + (1 - np.sqrt(z**2 + y**2 + x**2)) * float(radii.min()) / 1.5, 0, 1)


def _draw_vessel(dense: np.ndarray, grid: Grid, start: np.ndarray, end: np.ndarray, radii: tuple[float, float]) -> None:
    ends = np.stack([start, end]) / grid.spacing + np.array(grid.shape) / 2
    margin = (radii[0] + 2) / grid.spacing
    low, high = np.clip([ends.min(0) - margin, ends.max(0) + margin + 1], 0, grid.shape).astype(int)
    region = tuple(map(slice, low, high))
    offsets = [p - s for p, s in zip(_positions(grid, region), start)]
    line = end - start
    along = np.clip(sum(o * d for o, d in zip(offsets, line)) / (line @ line), 0, 1)
    distance = np.sqrt(sum((o - along * d) ** 2 for o, d in zip(offsets, line)))
    radius = radii[0] + along * (radii[1] - radii[0])
    dense[region] = np.maximum(dense[region], np.clip(0.5 + (radius - distance) / 1.5, 0, 1) * np.minimum(radius, 1))


def _draw_tree(
    dense: np.ndarray, grid: Grid, rng: np.random.Generator, start: np.ndarray, heading: np.ndarray, radius: float
) -> None:
    end = start + heading / np.linalg.norm(heading) * grid.spacing[2] * grid.shape[2] * rng.uniform(0.05, 0.08)
    _draw_vessel(dense, grid, start, end, (radius, radius * 0.7))
    for _ in range(2 if radius > 0.6 else 0):
        _draw_tree(dense, grid, rng, end, heading / np.linalg.norm(heading) + rng.normal(0, 0.4, 3), radius * 0.7)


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
    grid = Grid(shape, np.add((spacing - extent)[::-1] / 2, (0, 10, -150)), np.diag(spacing)[:, ::-1].copy())
    everywhere = _positions(grid, tuple(slice(0, size) for size in shape))
    lung_radii = extent * (0.44, 0.33, 0.17)
    lung_centres = [extent * (0, 0, side * 0.22) for side in (-1, 1)]

    dense = 1 - np.maximum(*(_inside(everywhere, centre, lung_radii) for centre in lung_centres))
    for centre in lung_centres:
        for rise in (-1.5, -0.5, 0.5, 1.5):
            heading = np.array([rise, rng.normal(0, 0.6), np.sign(centre[2])])
            _draw_tree(dense, grid, rng, centre * 0.15, heading, extent[2] / 110)

    labels = np.zeros(shape, np.uint8)
    centres = []
    for index, diameter in enumerate(diameters_mm):
        for _ in range(200):  # Away from vessels, the wall and each other, if there is room.
            offset = lung_centres[index % 2] + rng.uniform(-0.55, 0.55, 3) * lung_radii
            centre = grid.to_world(offset / spacing + np.array(shape) / 2)
            around, _ = ellipsoid_share(grid, centre, np.full(3, diameter / 2 + 2))
            if dense[around].max() < 0.1:
                break
        region, share = ellipsoid_share(grid, centre, np.full(3, diameter / 2))
        dense[region] = np.maximum(dense[region], share)
        labels[region][share >= 0.5] = index + 1
        centres.append(centre)

    column = [np.zeros((1, 1, 1), np.float32), *everywhere[1:]]
    hu = _LUNG_HU + (_TISSUE_HU - _LUNG_HU) * dense
    hu += (_BONE_HU - _TISSUE_HU) * _inside(column, extent * (0, 0.3, 0), np.full(3, extent[2] * 0.05))
    hu = -1000 + (hu + 1000) * _inside(column, np.zeros(3), extent * (1, 0.46, 0.48))
    hu += rng.standard_normal(shape, np.float32) * 20
    scan = Scan(hu.round().clip(-1024, None).astype(np.int16), grid, f"phantom-{seed}", "generated phantom")
    return Phantom(scan, labels, np.reshape(centres, (-1, 3)), np.array(diameters_mm, float))


def with_nodules(scan: Scan, centers_mm: np.ndarray, diameters_mm: tuple[float, ...]) -> Scan:
    """With a solid ball at each centre; a diameter of 0 adds none."""
    hu = scan.hu.copy()
    for centre, diameter in (pair for pair in zip(centers_mm, diameters_mm) if pair[1]):
        region, share = ellipsoid_share(scan.grid, centre, np.full(3, diameter / 2))
        hu[region] = np.maximum(hu[region], hu[region] + share * (_TISSUE_HU - _LUNG_HU) * (hu[region] < -300))
    return replace(scan, hu=hu)


def make_followup(
    seed: int = 0, extent_mm: tuple[float, float, float] = (170.0, 180.0, 260.0)
) -> tuple[Scan, Scan, np.ndarray]:
    """Two scans of one chest, and the nodules' centres in the first: one grows, one stays, one goes and one comes.

    The second has a deeper breath, and another table position.
    """
    spacing = (2.0, 1.0, 1.0)
    earlier_mm = (8.0, 10.0, 7.0, 0.0)
    later_mm = (10.1, 10.0, 0.0, 8.0)
    centres = make_phantom(seed, (11.0,) * 4, extent_mm, spacing).centers_mm
    clear = make_phantom(seed, (), extent_mm, spacing).scan
    deeper = replace(clear, grid=Grid(clear.grid.shape, clear.grid.origin + _TABLE_MOVE_MM, clear.grid.steps * _BREATH))
    moved = deeper.grid.to_world(clear.grid.to_voxels(centres))
    earlier = with_nodules(clear, centres, earlier_mm)
    later = with_nodules(deeper, moved, later_mm)
    return replace(earlier, id="earlier"), replace(later, id="later"), centres
