"""A JSON graph as the detector's backbone."""

from typing import Any

import torch
from torch import Tensor, nn

from nodulenet.core.errors import UsageError
from nodulenet.model.backbone import EARLY_STRIDE, PROPOSAL_STRIDE, Backbone, BackboneMaps, round_up
from nodulenet.model.graph import Graph, GraphError, GraphNetwork, GraphNode, parse_graph
from nodulenet.model.graph_layers import ACTIVATIONS, Single

_EXAMPLE_SIDE = 64  # voxels
# What these give at a voxel does not depend on how large the volume is, so tiles agree with whole scans.
_LOCAL = ("Conv3d", "ConvTranspose3d", "BatchNorm3d", "MaxPool3d", "AvgPool3d", "Upsample", "Dropout", "Identity")
_LOCAL_TYPES = (*_LOCAL, *ACTIVATIONS, "Input", "Add", "Concatenate")


def _largest(value: Any) -> int:
    return max(value) if isinstance(value, tuple | list) else int(value)


def _depends_on_size(node: GraphNode) -> bool:
    uses_batch_statistics = node.args.get("track_running_stats") is False
    return node.type not in _LOCAL_TYPES or "size" in node.args or uses_batch_statistics


def _strides(network: GraphNetwork) -> dict[str, int]:
    """Voxels a side of each node's cells."""
    strides = {}
    for name, shape in network.shapes.items():
        sides = shape[2:]
        if len(set(sides)) > 1 or _EXAMPLE_SIDE % sides[0]:
            raise GraphError(name, f"it makes {sides} cells of {_EXAMPLE_SIDE} voxels a side. Check its padding.")
        strides[name] = _EXAMPLE_SIDE // sides[0]
    return strides


def _layer_reach(layer: Any, stride_before: int, stride_after: int) -> int:
    """The voxels that one layer adds to the reach."""
    if isinstance(layer, nn.Upsample):
        cells_read = 1 if layer.mode == "nearest" else 2
        return cells_read * stride_before
    if not hasattr(layer, "kernel_size"):
        return 0
    span = (_largest(layer.kernel_size) - 1) * _largest(getattr(layer, "dilation", 1))
    if stride_after < stride_before:
        return span * stride_after + stride_before
    padding = span // 2 if isinstance(layer.padding, str) else _largest(layer.padding)
    behind = padding * stride_before
    ahead = (span + 1 - padding) * stride_before - stride_after
    return max(behind, ahead)


def _reach(graph: Graph, network: GraphNetwork, strides: dict[str, int]) -> dict[str, int]:
    """An upper bound on how far beyond its own voxels a cell of each node looks."""
    reach = dict.fromkeys(graph.inputs, 0)
    layer_names = [name for name in network.shapes if name not in graph.inputs]
    for name, module in zip(layer_names, network.nodes.values()):
        sources = graph.nodes[name].sources
        reach[name] = max(reach[source] for source in sources)
        if isinstance(module, Single):
            reach[name] += _layer_reach(module.layer, strides[sources[0]], strides[name])
    return reach


class GraphBackbone(Backbone):
    """A graph with one input, and the early and the proposal map as its outputs."""

    def __init__(self, description: Any) -> None:
        super().__init__()
        graph = parse_graph(description)
        if len(graph.inputs) != 1 or len(graph.outputs) != 2:
            raise UsageError("A backbone's graph has one input, and two outputs: at stride 2, then at stride 4.")
        for node in graph.nodes.values():
            if _depends_on_size(node):
                raise GraphError(node.id, f"this {node.type} depends on the volume's size, so tiles would not agree.")
        example = torch.zeros(1, 1, _EXAMPLE_SIDE, _EXAMPLE_SIDE, _EXAMPLE_SIDE)
        self.network = GraphNetwork(graph, [example])
        strides = _strides(self.network)
        for name, stride in zip(graph.outputs, (EARLY_STRIDE, PROPOSAL_STRIDE)):
            if strides[name] != stride:
                raise GraphError(name, f"as this output it must have stride {stride}, and it has {strides[name]}.")
        early, proposal_map = graph.outputs
        self.early_width = self.network.shapes[early][1]
        self.screening_width = self.network.shapes[proposal_map][1]
        self.alignment = max(strides.values())
        reach = _reach(graph, self.network, strides)
        self.early_reach = reach[early]
        self.halo = round_up(reach[proposal_map] + PROPOSAL_STRIDE, self.alignment)

    def early(self, image: Tensor) -> Tensor:
        """The early map of `image[N, 1, D, H, W]`. Only the nodes that lead to it run."""
        early, _ = self.network([image], only=0)
        return early

    def forward(self, image: Tensor) -> BackboneMaps:
        """Both maps of `image[N, 1, D, H, W]`."""
        early, features = self.network([image])
        return BackboneMaps(early, features)
