"""Growth compares like with like. The two scans here have the same voxels, so the truth is always "stable"."""

import shutil

import pytest
from support.dicom import save, slices_of
from support.results import decided, items, table

from nodulenet import Detector, Findings, NoduleNetError
from nodulenet.inference.ensemble import Ensemble
from nodulenet.model.model_file import load_model, save_model
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.review.decisions import Review

GRADED = ("--guideline", "lung-rads", "--write", "csv,json")


@pytest.fixture(scope="module")
def generous_model(tmp_path_factory):
    """It outlines every nodule far larger than the bundled model does."""
    model, path = load_model(), tmp_path_factory.mktemp("model") / "generous.safetensors"
    model.network.mask_head.output.bias.data += 2
    save_model(path, model.network, model.lungs, model.card, model.lobes)
    return path


@pytest.fixture
def home(tmp_path, monkeypatch, chest):
    for name, day in (("a", "20230101"), ("b", "20240101"), ("c", "20250101")):
        save(slices_of(chest.scan, StudyDate=day, StudyInstanceUID=f"2.25.{day}"), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def changes(out, name):
    return [row["change"] for row in table(out / "followup.csv") if row["seriesuid"] == name]


def volumes(out, name):
    return [nodule.volume_mm3 for nodule in Findings.load(out / name)]


def test_earlier_scans_are_measured_again_with_the_current_model(home, cli, generous_model):
    out = home / "out"
    assert cli("predict", "a", "-o", "out", *GRADED)[0] == 0
    before = volumes(out, "a")
    status, _, errors = cli("compare", "b", "-o", "out", "--model", generous_model, *GRADED)
    assert status == 0 and "a was measured by another model" in errors
    assert changes(out, "b") == ["stable"] * 2 and volumes(out, "a") == volumes(out, "b")
    assert min(new / old for old, new in zip(sorted(before), sorted(volumes(out, "a")))) > 1.25
    assert cli("predict", "a", "-o", "out", *GRADED)[0] == 0
    assert changes(out, "b") == ["stable"] * 2 and volumes(out, "b") == before


def test_scans_that_are_gone_are_not_compared_across_models(home, cli, generous_model):
    out = home / "out"
    assert cli("compare", "a", "b", "-o", "out", *GRADED)[0] == 0
    for name in "ab":
        shutil.rmtree(name)
    status, _, errors = cli("compare", "c", "-o", "out", "--model", generous_model, *GRADED)
    assert status == 1 and "cannot be compared" in errors
    assert changes(out, "b") == ["stable"] * 2 and changes(out, "c") == []
    latest = Findings.load(out / "c")
    assert "another model" in " ".join(latest.comparison) and not any(nodule.change for nodule in latest)


@pytest.mark.slow
def test_accepted_findings_follow_the_new_model_and_edited_ones_are_not_compared(home, cli, generous_model):
    out = home / "out"
    assert cli("compare", "a", "b", "-o", "out", *GRADED)[0] == 0
    large, small = (item.nodule for item in items(out, "a"))
    decided(out, "a", "accept", id=small.id)
    decided(out, "a", "shrink", id=large.id)
    decided(out, "a", "fully read")
    edited_mm3 = items(out, "a")[0].nodule.volume_mm3
    assert cli("compare", "a", "b", "-o", "out", "--model", generous_model, *GRADED)[0] == 0
    assert sorted(changes(out, "b")) == ["not covered", "stable"]
    edited, accepted = items(out, "a")
    assert edited.nodule.volume_mm3 == edited_mm3 and accepted.verdict == "accepted"
    assert accepted.nodule.volume_mm3 == min(volumes(out, "b")) and ResultsFolder(out).conclusion("a").is_outdated

    decided(out, "a", "accept", id=large.id)
    assert sorted(changes(out, "b")) == ["not covered", "stable"]
    decided(out, "a", "outline", id=large.id, point=large.center_mm, diameter_mm=20)
    assert changes(out, "b") == ["stable"] * 2


def test_an_accepted_finding_that_the_new_model_does_not_report_is_measured_by_it(home, cli, generous_model):
    out = home / "out"
    assert cli("predict", "a", "-o", "out", *GRADED)[0] == 0
    nodule = items(out, "a")[0].nodule
    decided(out, "a", "type", id=nodule.id, text="non-solid")
    assert cli("predict", "a", "-o", "out", "--model", generous_model, "--threshold", "1", *GRADED)[0] == 0
    (kept,) = Review.load(out / "a").reviewed()
    (truth,) = Detector.load(generous_model, "cpu").measure("a", [nodule.center_mm])
    assert kept.type == "non-solid" and kept.volume_mm3 == pytest.approx(truth.volume_mm3, rel=0.03)


@pytest.mark.parametrize("is_ensemble", [False, True])
@pytest.mark.slow
def test_a_review_measures_with_the_folders_copy_of_the_model(home, cli, generous_model, other_model, is_ensemble):
    paths = [shutil.copy(path, home) for path in (generous_model, other_model)[: 1 + is_ensemble]]
    members = [Detector.load(path, "cpu") for path in paths]
    assert cli("predict", "a", "-o", "out", *(word for path in paths for word in ("--model", path)), *GRADED)[0] == 0
    for path in paths:
        shutil.move(path, f"{path}.moved")
    out = (home / "out").rename(home / "elsewhere")
    nodule = items(out, "a")[0].nodule
    decided(out, "a", "reject", id=nodule.id)
    decided(out, "a", "add", point=nodule.center_mm)
    (added,) = Review.load(out / "a").with_verdict("added")
    (truth,) = (Ensemble(members) if is_ensemble else members[0]).measure("a", [nodule.center_mm])
    assert added.volume_mm3 == truth.volume_mm3

    decided(out, "a", "undo")
    shutil.rmtree(out / ".nodulenet/models")
    with pytest.raises(NoduleNetError, match="not available"):
        decided(out, "a", "add", point=nodule.center_mm)
