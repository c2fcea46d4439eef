from dataclasses import replace

import numpy as np
import pytest
from support.dicom import save, slices_of
from support.paths import RELEASE_1

from nodulenet import Findings, Scan, read_scan
from nodulenet.core.anatomy import Anatomy
from nodulenet.core.brock import brock_risk, with_risks
from nodulenet.core.risk_factors import RiskFactors
from nodulenet.inference.emphysema import measure_emphysema

FINDINGS = Findings.load(RELEASE_1 / "results/chest")


@pytest.mark.parametrize(
    ("patient", "nodule", "count", "logit"),
    [
        # Every term is zero at 62 years, 4 mm and four nodules.
        (RiskFactors(62, "male"), {"long_axis_mm": 4, "lobe": "RML"}, 4, -6.7892),
        (
            RiskFactors(72, "female"),
            {"long_axis_mm": 10, "lobe": "LUL"},
            1,
            -6.7892 + 0.287 + 0.6011 + 3.1297 + 0.6581 + 0.2472,
        ),
        (
            RiskFactors(62, "male", True, True),
            {"long_axis_mm": 40, "type": "part-solid", "spiculated": 0.9},
            4,
            -6.7892 + 0.2961 + 0.2953 + 5.8224 + 0.377 + 0.7729,
        ),
        (RiskFactors(62, "male"), {"long_axis_mm": 4, "type": "non-solid"}, 4, -6.7892 - 0.1276),
    ],
)
def test_brock_by_the_papers_coefficients(patient, nodule, count, logit):
    assert brock_risk(replace(FINDINGS[0], **nodule), patient, count) == pytest.approx(
        1 / (1 + np.exp(-logit)), rel=1e-3
    )


def test_only_graded_nodules_have_a_risk_and_count():
    doubtful = FINDINGS.with_changed(FINDINGS[1].id, probability=0.1)
    sure, faint = with_risks(replace(doubtful, risk_factors=RiskFactors(80, "male")))
    assert "1 nodule" in sure.brock_inputs and "ages of 50 to 75" in sure.brock_inputs and faint.brock_risk is None
    assert "sex is missing" in with_risks(replace(FINDINGS, risk_factors=RiskFactors(age=60)))[0].brock_inputs


@pytest.mark.parametrize(
    ("tags", "age"),
    [
        ({"PatientAge": "061Y"}, 61),
        ({"PatientBirthDate": "19600302", "StudyDate": "20240301"}, 63),
        ({"PatientAge": "000Y", "PatientBirthDate": "19000101", "StudyDate": "20240301"}, None),
    ],
)
def test_age_from_dicom(tmp_path, crop, tags, age):
    scan = read_scan(save(slices_of(crop.scan, PatientSex="F", **tags), tmp_path))
    assert RiskFactors.of(scan.dicom) == RiskFactors(age, "female")


def test_emphysema_against_counting_every_voxel():
    rng = np.random.default_rng(0)
    hu = rng.normal(-860, 25, (60, 120, 200))
    hu[30:, :, 100:][rng.random((30, 120, 100)) < 0.4] = -985  # in the left upper lobe
    scan = Scan.from_array(hu.round(), spacing_zyx=(2, 0.8, 1))
    z, _, x = np.indices(scan.grid.isotropic(4).shape)
    lungs, heights = np.stack([x >= 25, x < 25]), np.stack([z >= 15, z < 0, z < 15])
    measured = measure_emphysema(scan, Anatomy(scan.grid, 4, lungs.astype(float), heights.astype(float)))
    parts = [(measured, hu), (measured["lungs"]["left"], hu[..., 100:]), (measured["lungs"]["right"], hu[..., :100])]
    for figures, voxels in [
        *parts,
        (measured["lobes"]["LUL"], hu[30:, :, 100:]),
        (measured["lobes"]["LLL"], hu[:30, :, 100:]),
    ]:
        assert figures["percent"] == pytest.approx(100 * (voxels < -950).mean(), abs=0.4)
        assert figures["percentile_15_hu"] == pytest.approx(np.percentile(voxels, 15), abs=1.5)
    assert measured["lobes"]["RML"]["percent"] is None and measured["notes"] == []


@pytest.mark.parametrize(("tags", "every", "note"), [({"ConvolutionKernel": "B70f"}, 1, "sharp"), ({}, 3, "thick")])
def test_emphysema_says_when_it_is_unreliable(tmp_path, chest, detector, tags, every, note):
    findings = detector(read_scan(save(slices_of(chest.scan, **tags)[::every], tmp_path)))
    assert any(note in text for text in findings.document()["emphysema"]["notes"])
