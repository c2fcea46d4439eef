"""The loop from review to a better model: a kind of false mark is rejected in some scans, and counted in others.

The false marks are hollow balls, which stand for whatever a site does not want reported. Every scan is a phantom.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from nodulenet import Detector, Scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.batch import Options, predict_batch
from nodulenet.core.phantom import Phantom, ellipsoid_share, make_phantom
from nodulenet.io.config_file import load_config
from nodulenet.reporting.nifti import write_nifti
from nodulenet.review.dataset import make_dataset
from nodulenet.review.requests import Decision
from nodulenet.review.web.review_service import ReviewService
from nodulenet.training.runs import train

NODULES = 3


def chest(seed: int) -> Phantom:
    """Its first three balls are nodules, and the other three are hollow."""
    diameters = np.random.default_rng(seed).uniform([6] * NODULES + [9] * 3, 14)
    phantom = make_phantom(seed, tuple(diameters), (150, 170, 250), (1.5, 1.0, 1.0))
    hu = phantom.scan.hu.astype(np.float32)
    for centre, diameter in zip(phantom.centers_mm[NODULES:], diameters[NODULES:]):
        region, share = ellipsoid_share(phantom.scan.grid, centre, np.full(3, 0.3 * diameter))
        hu[region] -= 950 * share
    return replace(phantom, scan=Scan(hu.round().astype(np.int16), phantom.scan.grid, f"chest{seed}"))


def ball_at(phantom: Phantom, point: tuple[float, ...]) -> int | None:
    within = np.linalg.norm(phantom.centers_mm - point, axis=1) < phantom.diameters_mm / 2
    return int(within.argmax()) if within.any() else None


def show(name: str, detector: Detector, phantoms: list[Phantom]) -> None:
    balls = [ball for each in phantoms for ball in {ball_at(each, n.center_mm) for n in detector(each.scan)} - {None}]
    nodules = sum(ball < NODULES for ball in balls)
    print(f"{name}: {nodules} nodules and {len(balls) - nodules} hollow balls, of {3 * len(phantoms)} each")


def review(results: Path, phantoms: list[Phantom]) -> None:
    review_service = ReviewService(results, "the benchmark")
    for phantom in phantoms:
        for item in review_service.conclusion(phantom.scan.id).readable.items:
            action = "accept" if ball_at(phantom, item.nodule.center_mm) in range(NODULES) else "reject"
            review_service.decide(phantom.scan.id, Decision(action=action, id=item.nodule.id))
        review_service.decide(phantom.scan.id, Decision(action="fully read"))
    review_service.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="keep the fine-tuned model here")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    count = 2 if args.tiny else 8
    shorter = ["train.steps=1", "train.batch_size=2", "train.workers=0"] if args.tiny else []
    keep_freed_memory()
    reviewed = [chest(seed) for seed in range(count)]
    others = [chest(seed) for seed in range(count, 3 if args.tiny else 2 * count)]
    start = Detector.load()
    with tempfile.TemporaryDirectory() as name:
        for each in reviewed:
            write_nifti(Path(name, "scans", f"{each.scan.id}.nii.gz"), each.scan.hu, each.scan.grid)
        predict_batch(Path(name, "scans"), Path(name, "out"), start, Options(write="json"))
        review(Path(name, "out"), reviewed)
        config = load_config(
            make_dataset(Path(name, "out"), Path(name, "set")).config, [f"data.cache={name}/cache", *shorter]
        )
        tuned = Detector.load(train(config, args.output or Path(name, "run")))
    show("before", start, others)
    show("after", tuned, others)
