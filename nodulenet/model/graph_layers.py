"""The types of node in a JSON graph. Their `args` are those of the torch layer, less the input's width."""

from typing import Any

import torch
from torch import Tensor, nn


class Add(nn.Module):
    """Sums two or more inputs."""

    def forward(self, inputs: list[Tensor]) -> Tensor:
        """The sum of tensors that all have one shape."""
        total = inputs[0]
        for tensor in inputs[1:]:
            if tensor.shape != total.shape:  # Broadcasting would hide a wrong width.
                raise ValueError("the shapes differ")
            total = total + tensor
        return total


class Concatenate(nn.Module):
    """Joins two or more inputs, by default along their channels."""

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, inputs: list[Tensor]) -> Tensor:
        """Joins tensors whose shapes differ in `dim` alone."""
        return torch.cat(inputs, self.dim)


class Single(nn.Module):
    """Gives a layer of one input the signature of `Add`, so that TorchScript can loop over both."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: list[Tensor]) -> Tensor:
        """The layer's result for a list of one tensor."""
        return self.layer(inputs[0])


# For each type: the argument that is inferred, and the input's dimension that gives it.
_INFERRED = {
    **dict.fromkeys(["Conv1d", "Conv3d", "ConvTranspose1d", "ConvTranspose3d"], ("in_channels", 1)),
    **dict.fromkeys(["BatchNorm1d", "BatchNorm3d", "InstanceNorm1d", "InstanceNorm3d"], ("num_features", 1)),
    "GroupNorm": ("num_channels", 1),
    "LayerNorm": ("normalized_shape", -1),
    "Dense": ("in_features", -1),
}
ACTIVATIONS = ("ReLU", "LeakyReLU", "PReLU", "ELU", "GELU", "SiLU", "Mish", "Sigmoid", "Tanh", "Softplus")
_POOLS = [f"{kind}Pool{rank}d" for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg") for rank in (1, 3)]
_OTHERS = ("Softmax", "Flatten", "Upsample", "Dropout", "Identity")
_OWN: dict[str, type[nn.Module]] = {"Dense": nn.Linear, "Add": Add, "Concatenate": Concatenate}
LAYERS = {name: _OWN.get(name) or getattr(nn, name) for name in (*_INFERRED, *ACTIVATIONS, *_POOLS, *_OTHERS, *_OWN)}


def build_layer(kind: str, args: dict[str, Any], input_shape: torch.Size) -> nn.Module:
    """The layer of one of `LAYERS`, from its JSON `args` and the shape of its first input."""
    args = {name: tuple(value) if isinstance(value, list) else value for name, value in args.items()}
    args.pop("inplace", None)  # In place, a layer would change a value that another node still reads.
    if kind in _INFERRED:
        name, dim = _INFERRED[kind]
        args.setdefault(name, input_shape[dim])
    return LAYERS[kind](**args)
