"""A scan in memory gives what its file gives, in any thread or process."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import torch
from support.paths import RELEASE_1
from support.scans import write_scan

from nodulenet import Detector, Findings, NoduleNetError, Scan, read_scan
from nodulenet.inference.ensemble import Ensemble


@pytest.fixture(scope="module")
def path(tmp_path_factory, crop):
    """Stored in another order than the detector's, as nibabel alone has written it."""
    plain = nibabel.load(write_scan(tmp_path_factory.mktemp("memory") / "plain.nii.gz", crop.scan))
    turned = plain.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    turned.to_filename(plain.get_filename().replace("plain", "turned"))
    return turned.get_filename()


def assert_same(scan, expected):
    assert scan.grid.matches(expected.grid) and scan.warnings == () and np.array_equal(scan.hu, expected.hu)


def test_nibabel_images_arrays_and_tensors(path):
    image, expected = nibabel.load(path), read_scan(path)
    voxels = image.get_fdata()
    for given in (image, nibabel.Nifti1Image(voxels[..., None], image.affine), nibabel.MGHImage.from_image(image)):
        assert_same(read_scan(given), expected)
    tensors = [torch.tensor(voxels, dtype=dtype, requires_grad=True) for dtype in (torch.float64, torch.float16)]
    for given in (voxels, voxels.astype(np.float16), *tensors):
        assert_same(read_scan(given, affine=torch.tensor(image.affine, requires_grad=True)), expected)
        assert_same(read_scan(Scan.from_array(given, affine=image.affine)), expected)
    coarse = read_scan(torch.tensor(voxels).bfloat16(), affine=image.affine)
    assert np.abs(coarse.hu - expected.hu).max() <= 4


def test_a_nifti_images_units_count(path):
    image = nibabel.load(path)
    in_metres = nibabel.Nifti1Image(image.dataobj, np.diag([1e-3, 1e-3, 1e-3, 1]) @ image.affine)
    in_metres.header.set_xyzt_units("meter")
    assert_same(read_scan(in_metres), read_scan(path))


def test_meta_tensors_after_monais_transforms(path, detector, crop):
    monai = pytest.importorskip("monai")
    loaded = monai.transforms.LoadImage(ensure_channel_first=True)(path)
    in_lps = monai.data.MetaTensor(
        loaded.as_tensor(), np.diag([-1, -1, 1, 1]) @ loaded.affine.numpy(), {"space": "LPS"}
    )
    for given in (loaded, loaded[0], in_lps, monai.data.list_data_collate([loaded])):
        assert_same(read_scan(given), read_scan(path))
    changed = monai.transforms.Flip(0)(monai.transforms.Spacing(1.0)(loaded))
    assert detector(changed)[0].center_mm == pytest.approx(crop.centers_mm[0], abs=0.5)


def test_missing_or_ambiguous_geometry(path):
    image = nibabel.load(path)
    voxels = image.get_fdata()
    assert "placeholder" in read_scan(voxels, affine=np.eye(4)).warnings[0]
    with pytest.raises(TypeError, match="affine"):
        read_scan(voxels)
    for call, message in (
        (lambda: read_scan(voxels, affine=image.affine.T), "last row"),
        (lambda: read_scan(path, affine=image.affine), "its own geometry"),
        (lambda: Scan.from_array(voxels, affine=image.affine, spacing_zyx=(1, 1, 1)), "either"),
        (lambda: read_scan(nibabel.Nifti1Image(voxels, None)), "no affine"),
    ):
        with pytest.raises(NoduleNetError, match=message):
            call()


def test_threads_share_a_detector_and_a_pickled_one_is_the_same(detector, crop):
    scans = [Scan.from_array(crop.scan.hu + 10 * number, spacing_zyx=crop.scan.grid.spacing) for number in range(4)]
    expected = [detector(scan) for scan in scans]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detector, scans * 2)) == expected * 2
    assert len({findings[0].mean_hu for findings in expected}) == 4
    assert pickle.loads(pickle.dumps(detector))(scans[0]) == pickle.loads(pickle.dumps(expected[0]))


@pytest.mark.slow
def test_an_ensemble_goes_to_a_spawned_worker(detector, path):
    ensemble = Ensemble([detector, Detector.load(RELEASE_1 / "model.safetensors", "cpu", views=1)])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(ensemble, path).result()
    assert found.model_sha256 == ensemble.model.sha256 and found == ensemble(path) and len(found) > 0
    assert ensemble.embed(path, found).shape == (len(found), 128 + 32)


def test_embeddings_belong_to_the_nodule_and_not_to_its_storage(detector, chest, crop, path, cli, tmp_path):
    findings = detector(path)
    vectors = detector.embed(path, findings)
    assert vectors.shape == (len(findings), 128) and detector.embed(path, findings[:0]).shape == (0, 128)
    np.testing.assert_allclose(detector.embed(crop.scan, detector(crop.scan)), vectors, atol=1e-3)
    elsewhere = np.zeros(findings.grid.shape, bool)
    elsewhere[:6, :6, :6] = True
    both = detector.embed(path, findings[:1].with_added(read_scan(path), elsewhere))
    assert np.abs(both[0] - vectors[0]).max() < 1e-4 < 0.01 < np.abs(both[1] - vectors[0]).max()
    with pytest.raises(NoduleNetError, match="another grid"):
        detector.embed(chest.scan, findings)

    assert cli("predict", path, "-o", tmp_path, "--write", "embeddings")[0] == 0
    with np.load(tmp_path / "turned/embeddings.npz") as stored:
        assert stored["id"].tolist() == [nodule.id for nodule in Findings.load(tmp_path / "turned")]
        np.testing.assert_allclose(stored["embeddings"], vectors, atol=1e-3)
