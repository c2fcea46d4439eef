"""The kernels that only speed things up on a CPU, against float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import map_coordinates
from torch import nn
from torch.autograd import forward_ad
from torch.nn.grad import conv3d_weight

from nodulenet.ops import library, use_fallback_ops
from nodulenet.ops.convolution import PaddedConv3d, WinogradConv3d, suits_winograd

pytestmark = pytest.mark.skipif(not library.CPU, reason=str(library.PROBLEMS["cpu"]))
OPS = torch.ops.nodulenet


def convolved(volume, weight, bias, relu=False):
    return OPS.conv_3x3x3(volume, weight.permute(2, 3, 4, 1, 0), bias, relu)


@pytest.mark.parametrize("channels", [(8, 8), (16, 16), (16, 32), (24, 8), (64, 48)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 3), (6, 8, 14), (7, 9, 31), (4, 4, 36), (3, 5, 73)])
def test_the_compiled_convolution_on_the_cpu(channels, shape):
    weight, bias = torch.randn(*channels[::-1], 3, 3, 3) / channels[0] ** 0.5, torch.randn(channels[1])
    plain = torch.randn(3, channels[0], *shape)
    cropped = torch.randn(3, *(side + 2 for side in shape), channels[0])[:, 1:-1, 2:, :-2].permute(0, 4, 1, 2, 3)
    strided = torch.randn(3, *shape, 2 * channels[0])[..., : channels[0]].permute(0, 4, 1, 2, 3)
    for volume, relu in ((plain, False), (cropped, True), (strided, False)):
        expected = F.conv3d(volume.double(), weight.double(), bias.double(), padding=1)
        result = convolved(volume, weight, bias, relu).double()
        tolerance = 1e-5 * float(expected.abs().max())
        torch.testing.assert_close(result, expected.relu() if relu else expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("channels", [(8, 8), (16, 16), (16, 32), (24, 8), (64, 48)])
@pytest.mark.parametrize("batch_and_shape", [(0, 2, 2, 2), (1, 1, 1, 1), (3, 2, 5, 3), (3, 7, 9, 31)])
def test_the_compiled_weight_gradient_on_the_cpu(channels, batch_and_shape):
    count, *shape = batch_and_shape

    def plain(width):
        return torch.randn(count, width, *shape)

    def cropped(width):
        return torch.randn(count, *(side + 2 for side in shape), width)[:, 1:-1, 2:, :-2].permute(0, 4, 1, 2, 3)

    def expanded(width):
        return torch.randn(1, width, 1, 1, 1).expand(count, width, *shape)

    for make_volume, make_grad in ((plain, cropped), (cropped, plain), (cropped, expanded)):
        volume, grad = make_volume(channels[0]), make_grad(channels[1])
        expected = conv3d_weight(volume.double(), (*channels[::-1], 3, 3, 3), grad.double(), padding=1)
        result = OPS.conv_3x3x3_weight_gradient(volume, grad).permute(4, 3, 0, 1, 2)
        torch.testing.assert_close(result.double(), expected, atol=1e-5 * float(expected.abs().max()), rtol=0)


def test_the_weight_gradient_does_not_depend_on_the_threads():
    volume, grad = torch.randn(2, 5, 16, 20, 20, 20)
    before = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(OPS.conv_3x3x3_weight_gradient(volume, grad))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("relu", [False, True])
def test_the_convolutions_gradients_and_theirs(relu):
    operands = [torch.randn(2, 8, 3, 4, 7), torch.randn(16, 8, 3, 3, 3) / 10, torch.randn(16)]

    def gradients(convolve, dtype):
        own = [each.to(dtype).requires_grad_() for each in map(torch.clone, operands)]
        first = torch.autograd.grad(convolve(*own).square().sum(), own, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), own)
        return [*first, *second]

    def plainly(*own):
        output = F.conv3d(*own, padding=1)
        return output.relu() if relu else output

    compiled = gradients(lambda *own: convolved(*own, relu), torch.float32)
    for ours, exact in zip(compiled, gradients(plainly, torch.float64)):
        assert (ours - exact).abs().max() < 1e-4 * exact.abs().max()


@pytest.mark.parametrize("bias", [False, True])
def test_the_learning_module_takes_the_kernel_only_in_eager_float32(bias):
    conv, volume = PaddedConv3d(8, 16, bias=bias), torch.randn(2, 8, 4, 5, 7)
    assert conv(volume).is_contiguous()
    conv.to(memory_format=torch.channels_last_3d)
    expected = F.conv3d(volume, conv.weight, conv.bias, padding=1)
    torch.testing.assert_close(conv(volume), expected)
    torch.testing.assert_close(conv(volume[0]), expected[0])
    torch.testing.assert_close(torch.fx.symbolic_trace(conv)(volume), expected)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(conv(forward_ad.make_dual(volume, volume))).tangent
    torch.testing.assert_close(tangent, F.conv3d(volume, conv.weight, padding=1))
    assert ("nodulenet" in conv(volume).grad_fn.name()) == suits_winograd(nn.Conv3d(8, 8, 3, padding=1))
    for graph in (torch.jit.script(conv), torch.jit.trace(conv, volume)):
        assert "nodulenet::" not in str(graph.inlined_graph)
    with torch.autocast("cpu"):
        assert conv(volume).dtype == torch.bfloat16
    assert torch.equal(use_fallback_ops(conv)(volume), expected)
    assert WinogradConv3d(use_fallback_ops(PaddedConv3d(8, 8)), relu=False).fallback


def test_the_fused_relu_keeps_a_nan():
    volume = torch.zeros(1, 8, 6, 7, 8)
    volume[0, 3, 2, 3, 4] = torch.nan
    assert convolved(volume, torch.ones(8, 8, 3, 3, 3), torch.zeros(8), True)[0, :, 1:4, 2:5, 3:6].isnan().all()


def test_the_module_is_the_convolution_in_every_mode():
    conv, volume = nn.Conv3d(8, 16, 3, padding=1).requires_grad_(False), torch.randn(2, 8, 4, 5, 7)
    module, expected = WinogradConv3d(conv, relu=True), conv(volume).relu()
    for variant in (module, torch.jit.script(module), use_fallback_ops(WinogradConv3d(conv, relu=True))):
        torch.testing.assert_close(variant(volume), expected)
    assert module(volume[:0]).shape == (0, 16, 4, 5, 7)

    volume.requires_grad_()
    # Squared, since the ReLU's own gradient jumps where rounding changes a sign.
    gradients = [torch.autograd.grad(each.square().sum(), volume) for each in (module(volume), conv(volume).relu())]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(module.double()(volume.detach().double()).float(), expected)


@pytest.mark.parametrize(
    "change",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"in_channels": 4}],
)
def test_other_convolutions_are_left_alone(change):
    assert not suits_winograd(
        nn.Conv3d(**{"in_channels": 8, "out_channels": 8, "kernel_size": 3, "padding": 1} | change)
    )


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_the_compiled_sampling_on_the_cpu(dtype):
    volume = torch.randint(-1000, 1000, (7, 5, 18)).to(dtype).permute(1, 0, 2)[:, :, ::2]
    z, y, x = (torch.rand(3, count) * 12 - 2 for count in (19, 6, 11))
    z[0] = z[0].sort().values
    for samples, *positions in zip(OPS.sample_grids(volume, z, y, x), z, y, x):
        grid = np.meshgrid(*(axis.numpy() for axis in positions), indexing="ij")
        expected = map_coordinates(volume.double().numpy(), grid, order=1, mode="nearest")
        np.testing.assert_allclose(samples, expected, atol=1e-3)


def test_positions_that_are_not_finite_stay_in_the_volume():
    wild, first = torch.tensor([[torch.nan, -torch.inf, torch.inf]]), torch.zeros(1, 1)
    assert OPS.sample_grids(torch.arange(1.0, 5).view(4, 1, 1), wild, first, first).flatten().tolist() == [1, 1, 4]


def test_opcheck_and_refusals():
    volume, weight, bias, at = (
        torch.randn(1, 8, 3, 4, 5),
        torch.randn(3, 3, 3, 8, 16),
        torch.randn(16),
        torch.rand(2, 3),
    )
    for op, arguments in [
        (OPS.conv_3x3x3, (volume, weight, bias, True)),
        (OPS.conv_3x3x3_weight_gradient, (volume, torch.randn(1, 16, 3, 4, 5))),
        (OPS.sample_grids, (volume[0, 0], at, at, at)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
    for op, arguments, message in [
        (OPS.conv_3x3x3, (volume, weight, bias[:8], True), "weight must"),
        (OPS.conv_3x3x3, (volume, weight[..., :4], bias[:4], True), "multiples of 8"),
        (OPS.conv_3x3x3, (volume.double(), weight, bias, True), "float32"),
        (OPS.conv_3x3x3_weight_gradient, (volume, volume[:, :, 1:]), "grad must"),
        (OPS.conv_3x3x3_weight_gradient, (volume, volume[:, :4]), "multiples of 8"),
        (OPS.conv_3x3x3_weight_gradient, (volume, volume.double()), "float32"),
        (OPS.sample_grids, (volume[0, 0, :0], at, at, at), "volume must"),
        (OPS.sample_grids, (volume[0, 0], at, at[:1], at), "positions must"),
        (OPS.sample_grids, (volume[0, 0].byte(), at, at, at), "float32"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*arguments)
