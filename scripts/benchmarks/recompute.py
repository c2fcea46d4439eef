"""Peak memory and time of a training step, for each `model.recompute_segment`. Linux only."""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path

import torch

from nodulenet import NoduleNet
from nodulenet.allocator import keep_freed_memory
from nodulenet.io.config_file import load_config
from nodulenet.model.recompute import set_recompute_segment
from nodulenet.training import PatchDataset, collate


def timed_step(path: Path) -> Callable[[int], float]:
    """From a segment's length to the seconds of one forward and backward pass."""
    config = load_config(path, ["data.format=phantoms", "train.batch_size=2", "train.negative_rois=8"])
    model = NoduleNet(config.model)
    model.roi_sampler.negative_rois = config.train.negative_rois
    torch.manual_seed(0)
    images, targets = collate(list(PatchDataset(config, length=2)))

    def step(segment: int) -> float:
        set_recompute_segment(model, segment)
        started = time.perf_counter()
        sum(model(images, targets).values()).backward()
        return time.perf_counter() - started

    return step


def peak_gigabytes(path: Path, segment: int) -> float:
    timed_step(path)(segment)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def fastest_seconds(path: Path, segments: list[int], steps: int) -> list[float]:
    """They take turns, since a machine's speed drifts."""
    keep_freed_memory()  # as training does
    step = timed_step(path)
    rounds = [[step(segment) for segment in segments] for _ in range(steps)]
    return [min(times) for times in zip(*rounds)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=Path(__file__).parents[2] / "configs/luna16.yaml")
    parser.add_argument("--segments", type=int, nargs="+", default=[1, 2, 3, 6])
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    segments = [0, *args.segments]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # a fresh process, a fresh peak
        peaks = [pool.apply(peak_gigabytes, (args.config, segment)) for segment in segments]
    times = fastest_seconds(args.config, segments, args.steps)
    for segment, memory, seconds in zip(segments, peaks, times):
        changes = f"{memory / peaks[0] - 1:+.0%} memory, {seconds / times[0] - 1:+.0%} time"
        print(f"s = {segment}: {memory:.2f} GB, {seconds:.2f} s ({changes})")
