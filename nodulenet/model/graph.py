"""A network from a JSON graph of `nodes`, `edges`, `inputs` and `outputs`. docs/graphs.md describes the format."""

import difflib
import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nodulenet.base.errors import UsageError
from nodulenet.model.graph_layers import LAYERS, Add, Concatenate, Single, build_layer


class GraphError(UsageError):
    def __init__(self, node: object, cause: str) -> None:
        super().__init__(f"The graph's node '{node}': {cause}")


@dataclass(frozen=True)
class GraphNode:
    id: str
    type: str
    args: dict[str, Any]
    sources: list[str]  # in the order of the edges


@dataclass(frozen=True)
class Graph:
    nodes: dict[str, GraphNode]  # each after its sources
    inputs: list[str]
    outputs: list[str]

    def ancestors(self, names: Sequence[str]) -> set[str]:
        """These nodes, and all that they depend on."""
        found = set(names)
        for node in reversed(self.nodes.values()):
            if node.id in found:
                found.update(node.sources)
        return found


def _nodes(graph: Any) -> dict[str, GraphNode]:
    nodes: dict[str, GraphNode] = {}
    for entry in graph["nodes"]:
        name = str(entry["id"])
        types = ["Input", *LAYERS]
        if name in nodes:
            raise GraphError(name, "its id is used twice.")
        kind = next((kind for kind in types if kind.lower() == str(entry.get("type")).lower()), None)
        if kind is None:
            nearest = difflib.get_close_matches(str(entry.get("type")), types, 1, 0)[0]
            raise GraphError(name, f"its type '{entry.get('type')}' is unknown; did you mean '{nearest}'?")
        nodes[name] = GraphNode(name, kind, dict(entry.get("args") or {}), [])
    for edge in graph["edges"]:
        source = str(edge["src"])
        target = str(edge["tgt"])
        for name in (source, target):
            if name not in nodes:
                raise GraphError(name, f"it does not exist, but an edge runs from '{source}' to '{target}'.")
        nodes[target].sources.append(source)
    return nodes


def parse_graph(graph: Any) -> Graph:
    try:
        nodes = _nodes(graph)
        inputs = list(map(str, graph["inputs"]))
        outputs = list(map(str, graph["outputs"]))
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"A graph needs nodes (id, type, args), edges (src, tgt), inputs and outputs ({error!r})."
        ) from error
    for name in inputs + outputs:
        if name not in nodes:
            raise GraphError(name, "it is listed as an input or output, but does not exist.")
    for node in nodes.values():
        if (node.type == "Input") != (node.id in inputs):
            raise GraphError(node.id, "the nodes of type Input, and only they, must be listed in `inputs`.")
        least, most = {"Input": (0, 0), "Add": (2, None), "Concatenate": (2, None)}.get(node.type, (1, 1))
        if len(node.sources) < least or (most is not None and len(node.sources) > most):
            raise GraphError(
                node.id, f"{len(node.sources)} edges lead to it, and {node.type} takes {least}{'+' * (most is None)}."
            )
    try:
        order = list(graphlib.TopologicalSorter({name: nodes[name].sources for name in sorted(nodes)}).static_order())
    except graphlib.CycleError as error:
        raise GraphError(error.args[1][0], f"it is on a cycle: {' -> '.join(error.args[1])}.") from error
    parsed = Graph({name: nodes[name] for name in order}, inputs, outputs)
    if unused := sorted(set(nodes) - parsed.ancestors(outputs)):
        raise GraphError(unused[0], "it leads to no output.")
    return parsed


def _key(name: str) -> str:
    """A node's name among the modules, where a dot or a name such as `values` would clash."""
    return name.replace("%", "%25").replace(".", "%2E") + ("%" if not name or hasattr(nn.ModuleDict(), name) else "")


class GraphNetwork(nn.Module):
    """Runs a graph. Example inputs give each layer its input width, and show any shape mismatch at once."""

    def __init__(self, graph: Graph, examples: Sequence[Tensor]) -> None:
        super().__init__()
        values = dict(zip(graph.inputs, examples))
        self.nodes = nn.ModuleDict()
        self.sources: list[list[int]] = []
        for node in (node for node in graph.nodes.values() if node.type != "Input"):
            inputs = [values[name] for name in node.sources]
            try:
                layer = build_layer(node.type, node.args, inputs[0].shape)
                self.nodes[_key(node.id)] = (layer if isinstance(layer, Add | Concatenate) else Single(layer)).eval()
                self.sources.append([list(values).index(name) for name in node.sources])
                with torch.no_grad():
                    values[node.id] = self.nodes[_key(node.id)](inputs)
            except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
                shapes = " and ".join(str(list(tensor.shape)) for tensor in inputs)
                raise GraphError(node.id, f"{node.type} with {node.args} cannot take {shapes}: {error}") from error
        self.shapes = {name: list(value.shape) for name, value in values.items()}
        self.outputs = [list(values).index(name) for name in graph.outputs]
        # For each output, whether each node must run.
        self.needs = [
            [name in graph.ancestors([output]) for name in list(values)[len(examples) :]] for output in graph.outputs
        ]
        self.train()

    def forward(self, inputs: list[Tensor], only: int = -1) -> list[Tensor]:
        """Every output; or, with `only`, a list in which that output alone is valid."""
        values = list(inputs)
        for index, node in enumerate(self.nodes.values()):
            if only < 0 or self.needs[only][index]:
                values.append(node([values[source] for source in self.sources[index]]))
            else:
                values.append(inputs[0])
        return [values[index] for index in self.outputs]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """From tensors named `ID.weight`, `ID.bias`, `ID.running_mean` and so on. Every parameter must be given."""
        state = self.state_dict()
        parameters = dict(self.named_parameters())
        for name, tensor in weights.items():
            node, _, part = name.rpartition(".")
            key = f"nodes.{_key(node)}.layer.{part}"
            if key not in state or state[key].shape != tensor.shape:
                expected = f"needs shape {list(state[key].shape)}" if key in state else "does not exist"
                raise GraphError(node, f"its '{part}' {expected}, and the weights give one of {list(tensor.shape)}.")
            state[key].copy_(tensor)
            parameters.pop(key, None)
        for key in parameters:
            raise GraphError(key.split(".")[1], f"the weights lack its '{key.split('.')[-1]}'.")
