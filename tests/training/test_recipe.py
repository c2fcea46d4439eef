"""The parts of `make model` that are not the `train` command."""

import runpy
import subprocess

import pytest
import torch
from support.paths import ROOT

optimise = runpy.run_path(str(ROOT / "scripts/recipe/optimise.py"))["optimise"]


def trained(checkpoint, killed_at=None, steps=250):
    torch.manual_seed(0)
    network = torch.nn.Linear(3, 1)
    seen = []

    def loss_at(step, rng):
        if step == killed_at:
            raise KeyboardInterrupt
        seen.append(step)
        return (network(torch.from_numpy(rng.normal(size=(4, 3))).float()) - 1).square().mean()

    optimise(network, loss_at, steps, 1e-2, 0.1, checkpoint)
    return network.state_dict(), seen[0]


def test_a_segmenter_that_is_killed_and_run_again_ends_as_an_unbroken_one(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "broken.pt", killed_at=170)
    with pytest.raises(SystemExit, match="another number of steps"):
        trained(tmp_path / "broken.pt", steps=300)
    resumed, first_step = trained(tmp_path / "broken.pt")
    assert first_step == 100
    torch.testing.assert_close(resumed, trained(tmp_path / "whole.pt")[0], rtol=0, atol=0)


def test_the_recipe_leaves_out_the_stages_that_have_ended(tmp_path):
    def commands():
        arguments = ["make", "--dry-run", "model", f"RUN={tmp_path}", "READY="]
        return subprocess.check_output(arguments, cwd=ROOT, text=True)

    assert "train_lungs.py" in commands()
    (tmp_path / "detector").mkdir()
    for name in ("lung-labels.done", "lungs.safetensors", "joined.done", "detector/model.safetensors"):
        (tmp_path / name).touch()  # The last is as a validation in the middle of the run leaves it.
    assert "train_lungs.py" not in commands() and "gather.py" not in commands() and "bundled.yaml" in commands()
    (tmp_path / "detector.done").touch()
    assert "bundled.yaml" not in commands() and "train_lobes.py" in commands()
    for name in ("lobe-labels.done", "lobes.safetensors"):
        (tmp_path / name).touch()
    assert "train_lobes.py" not in commands() and "assemble.py" in commands()
