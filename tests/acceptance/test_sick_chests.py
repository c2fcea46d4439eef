"""Lesions of known size and kind, in generated and in real chests that are hard to search."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from nodulenet import read_scan
from nodulenet.core.grading import is_gradable
from nodulenet.core.phantom import ellipsoid_share, make_phantom
from nodulenet.core.scan import Grid
from nodulenet.reporting.outputs import write_results

REAL_NODULE_MM = (56.2, 86.3, -115.9)


def with_ball(scan, centre, diameter, hu=30):
    values = scan.hu.astype(np.float32)
    region, share = ellipsoid_share(scan.grid, np.array(centre), np.full(3, diameter / 2))
    values[region] += share * (np.random.default_rng(0).normal(hu, 12, share.shape) - values[region])
    return replace(scan, hu=values)


def within(findings, centre, radius):
    return [nodule for nodule in findings if np.linalg.norm(np.subtract(nodule.center_mm, centre)) < radius]


def part(scan, *region):
    hu = scan.hu[region]
    return replace(scan, hu=hu, grid=scan.grid.crop([axis.start or 0 for axis in region], hu.shape))


@pytest.fixture(scope="module")
def clear():
    return make_phantom(4, (), (170, 190, 290), (2.0, 1.1, 1.3)).scan


@pytest.fixture(scope="module")
def true_lungs(shared):
    return sitk.GetArrayFromImage(sitk.ReadImage(shared / "lidc/lungs/scan-0001.nii.gz"))


@pytest.mark.parametrize("diameter", [4.5, 24, 33, 48, 70, 95])
def test_every_size_is_one_finding_of_that_size(detector, clear, diameter):
    centre = (66, 30, -130) if diameter < 10 else (64, 10, -150)
    (found,) = within(detector(with_ball(clear, centre, diameter)), centre, diameter / 2)
    assert found.diameter_mm == pytest.approx(diameter, rel=0.1) and found.lung == "left" and found.probability > 0.5


@pytest.mark.parametrize("keeps_the_top", [False, True])
def test_a_nodule_that_the_edge_halves_is_found_and_flagged(detector, clear, keeps_the_top):
    middle = 44
    centre = (64, 10, clear.grid.to_world((middle, 0, 0))[2])
    whole = with_ball(clear, centre, 23)
    findings = detector(part(whole, np.s_[middle:] if keeps_the_top else np.s_[:middle], np.s_[:], np.s_[:]))
    (found,) = within(findings, centre, 10)
    assert found.exact_volume_mm3 == pytest.approx(np.pi / 12 * 23**3, rel=0.15) and found.probability > 0.2
    assert any(f"Nodule {found.label} reaches the edge" in warning for warning in findings.warnings)


def test_a_size_does_not_depend_on_where_the_array_starts(detector, shared):
    scan = read_scan(shared / "lidc/images/cube-0481-0.nii.gz")
    centre = scan.grid.to_world(np.divide(scan.grid.shape, 2))
    starts = [np.s_[z:, y:, x:] for z, y, x in ((0, 0, 0), (1, 0, 0), (0, 1, 1), (3, 2, 1), (2, 3, 3))]
    volumes = [within(detector(part(scan, *start), 0.01), centre, 5)[0].exact_volume_mm3 for start in starts]
    assert np.std(volumes) / np.mean(volumes) < 0.03


def test_an_irregular_cancer_has_one_size_whichever_of_its_outlines_scores_best(detector, shared):
    scan = read_scan(shared / "lidc/images/cube-0265-0.nii.gz")
    centre = scan.grid.to_world(np.divide(scan.grid.shape, 2))
    volumes = []
    for shift in np.random.default_rng(0).uniform(-0.5, 0.5, (10, 3)):
        hu = ndimage.shift(scan.hu.astype(np.float32), shift, mode="nearest")
        (found,) = within(detector(replace(scan, hu=hu), detector.grading_threshold), centre, 10)
        volumes.append(found.exact_volume_mm3)
    assert max(volumes) / min(volumes) < 1.07


@pytest.mark.parametrize(
    ("rim_hu", "core_hu", "kind", "solid_mm"),
    [(30, 30, "solid", 16), (-580, 30, "part-solid", 7), (-630, -630, "non-solid", 0), (30, 800, "solid", 16)],
)
def test_what_guidelines_ask(detector, clear, rim_hu, core_hu, kind, solid_mm):
    centre = np.array([63.8 + 49.3 - 8 - 12, 10, -150])  # 12 mm from the left lung's outer surface
    scan = with_ball(with_ball(clear, centre, 16, rim_hu), centre, 7 if core_hu < 100 else 11, core_hu)
    (found,) = within(detector(scan), centre, 8)
    assert found.type == kind and found.solid_diameter_mm == pytest.approx(solid_mm, abs=1)
    assert (found.calcified > 0.5) == (core_hu > 100) and found.spiculated < 0.5
    assert found.pleura_mm == pytest.approx(12, abs=2.5)


def test_a_nodule_on_the_wall_touches_the_pleura(detector, clear):
    centre = (63.8 + 49.3 - 5, 10, -150)
    assert within(detector(with_ball(clear, centre, 12)), centre, 6)[0].pleura_mm < 1


def test_each_real_lung_is_outlined_and_its_volume_given(detector, real_scan, true_lungs, tmp_path):
    findings = write_results(tmp_path, real_scan, detector(real_scan), ["lungs"])
    ours = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "lungs.nii.gz"))
    for side, own, published in (("left", 1, 3), ("right", 2, 4)):
        truth = true_lungs == published
        assert 2 * (truth & (ours == own)).sum() / (truth.sum() + (ours == own).sum()) > 0.95
        assert findings.searched_ml[side] == pytest.approx(truth.sum() * real_scan.grid.voxel_volume / 1000, rel=0.07)


def test_emphysema_and_narrow_fields_hide_no_nodule(detector, real_scan):
    emphysema = np.where(real_scan.hu < -500, np.maximum(-990 + (real_scan.hu + 850) * 0.3, -1024), real_scan.hu)
    for scan in (replace(real_scan, hu=emphysema), part(real_scan, *np.s_[50:104, 150:420, 130:400])):
        assert within(detector(scan), REAL_NODULE_MM, 3)[0].diameter_mm == pytest.approx(23.4, abs=2)


def test_a_filled_lung_is_never_passed_over_in_silence(detector, real_scan, true_lungs):
    warnings = detector(replace(real_scan, hu=np.where(true_lungs == 4, 30, real_scan.hu))).warnings
    assert len(warnings) == 1 and "right lung" in warnings[0]


def test_nothing_is_reported_in_the_bowel(detector, shared):
    assert not within(detector(shared / "clinic/images/qin-lsc-0009.nii.gz", 0), (90, -190, 176), 20)


@pytest.mark.parametrize("start", [(0, 0, 0), (5, 15, 12), (4, 16, 22)])
def test_neither_the_liver_nor_the_spleen_is_a_mass(detector, real_scan, start):
    findings = detector(part(real_scan, *(np.s_[first:] for first in start)))
    assert max(nodule.diameter_mm for nodule in findings) == pytest.approx(23.4, abs=2)


def test_a_missing_lung_warns(detector, clear):
    warnings = detector(part(clear, *np.s_[0:, 0:, :105])).warnings
    assert any("the left lung was found and searched" in warning for warning in warnings)


@pytest.mark.parametrize("factors", [(0.4, 1, 1), (2, 1, 1)])
def test_lungs_of_an_impossible_size_warn(detector, real_scan, factors):
    grid = Grid(real_scan.grid.shape, real_scan.grid.origin, real_scan.grid.steps * np.reshape(factors, (3, 1)))
    assert any("impossible size" in warning for warning in detector(replace(real_scan, grid=grid)).warnings)


def test_a_high_liver_is_no_opacity(detector, shared):
    assert not any("large opacity" in warning for warning in detector(shared / "lidc/images/scan-0004.nii.gz").warnings)


def test_a_central_tumour_is_graded_or_else_warned_of(detector, shared):
    findings = detector(shared / "clinic/images/4d-lung-113.nii.gz")
    is_graded = any(is_gradable(nodule, findings) for nodule in within(findings, (58.9, 142.1, -944.1), 30))
    assert is_graded != any("large opacity" in warning for warning in findings.warnings)
