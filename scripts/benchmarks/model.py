"""The model card's figures: each stage's share, masks, sizes and types, robustness, and masses.

Sensitivity comes from every validation case, crops too, and false positives from the whole chests among them.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from nodulenet import Detector, Findings, Nodule, Scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.config import DataConfig
from nodulenet.evaluation.froc import Froc, hits, match_scan
from nodulenet.evaluation.summary import summarise
from nodulenet.findings import sphere_diameter
from nodulenet.io.datasets import read_dataset
from nodulenet.io.datasets.records import LabelledScan
from nodulenet.io.marks import Annotation, Prediction
from nodulenet.scan import Grid

RNG = np.random.default_rng(0)


def marks(findings: Findings) -> list[Prediction]:
    return [Prediction(nodule.center_mm, nodule.probability) for nodule in findings]


def match(findings: Findings, truth: Annotation) -> Nodule | None:
    return next((nodule for nodule, hit in zip(findings, hits(marks(findings), [truth])) if hit), None)


def is_whole(case: LabelledScan) -> bool:
    return (case.scan.grid.spacing * case.scan.grid.shape).min() > 120


def show_curve(name: str, cases: list[LabelledScan], results: list[Findings]) -> None:
    outcomes = [
        match_scan(marks(found), case.nodules, case.ignored, is_whole(case)) for case, found in zip(cases, results)
    ]
    summary = summarise(Froc(outcomes))
    figures = {key: np.round(summary[key], 3).tolist() for key in ("cpm", "cpm_interval", "sensitivities")}
    print(name, figures, flush=True)


def show_measurements(cases: list[LabelledScan], results: list[Findings], threshold: float) -> None:
    rows, by_type = [], defaultdict(list)
    for case, found in zip(cases, results):
        for truth in case.nodules:
            if (nodule := match(found, truth)) and nodule.probability >= threshold:
                inside = case.labels == truth.label
                dice = 2 * inside[nodule.mask_region][nodule.mask].sum() / (inside.sum() + nodule.mask.sum())
                rows.append((dice, abs(nodule.diameter_mm - truth.diameter_mm), nodule.diameter_mm - truth.diameter_mm))
                by_type[truth.type].append(nodule.type == truth.type)
    for name, values in zip(("Dice", "diameter error", "diameter bias"), np.array(rows).T):
        print(f"{name}: {values.mean():.3f} +- {1.96 * values.std() / len(values) ** 0.5:.3f} (n = {len(values)})")
    print("type:", {kind: f"{sum(right)}/{len(right)}" for kind, right in by_type.items()})


def thick_slices(scan: Scan) -> Scan:
    count = max(1, round(5 / scan.grid.spacing[0]))
    hu = scan.hu[: len(scan.hu) // count * count].reshape(-1, count, *scan.hu.shape[1:]).mean(1, dtype=np.float32)
    return replace(
        scan,
        hu=hu,
        grid=Grid(hu.shape, scan.grid.to_world((count / 2, 0.5, 0.5)), scan.grid.steps * [[count], [1], [1]]),
    )


def shifted(scan: Scan) -> Scan:
    hu = scan.hu[1:, 3:, 5:]
    return replace(scan, hu=hu, grid=scan.grid.crop((1, 3, 5), hu.shape))


def mirrored(detect: Callable[[Scan], Findings], scan: Scan) -> Findings:
    """Detects in the mirror image, and mirrors the findings back."""
    found, twice = (
        detect(replace(scan, hu=scan.hu[:, :, ::-1])),
        2 * scan.grid.to_world(np.divide(scan.grid.shape, 2))[0],
    )
    return replace(
        found, nodules=tuple(replace(n, center_mm=(twice - n.center_mm[0], *n.center_mm[1:])) for n in found)
    )


def cropped(scan: Scan, centre: tuple[float, ...]) -> Scan:
    low, high = (np.clip(scan.grid.to_voxels(centre) + mm / scan.grid.spacing, 0, None).astype(int) for mm in (-18, 22))
    hu = scan.hu[tuple(map(slice, low, high))]
    return replace(scan, hu=hu, grid=scan.grid.crop(low, hu.shape))


def show_robustness(detector: Detector, chests: list[LabelledScan]) -> None:
    def detect(scan: Scan) -> Findings:
        return detector(scan, 0)

    ways = {
        "as it is": detect,
        "noise of 50 HU": lambda scan: detect(
            replace(scan, hu=scan.hu + 50 * RNG.standard_normal(scan.hu.shape, np.float32))
        ),
        "5 mm slices": lambda scan: detect(thick_slices(scan)),
        "mirrored": lambda scan: mirrored(detect, scan),
        "shifted": lambda scan: detect(shifted(scan)),
        "no lung filter": lambda scan: detector(scan, 0, whole_volume=True),
    }
    for name, way in ways.items():
        outcomes = [match_scan(marks(way(case.scan)), case.nodules, case.ignored) for case in chests]
        scores = np.concatenate([outcome.nodule_scores for outcome in outcomes]).round(2)
        false = {c.scan.id: int((o.false_scores >= detector.threshold_for()).sum()) for c, o in zip(chests, outcomes)}
        print(f"{name}: nodules score {scores.tolist()}; false positives {false}", flush=True)
    in_crops = [match(detect(cropped(case.scan, truth.center_mm)), truth) for case in chests for truth in case.nodules]
    print("in 40 mm crops: nodules score", [nodule and round(nodule.probability, 2) for nodule in in_crops])


def with_mass(scan: Scan, diameter: float) -> tuple[Scan, Annotation]:
    """A lobulated solid mass, at a random place that is almost all lung."""
    reach = np.ceil(0.75 * diameter / scan.grid.spacing).astype(int)
    offsets = (np.moveaxis(np.indices(2 * reach), 0, -1) + 0.5 - reach) * scan.grid.spacing
    lobes = ndimage.zoom(RNG.normal(size=(6, 6, 6)), 2 * reach / 6, order=2)
    share = np.clip(0.5 + (diameter / 2 * (1 + 0.08 * lobes) - np.linalg.norm(offsets, axis=-1)) / 2, 0, 1)
    while True:
        low = RNG.integers(0, scan.grid.shape - 2 * reach)
        region = tuple(map(slice, low, low + 2 * reach))
        under = scan.hu[region][share > 0.5]
        if np.mean(under < -600) > 0.85 and -920 < np.median(under) < -700:
            break
    hu = scan.hu.astype(np.float32)
    hu[region] += share * np.clip(RNG.normal(35, 20, share.shape) - hu[region], 0, None)
    centre = scan.grid.to_world(low + np.add(ndimage.center_of_mass(share), 0.5))
    return replace(scan, hu=hu), Annotation(tuple(centre), sphere_diameter(share.sum() * scan.grid.voxel_volume))


def show_masses(detector: Detector, chests: list[LabelledScan]) -> None:
    for diameter in (35, 45, 60, 75):
        results = []
        for scan, truth in (with_mass(case.scan, diameter) for case in chests):
            nodule = match(detector(scan), truth)
            seen = f"{nodule.diameter_mm:.0f} mm at {nodule.probability:.2f}" if nodule else "missed"
            results.append(f"{truth.diameter_mm:.0f} mm: {seen}")
        print("masses of", "; ".join(results), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a LUNA16-style folder with masks and a `val` split")
    parser.add_argument("--model", type=Path)
    args = parser.parse_args()
    keep_freed_memory()
    detector = Detector.load(args.model)
    cases = [record.load() for record in read_dataset(DataConfig(root=args.data)).records if record.split == "val"]
    results = [detector(case.scan, 0) for case in cases]
    show_curve("both stages", cases, results)
    show_measurements(cases, results, detector.threshold_for(false_positives=2))
    chests = list(filter(is_whole, cases))
    show_robustness(detector, chests)
    show_masses(detector, chests)
    detector.detection.screening_weight = 1.0
    show_curve("screening alone", cases, [detector(case.scan, 0) for case in cases])
