"""`Pipeline` in each format, with its metadata. Each gives bytes, as torch's own writers abort on a full disk."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from nodulenet.base.errors import NoduleNetError, UsageError
from nodulenet.pipeline.stages import Pipeline

METADATA_KEY = "nodulenet.json"
GRAPH_TORCH = "2.13"  # the first that is known to export the detector as a graph
DEFAULT_NAMES = ["boxes", "scores", "masks", "types"]
_EXAMPLE_SHAPE = (21, 34, 55)  # voxels; all different, so that the exporter ties no two sides together


class NamedOutputs(nn.Module):
    """Gives a dictionary: the four usual tensors, and all else that is said of each nodule."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.pipeline = pipeline
        _type, *further_outputs = pipeline.output_names
        self.names = [*DEFAULT_NAMES, *further_outputs, "solid_diameter_mm", "pleura_mm"]
        self.eval()

    def forward(self, hu: Tensor, spacing: Tensor) -> dict[str, Tensor]:
        """A tensor `[K, ...]` for each of `names`, from `hu[D, H, W]` and `spacing[3]` in millimetres."""
        found = self.pipeline.detect(hu, spacing)
        found["types"] = found["type"]
        return {name: found[name] for name in self.names}


def output_names(module: nn.Module) -> list[str]:
    """The names of what an export of a `Pipeline` or of `NamedOutputs` returns, in order."""
    return module.names if isinstance(module, NamedOutputs) else DEFAULT_NAMES


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals. What counts is the check that follows."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@_quiet()
def _as_torchscript(module: nn.Module, metadata: str) -> bytes:
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(module), buffer, _extra_files={METADATA_KEY: metadata})
    return buffer.getvalue()


def _program(module: nn.Module) -> torch.export.ExportedProgram:
    sides = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    example = (torch.zeros(_EXAMPLE_SHAPE), torch.ones(3))
    try:
        return torch.export.export(module, example, dynamic_shapes=(sides, None), strict=False)
    except RuntimeError as error:
        if torch.__version__ >= GRAPH_TORCH:
            raise
        raise NoduleNetError(
            f"torch {torch.__version__} cannot export the detector as .pt2 or ONNX. "
            f"Use torch {GRAPH_TORCH} or later, or export TorchScript."
        ) from error


@_quiet()
def _as_pt2(module: nn.Module, metadata: str) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(_program(module), buffer, extra_files={METADATA_KEY: metadata})
    return buffer.getvalue()


@_quiet()
def _as_onnx(module: nn.Module, metadata: str) -> bytes:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise UsageError(f"Exporting to ONNX needs more packages: pip install {' '.join(missing)}")
    from nodulenet.export.onnx_rules import RULES

    program = torch.onnx.export(
        _program(module),
        input_names=["hu", "spacing"],
        output_names=output_names(module),
        custom_translation_table=RULES,
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props[METADATA_KEY] = metadata
    return program.model_proto.SerializeToString()


WRITERS = {"torchscript": _as_torchscript, "pt2": _as_pt2, "onnx": _as_onnx}
