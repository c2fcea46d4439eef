"""What `nodulenet verify` runs: a module, and the arguments of its two calls."""

import copy
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nodulenet.base.errors import UsageError
from nodulenet.core.config import InferenceConfig, ModelConfig
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.core.phantom import make_phantom
from nodulenet.inference.model_file import load_model
from nodulenet.io.config_file import load_config
from nodulenet.io.graph_file import read_graph, with_graph_inlined
from nodulenet.model.backbone import fold_norms
from nodulenet.model.boxes import box_around
from nodulenet.model.graph import GraphNetwork, parse_graph
from nodulenet.model.network import NoduleNet
from nodulenet.pipeline.refinement import Judge, Outliner
from nodulenet.pipeline.windows import Windows

Subject = tuple[nn.Module, list[tuple[Any, ...]]]


class DetectorSteps(nn.Module):
    """The calls that training makes on a network, then those of prediction's second look on its folded copy."""

    def __init__(
        self, network: NoduleNet, model: ModelConfig, inference: InferenceConfig, outputs: Sequence[Output]
    ) -> None:
        super().__init__()
        self.network = network.train()
        # Two views and one centring go through all the code that more of them would.
        once = inference.model_copy(update={"views": min(inference.views, 2), "settle": min(inference.settle, 1)})
        windows = Windows(fold_norms(copy.deepcopy(network)), model, once)
        self.judge = Judge(windows, once)
        self.outliner = Outliner(windows, model, once, outputs)
        self.voxel_mm = model.spacing_mm

    def forward(self, hu: Tensor, rois: Tensor) -> dict[str, Tensor]:
        grain = torch.full([hu.size(0), 2], 0.4, device=hu.device)
        image, early, screening = self.network.look(hu, grain)
        grain = grain[rois[:, 0].long()]
        masks, outputs = self.network.outline(early, image, rois, grain)
        spacing = hu.new_full([3], self.voxel_mm)
        candidate = rois[:1] * self.voxel_mm
        outlined = self.outliner.named(self.outliner.map(hu[0], spacing, candidate[:, 1:]))
        return {
            "screening": screening,
            "roi": self.network.roi_head(early, rois, grain),
            "masks": masks,
            "outputs": outputs,
            "judged": self.judge.map(hu[0], spacing, candidate),
            "settled boxes": outlined["boxes"],
            "settled masks": outlined["masks"],
        }


def _detector_subject(steps: DetectorSteps) -> Subject:
    """Candidates are given, not sampled, so that every back end sees the same ones."""
    step = steps.network.backbone.alignment
    shape = [side + -side % step for side in (24, 32, 40)]
    calls = []
    for seed in (0, 1):
        crops = [make_phantom(2 * seed + item, (8,), (48, 48, 80), (1, 1, 1)).scan.hu for item in (0, 1)]
        hu = torch.from_numpy(np.stack(crops)).float()[:, 12:, 8:, 4:]
        hu = nn.functional.pad(hu, [0, step] * 3)[:, : shape[0], : shape[1], : shape[2]].contiguous()
        generator = torch.Generator().manual_seed(seed)
        centres, sizes = torch.rand(2, 3, 3, generator=generator)
        boxes = box_around((0.3 + 0.4 * centres) * torch.tensor(shape), 5 + 15 * sizes)
        calls.append((hu, torch.cat([torch.tensor([[0.0], [1], [1]]), boxes], 1)))
    return steps, calls


def from_model(path: Path | None) -> Subject:
    model = load_model(path)
    return _detector_subject(DetectorSteps(model.network, model.card.model, model.card.inference, model.card.outputs))


def from_config(path: Path) -> Subject:
    config = with_graph_inlined(load_config(path))
    torch.manual_seed(config.seed)
    return _detector_subject(DetectorSteps(NoduleNet(config.model), config.model, config.inference, [TYPE]))


def _arrays(path: Path) -> dict[str, Tensor]:
    try:
        with np.load(path) as arrays:
            return {name: torch.from_numpy(array.astype(np.float32)) for name, array in arrays.items()}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path}: it is not an .npz file of numeric arrays ({error}). Write it with numpy.savez."
        ) from error


def from_graph(path: Path, inputs: Path, weights: Path | None) -> Subject:
    graph = parse_graph(read_graph(path))
    arrays = _arrays(inputs)
    if missing := [name for name in graph.inputs if name not in arrays]:
        raise UsageError(f"{inputs}: it has no array for the input '{missing[0]}', only {', '.join(arrays)}.")
    first = [arrays[name] for name in graph.inputs]
    torch.manual_seed(0)
    network = GraphNetwork(graph, first)
    if weights:
        network.load_weights(_arrays(weights))
    # The second call needs other values, or a compiler that mixed the two up would go unseen.
    return network, [(first,), ([tensor.flatten().roll(1).view_as(tensor) * 0.9 for tensor in first],)]
