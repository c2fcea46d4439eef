"""What training does about hard places, the scan's edge and a second scan of the same nodule."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from nodulenet.datasets import read_dataset
from nodulenet.model.boxes import centres_of
from nodulenet.training import sites
from nodulenet.training.data import prepare_data
from nodulenet.training.framing import cut_by_edge, shifted
from nodulenet.training.lesions import LesionRecipe, add_lesion
from nodulenet.training.objective import agreement_loss
from nodulenet.training.patches import Patch, box_of
from nodulenet.training.sampling import PatchSampler


def ball_patch(centre, diameter):
    voxels = np.moveaxis(np.indices((24, 24, 24)), 0, -1) + 0.5
    mask = (0.5 + diameter / 2 - np.linalg.norm(voxels - centre, axis=-1)).clip(0, 1).astype(np.float32)
    return Patch(
        hu=torch.from_numpy(900 * mask - 870),
        boxes=box_of(mask),
        ignored_centres=torch.zeros(0, 3),
        ignored_radii=torch.zeros(0),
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
    plain = PatchSampler(chests, smoke())[3]
    batch = PatchSampler(chests, smoke("train.twins=2"))[3]
    assert torch.equal(batch.hu[:8], plain.hu) and batch.twins[:, 1].tolist() == [8, 9]
    masks = dict(zip(batch.centred.tolist(), batch.masks))
    for first, second in batch.twins.tolist():
        assert not torch.equal(batch.hu[first], batch.hu[second])
        assert masks[second].sum() == pytest.approx(float(masks[first].sum()), rel=0.01)


def test_agreement_is_of_volumes_and_not_of_the_share_of_a_box():
    half_full = torch.zeros(3, 4, 4, 4)
    half_full[1] = 30
    boxes = torch.tensor([[0, 0, 0, 20, 10, 40], [1, 1, 1, 11, 11, 41], [0, 0, 0, 40, 10, 40]]).float()
    assert agreement_loss(half_full, boxes, torch.ones(3), torch.tensor([[0, 1]])) == pytest.approx(0, abs=1e-6)
    apart = agreement_loss(half_full, boxes, torch.ones(3), torch.tensor([[0, 2]]))
    assert apart == pytest.approx(math.log(2), abs=0.02)


@pytest.mark.parametrize(
    ("slices", "moved"), [([1, 1], [True, True]), ([1, 4], [False, True]), ([4, 2], [True, False])]
)
def test_of_two_twins_the_one_in_thinner_slices_is_not_moved(slices, moved):
    logits = torch.zeros(2, 4, 4, 4, requires_grad=True)
    boxes = torch.tensor([[0.0, 0, 0, 20, 10, 40], [0, 0, 0, 40, 10, 40]])
    agreement_loss(logits, boxes, torch.tensor(slices), torch.tensor([[0, 1]])).backward()
    assert logits.grad.flatten(1).any(1).tolist() == moved
