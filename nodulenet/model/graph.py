"""A network from a JSON graph of `nodes`, `edges`, `inputs` and `outputs`. docs/graphs.md describes the format."""

import difflib
import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nodulenet.core.errors import UsageError
from nodulenet.model.graph_layers import LAYERS, Add, Concatenate, Single, build_layer

_TYPES = ("Input", *LAYERS)
_JOINING_TYPES = ("Add", "Concatenate")


class GraphError(UsageError):
    """A mistake in a graph or its weights, told with the node that has it."""

    def __init__(self, node: object, cause: str) -> None:
        super().__init__(f"The graph's node '{node}': {cause}")


@dataclass(frozen=True)
class GraphNode:
    """One layer or input, with the ids of the nodes that feed it."""

    id: str
    type: str
    args: dict[str, Any]
    sources: list[str]  # in the order of the edges


@dataclass(frozen=True)
class Graph:
    """A checked graph: it has no cycle, and every node leads to an output."""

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


def _known_type(name: str, given: str) -> str:
    """The type as it is spelt here; a graph may use any case."""
    for kind in _TYPES:
        if kind.lower() == given.lower():
            return kind
    (nearest,) = difflib.get_close_matches(given, _TYPES, n=1, cutoff=0)
    raise GraphError(name, f"its type '{given}' is unknown; did you mean '{nearest}'?")


def _nodes(graph: Any) -> dict[str, GraphNode]:
    nodes: dict[str, GraphNode] = {}
    for entry in graph["nodes"]:
        name = str(entry["id"])
        if name in nodes:
            raise GraphError(name, "its id is used twice.")
        kind = _known_type(name, str(entry.get("type")))
        nodes[name] = GraphNode(name, kind, dict(entry.get("args") or {}), sources=[])
    for edge in graph["edges"]:
        source = str(edge["src"])
        target = str(edge["tgt"])
        for name in (source, target):
            if name not in nodes:
                raise GraphError(name, f"it does not exist, but an edge runs from '{source}' to '{target}'.")
        nodes[target].sources.append(source)
    return nodes


def _check_edge_count(node: GraphNode) -> None:
    count = len(node.sources)
    if node.type in _JOINING_TYPES:
        takes = "2+"
        fits = count >= 2
    else:
        wanted = 0 if node.type == "Input" else 1
        takes = str(wanted)
        fits = count == wanted
    if not fits:
        raise GraphError(node.id, f"{count} edges lead to it, and {node.type} takes {takes}.")


def _sources_first(nodes: dict[str, GraphNode]) -> dict[str, GraphNode]:
    # Sorted, so that the order in the file changes nothing.
    sorter = graphlib.TopologicalSorter({name: nodes[name].sources for name in sorted(nodes)})
    try:
        return {name: nodes[name] for name in sorter.static_order()}
    except graphlib.CycleError as error:
        _, cycle = error.args
        raise GraphError(cycle[0], f"it is on a cycle: {' -> '.join(cycle)}.") from error


def parse_graph(graph: Any) -> Graph:
    """Checks a graph as loaded from JSON, and orders its nodes. A mistake is a `UsageError`."""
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
        _check_edge_count(node)
    parsed = Graph(_sources_first(nodes), inputs, outputs)
    if unused := sorted(set(nodes) - parsed.ancestors(outputs)):
        raise GraphError(unused[0], "it leads to no output.")
    return parsed


def _key(name: str) -> str:
    """A node's name among the modules, where a dot or a name such as `values` would clash."""
    escaped = name.replace("%", "%25").replace(".", "%2E")
    is_reserved = not name or hasattr(nn.ModuleDict(), name)
    return escaped + "%" if is_reserved else escaped


class GraphNetwork(nn.Module):
    """Runs a graph. Example inputs give each layer its input width, and show any shape mismatch at once."""

    def __init__(self, graph: Graph, examples: Sequence[Tensor]) -> None:
        super().__init__()
        values = dict(zip(graph.inputs, examples))
        self.nodes = nn.ModuleDict()
        self.sources: list[list[int]] = []
        layer_nodes = [node for node in graph.nodes.values() if node.type != "Input"]
        for node in layer_nodes:
            inputs = [values[name] for name in node.sources]
            try:
                layer = build_layer(node.type, node.args, inputs[0].shape)
                if not isinstance(layer, Add | Concatenate):
                    layer = Single(layer)
                self.nodes[_key(node.id)] = layer.eval()  # so that the examples leave no statistics
                self.sources.append([list(values).index(name) for name in node.sources])
                with torch.no_grad():
                    values[node.id] = layer(inputs)
            except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
                shapes = " and ".join(str(list(tensor.shape)) for tensor in inputs)
                raise GraphError(node.id, f"{node.type} with {node.args} cannot take {shapes}: {error}") from error
        self.shapes = {name: list(value.shape) for name, value in values.items()}
        self.outputs = [list(values).index(name) for name in graph.outputs]
        # For each output, whether each node must run.
        self.needs: list[list[bool]] = []
        for output in graph.outputs:
            needed = graph.ancestors([output])
            self.needs.append([node.id in needed for node in layer_nodes])
        self.train()

    def forward(self, inputs: list[Tensor], only: int = -1) -> list[Tensor]:
        """Every output; or, with `only`, a list in which that output alone is valid."""
        values = list(inputs)
        for index, node in enumerate(self.nodes.values()):
            if only < 0 or self.needs[only][index]:
                values.append(node([values[source] for source in self.sources[index]]))
            else:
                values.append(inputs[0])  # holds the skipped node's place
        return [values[index] for index in self.outputs]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """From tensors named `ID.weight`, `ID.bias`, `ID.running_mean` and so on. Every parameter must be given."""
        state = self.state_dict()
        missing = [key for key, _ in self.named_parameters()]
        for name, tensor in weights.items():
            node, _, part = name.rpartition(".")
            key = f"nodes.{_key(node)}.layer.{part}"
            if key not in state or state[key].shape != tensor.shape:
                expected = f"needs shape {list(state[key].shape)}" if key in state else "does not exist"
                raise GraphError(node, f"its '{part}' {expected}, and the weights give one of {list(tensor.shape)}.")
            state[key].copy_(tensor)
            if key in missing:
                missing.remove(key)
        if missing:
            _, node, *_, part = missing[0].split(".")
            raise GraphError(node, f"the weights lack its '{part}'.")
