"""Eager mode against each export, on one scan."""

import argparse
from functools import partial
from pathlib import Path

import torch
from timing import median_seconds

from nodulenet import Detector, read_scan
from nodulenet.base.allocator import keep_freed_memory
from nodulenet.export import export_model
from nodulenet.export.standalone import load
from nodulenet.inference.detector import volume_tensors

FILES = {"native.pt": "torchscript", "portable.pt": "torchscript", "model.pt2": "pt2", "model.onnx": "onnx"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    parser.add_argument("--exports", type=Path, default=Path("out/exports"), help="those missing here are made")
    args = parser.parse_args()
    keep_freed_memory()
    hu, spacing = (tensor.float() for tensor in volume_tensors(read_scan(args.scan).axial()))
    rivals = {"eager": partial(Detector.load(device="cpu", precision="float32").pipeline, hu, spacing)}
    for name, format in FILES.items():
        if not (args.exports / name).exists():
            export_model(args.exports / name, native_ops=name == "native.pt")
        rivals[name] = partial(load(format, str(args.exports / name), ""), hu.numpy(), spacing.numpy())
    with torch.no_grad():
        seconds = median_seconds(rivals, rounds=5)
    for name, value in seconds.items():
        print(f"{name}: {value:.2f} s, {value / seconds['eager']:.2f} times eager")
