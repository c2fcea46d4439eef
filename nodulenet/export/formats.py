"""Writing `Detection` in each format, with its metadata."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

from nodulenet.errors import UsageError
from nodulenet.pipeline.detection import Detection

METADATA_KEY = "nodulenet.json"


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
def _write_torchscript(detection: Detection, path: Path, metadata: str) -> None:
    torch.jit.save(torch.jit.script(detection), path, _extra_files={METADATA_KEY: metadata})


def _program(detection: Detection) -> torch.export.ExportedProgram:
    sides = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    example = (torch.zeros(21, 34, 55), torch.ones(3))
    return torch.export.export(detection, example, dynamic_shapes=(sides, None), strict=False)


@_quiet()
def _write_pt2(detection: Detection, path: Path, metadata: str) -> None:
    with open(path, "wb") as file:
        torch.export.save(_program(detection), file, extra_files={METADATA_KEY: metadata})


@_quiet()
def _write_onnx(detection: Detection, path: Path, metadata: str) -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise UsageError(f"Exporting to ONNX needs more packages: pip install {' '.join(missing)}")
    from nodulenet.export.onnx_rules import RULES

    outputs = ["boxes", "scores", "masks", "types"]
    program = torch.onnx.export(
        _program(detection),
        input_names=["hu", "spacing"],
        output_names=outputs,
        custom_translation_table=RULES,
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props[METADATA_KEY] = metadata
    program.save(path, external_data=False)


WRITERS = {"torchscript": _write_torchscript, "pt2": _write_pt2, "onnx": _write_onnx}
