import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nodulenet.ops import FusedLayerNorm, layernorm

pytestmark = pytest.mark.usefixtures("backend")
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def check(x, weight, bias, activation=None, **options):
    given = [None if t is None else t.detach().requires_grad_() for t in (x, weight, bias)]
    exact = [None if t is None else t.detach().double().requires_grad_() for t in given]
    actual = layernorm(*given, activation=activation, **options)
    expected = F.layer_norm(exact[0], x.shape[-1:], *exact[1:], eps=1e-6)
    expected = getattr(F, activation)(expected) if activation else expected
    grad = torch.randn_like(x)
    actual.backward(grad)
    expected.backward(grad.double())
    assert actual.dtype == x.dtype
    for ours, theirs in [(actual, expected), *((a.grad, b.grad) for a, b in zip(given, exact) if a is not None)]:
        assert_close(ours.double(), theirs, atol=TOLERANCES[x.dtype], rtol=TOLERANCES[x.dtype])


def parameters(width, like):
    return torch.randn(2, width).to(like).unbind()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu"])
@pytest.mark.parametrize("width", [37, 48], ids=["with a tail", "whole vectors"])
def test_matches_torch_in_float64(device, dtype, activation, width):
    x = torch.randn(3, 5, width, device=device).to(dtype)
    check(x, *parameters(width, x), activation)


@pytest.mark.parametrize("shape", [(5, 1), (9, 8), (150, 16), (3, 1024), (3, 1500), (0, 4), (7,)], ids=str)
def test_sizes(device, shape):
    x = torch.randn(shape, device=device)
    check(x, *parameters(shape[-1], x))


@pytest.mark.parametrize("present", [(0, 0), (1, 0), (0, 1)], ids=str)
def test_optional_parameters_and_strided_input(device, present):
    x = torch.randn(12, 10, device=device).T
    check(x, *(tensor if given else None for tensor, given in zip(parameters(12, x), present)), "relu")


@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.float16, 1000), (torch.bfloat16, 100), (torch.float32, 1e6)], ids=str
)
def test_statistics_at_a_large_mean(device, dtype, mean):
    x = (torch.randn(4, 300, device=device) * 2 + mean).to(dtype)
    weight, bias = parameters(300, x.float())
    expected = F.layer_norm(x.double(), [300], weight.double(), bias.double(), 1e-6)
    assert_close(layernorm(x, weight, bias).double(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def test_gradients_at_a_large_mean(device):
    x = torch.randn(300, 32, device=device) + 1e5
    check(x, *parameters(32, x), "relu")


def test_autograd_notices_an_overwritten_buffer(device):
    buffer = torch.randn(4, device=device)
    loss = (torch.ones_like(buffer, requires_grad=True) * buffer).sum()
    layernorm(buffer, None, None, output=buffer)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("training", [False, True])
def test_either_forward_has_the_right_gradient(device, training):
    x = torch.randn(4, 9, device=device)
    check(x, *parameters(9, x), training=training)


def test_tuple_shape_with_shaped_or_flat_weight(device):
    x = torch.randn(2, 3, 4, device=device)
    weight, bias = torch.randn(2, 3, 4, device=device)
    expected = F.layer_norm(x, (3, 4), weight, bias, 1e-6)
    assert_close(layernorm(x, weight, bias), expected)
    assert_close(layernorm(x, weight.flatten(), bias.flatten(), (3, 4)), expected)
    assert_close(layernorm(x, None, None, 4), F.layer_norm(x, (4,), eps=1e-6))


@pytest.mark.parametrize("buffer", ["new", "strided", "the input", "overlapping"])
def test_output_buffer(device, buffer):
    memory = torch.randn(21, 6, device=device)
    x = memory[:20]
    expected = F.layer_norm(x, [6], eps=1e-6)
    output = {"new": x * 0, "strided": x.T.contiguous().T, "the input": x, "overlapping": memory[1:]}[buffer]
    assert layernorm(x, None, None, output=output) is output
    assert_close(output, expected)


def test_output_buffer_carries_gradients(device):
    x = torch.randn(4, 6, device=device)
    check(x, *parameters(6, x), output=torch.empty_like(x))


def test_only_parameters_need_gradients(device):
    x, ours, theirs = torch.randn(4, 6, device=device), FusedLayerNorm(6).to(device), torch.nn.LayerNorm(6).to(device)
    for module in (ours, theirs):
        module(x).pow(3).sum().backward()
    assert_close([ours.weight.grad, ours.bias.grad], [theirs.weight.grad, theirs.bias.grad], atol=1e-4, rtol=1e-4)


def test_gradcheck(device):
    x = torch.randn(3, 5, dtype=torch.float64, device=device)
    inputs = [tensor.clone().requires_grad_() for tensor in (x, *parameters(5, x))]
    assert torch.autograd.gradcheck(lambda *args: layernorm(*args, activation="silu"), inputs)


@pytest.mark.parametrize("affine", [True, False])
def test_module_has_the_state_dict_of_apex_and_torch(device, affine):
    theirs, ours = torch.nn.LayerNorm((3, 4), 1e-3, affine), FusedLayerNorm((3, 4), 1e-3, affine, memory_efficient=True)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 4)
    assert_close(ours.to(device)(x.to(device)).cpu(), theirs(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalized_shape": 5}, "not the end of"),
        ({"ln_bias": torch.zeros(3), "normalized_shape": 4}, "ln_bias has 3"),
        ({"activation": "tanh"}, "activation"),
        ({"output": torch.zeros(4, 2)}, "output must"),
        ({"input": torch.zeros(2, 4, dtype=torch.long)}, "floating point"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layernorm(**{"input": torch.zeros(2, 4), "ln_weight": None, "ln_bias": None} | change)
