"""Eager mode against each export, on one scan, all in float32; and how long each takes to make."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from timing import median_seconds

from nodulenet import Detector, read_scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.export import export_model
from nodulenet.export.agreement import as_nibabel
from nodulenet.export.standalone import load
from nodulenet.inference.measuring import volume_tensors

FORMATS = {"native": "torchscript", "torchscript": "torchscript", "pt2": "pt2", "onnx": "onnx"}


def exported(path: Path, name: str, findings: bool):
    if not path.exists():
        started = time.perf_counter()
        export_model(path, format=FORMATS[name], native_ops=name == "native", findings=findings)
        print(f"making {path.name}: {time.perf_counter() - started:.0f} s", flush=True)
    return load(FORMATS[name], str(path), "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    parser.add_argument("--exports", type=Path, help="keep them here, and make only those that are missing")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--findings", action="store_true", help="time the whole call, and not `forward`")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    keep_freed_memory()
    scan = read_scan(args.scan)
    detector = Detector.load(device="cpu", precision="float32")
    hu, spacing = (tensor.float() for tensor in volume_tensors(scan.axial()))
    inputs = as_nibabel(scan) if args.findings else {"hu": hu.numpy(), "spacing": spacing.numpy()}
    rivals = {"eager": partial(detector, scan) if args.findings else partial(detector.pipeline, hu, spacing)}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.formats:
            path = Path(args.exports or folder, f"{'findings' if args.findings else 'forward'}.{name}")
            rivals[name] = partial(exported(path, name, args.findings), inputs)
    with torch.no_grad():
        seconds = median_seconds(rivals, args.rounds)
    for name, value in seconds.items():
        print(f"{name}: {value:.2f} s, {value / seconds['eager']:.2f} times eager")
