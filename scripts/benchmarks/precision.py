"""What bfloat16 and int8 change against float32, on the validation split. A processor that lacks one is slow in it."""

import argparse
from pathlib import Path

import numpy as np
from model import Trial, held_out, show_curve

from nodulenet import Detector, Findings
from nodulenet.allocator import keep_freed_memory

PRECISIONS = ("bfloat16", "int8")


def results_in(precision: str, trials: list[Trial]) -> list[Findings]:
    detector = Detector.load(precision=precision)
    results = [detector(case.scan, 0) for _, case in trials]
    show_curve(precision, trials, results)
    return results


def show_changes(exact_results: list[Findings], fast_results: list[Findings], threshold: float) -> None:
    changes = []
    lost = []
    for exact, fast in zip(exact_results, fast_results):
        for nodule in (nodule for nodule in exact if nodule.probability >= threshold):
            distances = [np.linalg.norm(np.subtract(other.center_mm, nodule.center_mm)) for other in fast]
            if min(distances, default=np.inf) > nodule.diameter_mm / 2:
                lost.append(round(nodule.probability, 2))
                continue
            twin = fast[int(np.argmin(distances))]
            changes.append((twin.probability - nodule.probability, twin.exact_volume_mm3 / nodule.exact_volume_mm3 - 1))
    print(f"  scores of the findings that are lost: {lost}")
    for name, sizes, limit in zip(("score", "volume, as a share"), np.abs(changes).T, (0.02, 0.01)):
        beyond = f"{(sizes > limit).sum()} of {len(sizes)} beyond {limit}"
        print(f"  {name}: median change {np.median(sizes):.4f}, largest {sizes.max():.4f}, {beyond}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a LUNA16-style folder with a `val` split")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    args = parser.parse_args()
    keep_freed_memory()
    trials = held_out(args.data, None)
    exact_results = results_in("float32", trials)
    for precision in args.precisions:
        show_changes(exact_results, results_in(precision, trials), trials[0][0].threshold_for())
