import errno
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support.paths import CONFIGS, ROOT
from support.processes import torchrun
from support.scans import write_scan

from nodulenet import Detector
from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.core.files import locked
from nodulenet.core.phantom import make_phantom
from nodulenet.model.model_file import load_model
from nodulenet.training.dataset import ScheduledPatches
from nodulenet.training.loop import Trainer
from nodulenet.training.run_folder import RunFolder
from nodulenet.training.runs import cross_validate, train

SHORT = ["train.steps=8", "train.batch_size=3", "train.mine_every=3", "train.checkpoint_every=2", "train.log_every=1"]
SCRIPT = [ROOT / "scripts/train.py", "--config", CONFIGS / "smoke.yaml"]


def log(folder, key):
    return [record for record in map(json.loads, (folder / "log.jsonl").read_text().splitlines()) if key in record]


def assert_same_run(first, second):
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
    assert [r["loss/roi"] for r in log(first, "loss/roi")] == [r["loss/roi"] for r in log(second, "loss/roi")]


@pytest.mark.slow
def test_the_smoke_run_learns_from_any_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # After the config's own 60 steps, half of all seeds have not learnt yet.
    assert cli("train", "--config", CONFIGS / "smoke.yaml", "train.steps=90")[0] == 0
    run = tmp_path / "runs/smoke"
    records = log(run, "loss/proposal")
    assert records[-1]["loss/proposal"] < records[0]["loss/proposal"] / 1.5 and records[-1]["mined"] > 0
    assert log(run, "validation/cpm")[-1]["validation/cpm"] > 0.5 and "seconds/waiting_for_data" in records[0]
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"best.pt", "last.pt"} and any(
        run.glob("tensorboard/*")
    )
    phantom = make_phantom(99, (9,), (56, 64, 96), (1.5, 0.9, 0.9))
    assert Detector.load(run / "model.safetensors")(phantom.scan, 0)[0].center_mm == pytest.approx(
        phantom.centers_mm[0], abs=3
    )

    status, _, error = cli("train", "--config", CONFIGS / "smoke.yaml")
    assert status == 2 and "already contains a training run" in error
    status, _, error = cli("train", "--config", CONFIGS / "smoke.yaml", "--resume", "train.steps=61")
    assert status == 2 and "train.steps=90" in error
    (run / "checkpoints/last.pt").unlink()
    assert cli("train", "--config", CONFIGS / "smoke.yaml", "--resume")[0] == 2 and (run / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.lowest_versions
def test_resuming_after_a_full_disk_gives_the_unbroken_run(smoke, tmp_path, monkeypatch):
    config, write = smoke(*SHORT, "train.accumulate=2"), Path.write_bytes
    train(config, tmp_path / "whole")

    def until_full(path, content):
        if path.name.endswith("last.pt") and len(log(tmp_path / "broken", "skipped")) == 6:
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(NoduleNetError, match=r"No space.*resume"):
        patch.setattr(Path, "write_bytes", until_full)
        train(config, tmp_path / "broken")
    assert RunFolder(tmp_path / "broken").load_checkpoint("last")["state"]["step"] == 4
    train(smoke(*SHORT, "train.accumulate=2", "train.workers=1"), tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_resuming_after_kills_gives_the_unbroken_run(tmp_path):
    command = [sys.executable, *SCRIPT, "device=cpu", "train.log_every=1", "train.checkpoint_every=3", "--resume", "-o"]
    subprocess.run([*command, tmp_path / "whole"], check=True)
    path = tmp_path / "broken/log.jsonl"
    for lines in (2, 21, 30, 45):
        with subprocess.Popen([*command, tmp_path / "broken"]) as process:
            while process.poll() is None and not (path.exists() and path.read_text().count("\n") >= lines):
                time.sleep(0.005)
            process.kill()
    subprocess.run([*command, tmp_path / "broken"], check=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(
    "override",
    ["train.amp=bf16", "train.amp=fp16", "train.nodule_share=0", "train.patch_size=64", "model.recompute_segment=2"],
)
def test_trains_with_finite_steps(smoke, tmp_path, override):
    train(smoke(*SHORT, "train.steps=3", "train.batch_size=2", override), tmp_path)
    assert log(tmp_path, "skipped")[-1]["skipped"] == 0 and len(log(tmp_path, "gradient_norm")) == 3


def test_heads_start_in_stages_and_modules_can_be_tapped(smoke, tmp_path, capsys):
    train(smoke(*SHORT, "train.roi_start=0.25", "train.mask_start=0.5", "train.tap=[backbone.stem]"), tmp_path)
    assert [(r["loss/roi"] > 0) + (r["loss/mask"] > 0) for r in log(tmp_path, "loss/roi")] == [0, 0, 1, 1, 2, 2, 2, 2]
    assert capsys.readouterr().out.count("gradient of backbone.stem") == 8
    with pytest.raises(UsageError, match=r"did you mean 'backbone\.stem'"):
        train(smoke("train.tap=[backbone.stme]"), tmp_path / "other")


@pytest.mark.parametrize("bad_steps", [{2}, {2, 3, 4}])
def test_non_finite_steps(smoke, tmp_path, monkeypatch, bad_steps):
    sample = ScheduledPatches.__getitems__

    def poisoned(patches, indices):
        batch = sample(patches, indices)
        batch[0][0][0, 5, 5, 5] += torch.nan if indices[0] // len(indices) in bad_steps else 0
        return batch

    monkeypatch.setattr(ScheduledPatches, "__getitems__", poisoned)
    config = smoke(*SHORT, "train.max_bad_steps=3")
    if len(bad_steps) == 3:
        with pytest.raises(NoduleNetError, match=r"3 steps in a row.*the input of backbone\.stem\.blocks\.0\.conv"):
            train(config, tmp_path)
        return
    weights = load_model(train(config, tmp_path)).network.state_dict()
    assert log(tmp_path, "skipped")[-1]["skipped"] == 1 and all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.slow
def test_fine_tuning_starts_from_the_bundled_model(cli, tmp_path):
    options = ["data.format=phantoms", "data.phantoms=2", "train.steps=1", "train.batch_size=2", "train.workers=0"]
    assert (
        cli("train", "--config", CONFIGS / "starter.yaml", "-o", tmp_path, *options, "train.init_from=bundled")[0] == 0
    )
    tuned, bundled = load_model(tmp_path / "model.safetensors").network, load_model().network
    torch.testing.assert_close(list(tuned.parameters()), list(bundled.parameters()), atol=0.003, rtol=0)


@pytest.mark.slow
@pytest.mark.lowest_versions
def test_a_graph_backbone_trains_predicts_and_exports(cli, tmp_path, crop):
    model = tmp_path / "model.safetensors"
    assert cli("train", "--config", CONFIGS / "graph.yaml", "-o", tmp_path, *SHORT)[0] == 0
    assert cli("predict", write_scan(tmp_path / "ct.nii", crop.scan), "-o", tmp_path, "--model", model)[0] == 0
    assert cli("export", "--model", model, "-o", tmp_path / "model.pt")[0] == 0


def test_preview(cli, tmp_path):
    status, printed, _ = cli("preview", "--config", CONFIGS / "smoke.yaml", "-o", tmp_path)
    assert status == 0 and "4 nodules" in printed and (tmp_path / "preview.png").stat().st_size > 50_000


@pytest.mark.slow
def test_two_ranks_stay_in_step(tmp_path):
    printed = torchrun(2, ROOT / "tests/training/two_ranks.py", tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert (
        first["skipped"] == 1
        and printed.count("validation CPM") == 1
        and load_model(tmp_path / "run/model.safetensors")
    )


@pytest.mark.slow
def test_a_miniature_luna16_from_download_to_froc(shared, cli, tmp_path):
    from nodulenet import read_scan

    for fold, names in enumerate([["scan-0023", "cube-0004-0"], ["scan-0006", "cube-0010-0"]]):
        for name in names:
            write_scan(tmp_path / f"luna/subset{fold}/{name}.mhd", read_scan(shared / f"lidc/images/{name}.nii.gz"))
    data = ["data.format=auto", f"data.root={tmp_path / 'luna'}", f"data.annotations={shared / 'lidc/annotations.csv'}"]
    status, printed, _ = cli(
        "train", "--config", CONFIGS / "smoke.yaml", "-o", tmp_path, "--cross-validate", *data, "train.mine_every=0"
    )
    result = json.loads((tmp_path / "evaluation.json").read_text())
    assert status == 0 and printed.count("validation CPM") == 4 and (tmp_path / "froc.png").exists()
    assert result["scans"] == 4 and result["true_positives"] + result["false_negatives"] == 4


@pytest.mark.slow
def test_an_overwritten_cross_validation_keeps_no_old_fold(smoke, tmp_path, monkeypatch):
    short = ["train.steps=1", "train.batch_size=2"]
    cross_validate(smoke(*short), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run", Mock(side_effect=KeyboardInterrupt))
        cross_validate(smoke(*short, "seed=1"), tmp_path, overwrite=True)
    assert not list(tmp_path.glob("*/model.safetensors")) and not (tmp_path / "evaluation.json").exists()


def test_a_second_command_is_kept_out_of_a_run(smoke, tmp_path):
    with locked(tmp_path), pytest.raises(UsageError, match="another command is writing"):
        train(smoke(), tmp_path, overwrite=True)
