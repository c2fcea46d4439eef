"""No score counts a scan that the model, or its starting model, has learnt from."""

import json
import shutil

import pytest
from support.paths import CONFIGS, RELEASE_1

from nodulenet.cli import main

DATA = RELEASE_1 / "data"
TRAIN = ["train", "--config", str(CONFIGS / "smoke.yaml"), "device=cpu", "data.format=auto", f"data.root={DATA}"]
TRAIN += ["train.steps=2", "train.mine_every=0"]


def split(folder, *splits):
    rows = [f"case-{number},{name}" for number, name in enumerate(splits)]
    (folder / "cases.csv").write_text("\n".join(["seriesuid,split", *rows]))
    return f"data.cases={folder / 'cases.csv'}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has learnt from case-0 alone."""
    folder = tmp_path_factory.mktemp("run")
    assert main([*TRAIN, split(folder, "train", "val", "val"), "-o", str(folder)]) == 0
    return folder / "model.safetensors"


def test_validation_leaves_out_what_the_starting_model_has_seen(tmp_path, cli, model):
    command = [*TRAIN, f"train.init_from={model}", split(tmp_path, "val", "val", "train"), "-o", tmp_path / "run"]
    status, printed, _ = cli(*command)
    assert status == 0 and "Validation: 1 case " in printed and "trained on them: case-0" in printed
    assert json.loads((tmp_path / "run/validation.json").read_text())["left_out_as_seen"] == ["case-0"]
    assert "Validation: 1 case " in cli(*command, "--resume")[1]


def test_a_test_split_of_seen_scans_gets_no_score(tmp_path, cli, model):
    status, printed, _ = cli(
        *TRAIN, f"train.init_from={model}", split(tmp_path, "test", "val", "train"), "-o", tmp_path
    )
    assert status == 0 and "trained on them: case-0" in printed and not (tmp_path / "test").exists()


def test_cross_validation_refuses_before_it_trains(tmp_path, cli, model):
    status, _, errors = cli(*TRAIN, f"train.init_from={model}", "data.folds=3", "--cross-validate", "-o", tmp_path)
    assert status == 1 and "case-0" in errors and not list(tmp_path.glob("fold-*"))


def test_a_copy_of_a_training_scan_is_not_validated_on(tmp_path, cli):
    data = shutil.copytree(DATA, tmp_path / "data")
    for kind in ("images", "masks"):
        shutil.copy(data / kind / "case-0.nii.gz", data / kind / "case-1.nii.gz")
    for table in data.glob("*.csv"):
        table.unlink()
    printed = cli(*TRAIN, f"data.root={data}", split(tmp_path, "train", "val", "val"), "-o", tmp_path / "run")[1]
    assert "trained on them: case-1" in printed


@pytest.mark.parametrize("labels", [("--data", DATA), ("--annotations", DATA / "annotations.csv")])
@pytest.mark.slow
def test_evaluate_leaves_out_what_any_member_or_rival_has_seen(tmp_path, cli, model, labels):
    copy = shutil.copy(model, tmp_path)
    other = ("--model", RELEASE_1 / "model.safetensors")
    for name, models in (("ensemble", ("--model", copy, *other)), ("other", other)):
        assert cli("predict", DATA / "images", "-o", tmp_path / name, *models, "--write", "csv")[0] == 0
    assert (
        cli("predict", DATA / "images/case-0.nii.gz", "-o", tmp_path / "seen", "--model", copy, "--write", "csv")[0]
        == 0
    )
    (tmp_path / model.name).unlink()
    for results in ([tmp_path / "ensemble"], [tmp_path / "other", "--against", tmp_path / "ensemble"]):
        summary = json.loads(cli("evaluate", *results, *labels, "--json")[1])
        assert summary["scans"] == 2 and summary["left_out_as_seen"] == ["case-0"]
    status, _, errors = cli("evaluate", tmp_path / "seen", *labels)
    assert status == 1 and "trained on every one" in errors
