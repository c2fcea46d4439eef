import pytest
import torch
from support.networks import all_heads
from torch.utils.flop_counter import FlopCounterMode

from nodulenet.core.config import ModelConfig
from nodulenet.model.backbone import fold_norms
from nodulenet.model.lung_net import CELL_MM
from nodulenet.model.model_file import BUNDLED, load_model
from nodulenet.model.network import DetectionNetwork
from nodulenet.model.norms import ChannelNorm
from nodulenet.ops import use_fallback_ops

ROIS = torch.tensor([[0.0, 8, 9, 10, 15, 18, 21], [1, 2, 3, 4, 22, 28, 30]])


def test_the_bundled_model_is_within_its_budgets():
    model, voxels = load_model(), torch.zeros(1, 32, 40, 48)
    with FlopCounterMode(display=False) as dense:
        use_fallback_ops(model.network).feature_maps(voxels, torch.zeros(1, 2))
    with FlopCounterMode(display=False) as lungs:
        use_fallback_ops(model.lungs)(voxels)
    flops = dense.get_total_flops() * sum(zoom**-3 for zoom in model.card.inference.zooms)
    flops += lungs.get_total_flops() / CELL_MM**3
    assert 1_000 < flops / voxels.numel() <= 12_000 and BUNDLED.stat().st_size <= 8e6


def test_folding_changes_no_output():
    network, hu = load_model().network, torch.randn(2, 24, 32, 40) * 400 - 500
    expected = all_heads(network, hu, ROIS)
    torch.testing.assert_close(all_heads(fold_norms(network), hu, ROIS), expected, atol=1e-3, rtol=1e-3)
    assert not any(isinstance(module, torch.nn.BatchNorm3d) for module in network.modules())


def test_the_second_stage_is_decoupled_from_the_proposal_head():
    network = DetectionNetwork(ModelConfig())
    all_heads(network, torch.randn(2, 24, 32, 40) * 400, ROIS)[1].sum().backward()
    reached = {
        name.split(".")[1] for name, p in network.named_parameters() if p.grad is not None and "backbone" in name
    }
    assert reached == {"stem"}


def test_the_heads_normalise_channels_without_a_copy():
    network, seen = DetectionNetwork(ModelConfig()), []
    for module in network.modules():
        if isinstance(module, ChannelNorm):
            module.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_contiguous()))
    all_heads(network, torch.randn(2, 24, 32, 40), ROIS)
    assert seen and all(seen)


@pytest.mark.parametrize(
    ("widths", "depths", "decoder"), [((2, 2), (1, 3), 1), ((2, 2, 2), (2, 2, 1), 1), ((2,) * 4, (1,) * 4, 2)]
)
def test_the_halo_covers_the_receptive_field(widths, depths, decoder):
    backbone = DetectionNetwork(ModelConfig(widths=widths, depths=depths, decoder_depth=decoder)).backbone.eval()
    for parameter in backbone.parameters():
        torch.nn.init.constant_(parameter, 0.3)
    halo, step = backbone.halo, backbone.alignment
    image = torch.ones(1, 1, step, step, 2 * halo + 3 * step, requires_grad=True)
    backbone(image)[1][..., (step + halo) // 4 - 1 : (2 * step + halo) // 4 + 1].sum().backward()
    seen = image.grad.flatten(0, 3).any(0).nonzero()
    assert step <= seen.min() < 2 * step and seen.max() < 2 * halo + 2 * step
