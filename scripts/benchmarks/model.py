"""The model card's figures: each stage's share, masks, sizes and types, and robustness.

Sensitivity comes from every validation case, crops too, and false positives from the whole chests among them.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from nodulenet import Detector, Findings, Nodule, Scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.core.config import DataConfig
from nodulenet.core.nodule_outputs import BUILT_IN
from nodulenet.core.scan import Grid
from nodulenet.evaluation.froc import Froc, hits, match_scan
from nodulenet.evaluation.summary import summarise
from nodulenet.inference.measuring import volume_tensors
from nodulenet.io.datasets import read_dataset
from nodulenet.io.datasets.records import LabelledScan
from nodulenet.io.marks import Annotation, Prediction
from nodulenet.model.boxes import centres_of
from nodulenet.model.pipeline.candidates import candidate_boxes, candidate_logits
from nodulenet.training.data import folds_of

RNG = np.random.default_rng(0)
BAND_EDGES_MM = (5, 10)
SIZE_BANDS = ("under 5 mm", "5 to 10 mm", "10 mm and more")
Trial = tuple[Detector, LabelledScan]  # a case, and a model that was not trained on it


def marks(findings: Findings) -> list[Prediction]:
    return [Prediction(nodule.center_mm, nodule.probability) for nodule in findings]


def match(findings: Findings, truth: Annotation) -> Nodule | None:
    return next((nodule for nodule, hit in zip(findings, hits(marks(findings), [truth])) if hit), None)


def is_whole(case: LabelledScan) -> bool:
    return (case.scan.grid.spacing * case.scan.grid.shape).min() > 120


def show_curve(name: str, trials: list[Trial], results: list[Findings]) -> None:
    outcomes = [
        match_scan(marks(found), case.nodules, case.ignored, is_whole(case))
        for (_, case), found in zip(trials, results)
    ]
    summary = summarise(Froc(outcomes))
    print(name, {key: np.round(summary[key], 3).tolist() for key in ("cpm", "cpm_interval", "sensitivities")})
    chests = [(detector.threshold_for(), o) for (detector, _), o in zip(trials, outcomes) if o.is_whole]
    scores = np.concatenate([outcome.nodule_scores for _, outcome in chests]).round(2).tolist()
    found = sum((outcome.nodule_scores >= threshold).sum() for threshold, outcome in chests)
    false = [int((outcome.false_scores >= threshold).sum()) for threshold, outcome in chests]
    print(f"  whole chests, default threshold: {found} found of {scores}; false positives {false}", flush=True)


def show_measurements(trials: list[Trial], results: list[Findings]) -> None:
    rows = []
    by_size = defaultdict(list)
    by_type = defaultdict(list)
    said = defaultdict(list)
    for (detector, case), found in zip(trials, results):
        for truth in case.nodules:
            if (nodule := match(found, truth)) and nodule.probability >= detector.threshold_for(false_positives=2):
                inside = case.labels == truth.label
                dice = 2 * inside[nodule.mask_region][nodule.mask].sum() / (inside.sum() + nodule.mask.sum())
                rows.append((dice, abs(nodule.diameter_mm - truth.diameter_mm), nodule.diameter_mm - truth.diameter_mm))
                band = SIZE_BANDS[np.searchsorted(BAND_EDGES_MM, truth.diameter_mm, side="right")]
                by_size[band].append(nodule.diameter_mm - truth.diameter_mm)
                by_type[truth.type].append(nodule.type == truth.type)
                for name in BUILT_IN:
                    if name in truth.values and getattr(nodule, name) is not None:
                        said[name].append((truth.values[name], getattr(nodule, name)))
    for name, values in zip(("Dice", "diameter error", "diameter bias"), np.array(rows).T):
        print(f"{name}: {values.mean():.3f} +- {1.96 * values.std() / len(values) ** 0.5:.3f} (n = {len(values)})")
    print("  by size:", {band: f"{np.mean(errors):+.2f} (n = {len(errors)})" for band, errors in by_size.items()})
    recalls, counts = np.array([(np.mean(right), len(right)) for right in by_type.values()]).T
    margin = 1.96 * np.sqrt((recalls * (1 - recalls) / counts).sum()) / len(recalls)
    print(f"type, balanced accuracy: {recalls.mean():.3f} +- {margin:.3f}")
    print("  right:", {kind: f"{sum(right)}/{len(right)}" for kind, right in by_type.items()})
    for name, pairs in said.items():
        yes, no = (np.array([score for truth, score in pairs if truth == value]) for value in (1, 0))
        print(f"{name}: AUC {np.mean(np.sign(yes[:, None] - no) / 2 + 0.5):.3f} ({len(yes)} yes, {len(no)} no)")


def show_grading(trials: list[Trial], results: list[Findings]) -> None:
    """The stored thresholds, and what the grading threshold rests on."""
    outcomes = [match_scan(marks(found), case.nodules, case.ignored) for (_, case), found in zip(trials, results)]
    false = [outcome.false_scores for (_, case), outcome in zip(trials, outcomes) if is_whole(case)]
    scores = np.concatenate([outcome.nodule_scores for outcome in outcomes])
    cut = trials[0][0].grading_threshold
    graded = f"{(scores >= cut).sum()} of {len(scores)} nodules are graded at {cut}"
    thresholds = trials[0][0].model.card.calibration.thresholds
    print("stored thresholds, by false positives per scan:", {rate: round(cut, 3) for rate, cut in thresholds.items()})
    print(f"grading: the whole chests' best false mark scores {np.concatenate(false).max(initial=0):.3f}; {graded}")


def show_graded(trials: list[Trial], results: list[Findings]) -> None:
    """What decides a category: whether large nodules are graded, and whether the calls on them can be trusted."""
    large = []
    calls = defaultdict(list)
    for (detector, case), found in zip(trials, results):
        for truth in case.nodules:
            nodule = match(found, truth)
            is_graded = nodule is not None and nodule.probability >= detector.grading_threshold
            if truth.diameter_mm >= BAND_EDGES_MM[-1]:
                large.append(is_graded)
            if not is_graded:
                print(
                    f"  not graded: {case.scan.id}, {truth.diameter_mm:.1f} mm, {lost_at(detector, case.scan, truth)}"
                )
                continue
            calls["sub-solid"].append((truth.type != "solid", nodule.type != "solid"))
            if "spiculated" in truth.values and nodule.spiculated is not None:
                calls["spiculated"].append((truth.values["spiculated"] == 1, nodule.spiculated >= 0.5))
    print(f"graded: {sum(large)} of {len(large)} nodules of {SIZE_BANDS[-1]}")
    for name, pairs in calls.items():
        true, called = np.array(pairs).T
        print(f"{name}, among the graded: {called.sum()} calls, {true.sum()} true, {(true & called).sum()} both")


@torch.no_grad()
def lost_at(detector: Detector, scan: Scan, truth: Annotation) -> str:
    """What each stage made of a nodule."""
    pipeline = detector.pipeline
    axial = scan.axial()
    hu, spacing = (tensor.to(detector.device) for tensor in volume_tensors(axial))
    candidates = pipeline.propose(hu, spacing, pipeline.lungs(hu, spacing))
    centres = axial.grid.to_world((centres_of(candidate_boxes(candidates)) / spacing).cpu().numpy())
    own = candidates[torch.from_numpy(np.linalg.norm(centres - truth.center_mm, axis=1) < truth.diameter_mm / 2)]
    if not len(own):
        return "never proposed"
    objectness = candidate_logits(own).sigmoid().max()
    score = pipeline.score_candidates(hu, spacing, own).sigmoid().max()
    return f"proposed with an objectness of {objectness:.2f}, and scored {score:.2f} with the RoI head"


def noisy(scan: Scan) -> Scan:
    return replace(scan, hu=scan.hu + 50 * RNG.standard_normal(scan.hu.shape, np.float32))


def thick_slices(scan: Scan, step_mm: float = 5) -> Scan:
    count = max(1, round(step_mm / scan.grid.spacing[0]))
    hu = scan.hu[: len(scan.hu) // count * count].reshape(-1, count, *scan.hu.shape[1:]).mean(1, dtype=np.float32)
    return replace(
        scan,
        hu=hu,
        grid=Grid(hu.shape, scan.grid.to_world((count / 2, 0.5, 0.5)), scan.grid.steps * [[count], [1], [1]]),
    )


def shifted(scan: Scan, voxels: Sequence[int] = (1, 3, 5)) -> Scan:
    hu = scan.hu[tuple(slice(first, None) for first in voxels)]
    return replace(scan, hu=hu, grid=scan.grid.crop(voxels, hu.shape))


def in_the_mirror(detector: Detector, scan: Scan) -> Findings:
    """Detects in the mirror image, and mirrors the findings back."""
    scan = scan.axial()
    found = detector(replace(scan, hu=scan.hu[:, :, ::-1]), 0)
    twice = 2 * scan.grid.to_world(np.divide(scan.grid.shape, 2))[0]
    nodules = (replace(nodule, center_mm=(twice - nodule.center_mm[0], *nodule.center_mm[1:])) for nodule in found)
    return replace(found, nodules=tuple(nodules))


def cropped(scan: Scan, centre: tuple[float, ...]) -> Scan:
    low, high = (np.clip(scan.grid.to_voxels(centre) + mm / scan.grid.spacing, 0, None).astype(int) for mm in (-18, 22))
    hu = scan.hu[tuple(map(slice, low, high))]
    return replace(scan, hu=hu, grid=scan.grid.crop(low, hu.shape))


def show_robustness(trials: list[Trial]) -> None:
    ways = {
        "noise of 50 HU": lambda detector, scan: detector(noisy(scan), 0),
        "5 mm slices": lambda detector, scan: detector(thick_slices(scan), 0),
        "mirrored": in_the_mirror,
        "shifted": lambda detector, scan: detector(shifted(scan), 0),
        "no lung filter": lambda detector, scan: detector(scan, 0, whole_volume=True),
    }
    for name, way in ways.items():
        show_curve(name, trials, [way(detector, case.scan) for detector, case in trials])
    in_crops = [
        match(detector(cropped(case.scan, truth.center_mm), 0), truth)
        for detector, case in trials
        if is_whole(case)
        for truth in case.nodules
    ]
    print("the chests' nodules in 40 mm crops:", [nodule and round(nodule.probability, 2) for nodule in in_crops])


def held_out(data: Path, model: Path | None) -> list[Trial]:
    records = read_dataset(DataConfig(root=data)).records
    if model is None or model.is_file():
        detector = Detector.load(model)
        return [(detector, record.load()) for record in records if record.split == "val"]
    detectors = {int(path.name[5:]): Detector.load(path / "model.safetensors") for path in model.glob("fold-*")}
    folds = folds_of(records, DataConfig(folds=len(detectors)))
    return [(detectors[folds[record.id]], record.load()) for record in records if record.id in folds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a LUNA16-style folder with masks and a `val` split")
    parser.add_argument("--model", type=Path, help="a model file, or the folder of a finished cross-validation")
    parser.add_argument("--robustness", action="store_true", help="also try disturbed scans and crops")
    args = parser.parse_args()
    keep_freed_memory()
    trials = held_out(args.data, args.model)
    results = [detector(case.scan, 0) for detector, case in trials]
    show_curve("both stages", trials, results)
    show_measurements(trials, results)
    show_grading(trials, results)
    show_graded(trials, results)
    if args.robustness:
        show_robustness(trials)
    for detector, _ in trials:
        detector.pipeline.scorer.proposal_weight = 1.0
    show_curve("the proposal stage alone", trials, [detector(case.scan, 0) for detector, case in trials])
