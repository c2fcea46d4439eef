import json
import random

import pytest
import torch
import torch.nn.functional as F
from support.paths import CONFIGS

from nodulenet.core.errors import UsageError
from nodulenet.model.graph import GraphNetwork, parse_graph
from nodulenet.model.graph_backbone import GraphBackbone


def example():
    return json.loads((CONFIGS / "graph_backbone.json").read_text())


def test_matches_the_same_network_in_torch():
    kinds = {"x": "Input", "c.1": "Conv1d", "keys": "ReLU", "join": "Concatenate", "flat": "Flatten", "out": "Dense"}
    args = {"c.1": {"out_channels": 3, "kernel_size": 3, "padding": 1}, "out": {"out_features": 2}}
    edges = [("x", "c.1"), ("c.1", "keys"), ("keys", "join"), ("x", "join"), ("join", "flat"), ("flat", "out")]
    nodes = [{"id": name, "type": kind, "args": args.get(name)} for name, kind in reversed(kinds.items())]
    graph = {"nodes": nodes, "edges": [{"src": a, "tgt": b} for a, b in edges], "inputs": ["x"], "outputs": ["out"]}
    x = torch.randn(4, 2, 5)
    shapes = {"c.1.weight": (3, 2, 3), "c.1.bias": (3,), "out.weight": (2, 25), "out.bias": (2,)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    network = GraphNetwork(parse_graph(graph), [x])
    network.load_weights(weights)
    hidden = F.conv1d(x, weights["c.1.weight"], weights["c.1.bias"], padding=1).relu()
    expected = F.linear(torch.cat([hidden, x], 1).flatten(1), weights["out.weight"], weights["out.bias"])
    torch.testing.assert_close(network([x]), [expected])
    with pytest.raises(UsageError, match=r"'out'.*lack its 'bias'"):
        network.load_weights(dict(list(weights.items())[:3]))


def test_the_order_of_nodes_changes_nothing():
    shuffled = example()
    random.Random(0).shuffle(shuffled["nodes"])
    first, second, image = GraphBackbone(example()).eval(), GraphBackbone(shuffled).eval(), torch.randn(1, 1, 16, 8, 24)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second(image), first(image))
    torch.testing.assert_close(first.early(image), first(image)[0])


def test_the_halo_covers_the_receptive_field():
    backbone = GraphBackbone(example()).eval()
    image = torch.randn(1, 1, 8, 8, 4 * backbone.halo)
    whole, tile = backbone(image)[1], backbone(image[..., backbone.alignment :])[1]
    first = backbone.halo // 4 - 1
    torch.testing.assert_close(tile[..., first:], whole[..., first + backbone.alignment // 4 :])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g["nodes"][1].update(type="Conv3"), "'stem'.*did you mean 'Conv3d'"),
        (lambda g: g["edges"].append({"src": "sum_relu", "tgt": "sum"}), "'sum.*cycle"),
        (lambda g: g["edges"].append({"src": "ghost", "tgt": "sum"}), "'ghost'.*does not exist"),
        (lambda g: g["nodes"][8]["args"].update(out_channels=1), "'sum'.*cannot take"),
        (lambda g: g["nodes"][5]["args"].update(filters=3), "'near'.*filters"),
        (lambda g: g["edges"].pop(0), "'stem'.*0 edges"),
        (lambda g: g["nodes"][2].update(type="InstanceNorm3d"), "'stem_norm'.*volume's size"),
        (lambda g: g["outputs"].reverse(), "'screening'.*stride 2"),
        (lambda g: g.pop("edges"), "needs nodes"),
    ],
)
def test_errors_name_the_node(change, message):
    graph = example()
    change(graph)
    with pytest.raises(UsageError, match=message):
        GraphBackbone(graph)
