"""Each loss against its documented formula, computed by hand or in float64."""

import math

import numpy as np
import pytest
import torch

from nodulenet.core.config import LossConfig
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.model.losses import NoduleNetLoss

LOSS = NoduleNetLoss(LossConfig())


def smooth_l1(error, beta):
    return np.where(abs(error) < beta, error**2 / (2 * beta), abs(error) - beta / 2)


def test_the_proposal_and_box_losses_are_divided_by_the_nodules():
    logits = torch.tensor([[0.0, math.log(3), math.log(3), 9]])
    positive, negative = torch.tensor([[[1.0, 1, 0, 0]], [[0, 0, 1, 0]]])
    by_hand = 0.5 * math.log(2) + 0.25 * math.log(4 / 3) + 0.75**2 * math.log(4)
    assert LOSS.proposal(logits, positive, negative) == pytest.approx(by_hand / 2)
    deltas = torch.tensor([[0.05, 0, 0, 1, 0, 0]])
    assert LOSS.box(deltas, torch.zeros(1, 6), torch.ones(1), positive) == pytest.approx((0.0125 + 0.95) / 2)
    assert LOSS.roi(logits[0, :2], torch.tensor([1.0, 0])) == pytest.approx((math.log(2) + math.log(4)) / 2)


def test_the_mask_loss():
    logits, truth = torch.randn(1, 4, 4, 4), torch.rand(1, 4, 4, 4) ** 3
    p, t = 1 / (1 + np.exp(-logits.double().numpy())), truth.double().numpy()
    dice = (2 * (p * t).sum() + 1) / ((p**2).sum() + (t**2).sum() + 1)
    entropy = -(t * np.log(p) + (1 - t) * np.log(1 - p)).mean()
    volume = smooth_l1(np.log((p.sum() + 1) / (t.sum() + 1)), 0.2)
    loss = NoduleNetLoss(LossConfig(mask_cross_entropy=2, mask_volume=7))
    assert loss.mask(logits, truth) == pytest.approx(1 - dice + 2 * entropy + 7 * volume, rel=1e-5)


@pytest.mark.parametrize(("slices", "moved"), [([1, 1], [1, 1]), ([1, 4], [0, 1]), ([4, 2], [1, 0])])
def test_agreement_moves_only_the_view_with_thicker_slices(slices, moved):
    volumes = torch.tensor([[99.0, 199]], requires_grad=True)
    loss = LOSS.agreement(volumes, torch.tensor([slices]))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2) - 0.005) and (volumes.grad[0] != 0).tolist() == moved


def test_a_missing_label_adds_nothing():
    loss = NoduleNetLoss(LossConfig())
    loss.class_weights = {"type": [1, 5, 1]}
    assert loss.output(TYPE, torch.zeros(2, 3), torch.tensor([1, math.nan])) == pytest.approx(5 * math.log(3) / 2)
    labels = torch.tensor([math.nan, 1])
    assert loss.output(Output(name="p", kind="probability"), torch.zeros(2, 1), labels) == pytest.approx(
        math.log(2) / 2
    )
    assert loss.output(Output(name="n", kind="number"), torch.zeros(2, 1), 3 * labels) == pytest.approx(2.5 / 2)
