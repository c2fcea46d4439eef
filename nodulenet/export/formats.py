"""A `WholeScan` in each format, with its metadata. Each gives bytes, as torch's own writers abort on a full disk."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from nodulenet.core.errors import NoduleNetError, UsageError
from nodulenet.export.whole_scan import WholeScan
from nodulenet.model.pipeline.loops import inline_submodules
from nodulenet.ops.torch_private import is_runtime_check

METADATA_KEY = "nodulenet.json"
GRAPH_TORCH = "2.13"  # the first that is known to export the detector as a graph
_NOTES = ("stack_trace", "from_node", "source_fn_stack")
_EXAMPLE_SHAPE = (21, 34, 55)  # voxels; all different, so that the exporter ties no two sides together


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
def _as_torchscript(module: WholeScan, metadata: str) -> bytes:
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(module), buffer, _extra_files={METADATA_KEY: metadata})
    return buffer.getvalue()


def _program(module: WholeScan) -> torch.export.ExportedProgram:
    inline_submodules(module)
    sides = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    example = (torch.zeros(_EXAMPLE_SHAPE), torch.eye(4) if "affine" in module.input_names else torch.ones(3))
    try:
        return _trimmed(torch.export.export(module, example, dynamic_shapes=(sides, None), strict=False))
    except RuntimeError as error:
        if torch.__version__ >= GRAPH_TORCH:
            raise
        raise NoduleNetError(
            f"torch {torch.__version__} cannot export the detector as .pt2 or ONNX. "
            f"Use torch {GRAPH_TORCH} or later, or export TorchScript."
        ) from error


def _trimmed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Without the exporter's notes and checks. Saving and loading take time for each, and the notes hold our paths."""
    bound = set()
    for module in program.graph_module.modules():
        for node in list(module.graph.nodes):
            if is_runtime_check(node):
                module.graph.erase_node(node)
        module.graph.eliminate_dead_code()
        module.recompile()
        for node in module.graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key not in _NOTES}
            bound |= {str(symbol) for symbol in node.meta.get("unbacked_bindings") or ()}
    for symbol in list(program.range_constraints):
        if str(symbol).startswith("u") and str(symbol) not in bound:  # Loading would warn of it.
            del program.range_constraints[symbol]
    return program


@_quiet()
def _as_pt2(module: WholeScan, metadata: str) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(_program(module), buffer, extra_files={METADATA_KEY: metadata})
    return buffer.getvalue()


@_quiet()
def _as_onnx(module: WholeScan, metadata: str) -> bytes:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise UsageError(f"Exporting to ONNX needs more packages: pip install {' '.join(missing)}")
    from onnxscript import optimizer

    from nodulenet.export.onnx_rules import RULES

    program = torch.onnx.export(
        _program(module),
        input_names=list(module.input_names),
        output_names=module.output_names(),
        custom_translation_table=RULES,
        optimize=False,  # It would take a fifth of the time, and runtimes do it again.
        verbose=False,
    )
    assert program is not None
    optimizer.fold_constants(program.model)  # ONNX Runtime would warn of each that it cannot fold.
    optimizer.remove_unused_nodes(program.model)
    program.model.metadata_props[METADATA_KEY] = metadata
    return program.model_proto.SerializeToString()


WRITERS = {"torchscript": _as_torchscript, "pt2": _as_pt2, "onnx": _as_onnx}
