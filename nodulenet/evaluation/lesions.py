"""What became of each reference lesion and of each mark, and where a model fails."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from nodulenet.core.nodule import Nodule, Point
from nodulenet.core.scan import Grid
from nodulenet.core.words import StrEnum
from nodulenet.evaluation.froc import ScanOutcome, hits, match_scan
from nodulenet.evaluation.intervals import wilson
from nodulenet.io.marks import UNLABELLED, Annotation, Prediction

_SIZE_EDGES_MM = (6, 10, 20, 30)
_STEP_EDGES_MM = (1.5, 3.5)
_MOST_GROUPS = 12
_QUARTILES = (25, 50, 75)
_UNKNOWN = "unknown"
Value = float | str


class LesionStatus(StrEnum):
    """Of a lesion, or of a mark on none."""

    FOUND = "found"
    MISSED = "missed"
    FALSE = "false"


@dataclass(frozen=True)
class Lesion:
    """A row of `lesions.csv`. Position and diameter are the reference's, or else the false mark's."""

    scan_id: str
    status: LesionStatus
    center_mm: Point
    diameter_mm: float | None
    probability: float | None = None
    dice: float | None = None
    size_error_mm: float | None = None  # the mark's diameter less the reference's
    type: str | None = None
    lobe: str | None = None
    slice_step_mm: float | None = None
    values: Mapping[str, Value] = field(default_factory=dict)  # the user's own columns
    label: int | None = None  # the reference's value among its scan's outlines
    mark: Nodule | Prediction | None = None


class ScoredScan(NamedTuple):
    """One scan's marks against its labels."""

    outcome: ScanOutcome
    lesions: list[Lesion]


def _dice(mark: Nodule, labels: np.ndarray, label: int) -> float:
    shared = np.count_nonzero(labels[mark.mask_region][mark.mask] == label)
    return round(2 * shared / (np.count_nonzero(labels == label) + int(mark.mask.sum())), 4)


def _reaching(reference: Annotation, marks: Sequence[Nodule | Prediction]) -> Annotation:
    """A point without a size is also hit by a mark that takes it in."""
    if reference.has_size:
        return reference
    around = [
        mark.diameter_mm
        for mark in marks
        if isinstance(mark, Nodule)
        and np.linalg.norm(np.subtract(mark.center_mm, reference.center_mm)) < mark.diameter_mm / 2
    ]
    return replace(reference, diameter_mm=max([reference.diameter_mm, *around]))


def _reference_row(
    name: str, reference: Annotation, mark: Nodule | Prediction | None, labels: np.ndarray | None
) -> Lesion:
    row = Lesion(
        scan_id=name,
        status=LesionStatus.FOUND if mark else LesionStatus.MISSED,
        center_mm=reference.center_mm,
        diameter_mm=reference.diameter_mm if reference.has_size else None,
        probability=mark.probability if mark else None,
        type=reference.type,
        values={column: value for column, value in reference.values.items() if column not in ("type", "diametermm")},
        label=reference.label,
        mark=mark,
    )
    if not isinstance(mark, Nodule):
        return row
    if labels is not None and reference.label is not None and mark.mask.size:
        row = replace(row, dice=_dice(mark, labels, reference.label))
    if reference.has_size:
        row = replace(row, size_error_mm=round(mark.diameter_mm - reference.diameter_mm, 2))
    return row


def _false_row(name: str, mark: Nodule | Prediction) -> Lesion:
    row = Lesion(name, LesionStatus.FALSE, mark.center_mm, None, mark.probability, mark=mark)
    return replace(row, diameter_mm=mark.diameter_mm, type=mark.type) if isinstance(mark, Nodule) else row


def score_scan(
    name: str,
    marks: Sequence[Nodule | Prediction],
    references: Sequence[Annotation],
    ignored: Sequence[Annotation],
    labels: np.ndarray | None,
    grid: Grid,
    is_partly_labelled: bool,
) -> ScoredScan:
    """By the LUNA16 rules. `labels[D, H, W]` has the references' outlines on the `grid` of the marks' masks.

    In a scan that `is_partly_labelled`, a mark on no lesion is not known to be false, and is left out. So is one
    on an `UNLABELLED` voxel. Neither kind of scan says how many false positives a whole scan has.
    """
    marks = sorted(marks, key=lambda mark: -mark.probability)
    points = [Prediction(mark.center_mm, mark.probability) for mark in marks]
    reaches = [_reaching(reference, marks) for reference in references]
    has_unlabelled = labels is not None and bool(labels.max() == UNLABELLED)
    on_lesion = hits(points, reaches)
    lesions = [
        _reference_row(name, reference, marks[own.argmax()] if own.any() else None, labels)
        for reference, own in zip(references, on_lesion.T)
    ]
    is_unknown = np.full(len(marks), is_partly_labelled)
    if labels is not None and has_unlabelled:
        voxels = grid.to_voxels(np.reshape([mark.center_mm for mark in marks], (-1, 3))).astype(int)
        is_unknown |= labels[tuple(voxels.clip(0, np.subtract(labels.shape, 1)).T)] == UNLABELLED
    is_true = on_lesion.any(1)
    lesions += [
        _false_row(name, mark) for mark in compress(marks, ~(is_true | is_unknown | hits(points, ignored).any(1)))
    ]
    counted = list(compress(points, is_true | ~is_unknown))
    return ScoredScan(match_scan(counted, reaches, ignored, not (is_partly_labelled or has_unlabelled)), lesions)


def _bands(values: Sequence[Value | None], edges: Sequence[float], unit: str = "") -> list[tuple[int, str]]:
    """For each value, its band's place in order and its name."""
    names = [f"under {edges[0]:g}{unit}", *(f"{low:g} to under {high:g}{unit}" for low, high in pairwise(edges))]
    names.append(f"{edges[-1]:g}{unit} or more")
    places = [None if value is None else int(np.digitize(float(value), edges)) for value in values]
    return [(len(names), _UNKNOWN) if place is None else (place, names[place]) for place in places]


def _kinds(values: Sequence[Value | None]) -> list[tuple[int, str]] | None:
    """Many numbers go by their quartiles. Many words, such as ids, make no groups."""
    known = {value for value in values if value is not None}
    numbers = [value for value in values if isinstance(value, int | float)]
    if len(known) <= _MOST_GROUPS:
        order = sorted(known, key=lambda value: (isinstance(value, str), value))
        names = {value: (place, value if isinstance(value, str) else f"{value:g}") for place, value in enumerate(order)}
        return [(len(order), _UNKNOWN) if value is None else names[value] for value in values]
    if any(isinstance(value, str) for value in known):
        return None
    return _bands(values, np.unique([float(f"{edge:.3g}") for edge in np.percentile(numbers, _QUARTILES)]).tolist())


def sensitivity_by(lesions: Sequence[Lesion]) -> dict[str, list[dict[str, Any]]]:
    """For size, type, lobe, slice step and each of the user's columns: the groups, each with how many were found."""
    references = [lesion for lesion in lesions if lesion.status != LesionStatus.FALSE]
    columns = dict.fromkeys(column for lesion in references for column in lesion.values)
    groupings = {
        "size": _bands([lesion.diameter_mm for lesion in references], _SIZE_EDGES_MM, " mm"),
        "type": _kinds([lesion.type for lesion in references]),
        "lobe": _kinds([lesion.lobe for lesion in references]),
        "slice step": _bands([lesion.slice_step_mm for lesion in references], _STEP_EDGES_MM, " mm"),
    }
    groupings |= {
        name: _kinds([lesion.values.get(name) for lesion in references]) for name in columns if name not in groupings
    }
    tables = {}
    for name, keys in groupings.items():
        groups = defaultdict(list)
        for key, lesion in zip(keys or (), references):
            groups[key].append(lesion.status == LesionStatus.FOUND)
        if any(group != _UNKNOWN for _, group in groups):
            tables[name] = [_group(group, found) for (_, group), found in sorted(groups.items())]
    return tables


def _group(name: str, found: list[bool]) -> dict[str, Any]:
    share = sum(found) / len(found)
    interval = wilson(share, len(found)).tolist()
    return {"group": name, "lesions": len(found), "found": sum(found), "sensitivity": share, "interval": interval}
