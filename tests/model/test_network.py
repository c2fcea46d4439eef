import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nodulenet.config import ModelConfig
from nodulenet.findings import NODULE_TYPES
from nodulenet.io.model_file import BUNDLED, load_model
from nodulenet.model.network import NoduleNet
from nodulenet.model.norms import ChannelNorm

ROIS = torch.tensor([[0.0, 8, 9, 10, 15, 18, 21], [1, 2, 3, 4, 22, 28, 30]])


def test_the_bundled_model_is_within_its_budgets():
    model = load_model()
    with FlopCounterMode(display=False) as counter:
        model.network.screening(model.network.backbone(torch.zeros(1, 1, 32, 40, 48))[1])
    passes = 1 + model.card.inference.mass_zoom**-3
    assert passes * counter.get_total_flops() / (32 * 40 * 48) <= 12_000 and BUNDLED.stat().st_size <= 8e6


def test_folding_changes_no_output():
    network, hu = load_model().network, torch.randn(2, 24, 32, 40) * 400 - 500
    expected = network(hu, ROIS)
    torch.testing.assert_close(network.fold()(hu, ROIS), expected, atol=1e-3, rtol=1e-3)
    assert not any(isinstance(module, torch.nn.BatchNorm3d) for module in network.modules())


def test_the_second_stage_is_decoupled_from_screening():
    network = NoduleNet(ModelConfig())
    network(torch.randn(2, 24, 32, 40) * 400, ROIS)[1].sum().backward()
    reached = {
        name.split(".")[1] for name, p in network.named_parameters() if p.grad is not None and "backbone" in name
    }
    assert reached == {"stem"}


def test_the_heads_normalise_channels_without_a_copy():
    network, seen = NoduleNet(ModelConfig()), []
    for module in network.modules():
        if isinstance(module, ChannelNorm):
            module.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_contiguous()))
    network(torch.randn(2, 24, 32, 40), ROIS)
    assert seen and all(seen)


@pytest.mark.parametrize(
    ("widths", "depths", "decoder"), [((2, 2), (1, 3), 1), ((2, 2, 2), (2, 2, 1), 1), ((2,) * 4, (1,) * 4, 2)]
)
def test_the_halo_covers_the_receptive_field(widths, depths, decoder):
    backbone = NoduleNet(ModelConfig(widths=widths, depths=depths, decoder_depth=decoder)).backbone.eval()
    for parameter in backbone.parameters():
        torch.nn.init.constant_(parameter, 0.3)
    halo, step = backbone.halo, backbone.alignment
    image = torch.ones(1, 1, step, step, 2 * halo + 3 * step, requires_grad=True)
    backbone(image)[1][..., (step + halo) // 4 - 1 : (2 * step + halo) // 4 + 1].sum().backward()
    seen = image.grad.flatten(0, 3).any(0).nonzero()
    assert step <= seen.min() < 2 * step and seen.max() < 2 * halo + 2 * step


@pytest.mark.parametrize(
    ("rim_hu", "core_hu", "kind"), [(20, 20, "solid"), (-560, -100, "part-solid"), (-660, -660, "non-solid")]
)
def test_the_type_follows_the_density(rim_hu, core_hu, kind):
    centre, network = torch.tensor([11.0, 15, 21]), load_model().network
    voxels = torch.cartesian_prod(*map(torch.arange, (24, 32, 40))).view(1, 24, 32, 40, 3) + 0.5
    radius = (voxels - centre).norm(dim=4)
    hu = torch.where(radius < 3, core_hu, torch.where(radius < 7, rim_hu, -850)).float()
    types = network(hu, torch.tensor([[0, *(centre - 7), *(centre + 7)]]))[2]
    assert NODULE_TYPES[types.argmax()] == kind
