"""What the bundled weights must find in real scans."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from nodulenet import Detector, NoduleNetError, compare, read_scan
from nodulenet.core.phantom import make_phantom
from nodulenet.followup.alignment import REFUSED_BELOW

REAL_NODULE_MM = (56.2, 86.3, -115.9)
DATES = ["2024-01-01", "2024-07-19"]  # 200 days


@pytest.fixture(scope="module")
def real_findings(detector, real_scan):
    return detector(real_scan)


def test_the_real_nodule(real_findings, real_scan, shared):
    nodule = real_findings[0]
    assert nodule.center_mm == pytest.approx(REAL_NODULE_MM, abs=1.5) and nodule.diameter_mm == pytest.approx(
        23.4, abs=2
    )
    assert (nodule.lung, nodule.type, nodule.slice_number) == ("left", "solid", 43) and real_findings.warnings == ()
    truth = sitk.GetArrayFromImage(sitk.ReadImage(shared / "lidc/masks/scan-0001.nii.gz")) == 1
    ours = real_findings.instance_mask() == 1
    assert 2 * (ours & truth).sum() / (ours.sum() + truth.sum()) > 0.85


def test_a_crop_scores_as_its_whole_scan_does(detector, real_scan, real_findings):
    start = real_scan.grid.to_voxels(REAL_NODULE_MM).astype(int) - (11, 41, 37)
    hu = real_scan.hu[tuple(map(slice, start, np.add(start, (23, 80, 77))))]
    found = detector(replace(real_scan, hu=hu, grid=real_scan.grid.crop(start, hu.shape)))
    assert found[0].probability == pytest.approx(real_findings[0].probability, abs=0.05)
    assert found[0].center_mm == pytest.approx(real_findings[0].center_mm, abs=1) and "No lungs" in found.notes[0]


def test_real_scans(detector, shared):
    def scans(*names):
        return [read_scan(shared / f"clinic/images/{name}.nii.gz") for name in names]

    kernels = compare(scans("petctdx-a0001-lung", "petctdx-a0001-soft"), detector, DATES)
    assert {track.change for track in kernels.tracks} - {"doubtful"} == {"stable"}
    assert compare(scans("flt-breast-001-day0", "flt-breast-001-day64"), detector, DATES).agreements[0] > REFUSED_BELOW
    with pytest.raises(NoduleNetError, match="two patients"):
        compare(scans("qin-lsc-0049", "qin-lsc-0055"), detector, DATES)


def test_a_mass_is_measured_whole_from_a_point_in_it(detector):
    phantom = make_phantom(4, (50,), (160, 200, 280), (2.5, 1.2, 1.2))
    (mass,) = detector.measure(phantom.scan, phantom.centers_mm + 8)
    assert mass.diameter_mm == pytest.approx(50, rel=0.1) and len(detector.measure(phantom.scan, [])) == 0


def test_fast_precisions_give_the_scores_and_sizes_of_float32(shared):
    scan = read_scan(shared / "lidc/images/scan-0004.nii.gz")
    exact = Detector.load(device="cpu", precision="float32")(scan)
    for precision in ("auto", "bfloat16"):
        fast = Detector.load(device="cpu", precision=precision)(scan)
        assert [nodule.probability for nodule in fast] == pytest.approx([each.probability for each in exact], abs=0.002)
        assert [nodule.diameter_mm for nodule in fast] == pytest.approx([each.diameter_mm for each in exact], abs=0.02)


def test_a_granuloma_in_thick_slices_is_benign_and_a_tumour_is_not(detector, shared):
    scan = read_scan(shared / "clinic/images/4d-lung-113.nii.gz")
    granuloma, tumour = detector.measure(scan, [(107.4, 130.5, -954.4), (52.3, 154.9, -964.9)])
    assert granuloma.is_benignly_calcified and not tumour.is_benignly_calcified
