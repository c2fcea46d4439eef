"""`nodulenet predict` as a whole process and stage by stage; beside another install, and MONAI's nodule network.

The peer needs `pip install monai torchvision`. Linux only.
"""

import argparse
import compileall
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from timing import median_seconds

from nodulenet import Scan, read_scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.core.phantom import make_phantom
from nodulenet.model.pipeline.resample import resample

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.dicom import save, slices_of

ROOT = Path(__file__).parents[2]
EXTENT_MM = np.array([350.0, 420, 420])
BATCH = 11
PEER_SPACING = (1.25, 0.703, 0.703)
PEER_PATCH = (192, 192, 80)


def on_the_benchmark_grid(scan: Scan, slices: int = 140) -> Scan:
    """The scan at its true size, in the middle of the benchmark's field of view."""
    scan = scan.axial()
    shape = [slices, 512, 512]
    spacing = EXTENT_MM / shape
    start = (scan.grid.spacing * scan.grid.shape - EXTENT_MM) / 2 / spacing
    hu = torch.from_numpy(scan.hu.clip(-1024))
    step = spacing / scan.grid.spacing
    values = resample(hu, torch.tensor(start).float(), torch.tensor(step).float(), shape)
    return Scan.from_array(values.round().short().numpy(), spacing_zyx=spacing)


def process(*arguments: object, checkout: Path | None = None) -> tuple[float, float]:
    """Seconds and peak gigabytes. It is started by a small process, since a child's peak begins at its parent's."""
    starter = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[1:][1].ru_maxrss)"
    command = [sys.executable, "-Sc", starter, sys.executable, *map(str, arguments)]
    started = time.perf_counter()
    result = subprocess.run(command, cwd=checkout, capture_output=True)
    seconds = time.perf_counter() - started
    assert b"error" not in result.stderr.lower(), result.stderr
    return seconds, int(result.stdout.split()[-1]) / 1e6


def predict(inputs: list[Path], checkout: Path | None = None, write: str = "csv,json,mask") -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as output:
        return process("-m", "nodulenet", "predict", *inputs, "-o", output, "--write", write, checkout=checkout)


def in_turns(runs: dict, rounds: int) -> list[float]:
    """Prints and returns each one's median seconds. They take turns, since a machine's speed drifts."""
    measured = {name: [] for name in runs}
    order = np.random.default_rng(0)  # A process is faster after one that has just freed much memory.
    for _ in range(rounds):
        for name in order.permutation(list(runs)):
            measured[name].append(runs[name]())
    seconds, memory = np.array(list(measured.values())).transpose(2, 0, 1)
    for name, times, peaks in zip(runs, seconds, memory):
        print(f"{name}: {np.median(times):.2f} s ({times.min():.2f} to {times.max():.2f}), {peaks.max():.2f} GB")
    return np.median(seconds, 1).tolist()


def show_stages(series: Path, checkouts: list[Path | None], rounds: int) -> None:
    """Medians of cold processes. With a second checkout, each stage's time as a share of that one's."""

    def timed(checkout: Path | None) -> dict[str, float]:
        command = [sys.executable, Path(__file__).with_name("stages.py").resolve(), series]
        return json.loads(subprocess.run(command, cwd=checkout or ROOT, capture_output=True, check=True).stdout)

    runs = [[timed(checkout) for checkout in checkouts] for _ in range(rounds)]
    print(f"{'stage':40}{'seconds':>8}" + f"{'other':>8}{'ratio':>8}" * (len(checkouts) - 1))
    for stage in runs[0][0]:
        ours, *others = np.median([[each[stage] for each in run] for run in runs], 0)
        print(f"{stage:40}{ours:8.2f}" + "".join(f"{other:8.2f}{ours / other:8.2f}" for other in others))


def processor() -> str:
    fields = dict(re.findall(r"(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return f"{os.cpu_count()} cores of {fields.get('model name')}, family {fields.get('cpu family')}"


def peer_seconds() -> float:
    from monai.apps.detection.networks.retinanet_network import RetinaNet, resnet_fpn_feature_extractor
    from monai.networks.nets import resnet50

    backbone = resnet50(spatial_dims=3, n_input_channels=1, conv1_t_stride=[2, 2, 1], conv1_t_size=[7, 7, 7])
    network = RetinaNet(3, 1, 3, resnet_fpn_feature_extractor(backbone, 3, False, [1, 2])).eval()
    with torch.no_grad():
        seconds = median_seconds({"": lambda: network(torch.zeros(1, 1, *PEER_PATCH))}, rounds=1)[""]
    return seconds * math.prod(EXTENT_MM / PEER_SPACING) / math.prod(PEER_PATCH)


def copies(series: Path, count: int) -> list[Path]:
    folders = [series.with_name(f"copy{count}-{index}") for index in range(count)]
    for folder in folders:
        folder.mkdir()
        for path in series.iterdir():
            os.link(path, folder / path.name)
    return folders


def show_scaling(scan: Scan, series: Path, single: float, count: int) -> None:
    longer = Scan.from_array(np.tile(scan.hu, (10, 1, 1)), spacing_zyx=scan.grid.spacing)
    seconds, memory = predict([save(slices_of(longer), series.with_name("long"))])
    print(f"ten times as long, {longer.hu.nbytes / 1e9:.2f} GB: {seconds / single:.1f} times the time, {memory:.2f} GB")
    seconds, memory = predict(copies(series, count))
    print(f"{count} scans in one process: {seconds / count:.2f} s each, {memory:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", help="a chest CT to put on the benchmark's grid (default: a phantom)")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version, with its operators built")
    parser.add_argument("--scaling", type=int, metavar="N", help="also time a long scan, and a batch of N")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    keep_freed_memory()
    given = read_scan(args.scan) if args.scan else make_phantom(extent_mm=(330, 280, 400)).scan
    chest = given if args.tiny else on_the_benchmark_grid(given)
    count = 2 if args.tiny else BATCH
    versions = {"": None} | ({", the other version": args.against} if args.against else {})
    for checkout in versions.values():  # as pip does on installing
        compileall.compile_dir((checkout or ROOT) / "nodulenet", quiet=1)
    print(processor())
    with tempfile.TemporaryDirectory() as name:
        series = save(slices_of(chest), Path(name, "series"))
        runs = {f"one scan{label}": partial(predict, [series], checkout) for label, checkout in versions.items()}
        runs["with the HTML report"] = partial(predict, [series], write="csv,json,mask,html")
        runs[f"importing torch {torch.__version__}"] = partial(process, "-c", "import os, torch; os._exit(0)")
        single = in_turns(runs, 1 if args.tiny else 7)[0]
        batch = copies(series, count)
        runs = {f"{count} scans{label}": partial(predict, batch, checkout) for label, checkout in versions.items()}
        in_turns(runs, 1 if args.tiny else 3)
        show_stages(series, list(versions.values()), 1 if args.tiny else 5)
        if not args.tiny and find_spec("monai") and find_spec("torchvision"):
            peer = peer_seconds()
            print(f"MONAI's network, scaled from one patch: {peer:.0f} s, {peer / single:.0f} times ours")
        if args.scaling:
            show_scaling(chest, series, single, args.scaling)
