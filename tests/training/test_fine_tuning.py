"""What fine-tuning changes, and what it says of that."""

import json

import pytest
import torch
from support.paths import CONFIGS
from support.scans import write_scan

from nodulenet import Detector, NoduleNet
from nodulenet.core.config import Config, ModelConfig
from nodulenet.core.errors import ModelError
from nodulenet.core.phantom import make_phantom
from nodulenet.model.model_file import load_model
from nodulenet.training.runs import train
from nodulenet.training.starting_point import with_starting_architecture

SHORT = ["inference.proposal_threshold=0.0001", "train.steps=2", "train.batch_size=2", "train.mine_every=0"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Fine-tunes the bundled model on four labelled crops, of which one is for the test."""
    root = tmp_path_factory.mktemp("tuning")
    rows = ["seriesuid,coordX,coordY,coordZ,diameter_mm,label,grade"]
    for seed, name in enumerate("abcd"):
        phantom = make_phantom(seed, (13, 8), (48, 60, 90), (2.0, 0.8, 1.2))
        write_scan(root / f"images/{name}.mha", phantom.scan)
        write_scan(root / f"masks/{name}.mha", phantom.scan, phantom.labels)
        for label, ((x, y, z), size) in enumerate(zip(phantom.centers_mm, phantom.diameters_mm), 1):
            rows.append(f"{name},{x},{y},{z},{size},{label},{'high' if size > 10 else 'low'}")
    (root / "annotations.csv").write_text("\n".join(rows))
    (root / "cases.csv").write_text("seriesuid,split\na,train\nb,train\nc,val\nd,test")
    train_keys = "init_from: bundled, steps: 2, batch_size: 2, patch_size: 32, mine_every: 0, workers: 0, amp: off"
    (root / "tune.yaml").write_text(f"device: cpu\ndata: {{root: .}}\ntrain: {{{train_keys}}}")
    return root / "tune.yaml"


def test_the_starting_model_sets_the_architecture_unless_the_config_does(tmp_path):
    NoduleNet(ModelConfig(widths=(8, 16, 24), roi_depths=(2, 1))).save(tmp_path / "start.safetensors")
    config = Config(model={"roi_depths": (1, 3)}, train={"init_from": str(tmp_path / "start.safetensors")})
    model = with_starting_architecture(config).model
    assert (model.widths, model.roi_depths) == ((8, 16, 24), (1, 3))


@pytest.mark.slow
def test_frozen_parts_stay_and_the_run_reports_against_its_start(cli, config, tmp_path):
    keys = ("model.outputs=[grade]", "train.freeze=[backbone,screening,roi_head,mask_head]")
    status, said, _ = cli("train", "--config", config, "-o", tmp_path, *keys)
    assert status == 0
    tuned, start = load_model(tmp_path / "model.safetensors"), load_model()
    before = start.network.state_dict()
    changed = {name for name, now in tuned.network.state_dict().items() if not torch.equal(now, before[name])}
    assert {name.split(".")[0] for name in changed} == {"output_head"}
    old, new = (json.loads((tmp_path / f"{name}.json").read_text())["metrics"] for name in ("starting", "validation"))
    assert new["dice"] > 0.8 and abs(new["size_bias_mm"]) < 1 and "grade_balanced_accuracy" in new
    assert new["dice"] == pytest.approx(old["dice"], abs=0.01) and "(was " in said
    assert json.loads((tmp_path / "test/evaluation.json").read_text())["scans"] == 1 and said.count("Test, 1") == 1
    assert len(set(tuned.card.cases_seen) - set(start.card.cases_seen)) == 2 and tuned.card.training["seed"] == 0
    assert tuned.lobes is not None
    assert "Test, 1" not in cli("train", "--config", config, "-o", tmp_path, *keys, "--resume")[1]


@pytest.mark.parametrize("key", ["model.outputs=[label]", "model.outputs=[absent]", "train.patch_size=30"])
def test_preview_refuses_what_train_refuses(cli, config, tmp_path, key):
    previewed = cli("preview", "--config", config, "-o", tmp_path / "patches.png", key)
    trained = cli("train", "--config", config, "-o", tmp_path / "run", key)
    assert previewed[0] == trained[0] != 0
    assert previewed[2].splitlines()[-1] == trained[2].splitlines()[-1]


def test_a_users_backbone_is_imported_only_when_allowed(smoke, crop, tmp_path, monkeypatch):
    backbone = "own_backbone:TwoSteps"
    monkeypatch.syspath_prepend(CONFIGS)
    model = train(smoke(f"model.backbone={backbone}", *SHORT), tmp_path)
    with pytest.raises(ModelError, match=f"NODULENET_ALLOW_IMPORT={backbone}"):
        Detector.load(model)
    assert len(Detector.load(model, allow_import=backbone)(crop.scan, 0)) > 0
    monkeypatch.setenv("NODULENET_ALLOW_IMPORT", backbone)
    assert type(load_model(model).network.backbone).__name__ == "TwoSteps"
