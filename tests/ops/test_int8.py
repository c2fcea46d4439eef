"""Screening on bytes, against float64."""

import pytest
import torch
import torch.nn.functional as F

from nodulenet import Detector
from nodulenet.core.errors import ModelError, UsageError
from nodulenet.model.backbone import Backbone, UNet
from nodulenet.model.int8_backbone import Int8UNet
from nodulenet.model.model_file import load_model
from nodulenet.ops import library
from nodulenet.ops.int8_convolution import Int8Conv3d

pytestmark = pytest.mark.skipif(not library.CPU, reason=str(library.PROBLEMS["cpu"]))
OP = torch.ops.nodulenet


@pytest.mark.parametrize(
    ("channels", "side", "stride", "shortcut", "zero"),
    [
        ((1, 16), 4, 2, False, 128),
        ((16, 16), 3, 1, True, 0),
        ((32, 32), 3, 1, True, 9),
        ((16, 48), 3, 1, False, 7),
        ((16, 32), 2, 2, False, 0),
        ((48, 64), 1, 1, False, 0),
    ],
)
@pytest.mark.parametrize("shape", [(2, 2, 2), (4, 6, 26), (6, 2, 50)])
def test_the_compiled_int8_convolution_on_the_cpu(channels, side, stride, shortcut, zero, shape):
    depth, width = channels
    weight = torch.randint(-127, 128, (width, depth, side, side, side)).float()
    weight[:, 0, 0, 0, 0] = 127  # so that none is rounded
    units = (1 + torch.rand(width)) * 100 * (depth * side**3) ** 0.5
    in_units = torch.ones(depth)
    bias = 100 * units - weight.sum([1, 2, 3, 4]) * (128 - zero)
    conv = Int8Conv3d(weight, bias, stride, in_units, units, shortcut, zero)
    plain = torch.randint(0, 256, (2, depth, *shape), dtype=torch.uint8)
    cropped = torch.randint(0, 256, (2, *(n + 2 for n in shape), depth), dtype=torch.uint8)[:, 1:-1, 2:, :-2]
    for volume in (plain, cropped.permute(0, 4, 1, 2, 3)):
        values = volume.double() - zero
        sums = F.conv3d(values, weight.double(), bias.double(), stride, padding=(side - stride) // 2)
        expected = ((sums + values if shortcut else sums) / units[:, None, None, None]).clamp(0, 255)
        assert ((expected > 0) & (expected < 255)).float().mean() > 0.2
        torch.testing.assert_close(conv(volume).double(), expected, atol=0.501, rtol=0)


def test_a_shortcut_alone_rescales_and_saturates():
    conv = Int8Conv3d(torch.zeros(16, 16, 3, 3, 3), torch.zeros(16), 1, torch.full([16], 3.0), torch.ones(16), True)
    volume = torch.randint(0, 256, (1, 16, 3, 4, 15), dtype=torch.uint8)
    assert torch.equal(conv(volume).long(), (3 * volume.long()).clamp(max=255))


def test_opcheck_and_refusals():
    volume, ones = torch.ones(1, 16, 2, 4, 6, dtype=torch.uint8), torch.ones(16)
    good = {"input": volume, "weight": torch.ones(3, 3, 12, 16, 4, dtype=torch.int8), "scale": ones, "bias": ones}
    good |= {"shortcut": ones, "stride": 1, "zero": 0}
    assert set(torch.library.opcheck(OP.conv_int8.default, tuple(good.values())).values()) == {"SUCCESS"}
    for change, message in [
        ({"input": volume.float()}, "input must"),
        ({"input": volume[:, :8]}, "weight must"),
        ({"weight": good["weight"].float()}, "weight must"),
        ({"stride": 2}, "stride must"),
        ({"stride": 3, "shortcut": None}, "multiples of the stride"),
        ({"stride": 3}, "a shortcut needs"),
        ({"zero": 256}, "zero must"),
        ({"bias": ones[:8]}, "must have shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            OP.conv_int8(**good | change)


def test_the_unet_on_bytes_is_near_the_one_on_floats(crop):
    network = load_model().network.eval()
    image = network.normalise(torch.from_numpy(crop.scan.hu[None, :32, :40, :48]).float())
    quantised = Int8UNet(network.backbone)
    with torch.no_grad():
        exact = network.backbone.double()(image.double())
    for ours, theirs in [(quantised.early(image), exact.early), (quantised(image).features, exact.features)]:
        assert (ours - theirs).norm() < 0.06 * theirs.norm()


def test_int8_finds_the_same_whatever_the_tiles(chest):
    exact, fast = (Detector.load(device="cpu", precision=name) for name in ("float32", "int8"))
    findings = fast(chest.scan)
    for one, other in zip(findings, exact(chest.scan), strict=True):
        assert one.center_mm == pytest.approx(other.center_mm, abs=0.2)
        assert one.probability == pytest.approx(other.probability, abs=0.05)
        assert one.exact_volume_mm3 == pytest.approx(other.exact_volume_mm3, rel=0.01)
    assert len(fast.measure(chest.scan, chest.centers_mm)) == len(chest.centers_mm)
    fast.pipeline.proposal_generator.tile = [88, 400, 112]
    assert [n.probability for n in fast(chest.scan)] == pytest.approx([n.probability for n in findings], abs=1e-3)


def test_what_bytes_cannot_stand_in_for_is_refused():
    with pytest.raises(UsageError, match="built-in U-Net"):
        Int8UNet(Backbone())
    with pytest.raises(UsageError, match="multiples of 16"):
        Int8UNet(UNet((8, 16, 16), (1, 1, 1), 1))
    broken = UNet((16, 16, 16), (1, 1, 1), 1)
    next(broken.parameters()).data[0] = torch.nan
    with pytest.raises(ModelError, match="not finite"):
        Int8UNet(broken)
