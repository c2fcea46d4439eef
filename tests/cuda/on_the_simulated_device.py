"""Run by test_simulated_device.py, in a process of its own."""

import pytest
import torch
from support.simulated_device import DEVICE, Simulation

from nodulenet import Detector, NoduleNet
from nodulenet.core.phantom import make_phantom
from nodulenet.model.model_file import load_model
from nodulenet.model.pipeline import proposals
from nodulenet.ops import library
from nodulenet.training.runs import train


@pytest.fixture(autouse=True)
def simulation(monkeypatch):
    monkeypatch.setattr(library, "CUDA", library.CPU)
    for module in ("inference.detector", "training.runs"):
        monkeypatch.setattr(
            f"nodulenet.{module}.choose_device", lambda name: DEVICE if name == "cuda" else torch.device("cpu")
        )
    with Simulation() as running:
        yield running


def test_the_detector_finds_the_same_with_few_syncs_however_many_nodules(simulation):
    on_device, on_cpu = (Detector(load_model(), device, "float32") for device in ("cuda", "cpu"))
    counts = []
    for nodules in (1, 12):
        scan = make_phantom(3, (8.0,) * nodules, (130, 150, 220), (2.0, 0.9, 1.1)).scan
        simulation.syncs.clear()
        found = on_device(scan)
        counts.append(simulation.syncs.total())
        assert counts[-1] <= 15
        assert [each.center_mm for each in found] == [pytest.approx(each.center_mm, abs=0.05) for each in on_cpu(scan)]
    assert counts[0] == counts[1] and len(found) >= 10
    assert len(on_device.measure(scan, [found[0].center_mm])) == 1


def test_training_mines_validates_and_saves(smoke, tmp_path):
    config = smoke("device=cuda", "train.steps=4", "train.mine_every=2", "train.roi_start=0", "train.mask_start=0")
    train(config, tmp_path)
    assert all(weight.isfinite().all() for weight in load_model(tmp_path / "model.safetensors").network.parameters())


def test_the_module_detects_the_same_in_evaluation_mode():
    model = NoduleNet.load().eval()
    images = torch.from_numpy(make_phantom(3, (8.0,), (130, 150, 220), (1.0, 1.0, 1.0)).scan.hu)[None, None].float()
    (expected,) = model(images)
    (found,) = model.to(DEVICE)(images.to(DEVICE))
    assert (expected["scores"] > 0.5).sum() == 1 and torch.equal(found["boxes"].cpu(), expected["boxes"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda peaks: peaks + torch.zeros(peaks.shape), "same device"), (lambda peaks: peaks.numpy(), "to numpy")],
)
def test_a_planted_fault_is_caught(crop, monkeypatch, fault, message):
    monkeypatch.setattr(proposals, "peak_logits", lambda logits, lowest: fault(logits))
    with pytest.raises((RuntimeError, TypeError), match=message):
        Detector(load_model(), "cuda", "float32")(crop.scan)


def test_a_planted_sync_is_counted(simulation):
    values = torch.arange(5, device=DEVICE)
    assert [int(value) for value in values[values > 1]] == [2, 3, 4] and simulation.syncs.total() == 4
