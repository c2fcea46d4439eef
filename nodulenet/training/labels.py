"""From the columns that a config names, and what the data holds in them, to a model's outputs."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from nodulenet.core.errors import DataError, UsageError, listing
from nodulenet.core.nodule import Nodule
from nodulenet.core.nodule_outputs import BUILT_IN, TYPE, Output, Value
from nodulenet.io.columns import plain_name
from nodulenet.io.marks import POSITION_COLUMNS, Annotation

_MOST_CLASSES = 20
_HOW_TO_RENAME = "Give the column another name, as with data.columns={malignant: label}."
_INNER_NAMES = (
    "boxes",
    "scores",
    "masks",
    "types",
    "lungs",
    "tight",
    "solid_share",
    "proposal",
    "agreement",
    "ignore_boxes",
    "ignore_mask",
    "slice_mm",
    "zoom",
    "scan_id",
    "twin_of",
    "box",
    "roi",
    "remark",
    "notice",
)


def label_of(nodule: Annotation, name: str) -> Value | None:
    """The nodule's value in the column `name`, or None if it has none."""
    return nodule.values.get(plain_name(name))


def _from_labels(name: str, labels: list[Value]) -> Output:
    numbers = [label for label in labels if not isinstance(label, str)]
    words = sorted({label for label in labels if isinstance(label, str)})
    if numbers and words:
        raise DataError(f"The column '{name}' holds both numbers and words ({listing(words)}). Use one or the other.")
    if len(words) > _MOST_CLASSES:
        raise DataError(f"The column '{name}' has {len(words)} different words, and {_MOST_CLASSES} can be learnt.")
    if set(labels) <= {0, 1}:
        return Output(name=name, kind="probability")
    if name in BUILT_IN:
        raise DataError(f"The column '{name}' must hold yes or no, or 1 or 0.")
    if words:
        return Output(name=name, kind="classes", classes=tuple(words))
    return Output(name=name, kind="number", mean=float(np.mean(numbers)), spread=float(np.std(numbers)))


def _taken_names() -> set[str]:
    """What results and the pipeline already call something else."""
    names = [field.name for field in fields(Nodule)]
    names += [*POSITION_COLUMNS, *_INNER_NAMES]
    return {plain_name(name) for name in names} - set(BUILT_IN)


def declare_outputs(names: Sequence[str], nodules: list[Annotation], inherited: Sequence[Output]) -> tuple[Output, ...]:
    """An output that the data cannot teach is kept if the starting model has it; a built-in one is else left out."""
    taken = _taken_names()
    known = {output.name: output for output in inherited}
    outputs = [TYPE]
    for name in dict.fromkeys(name for name in names if name != TYPE.name):
        if plain_name(name) in taken:
            raise UsageError(f"model.outputs names '{name}', which results already have. {_HOW_TO_RENAME}")
        labels = [label for nodule in nodules if (label := label_of(nodule, name)) is not None]
        if len(set(labels)) > 1:
            outputs.append(_from_labels(name, labels))
        elif name in known:
            outputs.append(known[name])
        elif name not in BUILT_IN:
            columns = listing(sorted({column for nodule in nodules for column in nodule.values})) or "none"
            raise DataError(
                f"model.outputs names '{name}', and the training nodules have no two different values of it. "
                f"Their columns are: {columns}."
            )
    return tuple(outputs)
