from itertools import product

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates
from support.paths import CONFIGS, RELEASE_1

from nodulenet import read_scan
from nodulenet.core.config import Calibration
from nodulenet.core.nodule_outputs import TYPE
from nodulenet.inference.measuring import volume_tensors
from nodulenet.io.config_file import load_config
from nodulenet.io.graph_file import with_graph_inlined
from nodulenet.io.marks import read_annotations
from nodulenet.model.boxes import box_around
from nodulenet.model.model_file import load_model
from nodulenet.model.network import DetectionNetwork
from nodulenet.model.pipeline.candidates import as_candidates
from nodulenet.model.pipeline.contact import LungContact
from nodulenet.model.pipeline.measures import ellipsoids
from nodulenet.model.pipeline.resample import Sampler, cut_windows, evenly_blurred, resample
from nodulenet.model.pipeline.stages import Pipeline
from nodulenet.model.pipeline.tiling import locate_tile, plan_tiles
from nodulenet.model.pipeline.windows import largest_unzoomed
from nodulenet.ops import use_fallback_ops


@pytest.fixture(params=[Sampler(), use_fallback_ops(Sampler())], ids=["compiled", "fallback"])
def sampler(request):
    return request.param


def test_resampling_matches_scipy(sampler):
    volume, start, step = (
        torch.randint(-1000, 1000, (5, 9, 7)).short(),
        torch.tensor([-2.0, 1, 0]),
        torch.tensor([0.4, 1.3, 1]),
    )
    positions = (np.moveaxis(np.indices((16, 7, 9)), 0, -1) + start.numpy() + 0.5) * step.numpy() - 0.5
    expected = map_coordinates(volume.double().numpy(), np.moveaxis(positions, -1, 0), order=1, mode="nearest")
    np.testing.assert_allclose(sampler(volume, start, step, [16, 7, 9], torch.float32), expected, atol=0.01)


def test_windows_cut_at_once_are_those_cut_one_by_one(sampler):
    volume, starts, steps = torch.randint(-1000, 1000, (5, 9, 7)).short(), torch.randn(6, 3) * 4, torch.rand(6, 3) * 2
    expected = torch.stack([resample(volume, start, step, [8, 8, 8]) for start, step in zip(starts, steps)])
    torch.testing.assert_close(sampler.windows(volume, starts, steps, 8), expected, atol=0.01, rtol=0)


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
    detection, inputs = load_model().pipeline(), volume_tensors(chest.scan)
    expected = detection(*inputs)
    detection.proposal_generator.tile = [88, 400, 112]
    assert len(expected[0]) >= 2
    torch.testing.assert_close(detection(*inputs), expected, atol=1e-3, rtol=0)


def touches(pipeline, lungs, scan, points_mm):
    centres, region = torch.from_numpy(scan.grid.to_voxels(points_mm) * scan.grid.spacing).float(), pipeline.region
    return region.touches(region.count_table(region(lungs)), torch.cat([centres - 1.5, centres + 1.5], 1))


@pytest.mark.parametrize("path", [None, RELEASE_1 / "model.safetensors"], ids=["learnt", "by their air"])
def test_a_phantoms_lungs_and_none_in_a_crop(chest, crop, path):
    pipeline = load_model(path).pipeline()
    lungs = pipeline.lungs(*volume_tensors(chest.scan))
    ellipsoids = 2 * 4 / 3 * np.pi * (0.44 * 110) * (0.33 * 130) * (0.17 * 190)
    assert lungs.sum() * pipeline.lungs.cell_mm**3 == pytest.approx(ellipsoids, rel=0.1)
    corners = chest.scan.grid.to_world(list(product(*((0, side) for side in chest.scan.grid.shape))))
    assert touches(pipeline, lungs, chest.scan, chest.centers_mm).all()
    assert not touches(pipeline, lungs, chest.scan, corners).any()
    assert not pipeline.lungs(*volume_tensors(crop.scan)).any()


@pytest.mark.slow
@pytest.mark.acceptance
def test_the_filter_keeps_every_mark_of_the_radiologists(shared):
    tables = [read_annotations(shared / f"lidc/annotations{part}.csv", excluded=True) for part in ("", "_excluded")]
    pipeline = load_model().pipeline()
    for path in (shared / "lidc/images").glob("scan-*"):
        scan = read_scan(path).axial()
        lungs = pipeline.lungs(*volume_tensors(scan))
        assert touches(
            pipeline, lungs, scan, [mark.center_mm for table in tables for mark in table.get(scan.id, [])]
        ).all()


@pytest.mark.parametrize("name", ["starter", "smoke", "graph", "luna16"])
def test_any_configs_window_equals_its_full_context_and_its_tiles_waste_little(name):
    config = with_graph_inlined(load_config(CONFIGS / f"{name}.yaml"))
    network, hu = DetectionNetwork(config.model), torch.randn(70, 76, 82) * 300 - 500
    boxes = box_around(torch.tensor([[35.4, 38.9, 41.0]]), torch.full([1, 3], largest_unzoomed(config.model)))

    def second_look(window):
        inference = config.inference.model_copy(update={"window": window, "views": 1, "recenter_steps": 0})
        pipeline = Pipeline(network, None, config.model, inference, [TYPE], Calibration())
        score_candidates = pipeline.scorer(hu, torch.ones(3), as_candidates(torch.zeros(1), boxes))
        return pipeline, [score_candidates, pipeline.mask_predictor(hu, torch.ones(3), boxes)]

    pipeline, seen = second_look(None)
    torch.testing.assert_close(seen, second_look(pipeline.scorer.windows.side + 16)[1], atol=1e-4, rtol=1e-4)
    proposal_generator = pipeline.proposal_generator
    plan = plan_tiles(
        torch.tensor([[0.0, 0, 0], [700, 250, 350]]),
        torch.tensor(proposal_generator.tile),
        proposal_generator.alignment,
        proposal_generator.halo,
    )
    assert plan.counts.prod() * plan.size.prod() < 2 * 700 * 250 * 350


def test_tiles_change_nothing_for_the_deepest_config():
    config = load_config(
        CONFIGS / "luna16.yaml",
        ["model.widths=[8,8,8,8]", "inference.proposal_threshold=0.000001", "inference.tile_margin=null"],
    )
    network, hu = DetectionNetwork(config.model), torch.randn(16, 16, 1500) * 300 - 500
    found = []
    for length in (384, 1600):
        inference = config.inference.model_copy(update={"tile": (384, 384, length), "mass_zoom": 0})
        pipeline = Pipeline(network, None, config.model, inference, [TYPE], Calibration())
        assert pipeline.proposal_generator.halo == network.backbone.halo == 272
        candidates = pipeline.propose(hu, torch.ones(3), torch.zeros(1, 4, 4, 300))
        found.append(candidates[candidates[:, 3].argsort()])
    assert len(found[0]) > 20
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("step", [1.0, 1.25])
def test_a_window_is_as_blurred_wherever_the_voxels_lie(step):
    spread = 2.5
    places = torch.arange(41.0)
    volume = (-((places - 20) / spread).square() / 2).exp()[None, None].expand(3, 5, -1).contiguous()
    steps = torch.full((5, 3), step)
    starts = 20 / step - 12 + torch.linspace(0, 1, 5)[:, None].expand(-1, 3)

    def variances(windows):
        profiles = windows[:, 12, 12] / windows[:, 12, 12].sum(1, keepdim=True)
        middles = (profiles * places[:24]).sum(1, keepdim=True)
        return (profiles * (places[:24] - middles).square()).sum(1)

    even = evenly_blurred(cut_windows(volume, starts, steps, 24), starts, steps)
    np.testing.assert_allclose(variances(even), (spread / step) ** 2 + 1 / 6, atol=0.02)


def test_contact_with_a_flat_lung_surface():
    lung = torch.zeros(9, 10, 12)
    lung[:, :, :6] = 1  # up to x = 24 mm
    centres = torch.tensor([[18, 20, x] for x in (10.0, 24, 34)])
    balls = ellipsoids(torch.full((3, 3), 0.5), 16)
    contacts = LungContact(16).of(lung, torch.full((3,), 4.0), box_around(centres, torch.tensor(16.0)), balls)
    assert contacts.gaps_mm[:2].tolist() == pytest.approx([10, 0], abs=1)
    assert contacts.most_lung.tolist() == pytest.approx([1, 1, 0], abs=0.01)
    assert contacts.mean_lung.tolist() == pytest.approx([1, 0.5, 0], abs=0.01)


def test_a_hole_in_the_lungs_outline_within_a_nodule_is_no_surface():
    lung = torch.zeros(12, 12, 12)
    lung[:, :, :9] = 1  # up to x = 36 mm
    lung[5, 5, 4] = 0
    box = box_around(torch.tensor([[22.0, 22, 18]]), torch.tensor(28.0))
    contacts = LungContact(16).of(lung, torch.full((3,), 4.0), box, ellipsoids(torch.full((1, 3), 0.5), 16))
    assert contacts.gaps_mm.item() == pytest.approx(11, abs=1)


@pytest.mark.parametrize(("gap_mm", "is_reported"), [(-3, True), (3, False)])
def test_what_lies_near_the_lung_and_wholly_outside_it_is_no_finding(monkeypatch, gap_mm, is_reported):
    """The ball stands for the bowel's contents: the lung is said to end `gap_mm` short of it."""
    pipeline = load_model().pipeline()
    voxels = torch.from_numpy(np.moveaxis(np.indices((48, 56, 64)), 0, -1) + 0.5)
    centre = torch.tensor([24, 28, 28 + gap_mm + 5])
    hu = (900 * (5.5 - (voxels - centre).norm(dim=3)).clamp(0, 1) - 870).float()
    lungs = torch.zeros(2, 12, 14, 16)
    lungs[0, :, :, :7] = 1  # up to x = 28 mm
    monkeypatch.setattr(pipeline.lungs, "forward", lambda hu, spacing: lungs)
    with torch.no_grad():
        assert len(pipeline.propose(hu, torch.ones(3), lungs)) > 0
        assert len(pipeline.detect(hu, torch.ones(3), 0.3)["scores"]) == is_reported
        assert len(pipeline.detect(hu, torch.ones(3), 0.3, whole=True)["scores"]) == 1
