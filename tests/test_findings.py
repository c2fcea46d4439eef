import json
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from support.dicom import ct_slices, save

from nodulenet import Findings, NoduleNetError, read_scan
from nodulenet.core.output_kinds import KINDS
from nodulenet.core.phantom import ellipsoid_share
from nodulenet.reporting.outputs import write_results


@pytest.fixture(scope="module")
def scan(chest, tmp_path_factory):
    grid = chest.scan.grid
    slices = ct_slices(
        chest.scan.hu[:, ::-1], grid.to_world((0.5, grid.shape[1] - 0.5, 0.5)), grid.steps * [[1], [-1], [1]]
    )
    return read_scan(save(slices, tmp_path_factory.mktemp("ct")))


@pytest.fixture(scope="module")
def findings(detector, scan):
    return detector(scan)[:2]


def test_what_is_saved_is_what_is_loaded(tmp_path, findings):
    twin = replace(findings[0], label=300)  # wholly hidden in an instance mask
    saved = findings.with_nodules([*findings, twin])
    saved.save(tmp_path)
    loaded = Findings.load(tmp_path)
    assert loaded == saved and loaded.grid.matches(saved.grid) and loaded.document() == saved.document()
    assert all(np.array_equal(ours.mask, theirs.mask) for ours, theirs in zip(loaded, saved))
    assert len({nodule.id for nodule in loaded}) == 3 and loaded[0].exact_volume_mm3 != loaded[0].volume_mm3


def test_a_batchs_result_loads_whatever_was_written(cli, tmp_path, scan, findings):
    cli("predict", scan.source, "-o", tmp_path, "--write", "csv", "--name", "{PatientID}")
    assert Findings.load(tmp_path / "P-4711")[:2].nodules == findings.nodules


def test_edited_findings_are_written_again_in_every_form(tmp_path, scan, findings):
    write_results(tmp_path / "first", scan, findings, KINDS)
    loaded, centre, mask = Findings.load(tmp_path / "first"), (-40, 30, -160), np.zeros(scan.grid.shape, bool)
    region, share = ellipsoid_share(scan.grid, np.array(centre), np.array([5.0, 4, 7]))
    mask[region] = share > 0.5
    edited = loaded[1:].with_changed(loaded[1].id, type="part-solid").with_added(scan, mask, type="solid")
    kept, added = write_results(tmp_path, scan, edited, KINDS)

    assert (kept.id, kept.label, kept.type, added.label) == (findings[1].id, 2, "part-solid", 3)
    assert added.center_mm == pytest.approx(centre, abs=0.5) and added.volume_mm3 == pytest.approx(586, rel=0.08)
    assert (added.short_axis_mm, added.long_axis_mm) == pytest.approx((8, 14), abs=1)
    labels = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "mask.nii.gz"))
    assert np.array_equal(labels == 3, mask) and not (labels == 1).any()
    segmentation = pydicom.dcmread(tmp_path / "seg.dcm")
    assert [(one.SegmentNumber, one.SegmentLabel) for one in segmentation.SegmentSequence] == [
        (1, "Nodule 2"),
        (2, "Nodule 3"),
    ]
    assert segmentation.pixel_array.sum() == (labels > 0).sum()
    assert all(
        (tmp_path / file).exists()
        for name, kind in KINDS.items()
        if name not in ("lobes", "embeddings")
        for file in kind.files
    )


def test_edits_that_would_make_a_wrong_result_are_refused(tmp_path, scan, findings, crop):
    for edit, message in [
        (lambda: findings.with_nodules([findings[0], findings[0]]), "label of its own"),
        (lambda: findings.with_changed("nope", type="solid"), "no nodule with the id"),
        (lambda: findings.with_changed(findings[0].id, type="GGO"), "not 'GGO'"),
        (lambda: findings.with_added(scan, np.zeros(scan.grid.shape)), "must hold a voxel"),
        (lambda: findings.with_added(scan, np.ones((2, 2, 2))), "has the shape"),
        (lambda: write_results(tmp_path, crop.scan, findings), "another grid"),
    ]:
        with pytest.raises(NoduleNetError, match=message):
            edit()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"bits": "', '"bits": "AAAA'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"schema_version": 9}), "newer format 9"),
        (None, "no finished result"),
    ],
)
def test_what_cannot_be_loaded_says_why(tmp_path, findings, change, message):
    if change:
        (tmp_path / "nodules.json").write_text(change(json.dumps(findings.document())))
    with pytest.raises(NoduleNetError, match=message):
        Findings.load(tmp_path)
