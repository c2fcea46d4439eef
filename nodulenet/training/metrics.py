"""How well the nodules that a model finds are outlined, measured and described."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from nodulenet.core.nodule import sphere_diameter
from nodulenet.core.nodule_outputs import Output, Value
from nodulenet.evaluation.roc import roc_of
from nodulenet.io.marks import Annotation
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.labels import label_of

_PERCENT = 100


class Measured(NamedTuple):
    """What a model says of a listed nodule that it has found."""

    nodule: Annotation
    diameter_mm: float
    dice: float | None
    values: dict[str, Value]


def _dice(case: CachedCase, label: int, box: np.ndarray, shares: np.ndarray, volume_voxels: float) -> float:
    """With as many voxels as the volume has, as a result's mask does."""
    low = np.floor(box[:3]).clip(0, case.grid.shape).astype(int)
    high = np.ceil(box[3:]).clip(0, case.grid.shape).astype(int)
    truth = case.labels(tuple(map(slice, low, high))).ravel() == label
    cells = (np.indices(high - low).reshape(3, -1).T + low + 0.5 - box[:3]) / (box[3:] - box[:3]) * shares.shape - 0.5
    fullest = np.argsort(-ndimage.map_coordinates(shares, cells.T, order=1, mode="grid-constant"))[
        : round(volume_voxels)
    ]
    return float(2 * truth[fullest].sum() / max(len(fullest) + np.count_nonzero(case.labels() == label), 1))


def measured(
    case: CachedCase, nodule: Annotation, row: Mapping[str, np.ndarray], outputs: Sequence[Output]
) -> Measured:
    """From the pipeline's row for the nodule's best mark."""
    box = row["boxes"].astype(float)
    volume_voxels = float(row["masks"].mean() * np.prod(box[3:] - box[:3]))
    dice = None if nodule.label is None else _dice(case, nodule.label, box, row["masks"], volume_voxels)
    values = {output.name: output.value(row[output.name]) for output in outputs}
    return Measured(nodule, sphere_diameter(volume_voxels * case.grid.voxel_volume), dice, values)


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
        errors = np.array([each.diameter_mm - each.nodule.diameter_mm for each in found])
        metrics["size_bias_mm"] = float(errors.mean())
        metrics["size_bias_percent"] = float(_PERCENT * np.median(errors / [each.nodule.diameter_mm for each in found]))
    for output in outputs:
        labelled = ((each.values[output.name], label_of(each.nodule, output.name)) for each in found)
        if pairs := [
            (said, true)
            for said, true in labelled
            if true is not None and isinstance(true, str) == isinstance(said, str)
        ]:
            metrics |= _metric(output, pairs)
    return metrics


def in_words(metrics: Mapping[str, float], before: Mapping[str, float] | None = None) -> str:
    """Each metric, with the starting model's if there is one."""
    parts = []
    for name, value in metrics.items():
        start = f" (was {before[name]:.3f})" if before and name in before else ""
        words = name.replace("_", " ").replace("bias mm", "bias in mm").replace("bias percent", "bias in %")
        parts.append(f"{words} {value:.3f}{start}")
    return ", ".join(parts)
