import pytest
import torch

from nodulenet.core.phantom import make_followup
from nodulenet.model.model_file import load_model, save_model


@pytest.fixture(scope="session")
def pair():
    """One nodule doubles, one stays, one goes and one comes."""
    return make_followup(0, (130.0, 150.0, 220.0))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """Its findings are the bundled model's, with other positions, sizes and ids."""
    model, path = load_model(), tmp_path_factory.mktemp("model") / "other.safetensors"
    random = torch.Generator().manual_seed(0)
    for weights in model.network.parameters():
        weights.data *= 1 + 0.01 * torch.randn(weights.shape, generator=random)
    save_model(path, model.network, model.lungs, model.card, model.lobes)
    return path
