import copy
import math
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nodulenet.model.recompute import BlockSequence


def chain(count=6):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh()) for _ in range(count)]
    return BlockSequence(*blocks).double()


def run(module, x):
    torch.manual_seed(1)
    return module(x)


@pytest.mark.parametrize("segment", [1, 2, 4, 9])
def test_equals_the_plain_run_with_dropout_and_batch_norm(segment):
    plain, x = chain(), torch.randn(5, 4, dtype=torch.float64)
    recomputed, calls = copy.deepcopy(plain), Counter()
    recomputed.segment = segment
    for block in recomputed.blocks:
        block.register_forward_pre_hook(lambda block, _: calls.update([block]))
    outputs = [run(module, x) for module in (plain, recomputed)]
    for output in outputs:
        output.square().sum().backward()
    assert torch.equal(*outputs) and set(calls.values()) == {2}
    assert_close([p.grad for p in recomputed.parameters()], [p.grad for p in plain.parameters()], atol=0, rtol=0)
    assert_close(recomputed.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert recomputed.blocks[0][1].num_batches_tracked == 1


def test_it_runs_under_torch_compile():
    plain, x = chain(2).eval(), torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    recomputed = copy.deepcopy(plain)
    recomputed.segment = 1
    outputs = plain(x), torch.compile(recomputed, backend="eager")(x)
    assert_close(*(torch.autograd.grad(output.sum(), x) for output in outputs))


def test_finite_differences():
    module, x = chain(), torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    module.segment = 4
    assert torch.autograd.gradcheck(lambda x: run(module, x), x)


def peak_live_activations(count, segment):
    storages, peak = [], 0

    def note(block, inputs, output):
        nonlocal peak
        storages.append(weakref.ref(output.untyped_storage()))
        peak = max(peak, sum(storage() is not None for storage in storages))

    module = BlockSequence(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)), segment=segment)
    for block in module.blocks:
        block.register_forward_hook(note)
    module(torch.randn(3, 4)).sum().backward()
    return peak


@pytest.mark.parametrize(("count", "segment"), [(16, 4), (25, 5), (17, 3)])
def test_few_activations_are_alive(count, segment):
    assert peak_live_activations(count, 0) == count
    assert peak_live_activations(count, segment) <= math.ceil(count / segment) + segment + 1
