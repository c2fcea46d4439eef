"""What bfloat16 changes against float32, on the validation split. A processor without it emulates it, slowly."""

import argparse
from pathlib import Path

import numpy as np
from model import held_out, show_curve

from nodulenet import Detector
from nodulenet.base.allocator import keep_freed_memory

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a LUNA16-style folder with a `val` split")
    keep_freed_memory()
    trials = held_out(parser.parse_args().data, None)
    results = {}
    for precision in ("float32", "bfloat16"):
        detector = Detector.load(precision=precision)
        results[precision] = [detector(case.scan, 0) for _, case in trials]
        show_curve(precision, trials, results[precision])

    changes = []
    for exact, fast in zip(*results.values()):
        for nodule in (nodule for nodule in exact if nodule.probability >= detector.threshold_for()):
            twin = min(fast, key=lambda other: np.linalg.norm(np.subtract(other.center_mm, nodule.center_mm)))
            changes.append((twin.probability - nodule.probability, twin.exact_volume_mm3 / nodule.exact_volume_mm3 - 1))
    for name, sizes, limit in zip(("score", "volume, as a share"), np.abs(changes).T, (0.02, 0.01)):
        beyond = f"{(sizes > limit).sum()} of {len(sizes)} beyond {limit}"
        print(f"{name}: median change {np.median(sizes):.4f}, largest {sizes.max():.4f}, {beyond}")
