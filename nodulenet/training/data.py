"""From the config to checked training and validation cases."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nodulenet.config import Config, DataConfig
from nodulenet.errors import DataError, UsageError, listing
from nodulenet.io.datasets import Dataset, Record
from nodulenet.training.cache import CachedCase, default_cache, prepare_cases


@dataclass(frozen=True)
class TrainingData:
    train: list[CachedCase]
    validation: list[CachedCase]
    notes: list[str]

    def report(self) -> list[str]:
        return [_describe("Training", self.train), _describe("Validation", self.validation), *self.notes]

    def digest(self) -> str:
        """Changes with the content, the labels or the split."""
        names = [[case.folder.name for case in cases] for cases in (self.train, self.validation)]
        return hashlib.sha256(ascii(names).encode()).hexdigest()


def _describe(name: str, cases: list[CachedCase]) -> str:
    nodules = [nodule for case in cases for nodule in case.nodules]
    sizes = [nodule.diameter_mm for nodule in nodules] or [0]
    chests, clear = sum(case.has_lungs for case in cases), sum(not case.nodules for case in cases)
    masked, typed = sum(n.label is not None for n in nodules), sum(n.type is not None for n in nodules)
    return (
        f"{name}: {len(cases)} cases ({chests} whole chests, {clear} without a nodule); {len(nodules)} nodules of "
        f"{min(sizes):.1f} to {max(sizes):.1f} mm (median {np.median(sizes):.1f}), {masked} with a mask, "
        f"{typed} with a type; {sum(len(case.ignored) for case in cases)} findings ignored."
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


def _split(records: list[Record], config: DataConfig) -> tuple[list[Record], list[Record]]:
    records = [record for record in records if record.split != "test"]
    if config.fold is None and any(record.split == "val" for record in records):
        held_out = {record.id for record in records if record.split == "val"}
    else:
        folds = folds_of(records, config)
        chosen = min(folds.values(), default=0) if config.fold is None else config.fold
        if folds and chosen not in folds.values():
            raise UsageError(f"data.fold is {chosen}, and the data's folds are {sorted(set(folds.values()))}.")
        held_out = {name for name, fold in folds.items() if fold == chosen}
    return [r for r in records if r.id not in held_out], [r for r in records if r.id in held_out]


def _off_their_masks(records: list[Record], cases: dict[str, CachedCase]) -> tuple[list[str], bool]:
    """A message if listed nodules lie on nothing in their mask, and whether most do, as in another frame."""
    masked = [cases[record.id] for record in records if record.mask and record.id in cases]
    off = [case.id for case in masked for nodule in case.nodules if nodule.label is None]
    message = (
        f"These cases list a nodule that is not in their mask: {listing(sorted(set(off)))}. Positions must be LPS."
    )
    return [message] if off else [], 2 * len(off) > sum(len(case.nodules) for case in masked)


def prepare_data(config: Config, dataset: Dataset, advance: Callable[[], None] = lambda: None) -> TrainingData:
    """Fills the cache, and raises one error that names everything wrong with the data."""
    train, validation = _split(dataset.records, config.data)
    test = [record for record in dataset.records if record.split == "test"]
    cases, problems = prepare_cases(
        train + validation, config.model.spacing_mm, config.data.cache or default_cache(), advance
    )
    problems, notes = dataset.problems + problems, list(dataset.notes)
    if twice := [name for name, count in Counter(record.id for record in dataset.records).items() if count > 1]:
        problems.append(f"These ids stand for more than one case: {listing(twice)}.")
    unfolded = [record.id for record in train + validation if record.fold is None]
    if 0 < len(unfolded) < len(train + validation):
        problems.append(f"Other cases have a fold, and these have none: {listing(unfolded)}.")
    if both := sorted(set(map(_patient, train)) & set(map(_patient, validation + test))):
        problems.append(f"These patients are on both sides of the split: {listing(both)}.")
    if not train or not validation:
        problems.append(f"The split leaves {len(train)} cases to train on and {len(validation)} to validate on.")
    elif not problems and not any(cases[record.id].nodules for record in train):
        problems.append("No training case has a nodule.")
    off_mask, is_usual = _off_their_masks(train + validation, cases)
    (problems if is_usual else notes).extend(off_mask)
    if problems:
        shown = problems[:30] + ([f"And {len(problems) - 30} more."] if len(problems) > 30 else [])
        source = config.data.root or "phantoms"
        raise DataError(f"{source}: the data cannot be used as it is.\n" + "\n".join(f"- {p}" for p in shown))
    return TrainingData([cases[r.id] for r in train], [cases[r.id] for r in validation], notes)
