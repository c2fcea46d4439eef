"""A JSON graph as the detector's backbone."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nodulenet.base.errors import UsageError
from nodulenet.model.backbone import EARLY_STRIDE, SCREENING_STRIDE, Backbone
from nodulenet.model.graph import Graph, GraphError, GraphNetwork, parse_graph
from nodulenet.model.graph_layers import ACTIVATIONS

_EXAMPLE_SIDE = 64
# What these give at a voxel does not depend on how large the volume is, so tiles agree with whole scans.
_LOCAL = ("Conv3d", "ConvTranspose3d", "BatchNorm3d", "MaxPool3d", "AvgPool3d", "Upsample", "Dropout", "Identity")
_LOCAL_TYPES = (*_LOCAL, *ACTIVATIONS, "Input", "Add", "Concatenate")


def _largest(value: Any) -> int:
    return max(value) if isinstance(value, tuple | list) else int(value)


def _reach(graph: Graph, network: GraphNetwork, strides: dict[str, int]) -> dict[str, int]:
    """An upper bound on how far beyond its own voxels a cell of each node looks."""
    layers = dict(zip([name for name in network.shapes if name not in graph.inputs], network.nodes.values()))
    reach: dict[str, int] = {}
    for name, node in graph.nodes.items():
        reach[name] = max((reach[source] for source in node.sources), default=0)
        layer = getattr(layers.get(name), "layer", None)
        if isinstance(layer, nn.Upsample):
            reach[name] += (1 if layer.mode == "nearest" else 2) * strides[node.sources[0]]
        elif layer is not None and hasattr(layer, "kernel_size"):
            span = (_largest(layer.kernel_size) - 1) * _largest(getattr(layer, "dilation", 1))
            before = strides[node.sources[0]]
            after = strides[name]
            padding = span // 2 if isinstance(layer.padding, str) else _largest(layer.padding)
            reach[name] += (
                span * after + before
                if after < before
                else max(padding * before, (span + 1 - padding) * before - after)
            )
    return reach


class GraphBackbone(Backbone):
    def __init__(self, description: Any) -> None:
        super().__init__()
        graph = parse_graph(description)
        if len(graph.inputs) != 1 or len(graph.outputs) != 2:
            raise UsageError("A backbone's graph has one input, and two outputs: at stride 2, then at stride 4.")
        for node in graph.nodes.values():
            if node.type not in _LOCAL_TYPES or "size" in node.args or node.args.get("track_running_stats") is False:
                raise GraphError(node.id, f"this {node.type} depends on the volume's size, so tiles would not agree.")
        self.network = GraphNetwork(graph, [torch.zeros(1, 1, *[_EXAMPLE_SIDE] * 3)])
        strides = {}
        for name, shape in self.network.shapes.items():
            if len(set(shape[2:])) > 1 or _EXAMPLE_SIDE % shape[2]:
                raise GraphError(
                    name, f"it makes {shape[2:]} cells of {_EXAMPLE_SIDE} voxels a side. Check its padding."
                )
            strides[name] = _EXAMPLE_SIDE // shape[2]
        for name, stride in zip(graph.outputs, (EARLY_STRIDE, SCREENING_STRIDE)):
            if strides[name] != stride:
                raise GraphError(name, f"as this output it must have stride {stride}, and it has {strides[name]}.")
        self.early_width, self.screening_width = (self.network.shapes[name][1] for name in graph.outputs)
        self.alignment = max(strides.values())
        reach = _reach(graph, self.network, strides)
        self.early_reach = reach[graph.outputs[0]]
        self.halo = math.ceil((reach[graph.outputs[1]] + SCREENING_STRIDE) / self.alignment) * self.alignment

    def early(self, image: Tensor) -> Tensor:
        return self.network([image], 0)[0]

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network([image])
        return outputs[0], outputs[1]
