from itertools import product

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from nodulenet import read_scan
from nodulenet.inference.detector import volume_tensors
from nodulenet.io.marks import read_annotations
from nodulenet.io.model_file import load_model
from nodulenet.pipeline.lungs import LungFinder
from nodulenet.pipeline.resample import resample
from nodulenet.pipeline.tiling import locate_tile, plan_tiles


def test_resampling_matches_scipy():
    volume, start, step = (
        torch.randint(-1000, 1000, (5, 9, 7)).short(),
        torch.tensor([-2.0, 1, 0]),
        torch.tensor([0.4, 1.3, 1]),
    )
    positions = (np.moveaxis(np.indices((16, 7, 9)), 0, -1) + start.numpy() + 0.5) * step.numpy() - 0.5
    expected = map_coordinates(volume.double().numpy(), np.moveaxis(positions, -1, 0), order=1, mode="nearest")
    np.testing.assert_allclose(resample(volume, start, step, [16, 7, 9]), expected, atol=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_share_out_the_region_with_full_halos(seed):
    torch.manual_seed(seed)
    low, largest = torch.rand(3) * 50, torch.randint(72, 150, (3,))
    plan = plan_tiles(torch.stack([low, low + torch.rand(3) * 200]), largest, 8, 24)
    region, counts, _, size = plan
    owners = torch.zeros((region[1] // 8).tolist())
    for index in torch.arange(counts.prod()):
        start, first, last = locate_tile(index, plan, 24)
        assert (start % 8 == 0).all() and (size <= largest).all()
        assert ((first - start >= 24) | (start == region[0])).all()
        assert ((start + size - last >= 24) | (start + size == region[1])).all()
        owners[tuple(map(slice, first // 8, last // 8))] += 1
    assert (owners[tuple(map(slice, *region // 8))] == 1).all()


def test_moving_tile_borders_changes_nothing(chest):
    detection, inputs = load_model().detection(), volume_tensors(chest.scan)
    expected = detection(*inputs)
    for screener in detection.screeners:
        screener.tile = [88, 400, 112]
    assert len(expected[0]) >= 2
    torch.testing.assert_close(detection(*inputs), expected, atol=1e-3, rtol=0)


def touches(finder, lungs, scan, points_mm):
    centres = torch.from_numpy(scan.grid.to_voxels(points_mm) * scan.grid.spacing).float()
    return finder.touches(finder.count_table(lungs), torch.cat([centres - 1.5, centres + 1.5], 1))


def test_a_phantoms_lungs_and_none_in_a_crop(chest, crop):
    finder = LungFinder()
    lungs = finder(*volume_tensors(chest.scan))
    ellipsoids = 2 * 4 / 3 * np.pi * (0.44 * 110) * (0.33 * 130) * (0.17 * 190)
    assert lungs.sum() * finder.cell_mm**3 == pytest.approx(ellipsoids, rel=0.1)
    corners = chest.scan.grid.to_world(list(product(*((0, side) for side in chest.scan.grid.shape))))
    assert touches(finder, lungs, chest.scan, chest.centers_mm).all()
    assert not touches(finder, lungs, chest.scan, corners).any()
    assert not finder(*volume_tensors(crop.scan)).any()


@pytest.mark.slow
def test_the_filter_keeps_every_mark_of_the_radiologists(shared):
    tables = [read_annotations(shared / f"lidc/annotations{part}.csv", excluded=True) for part in ("", "_excluded")]
    finder = LungFinder()
    for path in (shared / "lidc/images").glob("scan-*"):
        scan = read_scan(path).axial()
        lungs = finder(*volume_tensors(scan))
        assert 3 < lungs.sum() * finder.cell_mm**3 / 1e6 < 8
        assert touches(
            finder, lungs, scan, [mark.center_mm for table in tables for mark in table.get(scan.id, [])]
        ).all()
