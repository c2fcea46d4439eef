import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from nodulenet.core.config import AugmentConfig
from nodulenet.core.nodule_outputs import TYPE
from nodulenet.io.datasets import Record, read_dataset
from nodulenet.model.boxes import centres_of
from nodulenet.model.targets import TargetBatch, cell_targets
from nodulenet.training.appearance import vary_appearance
from nodulenet.training.data import prepare_data
from nodulenet.training.dataset import PatchDataset, ScheduledPatches, collate
from nodulenet.training.lesions import add_lesion
from nodulenet.training.patches import cut_patch, place


def cases(config):
    return prepare_data(config, read_dataset(config.data)).train


@pytest.mark.parametrize("seed", range(12))
def test_labels_move_with_the_image(smoke, seed):
    case, rng = cases(smoke())[0], np.random.default_rng(seed)
    nodule, augment = case.nodules[1], AugmentConfig(thick_slices=0.5, noise_hu=20)
    placement = place(case, case.grid.to_voxels(nodule.center_mm), 1.0, 24, augment, rng)
    patch = cut_patch(case, placement, 1)
    offsets = np.moveaxis(np.indices((24,) * 3), 0, -1) + 0.5
    sources = placement.centre + (offsets - 12) @ placement.matrix.T - 0.5 - [part.start for part in placement.source]
    expected = map_coordinates(case.hu()[placement.source] * 1.0, np.moveaxis(sources, -1, 0), order=1, mode="nearest")
    np.testing.assert_allclose(patch.hu, expected, atol=0.1)

    vary_appearance(patch, augment, 1.0, rng)
    mask = patch.mask.numpy()
    assert np.average(offsets.reshape(-1, 3), 0, mask.ravel()) == pytest.approx(
        centres_of(patch.boxes[0]).numpy(), abs=0.7
    )
    assert mask.sum() * placement.zoom**3 == pytest.approx(np.pi / 6 * nodule.diameter_mm**3, rel=0.2)
    assert np.average(patch.hu, weights=mask) > -350


def test_a_sample_is_a_pure_function_of_seed_step_and_rank(smoke):
    data = prepare_data(smoke(), read_dataset(smoke().data))
    first, again = (ScheduledPatches(smoke(), data, 9) for _ in range(2))
    again[2]
    assert torch.equal(first[5][0], again[5][0])
    for other in (
        first[7],
        ScheduledPatches(smoke(), data, 9, rank=2)[5],
        ScheduledPatches(smoke("seed=1"), data, 9)[5],
    ):
        assert not torch.equal(first[5][0], other[0])


def test_positive_cells_are_at_the_nodule_and_never_negative(smoke):
    _, given = collate(list(PatchDataset(smoke("train.nodule_share=1"), 8)))
    targets = cell_targets(TargetBatch.of(given, [[24] * 3] * 8, [24] * 3, [TYPE], "cpu"), [24] * 3)
    patch, cell = targets.positive.nonzero(as_tuple=True)
    assert set(patch.tolist()) == set(range(8)) and not targets.negative[patch, cell].any()
    assert ((targets.cells[cell] + 0.5) * 4 - centres_of(targets.nearest[patch, cell])).norm(dim=1).max() <= 4
    assert targets.negative.float().mean() > 0.7


def test_the_cache_is_keyed_by_settings_and_survives_a_kill(smoke, tmp_path, monkeypatch):
    reads, read = [], Record.read_scan
    monkeypatch.setattr(Record, "read_scan", lambda record: reads.append(record.id) or read(record))
    config = smoke(f"data.cache={tmp_path}")
    (cases(config)[0].voxels / "summary.json").unlink()
    assert cases(config)[0].hu().max() > 0 and len(reads) == 4 + 1
    assert cases(smoke(f"data.cache={tmp_path}", "model.spacing_mm=2"))[0].grid.spacing == pytest.approx([2, 2, 2])


@pytest.mark.parametrize("seed", range(6))
def test_from_afar_labels_still_lie_on_the_image(smoke, seed):
    case, rng = cases(smoke())[0], np.random.default_rng(seed)
    index = int(np.argmax([nodule.diameter_mm for nodule in case.nodules]))
    target = case.grid.to_voxels(case.nodules[index].center_mm)
    patch = cut_patch(case, place(case, target, 3.5, 24, AugmentConfig(), rng), index)
    voxels = np.moveaxis(np.indices((24,) * 3), 0, -1).reshape(-1, 3) + 0.5
    assert np.average(voxels, 0, patch.mask.ravel()) == pytest.approx(patch.target, abs=0.4)
    assert np.average(patch.hu, weights=patch.mask) > -400


@pytest.mark.parametrize("seed", range(40))
def test_a_generated_lesion_is_where_its_mask_says_and_of_its_type(seed):
    rng, lung = np.random.default_rng(seed), np.full((28, 32, 36), -870, np.float32)
    lung[:, :, 24:] = 40
    hu, mask, labels = add_lesion(lung, np.array([13.0, 17, 19]), 13, 1.0, rng)
    assert not mask[:, :, 25:].any() and np.array_equal(hu[:, :, 26:], lung[:, :, 26:])
    assert 0.4 < mask.sum() / (np.pi / 6 * 13**3) < 2 and hu[mask > 0.9].min() > -870 - 150
    solid = np.mean(hu[(mask > 0.9) & (lung < 0)] > -200)
    assert {"solid": solid > 0.8, "part-solid": 0 < solid < 0.7, "non-solid": solid < 0.01}[labels["type"]]
