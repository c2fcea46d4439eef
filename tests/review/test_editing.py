"""Edits of a ball of known size, on grids that are flipped, oblique and far from cubic."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nodulenet import NoduleNetError
from nodulenet.core.nodule import Nodule
from nodulenet.core.scan import Grid, Scan
from nodulenet.review import editing

STEPS = np.array([[0, 0, 2.0], [0, 0.6, 0], [0.8, 0, 0]])
TILT = Rotation.from_euler("xz", [10, -15], degrees=True).as_matrix()
RADIUS = 10
CENTRE = (5.0, -3.0, 40.3)
BALL = 4 / 3 * np.pi * RADIUS**3


@pytest.fixture(params=[STEPS, -STEPS[[2, 0, 1]], STEPS @ TILT], ids=["axial", "flipped", "oblique"])
def ball(request):
    steps = request.param
    shape = tuple((70 / np.linalg.norm(steps, axis=1)).astype(int))
    grid = Grid(shape, CENTRE - (np.array(shape) / 2 - 0.3) @ steps, steps)
    mask = np.linalg.norm(grid.to_world(np.moveaxis(np.indices(shape), 0, -1) + 0.5) - CENTRE, axis=-1) < RADIUS
    scan = Scan(np.where(mask, 30, -850).astype(np.int16), grid)
    return scan, Nodule.from_mask(scan, mask, label=1, type="solid")


def offsets(scan, nodule):
    return scan.grid.to_world(np.argwhere(nodule.mask) + nodule.mask_start + 0.5) - CENTRE


@pytest.mark.parametrize("outwards_mm", [-3, -0.25, 0.25, 4])
def test_the_surface_moves_evenly(ball, outwards_mm):
    scan, nodule = ball
    moved = editing.with_moved_surface(scan, nodule, outwards_mm)
    radius = RADIUS + outwards_mm
    assert moved.volume_mm3 == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.03)
    assert moved.mean_diameter_mm - nodule.mean_diameter_mm == pytest.approx(2 * outwards_mm, abs=0.11)
    np.testing.assert_allclose(offsets(scan, moved).std(0) * 5**0.5, radius, rtol=0.04)  # a ball's, along each axis
    assert moved.id == nodule.id and moved.is_redrawn


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_brush_and_an_eraser_work_in_their_plane_alone(ball, axis):
    scan, nodule = ball
    axial = scan.grid.axial()
    centre = axial.to_world(np.floor(axial.to_voxels(CENTRE)) + 0.5)
    along = axial.axes[1 if axis == 2 else 2]
    erased = editing.stroked(scan, nodule, [tuple(centre)], 12, axis, paints=False)
    assert nodule.volume_mm3 - erased.volume_mm3 == pytest.approx(np.pi * 6**2 * axial.spacing[axis], rel=0.12)
    painted = editing.stroked(scan, nodule, [centre + 15 * along, centre + 28 * along], 9, axis, paints=True)
    area = 13 * 9 + np.pi * 4.5**2
    assert painted.volume_mm3 - nodule.volume_mm3 == pytest.approx(area * axial.spacing[axis], rel=0.12)
    assert editing.stroked(scan, nodule, [tuple(centre + 30 * along)], 5, axis, paints=False) is nodule


def test_a_cut_drops_the_far_side_through_all_planes(ball):
    scan, nodule = ball
    _, down, right = scan.grid.axial().axes
    line = [CENTRE + 5 * right, CENTRE + 5 * right + down]
    cap = np.pi * 5**2 * (3 * RADIUS - 5) / 3
    assert editing.cut(scan, nodule, line, 0, None).volume_mm3 == pytest.approx(BALL - cap, rel=0.04)
    assert editing.cut(scan, nodule, line, 0, tuple(CENTRE + 8 * right)).volume_mm3 == pytest.approx(cap, rel=0.2)


def test_nothing_erases_a_finding_or_paints_beyond_the_scan(ball):
    scan, nodule = ball
    with pytest.raises(NoduleNetError, match="Reject it"):
        editing.stroked(scan, nodule, [CENTRE], 30, None, paints=False)
    assert editing.stroked(scan, nodule, [(900, -900, 900)], 30, 0, paints=True) is nodule


def test_erasing_ground_glass_keeps_the_core(ball):
    scan, nodule = ball
    is_core = (
        np.linalg.norm(scan.grid.to_world(np.moveaxis(np.indices(scan.hu.shape), 0, -1) + 0.5) - CENTRE, axis=-1) < 3
    )
    scan = replace(scan, hu=np.where(is_core, 30, np.minimum(scan.hu, -600)))
    nodule = replace(nodule, type="part-solid", solid_diameter_mm=6.4, measured_core_mm=6.4)
    rim, core = (editing.stroked(scan, nodule, [np.add(CENTRE, (x, 0, 0))], 8, None, paints=False) for x in (9, 0))
    assert rim.solid_diameter_mm == 6.4 and core.solid_diameter_mm < 4.5


def test_an_edit_changes_the_size_only_by_what_was_edited(chest, detector):
    scan = chest.scan
    nodule = min(detector(scan), key=lambda each: each.diameter_mm)
    surface = np.argwhere(nodule.mask & ~ndimage.binary_erosion(nodule.mask)) + nodule.mask_start + 0.5
    for point in scan.grid.to_world(surface[:: len(surface) // 6]):
        erased = editing.stroked(scan, nodule, [tuple(point)], 0.1, None, paints=False)
        assert nodule.exact_volume_mm3 - erased.exact_volume_mm3 == pytest.approx(scan.grid.voxel_volume, rel=0.1)
        assert 0 <= nodule.mean_diameter_mm - erased.mean_diameter_mm <= scan.grid.spacing.min() / 2 + 0.1


def test_a_detached_piece_does_not_stretch_the_axes(ball):
    scan, nodule = ball
    stray = editing.stroked(scan, nodule, [np.add(CENTRE, (28, 0, 0))], 3, 0, paints=True)
    assert (stray.long_axis_mm, stray.center_mm) == (nodule.long_axis_mm, nodule.center_mm)
    assert stray.volume_mm3 > nodule.volume_mm3
