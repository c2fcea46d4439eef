"""A LUNA16-style folder: `images/` or `subset0..9/`, optional `masks/`, and tables."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nodulenet.core.config import DataConfig
from nodulenet.core.errors import DataError, listing
from nodulenet.io.cases import Case, case_id, find_cases, is_scan_file
from nodulenet.io.datasets.choosing import HOW_TO_CHOOSE, chosen, in_words
from nodulenet.io.datasets.masks import MaskFile
from nodulenet.io.datasets.records import Dataset, Record
from nodulenet.io.datasets.slicer_labels import SlicerLabels, segment_labels
from nodulenet.io.dicom.files import walk
from nodulenet.io.marks import Annotation, other_values, read_annotations
from nodulenet.io.tables import Row, nearly_known, read_table
from nodulenet.io.volumes import volume_suffix

_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
# LUNA16 keeps its tables in folders of their own, which unzipping often doubles.
_TABLE_FOLDERS = (
    "",
    "CSVFILES",
    "CSVFILES/CSVFILES",
    "evaluationScript/annotations",
    "evaluationScript/evaluationScript/annotations",
)


class _Image(NamedTuple):
    case: Case
    fold: int | None  # the number of its LUNA16 subset


def find_table(given: Path | None, root: Path, name: str) -> Path | None:
    """The table that the config gives, or else the first of this name in the usual places."""
    if given:
        return given
    for path in (root / folder / name for folder in _TABLE_FOLDERS):
        found = [each for each in (path, path.with_suffix(".xlsx")) if each.exists()]
        if len(found) > 1:
            raise DataError(f"{path}: there is also {found[1].name}. Remove one, or name the right one in the config.")
        if found:
            return found[0]
    return None


def _images(root: Path) -> list[_Image]:
    subsets = [path for path in sorted(root.iterdir()) if path.is_dir() and re.fullmatch(r"subset\d+", path.name)]
    if subsets:
        return [_Image(case, int(path.name.removeprefix("subset"))) for path in subsets for case in find_cases(path)]
    if not (root / "images").is_dir():
        raise DataError(f"{root}: there is no images/ folder, and no subset0/. Put the scans in one.")
    entries = [path for path in sorted((root / "images").iterdir()) if not path.name.startswith(".")]
    scans = [path for path in entries if path.is_dir() or is_scan_file(path)]
    return [_Image(case, None) for path in scans for case in find_cases(path)]


def _with_row(record: Record, row: Row) -> Record:
    split = row.text("split").lower() if row.has("split") else None
    if split is not None and split not in _SPLITS:
        raise row.error(f"'split' is '{split}'. Write train, val or test.")
    patient = row.text("patient") if row.has("patient") else record.patient
    fold = row.integer("fold") if row.has("fold") else record.fold
    partly = row.yes_or_no("partly_labelled") if row.has("partly_labelled") else record.partly_labelled
    known_split = _SPLITS[split] if split else record.split
    values = other_values(row, ("seriesuid", "patient", "fold", "partly_labelled"))
    return replace(record, patient=patient, split=known_split, fold=fold, partly_labelled=partly, values=values)


def _findings(path: Path | None, ids: set[str], config: DataConfig) -> dict[str, list[Annotation]]:
    """By case id, from a table of findings that are not nodules."""
    return read_annotations(path, excluded=True, aliases=config.columns, known=ids) if path else {}


def with_tables(dataset: Dataset, root: Path, config: DataConfig) -> Dataset:
    """Applies the tables that any layout may have: findings to ignore, rejected marks, and the case list."""
    ids = {record.id for record in dataset.records}
    ignored_table = find_table(config.excluded, root, "annotations_excluded.csv")
    rejected_table = find_table(config.rejected, root, "annotations_rejected.csv")
    ignored = _findings(ignored_table, ids, config)
    rejected = _findings(rejected_table, ids, config)
    notes = list(dataset.notes)
    for path, findings in ((ignored_table, ignored), (rejected_table, rejected)):
        if findings and ids.isdisjoint(findings):
            notes.append(f"{path} names none of the scans.")
    records = [
        replace(
            record,
            ignored=tuple(ignored.get(record.id, ())),
            rejected=tuple(rejected.get(record.id, ())),
            partly_labelled=config.partly_labelled,
        )
        for record in dataset.records
    ]
    return _with_case_list(replace(dataset, records=records, notes=notes), root, config)


def _with_case_list(dataset: Dataset, root: Path, config: DataConfig) -> Dataset:
    """Keeps the listed cases, with their patients, splits and folds."""
    path = find_table(config.cases, root, "cases.csv")
    if path is None:
        return dataset
    ids = {record.id for record in dataset.records}
    rows = read_table(path, ("seriesuid",), config.columns, ids, ("patient", "split", "fold", "partly_labelled"))
    records: dict[str, list[Record]] = {}
    for record in dataset.records:
        records.setdefault(record.id, []).append(record)
    listed = [_with_row(record, row) for row in rows for record in records.get(row.text("seriesuid"), ())]
    problems = list(dataset.problems)
    notes = list(dataset.notes)
    if missing := [row.text("seriesuid") for row in rows if row.text("seriesuid") not in records]:
        problems.append(f"{path.name} lists ids without an image: {listing(missing)}.")
    if len(listed) < len(records):
        notes.append(f"{len(records) - len(listed)} images are not in {path.name}, and are left out.")
    return Dataset(listed, problems, notes)


def _masks(folder: Path, pattern: str | None) -> dict[str, MaskFile | SlicerLabels]:
    """By case id. Segments are judged by their names in all files together, since one may hold only a lymph node."""
    masks: dict[str, MaskFile | SlicerLabels] = {}
    named = []
    for path in filter(volume_suffix, walk(folder)):
        name = re.sub(r"(?i)\.seg$", "", case_id(path))
        if name in masks:
            raise DataError(f"{path}: {masks[name].path.name} is a mask of the same scan. Remove one.")
        labels = segment_labels(path)
        masks[name] = SlicerLabels(path, pattern) if labels else MaskFile(path, pattern=pattern)
        named += labels
    if named and not chosen(named, pattern, folder):
        raise DataError(f"{folder}: '{pattern}' chooses none of the segments, {in_words(named)}.", HOW_TO_CHOOSE)
    return masks


def read_folder(root: Path, config: DataConfig) -> Dataset:
    """The folder's images, each with its mask and its listed nodules."""
    nodule_table = find_table(config.annotations, root, "annotations.csv")
    images = _images(root)
    ids = {image.case.id for image in images}
    has_subsets = any(image.fold is not None for image in images)
    nodules = None
    if nodule_table:
        nodules = read_annotations(nodule_table, with_values=True, aliases=config.columns, known=ids)
    masks = _masks(root / "masks", config.labels)
    records = [
        Record(
            case.id,
            case,
            outlines=masks.get(case.id),
            nodules=None if nodules is None else tuple(nodules.get(case.id, ())),
            patient=case.patient or None,
            fold=fold,
        )
        for case, fold in images
    ]
    problems = []
    notes = []
    if any(not nodule.has_size for own in (nodules or {}).values() for nodule in own):
        notes.append(f"{nodule_table} gives points without diameters.")
    if has_subsets and not find_table(config.excluded, root, "annotations_excluded.csv"):
        notes.append("There is no annotations_excluded.csv, so LUNA16's irrelevant findings count as false.")
    if nodules is None and (bare := [name for name in sorted(ids) if name not in masks]):
        problems.append(f"With no annotations.csv every image needs a mask, and these have none: {listing(bare)}.")
    if missing := sorted({*(nodules or ()), *masks} - ids):
        # A few subsets of LUNA16 are a fair start. Elsewhere this means lost labels, as when ids lose their zeros.
        is_partial = has_subsets or find_table(config.cases, root, "cases.csv")
        lost = nearly_known(missing, ids)
        message = f"These ids have labels but no image: {listing(lost or missing)}."
        if is_partial and not lost and set(nodules or masks) & ids:
            notes.append(message)
        else:
            problems.append(
                f"{message} Correct the ids (leading zeros and letter case count, and there is no suffix), "
                "or list the cases to use in cases.csv."
            )
    return with_tables(Dataset(records, problems, notes), root, config)
