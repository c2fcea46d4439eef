"""Starting from a model's weights, though it may lack some of the new model's parts, or have more."""

import json
from typing import NamedTuple

import torch

from nodulenet.core.config import Config, ModelConfig
from nodulenet.core.errors import UsageError, listing
from nodulenet.core.nodule_outputs import Output
from nodulenet.model.model_file import StoredModel, load_model
from nodulenet.model.nodulenet import NoduleNet
from nodulenet.training.data import TrainingData
from nodulenet.training.labels import declare_outputs

# A starting model may lack these, or they say how to run it.
_NOT_ARCHITECTURE = {"outputs", "output_width", "condition_on_resolution", "layer_norm", "recompute_segment", "dropout"}
_OPTIONAL_PARTS = ("output_head.", "resolution.", "labels_seen")
# Stored configs up to this format spell out the RoI head of the model that was bundled then.
_LAST_FORMAT_OF_NARROW_ROI_HEAD = 2


def starting_model(config: Config) -> StoredModel | None:
    """The model that `train.init_from` names, if it names one."""
    source = config.train.init_from
    if source is None:
        return None
    return load_model() if source == "bundled" else load_model(source, allow_import=config.model.backbone)


def with_starting_architecture(config: Config) -> Config:
    """The config, with the starting model's architecture in each key of `model` that it leaves open."""
    start = starting_model(config)
    if start is None:
        return config
    left_open = ModelConfig.model_fields.keys() - config.model.model_fields_set - _NOT_ARCHITECTURE
    if config.train.init_from == "bundled" and config.version <= _LAST_FORMAT_OF_NARROW_ROI_HEAD:
        left_open.add("roi_widths")
    model = config.model.model_copy(update={key: getattr(start.card.model, key) for key in left_open})
    return config.model_copy(update={"model": model})


def _is_optional(weight_name: str) -> bool:
    return any(part in weight_name for part in _OPTIONAL_PARTS)


class NewNetwork(NamedTuple):
    """A network before its first step."""

    network: NoduleNet
    outputs: tuple[Output, ...]
    start: StoredModel | None


def new_network(config: Config, data: TrainingData) -> NewNetwork:
    """With the outputs that the config names, and the starting model's weights if there is one."""
    start = starting_model(config)
    nodules = [nodule for case in data.train for nodule in case.nodules]
    outputs = declare_outputs(config.model.outputs, nodules, start.card.outputs if start else ())
    torch.manual_seed(config.seed)
    network = NoduleNet(config.model, outputs, config.inference, config.loss)
    if start:
        _take_weights(network, outputs, start, config)
    return NewNetwork(network, outputs, start)


def _take_weights(network: NoduleNet, outputs: tuple[Output, ...], start: StoredModel, config: Config) -> None:
    """Outputs are paired by name and kind. What the starting model lacks keeps its fresh weights."""
    own = network.state_dict()
    theirs = start.network.state_dict()
    fitting = {name for name in own if name in theirs and own[name].shape == theirs[name].shape}
    misfits = {*own, *theirs} - fitting
    if not all(_is_optional(name) for name in misfits):
        settings = [(key, value) for key, value in start.card.model if value != getattr(config.model, key)]
        advice = listing([f"model.{key}={json.dumps(value)}" for key, value in settings])
        raise UsageError(f"train.init_from={config.train.init_from} has another architecture: {advice}. Use that.")
    network.load_state_dict({name: theirs[name] for name in fitting if ".layers." not in name}, strict=False)
    _take_output_layers(network, outputs, start)


def _take_output_layers(network: NoduleNet, outputs: tuple[Output, ...], start: StoredModel) -> None:
    layers = zip(start.card.outputs, start.network.output_head.layers)
    learnt = {(output.name, output.kind, output.classes): layer.state_dict() for output, layer in layers}
    for output, layer in zip(outputs, network.output_head.layers):
        weights = learnt.get((output.name, output.kind, output.classes))
        if weights and weights["weight"].shape == layer.weight.shape:
            layer.load_state_dict(weights)
