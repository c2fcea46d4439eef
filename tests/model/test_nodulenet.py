"""`NoduleNet` as a user of torchvision's detection models would call it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.paths import CONFIGS, RELEASE_1, ROOT
from torch.utils.data import DataLoader

from nodulenet import Detector, NoduleNet, NoduleNetError, Scan
from nodulenet.core.config import LossConfig
from nodulenet.model.losses import NoduleNetLoss
from nodulenet.training import PatchDataset, calibrate, collate
from nodulenet.training.runs import train

LOSSES = {"proposal", "box", "roi", "mask", "agreement", "type"}


class ConstantRoILoss(NoduleNetLoss):
    def roi(self, logits, labels):
        return 0 * logits.sum() + 7


def ball(shape=(30, 37, 45), centre=(15, 20, 22), radius=5):
    """An image whose sides are neither equal nor aligned, and its target."""
    offsets = torch.stack(torch.meshgrid(*(torch.arange(side) + 0.5 for side in shape), indexing="ij"), -1)
    mask = (offsets - torch.tensor(centre)).norm(dim=-1) < radius
    box = torch.tensor([[*(each - radius for each in centre), *(each + radius for each in centre)]])
    image = torch.where(mask, 30.0, -850.0) + 20 * torch.randn(shape)
    return image[None], {"boxes": box, "masks": mask[None], "types": torch.tensor([0])}


def test_every_parameter_has_a_gradient_whatever_the_targets_hold(smoke):
    image, target = ball()
    for given in (target, {"boxes": target["boxes"]}, {"boxes": torch.zeros(0, 6)}, {"boxes": torch.tensor([])}):
        model = NoduleNet(smoke().model)
        losses = model(image[None], [given])
        sum(losses.values()).backward()
        assert losses.keys() == LOSSES and all(loss.shape == () and loss.isfinite() for loss in losses.values())
        assert all(parameter.grad is not None for parameter in model.parameters())
        assert [bool(losses[name] > 0) for name in ("mask", "type")] == ["masks" in given] * 2


def test_images_may_differ_in_size_and_regions_may_be_ignored(smoke):
    model = NoduleNet(smoke().model)
    images, targets = zip(ball(), ball((24, 24, 50), (12, 12, 30)))
    assert model(list(images), targets)["mask"] > 0
    nothing = {"boxes": torch.zeros(0, 6)}
    assert model([images[0]], [nothing])["proposal"] > 0
    for region in ({"ignore_boxes": torch.tensor([[0, 0, 0, 30, 37, 45]])}, {"ignore_mask": images[0][0] > -9999}):
        assert sum(model([images[0]], [nothing | region]).values()) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.tensor([[20, 20, 20, 10, 10, 10]])}, "positive and finite sides"),
        ({"boxes": torch.zeros(1, 4)}, r"shape \[N, 6\]"),
        ({"masks": torch.zeros(1, 45, 37, 30)}, r"shape \[1, 30, 37, 45\]"),
        ({"types": torch.tensor([3])}, "indices into"),
    ],
)
def test_wrong_targets_are_named(smoke, change, message):
    image, target = ball()
    with pytest.raises(NoduleNetError, match=message):
        NoduleNet(smoke().model)([image], [target | change])


def test_wrong_images_are_named(smoke):
    image, target = ball()
    model = NoduleNet(smoke().model)
    with pytest.raises(NoduleNetError, match=r"\[B, 1, D, H, W\]"):
        model(image, [target])
    with pytest.raises(NoduleNetError, match=r"model\.eval"):
        model([image])
    with pytest.warns(UserWarning, match="Hounsfield"):
        model([image / 1000], [target])


def test_evaluation_mode_finds_a_ball_as_the_detector_does():
    image, target = ball()
    model = NoduleNet.load().eval()
    with torch.autocast("cpu"):
        (found,) = model(image[None])
    assert found["masks"].shape == (len(found["scores"]), 30, 37, 45) and found["types"][0] == 0
    assert found["boxes"][0].tolist() == pytest.approx(target["boxes"][0].tolist(), abs=1)
    overlap = (found["masks"][0] & target["masks"][0]).sum()
    assert 2 * overlap / (found["masks"][0].sum() + target["masks"].sum()) > 0.85
    findings = Detector(model, "cpu", "float32")(Scan.from_array(image[0], spacing_zyx=(1, 1, 1)))
    assert findings[0].probability == pytest.approx(float(found["scores"][0]), abs=1e-5)
    assert np.array_equal(findings.instance_mask() == 1, found["masks"][0])


def test_the_config_weights_each_loss_and_may_name_a_class(smoke, tmp_path, monkeypatch):
    image, target = ball()

    def losses(config):
        torch.manual_seed(0)
        return NoduleNet(smoke().model, loss=config)([image], [target])

    plain = losses(LossConfig())
    doubled = losses(LossConfig(proposal=2, box=1, roi=4, mask=2, outputs=0.6))
    torch.testing.assert_close(doubled, {name: 2 * loss for name, loss in plain.items()})
    monkeypatch.setitem(sys.modules, "my_losses", sys.modules[__name__])
    train(
        smoke("loss.criterion=my_losses:ConstantRoILoss", "loss.roi=3", "train.steps=1", "train.mine_every=0"), tmp_path
    )
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[0])["loss/roi"] == 21
    monkeypatch.delitem(sys.modules, "my_losses")
    Detector.load(tmp_path / "model.safetensors", "cpu")  # The loss class is not needed to predict.
    with pytest.raises(NoduleNetError, match="no subclass"):
        losses(LossConfig(criterion="torch.nn:Linear"))


def test_a_saved_model_claims_only_what_it_was_taught(smoke, tmp_path):
    image, target = ball()
    model = NoduleNet(smoke().model)
    for given, has_masks, has_types in (
        ({"boxes": target["boxes"]}, False, False),
        (target, True, False),
        (target | {"types": torch.tensor([2])}, True, True),
    ):
        model([image], [given])
        model.save(tmp_path / "model.safetensors")
        calibration = NoduleNet.load(tmp_path / "model.safetensors").card.calibration
        assert (calibration.has_masks, calibration.has_types, calibration.is_reliable) == (has_masks, has_types, False)


def test_a_loader_with_workers_gives_new_patches_each_epoch_and_follows_the_seed(smoke):
    loader = DataLoader(PatchDataset(smoke(), 4), 2, shuffle=True, num_workers=2, collate_fn=collate)

    def epoch():
        return torch.cat([images for images, _ in loader])

    torch.manual_seed(1)
    first, second = epoch(), epoch()
    torch.manual_seed(1)
    assert torch.equal(epoch(), first) and first.shape == (4, 1, 24, 24, 24)
    assert len(torch.cat([first, second]).unique(dim=0)) == 8


def test_calibration_leaves_out_the_scans_that_the_model_was_trained_on(smoke):
    config = smoke("data.format=auto", f"data.root={RELEASE_1 / 'data'}", "data.folds=3", "augment.generate=0")
    dataset = PatchDataset(config, 24)
    model = NoduleNet(config.model, inference=config.inference)
    with torch.autocast("cpu"):
        losses = model(*collate(list(dataset)))
    assert all(loss.dtype == torch.float32 for loss in losses.values())
    summary = calibrate(model, RELEASE_1 / "data")
    assert summary["left_out_as_seen"] == [case.id for case in dataset.data.train] and summary["scans"] == 1
    assert len(model.card.calibration.thresholds) == 7


@pytest.mark.slow
def test_compiled_training_gives_the_eager_losses(smoke):
    image, target = ball()
    model = NoduleNet(smoke().model)
    results = []
    for module in (model, torch.compile(model)):
        torch.manual_seed(0)
        model.zero_grad()
        losses = module(image[None], [target])
        sum(losses.values()).backward()
        results.append((losses, model.backbone.stem.blocks[0].conv.weight.grad))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)
    assert len(module.eval()(image[None])) == 1


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_the_plain_loop_learns_and_its_file_predicts_and_exports(tmp_path, cli):
    path = tmp_path / "mine.safetensors"
    *steps, verdict = run_example("plain_loop.py", CONFIGS / "smoke.yaml", path).splitlines()
    first, *later = (json.loads(line.partition(" ")[2].replace("'", '"'))["proposal"] for line in steps)
    # Each loss is of one small batch, so any one of them may be high.
    assert np.median(later) < first / 2 and verdict.startswith("Validation CPM")
    assert cli("predict", RELEASE_1 / "chest.nii.gz", "-o", tmp_path / "out", "--model", path)[0] == 0
    assert cli("export", "--model", path, "-o", tmp_path / "model.pt")[0] == 0


@pytest.mark.slow
def test_the_extra_head_learns():
    losses = list(map(float, run_example("extra_head.py", CONFIGS / "smoke.yaml", "train.steps=30").split()))
    assert np.mean(losses[-10:]) < losses[0] / 2


@pytest.mark.slow
def test_lightning_fine_tunes_on_monais_patches(tmp_path):
    pytest.importorskip("lightning")
    run_example("lightning_monai.py", RELEASE_1 / "data", tmp_path / "mine.safetensors", "1")
    old, new = (NoduleNet.load(path).mask_head.output.weight for path in (None, tmp_path / "mine.safetensors"))
    assert not torch.equal(old, new) and torch.allclose(old, new, atol=0.01)
