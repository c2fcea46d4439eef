"""How well the nodules that a model finds are outlined, measured and described."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nodulenet.core.nodule import Nodule
from nodulenet.core.nodule_outputs import BUILT_IN, TYPE, Output, Value
from nodulenet.core.scan import Grid
from nodulenet.evaluation.roc import roc_of
from nodulenet.io.marks import Annotation
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.labels import label_of

_PERCENT = 100


class Measured(NamedTuple):
    """A listed nodule, and the best finding on it."""

    nodule: Annotation
    found: Nodule
    dice: float | None


def _dice(case: CachedCase, label: int, found: Nodule, grid: Grid) -> float:
    """Of a finding on the scan's own `grid`, against the cached mask."""
    voxels = case.grid.to_voxels(grid.to_world(np.argwhere(found.mask) + found.mask_start + 0.5))
    labels = case.labels()
    is_true = labels[tuple(voxels.astype(int).clip(0, np.subtract(labels.shape, 1)).T)] == label
    true_voxels = np.count_nonzero(labels == label) * case.grid.voxel_volume / grid.voxel_volume
    return min(float(2 * is_true.sum() / (len(is_true) + true_voxels)), 1.0)


def measured(case: CachedCase, nodule: Annotation, found: Nodule, grid: Grid) -> Measured:
    """`grid` is that of the finding's mask."""
    return Measured(nodule, found, None if nodule.label is None else _dice(case, nodule.label, found, grid))


def labelled_pairs(found: Sequence[Measured], output: Output) -> list[tuple[Value, Value]]:
    """What was said and what is true of each nodule that has a label of the output's kind."""
    is_field = output == TYPE or output.name in BUILT_IN
    said = [getattr(each.found, output.name) if is_field else each.found.outputs[output.name] for each in found]
    pairs = zip(said, (label_of(each.nodule, output.name) for each in found))
    return [
        (value, true)
        for value, true in pairs
        if value is not None and true is not None and isinstance(true, str) == isinstance(value, str)
    ]


def _metric(output: Output, pairs: Sequence[tuple[Value, Value]]) -> dict[str, float]:
    """From pairs of what was said and what is true."""
    said, true = map(np.array, zip(*pairs))
    if output.kind == "classes":
        return {
            f"{output.name}_balanced_accuracy": float(
                np.mean([(said[true == kind] == kind).mean() for kind in sorted(set(true))])
            )
        }
    if output.kind == "number":
        return {f"{output.name}_mean_error": float(np.abs(said - true).mean())}
    roc = roc_of(said, true)
    return {f"{output.name}_auc": roc.area} if roc else {f"{output.name}_mean_error": float(np.abs(said - true).mean())}


def metrics_of(found: Sequence[Measured], outputs: Sequence[Output]) -> dict[str, float]:
    """By name. One that the labels cannot give is left out."""
    metrics = {}
    if dice := [each.dice for each in found if each.dice is not None]:
        metrics["dice"] = float(np.mean(dice))
    if found:
        errors = np.array([each.found.diameter_mm - each.nodule.diameter_mm for each in found])
        metrics["size_bias_mm"] = float(errors.mean())
        metrics["size_bias_percent"] = float(_PERCENT * np.median(errors / [each.nodule.diameter_mm for each in found]))
    for output in outputs:
        if pairs := labelled_pairs(found, output):
            metrics |= _metric(output, pairs)
    return metrics


def in_words(metrics: Mapping[str, float], before: Mapping[str, float] | None = None) -> str:
    """Each metric, with the starting model's if there is one."""
    parts = []
    for name, value in metrics.items():
        start = f" (was {before[name]:.3f})" if before and name in before else ""
        words = name.replace("_", " ").replace("bias mm", "bias in mm").replace("bias percent", "bias in %")
        parts.append(f"{words} {value:.3f}{start}")
    return ", ".join(parts) or "the model detected no nodule"
