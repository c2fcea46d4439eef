import pytest
import torch
from torch.utils.checkpoint import checkpoint

from nodulenet.ops import debug_fn


def test_reports_the_gradient_and_changes_nothing(capsys):
    x, seen = torch.tensor([1.0, 2.0], requires_grad=True), []
    tapped = debug_fn(x, 0, "input", {"step": 7}, callback=seen.append)
    (tapped * torch.tensor([3.0, 4.0])).sum().backward()
    expected = "[rank 0] gradient of input: shape=(2,) device=cpu sum=7 norm=5 non_finite=0 extra={'step': 7}\n"
    assert capsys.readouterr().out == expected
    assert tapped.tolist() == [1, 2] and x.grad.tolist() == seen[0].tolist() == [3, 4]
    x.sum().backward()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("recomputed", [False, True])
def test_once_before_an_in_place_op(capsys, view, recomputed):
    def block(x):
        return debug_fn((x * 2)[:] if view else x * 2).mul_(5).relu_()

    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    (checkpoint(block, x, use_reentrant=False) if recomputed else block(x)).sum().backward()
    (line,) = capsys.readouterr().out.splitlines()
    assert "sum=5 " in line and x.grad.tolist() == [0, 10]


@pytest.mark.parametrize(("asked", "lines"), [(0, 0), (1, 1), (-1, 1)])
def test_ranks_and_non_finite_counts(capsys, monkeypatch, asked, lines):
    monkeypatch.setenv("RANK", "1")
    debug_fn(torch.zeros(3, requires_grad=True), asked).sqrt().sum().backward()
    assert capsys.readouterr().out.count("non_finite=3") == lines
