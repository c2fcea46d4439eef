import pytest
import torch

from nodulenet.ops import library


@pytest.fixture
def compiled(device):
    if not (library.CUDA if device.type == "cuda" else library.CPU):
        pytest.skip(library.PROBLEMS[device.type])
    return torch.ops.nodulenet


@pytest.fixture(params=["compiled", "fallback"])
def backend(request, device, monkeypatch):
    if request.param == "compiled":
        request.getfixturevalue("compiled")
    else:
        monkeypatch.setattr(library, "CPU", False)
    return request.param
