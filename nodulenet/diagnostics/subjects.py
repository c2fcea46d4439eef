"""What `nodulenet verify` runs: a module, and the arguments of its two calls."""

import copy
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nodulenet.core.config import Calibration, InferenceConfig, ModelConfig
from nodulenet.core.errors import UsageError
from nodulenet.core.nodule_outputs import TYPE, Output
from nodulenet.core.phantom import make_phantom
from nodulenet.io.config_file import load_config
from nodulenet.io.graph_file import read_graph, with_graph_inlined
from nodulenet.model.backbone import fold_norms, round_up
from nodulenet.model.boxes import as_rois, box_around, roi_boxes, roi_images
from nodulenet.model.graph import GraphNetwork, parse_graph
from nodulenet.model.heads import RESOLUTION_WIDTH
from nodulenet.model.model_file import load_model
from nodulenet.model.network import DetectionNetwork
from nodulenet.model.pipeline.candidates import as_candidates
from nodulenet.model.pipeline.refinement import MaskPredictor, RoIScorer
from nodulenet.model.pipeline.windows import Windows

# Two views and one centring go through all the code that more of them would.
_MOST_VIEWS = 2
_MOST_CENTRINGS = 1

_CROPS_PER_CALL = 2
_CROP_START_VOXELS = (12, 8, 4)
_CROP_SHAPE = (24, 32, 40)  # voxels, before alignment
_ROI_CROPS = (0, 1, 1)  # the crop that each RoI lies in
_LOWEST_CENTRE_SHARE = 0.3  # of a crop's side
_CENTRE_RANGE_SHARE = 0.4
_SMALLEST_ROI_VOXELS = 5
_ROI_RANGE_VOXELS = 15
_SECOND_INPUT_SCALE = 0.9


class Subject(NamedTuple):
    """A module, and the arguments of each forward call to make on it."""

    module: nn.Module
    calls: list[tuple[Any, ...]]


class DetectorSteps(nn.Module):
    """The calls that training makes on a network, then those of prediction's second stage on its folded copy."""

    def __init__(
        self, network: DetectionNetwork, model: ModelConfig, inference: InferenceConfig, outputs: Sequence[Output]
    ) -> None:
        super().__init__()
        self.network = network.train()
        once = inference.model_copy(
            update={
                "views": min(inference.views, _MOST_VIEWS),
                "recenter_steps": min(inference.recenter_steps, _MOST_CENTRINGS),
            }
        )
        windows = Windows(fold_norms(copy.deepcopy(network)), model, once)
        self.scorer = RoIScorer(windows, once)
        self.mask_predictor = MaskPredictor(windows, model, once, outputs, Calibration())
        self.voxel_mm = model.spacing_mm
        self.resolution_width = RESOLUTION_WIDTH
        self.resolution = 0.4  # not zero, so that the weights that read it get a gradient

    def forward(self, hu: Tensor, rois: Tensor) -> dict[str, Tensor]:
        """Every head's results for `hu[N, D, H, W]` and `rois[K, 7]` in voxels. The first RoI gets the second stage."""
        resolution = torch.full([hu.size(0), self.resolution_width], self.resolution, device=hu.device)
        maps = self.network.feature_maps(hu, resolution)
        roi_resolution = resolution[roi_images(rois).long()]
        outlines = self.network.outline(maps.early, maps.image, rois, roi_resolution)
        spacing = hu.new_full([3], self.voxel_mm)
        box_mm = roi_boxes(rois[:1]) * self.voxel_mm
        candidate = as_candidates(box_mm.new_zeros(1), box_mm)
        outlined = self.mask_predictor.named(self.mask_predictor.map(hu[0], spacing, box_mm))
        return {
            "proposals": maps.proposal_map,
            "roi": self.network.roi_head(maps.early, rois, roi_resolution),
            "masks": outlines.mask_logits,
            "outputs": outlines.channels,
            "scores": self.scorer.map(hu[0], spacing, candidate),
            "recentered boxes": outlined["boxes"],
            "recentered masks": outlined["masks"],
        }


def _crops(call: int, shape: list[int], alignment: int) -> Tensor:
    """HU `[2, *shape]`, from phantoms that no other call uses."""
    seeds = range(_CROPS_PER_CALL * call, _CROPS_PER_CALL * (call + 1))
    phantoms = [make_phantom(seed, diameters_mm=(8,), extent_mm=(48, 48, 80), spacing_zyx=(1, 1, 1)) for seed in seeds]
    hu = torch.from_numpy(np.stack([phantom.scan.hu for phantom in phantoms])).float()
    z, y, x = _CROP_START_VOXELS
    depth, height, width = shape
    hu = nn.functional.pad(hu[:, z:, y:, x:], [0, alignment] * 3)  # Once aligned, a crop may outgrow its phantom.
    return hu[:, :depth, :height, :width].contiguous()


def _rois(call: int, shape: list[int]) -> Tensor:
    """RoIs `[3, 7]`, in voxels, around the middle of crops of `shape`."""
    generator = torch.Generator().manual_seed(call)
    places, sizes = torch.rand(2, len(_ROI_CROPS), 3, generator=generator)
    centres = (_LOWEST_CENTRE_SHARE + _CENTRE_RANGE_SHARE * places) * torch.tensor(shape)
    return as_rois(torch.tensor(_ROI_CROPS), box_around(centres, _SMALLEST_ROI_VOXELS + _ROI_RANGE_VOXELS * sizes))


def _detector_subject(steps: DetectorSteps) -> Subject:
    """Candidates are given, not sampled, so that every back end sees the same ones."""
    alignment = steps.network.backbone.alignment
    shape = [round_up(side, alignment) for side in _CROP_SHAPE]
    return Subject(steps, [(_crops(call, shape, alignment), _rois(call, shape)) for call in (0, 1)])


def from_model(path: Path | None) -> Subject:
    """The detector in a model file; with None, the bundled one."""
    model = load_model(path)
    return _detector_subject(DetectorSteps(model.network, model.card.model, model.card.inference, model.card.outputs))


def from_config(path: Path) -> Subject:
    """The untrained detector that a config file describes."""
    config = with_graph_inlined(load_config(path))
    torch.manual_seed(config.seed)
    return _detector_subject(DetectorSteps(DetectionNetwork(config.model), config.model, config.inference, [TYPE]))


def _arrays(path: Path) -> dict[str, Tensor]:
    try:
        with np.load(path) as arrays:
            return {name: torch.from_numpy(array.astype(np.float32)) for name, array in arrays.items()}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path}: it is not an .npz file of numeric arrays ({error}). Write it with numpy.savez."
        ) from error


def from_graph(path: Path, inputs: Path, weights: Path | None) -> Subject:
    """A JSON graph, called on the arrays in the .npz file `inputs`. Without `weights`, its own are random."""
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
    second = [tensor.flatten().roll(1).view_as(tensor) * _SECOND_INPUT_SCALE for tensor in first]
    return Subject(network, [(first,), (second,)])
