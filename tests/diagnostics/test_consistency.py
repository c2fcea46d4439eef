import json
from collections import OrderedDict

import numpy as np
import pytest
import torch
from support.paths import CONFIGS
from torch import nn

from nodulenet.diagnostics.consistency import verify
from nodulenet.ops.library import OpModule


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class Faulty(OpModule):
    """The identity, with a backward pass that is wrong except as a fallback."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x if self.fallback else x.detach() if self.factor is None else Scaled.apply(x, self.factor)


def network(factor):
    layers = {"first": nn.Linear(4, 5), "norm": nn.BatchNorm1d(5), "drop": nn.Dropout(), "op": Faulty(factor)}
    return nn.Sequential(OrderedDict(layers | {"act": nn.Tanh(), "last": nn.Linear(5, 2)}))


def test_a_planted_fault_names_exactly_the_layers_upstream():
    report = verify(network(1.01), torch.randn(6, 4), torch.randn(6, 4), backends=["fallback"])
    # The norm cancels the first bias, whose gradient is zero either way.
    assert report["fallback"].mismatches == ["grad first.weight", "grad norm.weight", "grad norm.bias"]
    assert not report.ok and str(report).count("MISMATCH") == 4
    assert verify(network(1.0), torch.randn(6, 4), backends=["fallback"]).ok


@pytest.mark.parametrize(("factor", "problem"), [(None, "missing"), (float("nan"), "not finite")])
def test_missing_and_non_finite_gradients_are_mismatches(factor, problem):
    report = verify(network(factor), torch.randn(6, 4), backends=["fallback"])
    rows = [row for row in report["fallback"].rows if not row.ok]
    assert len(rows) == 4 and all(problem in row.problem for row in rows)
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["ok"] is False


class Flaky(OpModule):
    """The identity, but on some of its calls wrong in its output or in its gradient; as a fallback, never."""

    def __init__(self, is_wrong, output, gradient):
        super().__init__()
        self.is_wrong, self.factors, self.calls = is_wrong, (output, gradient), 0

    def forward(self, x):
        self.calls += 1
        if not self.fallback or not self.is_wrong(self.calls):
            return x
        return Scaled.apply(x, self.factors[1]) + x.detach() * (self.factors[0] - 1)


@pytest.mark.parametrize("is_wrong", [lambda call: call <= 18, lambda call: call == 3], ids=["at first", "once"])
@pytest.mark.parametrize("factors", [(2, 1), (1.01, 1), (1, 2)], ids=["output", "output a little", "gradient"])
def test_a_fault_that_comes_and_goes_is_not_forgiven(is_wrong, factors):
    module = nn.Sequential(nn.Linear(4, 5), Flaky(is_wrong, *factors))
    assert not verify(module, torch.randn(6, 4), backends=["fallback"]).ok


def test_a_back_end_that_cannot_run_says_why():
    report = verify(network(1.0), torch.randn(6, 4), backends=["recompute", "cuda"], device="cpu")
    assert (
        not report.ok
        and all(section.not_run and not section.failed for section in report.sections)
        and "no chain" in str(report)
    )


@pytest.mark.slow
@pytest.mark.lowest_versions
def test_a_config(cli):
    backends = "fallback,torchscript,recompute,autocast-ops,autocast"
    status, printed, _ = cli("verify", "--config", CONFIGS / "smoke.yaml", "--backends", backends, "--json")
    sections = json.loads(printed)["sections"]
    assert status == 0 and [section["not_run"] for section in sections] == [None] * 5
    assert {"call 2 output['recentered masks']", "grad network.mask_head.output.weight"} <= {
        row["name"] for row in sections[0]["rows"]
    }


def test_a_graph_with_npz_inputs(cli, tmp_path):
    np.savez(tmp_path / "in.npz", image=np.random.default_rng(0).normal(size=(2, 1, 8, 16, 8)))
    command = [
        "verify",
        "--graph",
        CONFIGS / "graph_backbone.json",
        "--inputs",
        tmp_path / "in.npz",
        "--backends",
        "torchscript",
    ]
    status, printed, _ = cli(*command)
    assert status == 0 and "torchscript   OK" in printed
    np.savez(tmp_path / "weights.npz", **{"stem.weight": np.zeros(3)})
    status, _, error = cli(*command, "--weights", tmp_path / "weights.npz")
    assert status == 2 and "'stem'" in error


@pytest.mark.slow
@pytest.mark.release
def test_the_bundled_model_under_every_back_end(cli):
    status, printed, _ = cli("verify")
    assert status == 0 and "compile       OK" in printed and "torchscript   OK" in printed, printed
