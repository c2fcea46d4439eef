"""Runs an export as a deployment would. This is a script, for a process that cannot import nodulenet.

python standalone.py FORMAT MODEL LIBRARY INPUT.npz...     writes INPUT.out.npz; LIBRARY may be empty
"""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def load(format: str, path: str, library: str) -> Callable[[np.ndarray, np.ndarray], list[np.ndarray]]:
    """The export as a function of `hu[D, H, W]` and `spacing[3]` in millimetres, which gives its outputs in order."""
    if format == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda hu, spacing: session.run(None, {"hu": hu, "spacing": spacing})

    import torch

    if library:
        torch.ops.load_library(library)
    with open(path, "rb") as file:
        module: Any = torch.jit.load(file) if format == "torchscript" else torch.export.load(file).module()

    def run(hu: np.ndarray, spacing: np.ndarray) -> list[np.ndarray]:
        outputs = module(torch.from_numpy(hu), torch.from_numpy(spacing))
        if isinstance(outputs, dict):
            outputs = outputs.values()
        return [output.numpy() for output in outputs]

    return run


def main(format: str, path: str, library: str, *inputs: str) -> None:
    """Runs the export on the `hu` and `spacing` in each input file, and saves the outputs beside it."""
    sys.modules["nodulenet"] = None  # type: ignore[assignment]
    warnings.simplefilter("ignore")
    detect = load(format, path, library)
    for name in inputs:
        with np.load(name) as arrays:
            np.savez(Path(name).with_suffix(".out.npz"), *detect(arrays["hu"], arrays["spacing"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
