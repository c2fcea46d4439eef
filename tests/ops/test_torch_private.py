"""What we rely on in torch's private API. Run these first with a new version of torch."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support.paths import ROOT

from nodulenet.ops import torch_private


def test_no_other_module_uses_a_private_name_or_patches_torch():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-z]|ops\.higher_order|unittest")
    users = [path.name for path in (ROOT / "nodulenet").rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert users == ["torch_private.py"]


def test_transforms_are_noticed():
    seen = []

    def watched(x):
        seen.append(torch_private.is_transformed())
        return x.sum()

    watched(torch.ones(2))
    torch.func.grad(watched)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        watched(torch.ones(2))
    assert seen == [False, True, True]


def test_below_autograd_nothing_is_recorded():
    with torch_private.below_autograd():
        assert not (torch.ones(1, requires_grad=True) * 2).requires_grad


def test_bfloat16_needs_avx512():
    assert not torch_private.cpu_has_bfloat16() or torch.backends.cpu.get_cpu_capability() == "AVX512"


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512" or sys.platform != "linux", reason="no AVX-512")
def test_vnni_is_what_linux_reports():
    assert torch_private.cpu_has_vnni() == ("avx512_vnni" in Path("/proc/cpuinfo").read_text().split())


@pytest.mark.slow
def test_an_exports_checks_are_recognised():
    class Positive(torch.nn.Module):
        def forward(self, x):
            return x[x > 0].double()

    nodes = torch.export.export(Positive(), (torch.ones(3),), strict=False).graph.nodes
    checks = [node for node in nodes if torch_private.is_runtime_check(node)]
    assert checks and checks == [node for node in nodes if "assert" in node.name]


@pytest.mark.slow
def test_the_compiler_skips_a_function_and_exports_a_loop():
    compiling = torch_private.not_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + compiling(), backend="eager")(torch.zeros(1)) == 0

    class Power(torch.nn.Module):
        def forward(self, base, count):
            start = torch.zeros_like(count), torch.ones_like(base)
            return torch_private.while_loop(
                lambda i, _, n, __: i < n, lambda i, x, _, factor: (i + 1, x * factor), start, (count, base)
            )[1]

    exported = torch.export.export(Power(), (torch.tensor(2.0), torch.tensor(1)), strict=False).module()
    assert exported(torch.tensor(3.0), torch.tensor(4)) == 81
