"""Runs an export as a deployment would. This is a script, for a process that cannot import nodulenet.

python standalone.py FORMAT MODEL LIBRARY INPUT.npz...     writes INPUT.out.npz; LIBRARY may be empty

An input has the arrays `hu` and `spacing`, or `voxels` and `affine`.
"""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def load(format: str, path: str, library: str) -> Callable[[Arrays], Arrays]:
    """The export as a function of an input's arrays. Outputs that it does not name are numbered."""
    if format == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda inputs: dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))

    import torch

    if library:
        torch.ops.load_library(library)
    with open(path, "rb") as file:
        module: Any = torch.jit.load(file) if format == "torchscript" else torch.export.load(file).module()

    def run(inputs: Arrays) -> Arrays:
        call = module.findings if format == "torchscript" and "voxels" in inputs else module
        with torch.jit.optimized_execution(False):  # Optimising takes seconds, and gains nothing.
            outputs = call(*map(torch.from_numpy, inputs.values()))
        named = outputs.items() if isinstance(outputs, dict) else enumerate(outputs)
        return {str(name): output.numpy() for name, output in named}

    return run


def main(format: str, path: str, library: str, *inputs: str) -> None:
    """Runs the export on each input file, and saves the outputs beside it."""
    sys.modules["nodulenet"] = None  # type: ignore[assignment]
    warnings.simplefilter("ignore")
    detect = load(format, path, library)
    for name in inputs:
        with np.load(name) as arrays:
            outputs: dict[str, Any] = detect(dict(arrays))
        np.savez(Path(name).with_suffix(".out.npz"), **outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
