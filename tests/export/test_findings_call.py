"""`findings(voxels, affine)`, against generated truth and against the detector."""

import json
import subprocess
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from support.scans import write_scan

from nodulenet import Detector, Nodule, NoduleNetError, Scan, read_scan
from nodulenet.core.scan import Grid
from nodulenet.export import export_model
from nodulenet.export.agreement import as_nibabel, finding_deviations
from nodulenet.export.portable import WindowPool
from nodulenet.export.whole_scan import MAIN_NAMES, WARNINGS, NamedFindings
from nodulenet.model.model_file import load_model
from nodulenet.model.pipeline.geometry import Reorient
from nodulenet.ops import ROIAlign3D


@pytest.fixture(scope="module")
def module():
    return NamedFindings(load_model())


def flags(module, scan, **changes):
    inputs = {name: torch.as_tensor(values) for name, values in (as_nibabel(scan) | changes).items()}
    return {name for name, is_set in zip(WARNINGS, module.findings(**inputs)["warnings"]) if is_set}


@pytest.mark.parametrize("codes", ["RAS", "SLA", "PIR"])
def test_any_orientation_gives_the_true_places(module, chest, tmp_path, codes):
    turn = Rotation.from_euler("zx", (12, -7), degrees=True).as_matrix()
    grid = Grid(chest.scan.grid.shape, turn @ chest.scan.grid.origin, chest.scan.grid.steps @ turn.T)
    image = nibabel.load(write_scan(tmp_path / "a.nii", replace(chest.scan, grid=grid)))
    axes = nibabel.orientations
    image = image.as_reoriented(axes.ornt_transform(nibabel.io_orientation(image.affine), axes.axcodes2ornt(codes)))
    image.to_filename(tmp_path / "b.nii")
    found = module.findings(torch.from_numpy(image.get_fdata().copy()), torch.from_numpy(image.affine))
    by_size = found["diameter_mm"].argsort(descending=True)
    np.testing.assert_allclose(found["center_mm"][by_size], chest.centers_mm @ turn.T, atol=0.7)
    np.testing.assert_allclose(found["diameter_mm"][by_size], chest.diameters_mm, rtol=0.08)
    expected = Detector.load(device="cpu", precision="float32")(tmp_path / "b.nii")
    rows = finding_deviations(expected, {name: values.numpy() for name, values in found.items()})
    assert [row for row in rows if not row.ok] == []
    assert not found["warnings"].any() and not expected.warnings


@pytest.mark.parametrize(
    "change",
    [
        lambda hu: hu + 1024,
        lambda hu: hu - 1024,
        lambda hu: hu / 1000,
        lambda hu: hu.clip(-160, 240),
        lambda hu: hu * np.nan,
    ],
    ids=["raised", "lowered", "normalised", "windowed", "nan"],
)
def test_values_that_the_reader_refuses_set_a_flag(module, chest, change):
    hu = change(chest.scan.hu[::2].astype(np.float32))
    with pytest.raises(NoduleNetError):
        read_scan(Scan.from_array(hu, spacing_zyx=chest.scan.grid.spacing))
    assert "not_hounsfield" in flags(module, chest.scan, voxels=hu.T)


def test_what_was_not_searched_sets_a_flag(module, chest, crop):
    assert flags(module, crop.scan) == {"no_lungs"}
    end = int(chest.scan.grid.to_voxels(chest.centers_mm[0])[0]) + 2
    assert {"lungs_cut_off", "nodule_at_edge"} <= flags(module, chest.scan, voxels=chest.scan.hu[:end].T)
    assert "thick_slices" in flags(module, crop.scan, affine=np.diag([1.0, 1, 5, 1]))
    for affine in (np.diag([0.001, 0.001, 0.002, 1]), np.diag([900.0, 900, 900, 1]), np.full((4, 4), np.nan)):
        assert "implausible_affine" in flags(module, crop.scan, affine=affine)


def test_a_callers_slips_do_not_pass_silently(module, crop):
    given = as_nibabel(crop.scan)
    for affine in (np.eye(4), given["affine"].T):
        assert "implausible_affine" in flags(module, crop.scan, affine=affine)
    assert "impossible_size" in flags(module, crop.scan, affine=np.diag([0.12, 0.08, 0.2, 1]))  # in centimetres
    voxels, affine = map(torch.from_numpy, given.values())
    with pytest.raises(ValueError, match="from 0 to 1"):
        module.findings(voxels, affine, 50.0)
    assert module.findings(voxels[..., None], affine)["mask"].shape == (*voxels.shape, 1)


def test_a_gantrys_tilt_changes_no_volume(module, detector):
    steps = np.array([[0, 1.25 * np.tan(np.radians(25)), 1.25], [0, 0.8, 0], [0.7, 0, 0]])
    grid = Grid((40, 64, 70), np.array([5.0, -20, 30]), steps)
    centre, diameter_mm = grid.to_world(np.divide(grid.shape, 2)), 14
    distances = np.linalg.norm(grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1) + 0.5) - centre, axis=-1)
    scan = Scan(-850 + 880 * (diameter_mm / 2 - distances + 0.5).clip(0, 1), grid, "a")
    (nodule,) = detector(scan, 0.2)
    found = module.findings(*map(torch.from_numpy, as_nibabel(scan).values()))
    assert nodule.exact_volume_mm3 == pytest.approx(np.pi / 6 * diameter_mm**3, rel=0.06)
    assert float(found["volume_mm3"][0]) == pytest.approx(nodule.exact_volume_mm3, rel=0.005)
    assert Nodule.from_mask(scan, distances < 7, label=1).volume_mm3 == pytest.approx(np.pi / 6 * 14**3, rel=0.02)


@pytest.mark.slow
def test_mirrored_voxels_of_a_real_scan_set_a_flag(module, detector, real_scan):
    coarse = Grid(real_scan.hu[:, ::3, ::3].shape, real_scan.grid.origin, real_scan.grid.steps * [[1], [3], [3]])
    for flips in ((), (0,), (1, 2)):
        scan = Scan(np.flip(real_scan.hu[:, ::3, ::3], flips), coarse, "a")
        assert any("stated orientation" in warning for warning in detector(scan, 0.9).warnings) == bool(flips)
    assert "orientation_disagrees" in flags(module, scan)


@pytest.mark.parametrize("channels", [1, 5])
def test_the_portable_pool_is_roi_align(channels):
    pool, cubes = ROIAlign3D(6, 0.5, 1), torch.randn(7, channels, 9, 9, 9)
    low = 20 * torch.rand(7, 3) - 6
    rois = torch.cat([torch.arange(7.0)[:, None], low, low + 14 * torch.rand(7, 3)], 1)
    torch.testing.assert_close(WindowPool(pool)(cubes, rois), pool(cubes, rois), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_verify_checks_the_whole_call(cli, monkeypatch):
    status, said, _ = cli("verify", "--backends", "findings")
    assert status == 0 and "center_mm" in said
    monkeypatch.setattr(
        "nodulenet.model.pipeline.geometry.Reorient.__init__", without_the_turn_to_lps(Reorient.__init__)
    )
    assert cli("verify", "--backends", "findings")[0] == 1


def without_the_turn_to_lps(init):
    def faulty(self):
        init(self)
        self.to_lps.fill_(1)

    return faulty


@pytest.mark.slow
def test_monai_runs_the_bundle(cli, chest, tmp_path):
    pytest.importorskip("monai")
    assert cli("export", "-o", tmp_path / "bundle", "--format", "monai")[0] == 0
    scan = nibabel.load(write_scan(tmp_path / "scans/a.nii.gz", chest.scan))
    (tmp_path / "bundle/sitecustomize.py").write_text("import sys; sys.modules['nodulenet'] = None")
    command = f"-m monai.bundle run --config_file configs/inference.json --dataset_dir {tmp_path}/scans"
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path / "bundle", env={"PYTHONPATH": "."}, check=True)
    torch.jit.load(tmp_path / "bundle/models/model.ts").load_state_dict(torch.load(tmp_path / "bundle/models/model.pt"))
    said = json.loads((tmp_path / "bundle/eval/a/findings.json").read_text())
    largest = max(said["nodules"], key=lambda nodule: nodule["diameter_mm"])
    assert largest["center_mm"] == pytest.approx(chest.centers_mm[0], abs=0.7)
    assert (largest["type"], said["warnings"]) == ("solid", [])
    mask = nibabel.load(tmp_path / "bundle/eval/a/a_nodules.nii.gz")
    np.testing.assert_allclose(mask.affine, scan.affine, atol=1e-4)
    assert np.mean(mask.get_fdata().T[chest.labels == 1] == largest["label"]) > 0.85


@pytest.mark.slow
def test_a_triton_repository_describes_its_model(crop, tmp_path):
    export_model(tmp_path, format="triton")
    model = torch.jit.load(tmp_path / "nodulenet/1/model.pt")
    outputs = model(**{name: torch.from_numpy(values) for name, values in as_nibabel(crop.scan).items()})
    lines = [line for line in (tmp_path / "nodulenet/config.pbtxt").read_text().splitlines() if line[:6] == "output"]
    assert all(word in (tmp_path / "nodulenet/config.pbtxt").read_text() for word in ("instance_group", "DISABLE_OPT"))
    kinds = {torch.float32: "FP32", torch.int64: "INT64", torch.int16: "INT16", torch.bool: "BOOL"}
    for index, (name, output, line) in enumerate(zip(MAIN_NAMES, outputs, lines, strict=True)):
        assert f'"{name}__{index}" data_type: TYPE_{kinds[output.dtype]} ' in line
        dims = json.loads(line.split("dims: ")[1].rstrip("}"))
        assert all(stated in (-1, side) for stated, side in zip(dims, output.shape, strict=True))
