"""Peak memory and time of a training step, for each `model.recompute_segment`. Linux only."""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path

from nodulenet.core.nodule_outputs import TYPE
from nodulenet.datasets import read_dataset
from nodulenet.io.config_file import load_config
from nodulenet.model.network import NoduleNet
from nodulenet.training.data import prepare_data
from nodulenet.training.objective import Objective
from nodulenet.training.sampling import PatchSampler


def measure(path: Path, segment: int, steps: int) -> tuple[float, float]:
    """The process's peak resident gigabytes, and the fastest step's seconds."""
    overrides = ["data.format=phantoms", "train.batch_size=2", f"model.recompute_segment={segment}"]
    config = load_config(path, [*overrides, "train.negative_rois=8"])
    sampler = PatchSampler(prepare_data(config, read_dataset(config.data)).train, config)
    objective = Objective(NoduleNet(config.model), config, [TYPE], [sampler.class_shares(TYPE)])
    batch = sampler[0]
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        sum(objective(batch, 1.0).values()).backward()
        seconds.append(time.perf_counter() - started)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, min(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=Path(__file__).parents[2] / "configs/luna16.yaml")
    parser.add_argument("--segments", type=int, nargs="+", default=[1, 2, 3, 6])
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # a fresh process, a fresh peak
        results = {s: pool.apply(measure, (args.config, s, args.steps)) for s in [0, *args.segments]}
    for segment, (memory, seconds) in results.items():
        changes = f"{memory / results[0][0] - 1:+.0%} memory, {seconds / results[0][1] - 1:+.0%} time"
        print(f"s = {segment}: {memory:.2f} GB, {seconds:.2f} s ({changes})")
