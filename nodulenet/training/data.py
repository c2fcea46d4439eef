"""From the config to checked training and validation cases."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, make_dataclass

import numpy as np

from nodulenet.base.errors import DataError, UsageError, listing
from nodulenet.core.config import Config, DataConfig
from nodulenet.core.nodule_outputs import Output
from nodulenet.datasets import Dataset, Record
from nodulenet.datasets.records import ALWAYS_TRAINED
from nodulenet.training.cache import Cache
from nodulenet.training.cached_case import CachedCase
from nodulenet.training.labels import label_of

# Format 1 hashed the way that this prints.
_Format1Mark = make_dataclass("Annotation", ["center_mm", "diameter_mm", "label", "type"])


@dataclass(frozen=True)
class TrainingData:
    train: list[CachedCase]
    validation: list[CachedCase]
    notes: list[str]
    format_1_digest: str  # by which a checkpoint of that format knows its data

    def report(self) -> list[str]:
        return [_describe("Training", self.train), _describe("Validation", self.validation), *self.notes]

    def digest(self, outputs: Sequence[Output]) -> str:
        """Changes with the content, the split, or a label that is learnt."""
        return _digest([[_content(case, outputs) for case in cases] for cases in (self.train, self.validation)])


def _digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()


def _content(case: CachedCase, outputs: Sequence[Output]) -> list[object]:
    """Spelt out, so that a new field of some class cannot stop a stored run from resuming."""
    marks = [
        [
            (mark.center_mm, mark.diameter_mm, mark.label, [label_of(mark, each.name) for each in outputs])
            for mark in kind
        ]
        for kind in (case.nodules, case.ignored, case.rejected)
    ]
    return [case.voxels.name, case.drawing and case.drawing.name, case.partly_labelled, marks]


def _format_1_key(record: Record, cache: Cache) -> str:
    nodules, ignored = (
        marks and tuple(_Format1Mark(mark.center_mm, mark.diameter_mm, mark.label, mark.type) for mark in marks)
        for marks in (record.nodules, record.ignored)
    )
    seed = record.image if isinstance(record.image, int) else None
    settings = (1, cache.spacing_mm, seed, nodules, ignored, record.instances, record.min_readers)
    return _digest((settings, cache.contents(record.image_files() + record.drawing_files())))[:32]


def _describe(name: str, cases: list[CachedCase]) -> str:
    nodules = [nodule for case in cases for nodule in case.nodules]
    sizes = [nodule.diameter_mm for nodule in nodules] or [0]
    chests = sum(case.has_lungs for case in cases)
    clear = sum(not case.nodules for case in cases)
    partly = f", {count} partly labelled" if (count := sum(case.partly_labelled for case in cases)) else ""
    masked = sum(n.label is not None for n in nodules)
    typed = sum(n.type is not None for n in nodules)
    return (
        f"{name}: {len(cases)} cases ({chests} whole chests, {clear} without a nodule{partly}); "
        f"{len(nodules)} nodules of {min(sizes):.1f} to {max(sizes):.1f} mm (median {np.median(sizes):.1f}), "
        f"{masked} with a mask, {typed} with a type; {sum(len(case.ignored) for case in cases)} findings ignored."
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
    return [r for r in records if r.id not in held_out], [r for r in records if r.id in held_out]


def _off_their_masks(records: list[Record], cases: dict[str, CachedCase]) -> tuple[list[str], bool]:
    """A message if listed nodules lie on nothing in their mask, and whether most do, as in another frame."""
    masked = [cases[record.id] for record in records if record.mask and record.nodules and record.id in cases]
    off = [case.id for case in masked for nodule in case.nodules if nodule.label is None]
    message = (
        f"These cases list a nodule that is not in their mask: {listing(sorted(set(off)))}. Positions must be LPS."
    )
    return [message] if off else [], 2 * len(off) > sum(len(case.nodules) for case in masked)


def prepare_data(config: Config, dataset: Dataset, advance: Callable[[], None] = lambda: None) -> TrainingData:
    """Fills the cache, and raises one error that names everything wrong with the data."""
    train, validation = _split(dataset.records, config.data)
    test = [record for record in dataset.records if record.split == "test"]
    cache = Cache(config.data.cache, config.model.spacing_mm)
    cases, problems = cache.cases(train + validation, advance)
    problems = dataset.problems + problems
    notes = list(dataset.notes)
    if twice := [name for name, count in Counter(record.id for record in dataset.records).items() if count > 1]:
        problems.append(f"These ids stand for more than one case: {listing(twice)}.")
    unfolded = [record.id for record in train + validation if record.fold is None]
    if 0 < len(unfolded) < len(train + validation):
        problems.append(f"Other cases have a fold, and these have none: {listing(unfolded)}.")
    if both := sorted(set(map(_patient, train)) & set(map(_patient, validation + test))):
        problems.append(f"These patients are on both sides of the split: {listing(both)}.")
    if not train or not validation:
        problems.append(f"The split leaves {len(train)} cases to train on and {len(validation)} to validate on.")
    elif not problems and not any(
        cases[r.id].nodules or (config.train.init_from and cases[r.id].has_lungs) for r in train
    ):
        problems.append("No training case has a nodule.")
    off_mask, is_usual = _off_their_masks(train + validation, cases)
    (problems if is_usual else notes).extend(off_mask)
    balls = [
        r.id for r in train if r.drops_balls and r.id in cases and any(n.label is None for n in cases[r.id].nodules)
    ]
    if balls:
        notes.append(
            f"The labels of {len(balls)} training cases are perfect spheres, so they teach places and sizes, and no "
            "outlines. Set data.ball_masks=true if they are true masks."
        )
    if problems:
        shown = problems[:30] + ([f"And {len(problems) - 30} more."] if len(problems) > 30 else [])
        source = config.data.root or "phantoms"
        raise DataError(f"{source}: the data cannot be used as it is.\n" + "\n".join(f"- {p}" for p in shown))
    digest = _digest([[_format_1_key(record, cache) for record in records] for records in (train, validation)])
    return TrainingData([cases[r.id] for r in train], [cases[r.id] for r in validation], notes, digest)
