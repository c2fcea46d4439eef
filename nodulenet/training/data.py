"""From the config to checked training and validation cases."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, make_dataclass

import numpy as np

from nodulenet.core.config import Config, DataConfig
from nodulenet.core.errors import DataError, UsageError, listing
from nodulenet.core.nodule_outputs import Output
from nodulenet.core.words import counted
from nodulenet.evaluation.summary import seen_warnings
from nodulenet.io.datasets import Dataset, Record
from nodulenet.io.datasets.dicom_labels import BadLabelError
from nodulenet.io.datasets.masks import MaskFile
from nodulenet.io.datasets.records import ALWAYS_TRAINED, PhantomSeed
from nodulenet.io.datasets.slicer_labels import SlicerLabels
from nodulenet.io.marks import Annotation
from nodulenet.training.cache import KEY_CHARACTERS, TrainingCache
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.labels import label_of

_MOST_PROBLEMS_SHOWN = 30
_FORMAT_1_CACHE_VERSION = 1
# Format 1 hashed the way that this prints.
_Format1Mark = make_dataclass("Annotation", ["center_mm", "diameter_mm", "label", "type"])


@dataclass(frozen=True)
class TrainingData:
    """The cached cases of a run, checked and split."""

    train: list[CachedCase]
    held_out: list[CachedCase]
    seen_ids: list[str]  # of the held-out cases that the model learns from, or its starting model has learnt from
    notes: list[str]
    format_1_digest: str  # by which a checkpoint of that format knows its data

    @property
    def validation(self) -> list[CachedCase]:
        """The held-out cases that the model has never seen."""
        seen = set(self.seen_ids)
        return [case for case in self.held_out if case.id not in seen]

    def check_can_validate(self) -> None:
        """Raises `DataError` if no held-out case is unseen."""
        if not self.validation:
            raise DataError(
                "Every validation case is a scan that this model or its starting model learns from, so no score would "
                f"mean anything: {listing(self.seen_ids)}. Validate on other scans."
            )

    def report(self) -> list[str]:
        """Lines that describe both sides of the split, then the notes."""
        return [_describe("Training", self.train), _describe("Validation", self.validation), *self.notes]

    def digest(self, outputs: Sequence[Output]) -> str:
        """Changes with the content, the split, or a label that is learnt."""
        return _digest([[_content(case, outputs) for case in cases] for cases in (self.train, self.held_out)])


def _digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()


def _content(case: CachedCase, outputs: Sequence[Output]) -> list[object]:
    """Spelt out, so that a new field of some class cannot stop a stored run from resuming."""
    marks = [[_mark_content(mark, outputs) for mark in kind] for kind in (case.nodules, case.ignored, case.rejected)]
    drawing = case.drawing.name if case.drawing else None
    return [case.voxels.name, drawing, case.partly_labelled, marks]


def _mark_content(mark: Annotation, outputs: Sequence[Output]) -> tuple[object, ...]:
    labels = [label_of(mark, output.name) for output in outputs]
    return (mark.center_mm, mark.diameter_mm, mark.label, labels)


def _format_1_marks(marks: tuple[Annotation, ...] | None) -> tuple[object, ...] | None:
    if marks is None:
        return None
    return tuple(_Format1Mark(mark.center_mm, mark.diameter_mm, mark.label, mark.type) for mark in marks)


def _format_1_key(record: Record, cache: TrainingCache) -> str:
    seed = record.image.seed if isinstance(record.image, PhantomSeed) else None
    nodules = _format_1_marks(record.nodules)
    ignored = _format_1_marks(record.ignored)
    settings = (_FORMAT_1_CACHE_VERSION, cache.spacing_mm, seed, nodules, ignored, *record.drawing_settings())
    contents = cache.contents(record.image_files() + record.drawing_files())
    return _digest((settings, contents))[:KEY_CHARACTERS]


def _describe(name: str, cases: list[CachedCase]) -> str:
    nodules = [nodule for case in cases for nodule in case.nodules]
    sizes = [nodule.diameter_mm for nodule in nodules] or [0]
    chests = sum(case.has_lungs for case in cases)
    clear = sum(not case.nodules for case in cases)
    partly_labelled = sum(case.partly_labelled for case in cases)
    partly = f", {partly_labelled} partly labelled" if partly_labelled else ""
    masked = sum(nodule.label is not None for nodule in nodules)
    ignored = sum(len(case.ignored) for case in cases)
    typed = sum(nodule.type is not None for nodule in nodules)
    return (
        f"{name}: {counted(len(cases), 'case')} "
        f"({counted(chests, 'whole chest')}, {clear} without a nodule{partly}); "
        f"{counted(len(nodules), 'nodule')} of {min(sizes):.1f} to {max(sizes):.1f} mm "
        f"(median {np.median(sizes):.1f}), {masked} with a mask, {typed} with a type; "
        f"{counted(ignored, 'excluded finding')}."
    )


def _patient(record: Record) -> str:
    return record.patient or record.id


def folds_of(records: list[Record], config: DataConfig) -> dict[str, int]:
    """The data's own folds, or patients dealt out in an order that depends on nothing but their names."""
    records = [record for record in records if record.split != "test"]
    if all(record.fold is not None for record in records):
        return {record.id: record.fold or 0 for record in records}
    patients = sorted(set(map(_patient, records)), key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    dealt = {patient: index % config.folds for index, patient in enumerate(patients)}
    return {record.id: dealt[_patient(record)] for record in records}


def validation_folds(folds: dict[str, int]) -> list[int]:
    """The folds that can be held out, in order, given each case's fold."""
    return sorted(set(folds.values()) - {ALWAYS_TRAINED})


def _split(records: list[Record], config: DataConfig) -> tuple[list[Record], list[Record]]:
    records = [record for record in records if record.split != "test"]
    if config.fold is None and any(record.split == "val" for record in records):
        held_out = {record.id for record in records if record.split == "val"}
    else:
        folds = folds_of(records, config)
        chosen = min(validation_folds(folds), default=0) if config.fold is None else config.fold
        if folds and chosen not in validation_folds(folds):
            raise UsageError(f"data.fold is {chosen}, and the data's folds are {validation_folds(folds)}.")
        held_out = {name for name, fold in folds.items() if fold == chosen}
    train = [record for record in records if record.id not in held_out]
    validation = [record for record in records if record.id in held_out]
    return train, validation


def _split_problems(records: list[Record], train: list[Record], validation: list[Record]) -> list[str]:
    problems = []
    if twice := [name for name, count in Counter(record.id for record in records).items() if count > 1]:
        problems.append(f"These ids stand for more than one case: {listing(twice)}.")
    unfolded = [record.id for record in train + validation if record.fold is None]
    if 0 < len(unfolded) < len(train + validation):
        problems.append(f"Other cases have a fold, and these have none: {listing(unfolded)}.")
    test = [record for record in records if record.split == "test"]
    if both := sorted(set(map(_patient, train)) & set(map(_patient, validation + test))):
        problems.append(f"These patients are on both sides of the split: {listing(both)}.")
    if not train or not validation:
        problems.append("Training needs at least one patient to train on, and another to validate on.")
    return problems


def _is_trainable(case: CachedCase, config: Config) -> bool:
    """A trained model can also learn from a chest without nodules."""
    return bool(case.nodules) or (bool(config.train.init_from) and case.has_lungs)


def _listed_and_masked(records: list[Record], cases: dict[str, CachedCase]) -> list[CachedCase]:
    """The cases that have both a mask and a table of nodules."""
    both = [record for record in records if isinstance(record.outlines, MaskFile | SlicerLabels) and record.nodules]
    return [cases[record.id] for record in both if record.id in cases]


def _with_dropped_balls(records: list[Record], cases: dict[str, CachedCase]) -> list[CachedCase]:
    """The cases whose masks were taken to give only centres and sizes."""
    allowed = [cases[record.id] for record in records if record.drops_balls and record.id in cases]
    return [case for case in allowed if any(nodule.label is None for nodule in case.nodules)]


def _unusable(config: DataConfig, problems: list[str], flags: str) -> DataError:
    shown = problems[:_MOST_PROBLEMS_SHOWN]
    if len(problems) > len(shown):
        shown.append(f"And {len(problems) - len(shown)} more.")
    lines = "\n".join(f"- {problem}" for problem in shown)
    return DataError(f"{config.root or 'phantoms'}: the data cannot be used as it is.\n{lines}", flags)


def prepare_data(
    config: Config, dataset: Dataset, advance: Callable[[], None] = lambda: None, seen: Collection[str] = ()
) -> TrainingData:
    """Fills the cache, and raises one error that names everything wrong with the data.

    `seen` has the `reference` of each scan that the starting model has learnt from.
    """
    train, validation = _split(dataset.records, config.data)
    cache = TrainingCache(config.data.cache, config.model.spacing_mm, config.train.segmenters)
    cases, errors = cache.cases(train + validation, advance)
    left_out = {name: error for name, error in errors.items() if isinstance(error, BadLabelError)}
    train = [record for record in train if record.id not in left_out]
    validation = [record for record in validation if record.id not in left_out]
    problems = dataset.problems + [str(error) for name, error in errors.items() if name not in left_out]
    problems += _split_problems(dataset.records, train, validation)
    notes = dataset.notes + [f"{error} Its scan is left out." for error in left_out.values()]
    if not problems and not any(_is_trainable(cases[record.id], config) for record in train):
        problems.append("No training case has a nodule.")

    masked = _listed_and_masked(train + validation, cases)
    if off := [case.id for case in masked for nodule in case.nodules if nodule.label is None]:
        message = (
            f"These cases list a nodule that is not in their mask: {listing(sorted(set(off)))}. Positions must be LPS."
        )
        # A few are slips. If most are off, the table is in another frame.
        if len(off) > sum(len(case.nodules) for case in masked) / 2:
            problems.append(message)
        else:
            notes.append(message)
    if balls := _with_dropped_balls(train, cases):
        notes.append(
            f"The labels of {len(balls)} training cases are perfect spheres, so they do not train the mask head. "
            "Set data.ball_masks=true if they are true masks."
        )
    if problems:
        raise _unusable(
            config.data,
            problems + notes if left_out else problems,
            max((error.flags for error in errors.values()), default=""),
        )

    learnt = {*seen, *(cases[record.id].reference for record in train)}
    seen_ids = [record.id for record in validation if cases[record.id].reference in learnt]

    format_1_keys = [[_format_1_key(record, cache) for record in records] for records in (train, validation)]
    return TrainingData(
        train=[cases[record.id] for record in train],
        held_out=[cases[record.id] for record in validation],
        seen_ids=seen_ids,
        notes=notes + seen_warnings(seen_ids),
        format_1_digest=_digest(format_1_keys),
    )
