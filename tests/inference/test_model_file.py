import json
import sys
import types

import pytest
import safetensors
import safetensors.torch
import torch
from support.networks import all_heads

from nodulenet.core.errors import ModelError, UsageError
from nodulenet.model.model_file import BUNDLED, load_model


def newer(path):
    with safetensors.safe_open(BUNDLED, "pt") as file:
        card = json.loads(file.metadata()["nodulenet"]) | {"format_version": 99}
    safetensors.torch.save_file(safetensors.torch.load_file(BUNDLED), path, {"nodulenet": json.dumps(card)})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such model"),
        (lambda path: path.write_bytes(BUNDLED.read_bytes()[:50_000]), "damaged"),
        (lambda path: path.write_bytes(BUNDLED.read_bytes()[:-9] + b"bit flips"), "damaged.*checksum"),
        (lambda path: torch.save({}, path), "not a nodulenet model"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "not a nodulenet model"),
        (newer, "newer format 99"),
    ],
)
def test_says_what_is_wrong(tmp_path, make, message):
    make(tmp_path / "m.safetensors")
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path / "m.safetensors")


def test_one_file_loads_under_every_layer_norm(monkeypatch):
    """apex is not on PyPI, so a stand-in with its interface takes its place."""
    stand_in = type("FusedLayerNorm", (torch.nn.LayerNorm,), {})
    monkeypatch.setitem(sys.modules, "apex.normalization", types.SimpleNamespace(FusedLayerNorm=stand_in))
    hu, rois = torch.randn(1, 24, 32, 40) * 400 - 500, torch.tensor([[0.0, 8, 9, 10, 15, 18, 21]])
    networks = [load_model(layer_norm=kind).network for kind in ("fused", "torch", "apex")]
    assert any(isinstance(module, stand_in) for module in networks[2].modules())
    for network in networks[1:]:
        torch.testing.assert_close(all_heads(network, hu, rois), all_heads(networks[0], hu, rois), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("installed", [None, types.ModuleType("apex")], ids=["none", "PyPI's"])
def test_says_how_to_get_apex(monkeypatch, installed):
    monkeypatch.setitem(sys.modules, "apex", installed)
    monkeypatch.delitem(sys.modules, "apex.normalization", raising=False)
    with pytest.raises(UsageError, match=r"github.com/NVIDIA/apex.*unrelated"):
        load_model(layer_norm="apex")


def test_a_mistyped_layer_norm_is_not_the_files_fault():
    with pytest.raises(UsageError, match="no LayerNorm 'fusd'"):
        load_model(layer_norm="fusd")
