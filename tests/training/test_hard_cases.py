"""What training does about hard places, the scan's edge and a second scan of the same nodule."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from nodulenet.io.datasets import read_dataset
from nodulenet.model.boxes import centres_of
from nodulenet.training import sites
from nodulenet.training.data import TrainingData, prepare_data
from nodulenet.training.dataset import ScheduledPatches
from nodulenet.training.framing import cut_by_edge, shifted
from nodulenet.training.lesions import LesionRecipe, add_lesion
from nodulenet.training.patches import Patch, box_of


def ball_patch(centre, diameter):
    voxels = np.moveaxis(np.indices((24, 24, 24)), 0, -1) + 0.5
    mask = (0.5 + diameter / 2 - np.linalg.norm(voxels - centre, axis=-1)).clip(0, 1).astype(np.float32)
    return Patch(
        hu=torch.from_numpy(900 * mask - 870),
        boxes=box_of(mask),
        ignored_centres=torch.zeros(0, 3),
        ignored_radii=torch.zeros(0),
        reference="r0",
        unlabelled=torch.zeros(6**3, dtype=torch.bool),
        target=np.array(centre),
        zoom=1.0,
        slice_voxels=1.0,
        labels={},
        mask=torch.from_numpy(mask),
    )


def centroid(values):
    return np.add(ndimage.center_of_mass(values.numpy()), 0.5)


@pytest.fixture
def chests(smoke):
    config = smoke()
    return prepare_data(config, read_dataset(config.data)).train


def test_each_site_is_where_its_name_says(chests):
    chest, rng = chests[0], np.random.default_rng(0)
    drawn = {site: np.array([site(chest, rng) for _ in range(60)]) for site in sites.NODULE_SITES}
    usual = drawn[sites.anywhere]
    off_middle = {site: np.abs(places - np.divide(chest.grid.shape, 2)).mean(0) for site, places in drawn.items()}
    assert off_middle[sites.at_mediastinum][2] < 0.6 * off_middle[sites.anywhere][2]
    assert off_middle[sites.at_hilum][1:].sum() < 0.6 * off_middle[sites.anywhere][1:].sum()
    assert np.median(drawn[sites.on_diaphragm][:, 0]) < np.percentile(usual[:, 0], 25)
    assert np.median(chest.hu_at(drawn[sites.on_vessel])) > np.median(chest.hu_at(usual)) + 100


@pytest.mark.parametrize("seed", range(8))
def test_an_infiltrating_mass_takes_the_lining_fat_and_spares_the_organ_and_the_fat_beyond(seed):
    hu = np.full((30, 32, 40), -870, np.float32)
    hu[:, :, 22:] = -100
    hu[:, :, 24:28] = 150
    recipe = LesionRecipe(infiltrating_share=1, invasive_least_in_lung=2, mass_subsolid_share=0, ragged_share=0)
    lesion = add_lesion(hu, np.array([15.0, 16, 20]), 22, 2.0, np.random.default_rng(seed), recipe)
    assert lesion.mask[:, :, 22].max() > 0.9 and lesion.mask[:, :, 24:].max() < 0.01
    np.testing.assert_array_equal(lesion.hu[:, :, 24:], hu[:, :, 24:])


@pytest.mark.parametrize("seed", range(5))
def test_a_shift_moves_image_mask_and_box_alike(seed):
    patch = ball_patch((11, 12, 13), 8)
    twin = shifted(patch, np.random.default_rng(seed))
    offset = (centres_of(twin.boxes[0]) - centres_of(patch.boxes[0])).numpy()
    assert 0 < np.abs(offset).max() <= 0.5
    assert centroid(twin.mask) == pytest.approx(offset + patch.target, abs=1e-3)
    assert centroid(twin.hu + 870) == pytest.approx(offset + patch.target, abs=1e-3)
    assert twin.mask.sum() == pytest.approx(float(patch.mask.sum()), rel=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_past_the_edge_the_last_plane_repeats_and_nothing_is_labelled(seed):
    patch = ball_patch((11, 12, 13), 14)
    cut = cut_by_edge(patch, np.random.default_rng(seed))
    assert 0.2 < cut.mask.sum() / patch.mask.sum() < 0.85
    assert torch.equal(cut.boxes, box_of(cut.mask.numpy()))
    assert torch.equal(cut.hu[cut.mask > 0], patch.hu[cut.mask > 0])
    faces = [cut.hu.select(axis, end) for axis in range(3) for end in (0, -1)]
    assert sum(bool(face.max() > 0) for face in faces) == 1


def test_a_nodule_too_small_to_be_known_by_its_half_stays_whole():
    patch = ball_patch((11, 12, 13), 5)
    assert cut_by_edge(patch, np.random.default_rng(0)) is patch


def test_twins_show_the_same_nodule_and_change_no_other_patch(smoke, chests):
    data = TrainingData(chests, [], [], [], "")
    plain, batch = (
        ScheduledPatches(smoke(f"train.twins={twins}"), data, 32).__getitems__(range(24, 32)) for twins in (0, 2)
    )
    assert len(batch) == 10 and all(torch.equal(ours[0], theirs[0]) for ours, theirs in zip(plain, batch))
    for image, target in batch[8:]:
        first_image, first_target = batch[target["twin_of"]]
        assert not torch.equal(image, first_image)
        assert target["masks"].sum() == pytest.approx(float(first_target["masks"].sum()), rel=0.01)
