"""What users stored with release f96997d still opens, resumes and gives the same findings."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from support.paths import CONFIGS, RELEASE_1, ROOT

from nodulenet import Detector, Findings, read_scan
from nodulenet.evaluation.summary import score_tables, summarise
from nodulenet.inference.measuring import volume_tensors
from nodulenet.io.config_file import load_config
from nodulenet.model.model_file import load_model
from nodulenet.training.runs import train

DATA = f"data.root={RELEASE_1 / 'data'}"


def stored(folder):
    return json.loads((RELEASE_1 / folder / "nodules.json").read_text())


def assert_finds(findings, document):
    assert len(findings) == len(document["nodules"]) > 1
    for nodule, record in zip(findings, document["nodules"]):
        assert nodule.lung == record["lung"]
        assert nodule.type == ("solid" if record["mean_hu"] > -200 else record["type"])  # The densities overrule it.
        for name in ("probability", "center_mm", "diameter_mm", "long_axis_mm"):
            assert getattr(nodule, name) == pytest.approx(record[name], abs=1e-3 if name == "probability" else 0.11)


@pytest.mark.parametrize("case", ["case-0", "case-1"])
def test_a_trained_model_finds_what_it_found(case):
    detector = Detector.load(RELEASE_1 / "model.safetensors", "cpu", precision="float32")
    findings = detector(RELEASE_1 / f"data/images/{case}.nii.gz")
    assert_finds(findings, stored(f"own-results/{case}"))
    assert findings[0].calcified is None and findings[0].pleura_mm is None


def test_the_released_weights_find_what_they_found(tmp_path):
    shown = subprocess.run(
        ["git", "show", "f96997d:nodulenet/weights/bundled.safetensors"], cwd=ROOT, capture_output=True
    )
    if shown.returncode:
        pytest.skip("the release is not in this checkout's history")
    (tmp_path / "model.safetensors").write_bytes(shown.stdout)
    findings = Detector.load(tmp_path / "model.safetensors", "cpu", precision="float32")(RELEASE_1 / "chest.nii.gz")
    assert_finds(findings, stored("results/chest"))


@pytest.mark.parametrize("config", ["its own", "the one it was started with"])
def test_a_run_resumes_from_its_middle(tmp_path, config):
    run = shutil.copytree(RELEASE_1 / "half-run", tmp_path / "run")
    path = run / "config.yaml" if config == "its own" else CONFIGS / "smoke.yaml"
    settings = load_config(path, [DATA, "data.format=auto", "data.folds=3", "device=cpu"])
    for _ in range(2):  # The second time, the run's files are of today's format.
        train(settings, run, resume=True)
    log, whole = (
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in (run / "log.jsonl", RELEASE_1 / "whole-run.jsonl")
    )
    assert [record["step"] for record in log] == [record["step"] for record in whole] and log[:5] == whole[:5]
    assert log[5]["loss/proposal"] < whole[0]["loss/screening"] / 1.5  # It went on, and did not start anew.


def test_a_run_refuses_other_labels(tmp_path):
    data = shutil.copytree(RELEASE_1 / "data", tmp_path / "data")
    (data / "annotations.csv").write_text((data / "annotations.csv").read_text().replace(",9,1,5", ",8,1,5"))
    run = shutil.copytree(RELEASE_1 / "half-run", tmp_path / "run")
    with pytest.raises(Exception, match="the data or its split has changed"):
        train(load_config(run / "config.yaml", [f"data.root={data}"]), run, resume=True)


@pytest.mark.slow
def test_a_config_still_fine_tunes_the_bundled_model(tmp_path):
    tuned = load_model(train(load_config(RELEASE_1 / "fine-tune.yaml", [DATA, "train.workers=0"]), tmp_path))
    torch.testing.assert_close(
        *(list(model.network.parameters()) for model in (tuned, load_model())), atol=0.01, rtol=0
    )
    assert [output.name for output in tuned.card.outputs] == ["type", "calcified", "spiculated"]


@pytest.mark.parametrize("gone", ["nodules.mrk.json", "nodules.json"])
def test_a_result_loads_with_its_masks(tmp_path, gone):
    folder = shutil.copytree(RELEASE_1 / "results/chest", tmp_path / "chest")
    (folder / gone).unlink()
    findings = Findings.load(folder)
    assert_finds(findings, stored("results/chest"))
    assert np.array_equal(findings.instance_mask(), sitk.GetArrayFromImage(sitk.ReadImage(folder / "mask.nii.gz")))
    assert findings.grid.matches(read_scan(RELEASE_1 / "chest.nii.gz").grid)
    assert [nodule.id for nodule in findings] == [nodule.id for nodule in Findings.load(folder)]


def test_a_result_without_a_mask_says_so():
    findings = Findings.load(RELEASE_1 / "own-results/case-0")
    assert len(findings) == 3 and "without masks" in findings.warnings[-1]


def test_collecting_gives_the_same_rows_with_new_columns_after(cli, tmp_path):
    folder = shutil.copytree(RELEASE_1 / "own-results", tmp_path / "out")
    assert cli("collect", folder)[0] == 0
    for name in ("predictions.csv", "status.csv"):
        old, new = (
            list(csv.reader((place / name).read_text().splitlines())) for place in (RELEASE_1 / "own-results", folder)
        )
        assert [row[: len(old[0])] for row in new] == old


def test_a_marker_keeps_its_folder_for_its_own_input(cli, tmp_path):
    out = shutil.copytree(RELEASE_1 / "results", tmp_path / "out")
    scan, marker = shutil.copy(RELEASE_1 / "chest.nii.gz", tmp_path), out / "chest/.nodulenet.json"
    cli("predict", scan, "-o", out, "--write", "json")
    assert (out / "chest-2").exists() and json.loads((out / "chest/nodules.json").read_text()) == stored(
        "results/chest"
    )
    marker.write_text(marker.read_text().replace("/tmp/fixture", str(tmp_path)))
    cli("predict", scan, "-o", out, "--write", "json")
    assert Findings.load(out / "chest").model_sha256 == load_model().sha256


def test_an_evaluation_has_the_same_figures():
    old = json.loads((RELEASE_1 / "evaluation.json").read_text())
    new = summarise(score_tables(RELEASE_1 / "own-results/predictions.csv", RELEASE_1 / "data/annotations.csv")[0])
    corrected = {key: old[key] for key in ("warnings", "cpm_interval", "sensitivity_intervals")}
    assert json.loads(json.dumps(new)) | corrected == old
    assert new["cpm_interval"] == pytest.approx([0.6097, 1], abs=1e-4)  # Wilson's, for six of six


@pytest.mark.slow
def test_an_exports_signature_is_the_four_tensors(crop):
    boxes, scores, masks, types = torch.jit.script(load_model().pipeline())(*volume_tensors(crop.scan))
    assert (boxes.shape[1:], scores.dim(), masks.dim(), types.shape[1:]) == ((6,), 1, 4, (3,))
