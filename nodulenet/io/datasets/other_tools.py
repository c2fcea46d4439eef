"""Data sets prepared for MONAI, nnU-Net and nnDetection."""

import json
import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.core.config import DataConfig
from nodulenet.core.errors import DataError, UsageError, listing
from nodulenet.core.scan import RAS_TO_LPS
from nodulenet.io.cases import case_id, find_cases
from nodulenet.io.datasets.choosing import HOW_TO_CHOOSE, Label, chosen, in_words
from nodulenet.io.datasets.folder import with_tables
from nodulenet.io.datasets.masks import MaskFile
from nodulenet.io.datasets.records import ALWAYS_TRAINED, Dataset, Record
from nodulenet.io.dicom.files import walk
from nodulenet.io.marks import Annotation
from nodulenet.io.volumes import volume_suffix

_ARRAY_BUILDERS = ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")  # what numpy's pickles name
_SPLIT_FILES = (
    "preprocessed/splits_final.json",
    "preprocessed/splits_final.pkl",
    "splits_final.json",
    "splits_final.pkl",
    "splits.json",
)


def _box_annotation(box: Any, frame: str) -> Annotation:
    centre, sizes = np.array(box, float).reshape(2, 3)
    if not (sizes > 0).all():
        raise ValueError(f"the box {box} has a side that is not positive")
    if frame == "ras":
        centre = centre * RAS_TO_LPS
    return Annotation(tuple(centre.tolist()), float(sizes.mean()))


def read_monai(root: Path, config: DataConfig) -> Dataset:
    """The images and boxes of a detection datalist. A box's mean side is its nodule's diameter."""
    if config.datalist is None:
        raise UsageError("data.format is monai, so data.datalist must name the JSON file.")
    records = []
    folders = []
    try:
        lists = json.loads(config.datalist.read_bytes())
        for split, items in (("train", lists["training"]), ("val", lists.get("validation", []))):
            for item in items:
                path = root / item["image"]
                folders.append(Path(item["image"]).parent.as_posix())
                nodules = tuple(_box_annotation(box, config.box_frame) for box in item["box"])
                split_if_any = split if lists.get("validation") else None
                records.append(Record(case_id(path), find_cases(path)[0], nodules=nodules, split=split_if_any))
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(
            f"{config.datalist}: this is not a MONAI datalist ({type(error).__name__}: {error}). It needs a list "
            "`training` of items with `image` and `box` (centre and three sizes)."
        ) from error
    if len({record.id for record in records}) < len(records):  # such as patient-1/ct.nii.gz and patient-2/ct.nii.gz
        records = [replace(record, id=f"{folder}/{record.id}") for record, folder in zip(records, folders)]
    return with_tables(Dataset(records), root, config)


class _PlainData(pickle.Unpickler):
    """Builds lists, dicts and arrays, and runs nothing else that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        """Refuses every name but those of plain data."""
        is_array = module.split(".")[0] == "numpy" and name in _ARRAY_BUILDERS
        if not is_array and (module, name) != ("collections", "OrderedDict"):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)


def _task_folds(root: Path) -> dict[str, int]:
    """Each case's fold, if the task has its splits."""
    path = next((root / name for name in _SPLIT_FILES if (root / name).exists()), None)
    if path is None:
        return {}
    try:
        with open(path, "rb") as file:
            splits = json.load(file) if path.suffix == ".json" else _PlainData(file).load()
        if isinstance(splits, dict):
            return {name: int(fold) for name, fold in splits.items()}
        return {str(name): fold for fold, split in enumerate(splits) for name in split["val"]}
    except (OSError, EOFError, ValueError, KeyError, TypeError, RecursionError, pickle.UnpicklingError) as error:
        raise DataError(
            f"{path}: its splits cannot be read ({error}). Remove it, or list folds in cases.csv."
        ) from error


def _json_in(path: Path) -> dict[str, Any]:
    """Nothing if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path}: it cannot be read as JSON ({error}). Fix it.") from error


def _label_values(root: Path) -> list[tuple[str, tuple[int, ...]]]:
    """Each label's name and values. Decathlon and nnDetection give names by value; nnU-Net 2 gives values by name."""
    labels = []
    try:
        for key, value in _json_in(root / "dataset.json").get("labels", {}).items():
            name, values = (value, key) if isinstance(value, str) and not value.isdecimal() else (key, value)
            labels.append((name, tuple(map(int, values if isinstance(values, list) else [values]))))
    except (AttributeError, ValueError, TypeError) as error:
        raise DataError(f"{root / 'dataset.json'}: its `labels` must pair names with whole numbers.") from error
    return labels


def _class_names(labels: list[tuple[str, tuple[int, ...]]]) -> dict[int, str]:
    """A value is named after every region that holds it."""
    every_value = sorted({value for _, values in labels for value in values})
    return {value: " / ".join(name for name, values in labels if value in values) for value in every_value}


def _ct_suffix(description: dict[str, Any]) -> str:
    """Of the files of the channel that is CT."""
    channels = description.get("channel_names") or description.get("modality") or description.get("modalities") or {}
    return f"_{next((int(key) for key, name in channels.items() if str(name).upper() == 'CT'), 0):04}"


def _task(folder: Path, root: Path, config: DataConfig, outlines_at: Callable[[Path], MaskFile]) -> Dataset:
    """The cases of `imagesTr` and `labelsTr`; and as the test split those of `imagesTs` that have labels."""
    suffix = _ct_suffix(_json_in(root / "dataset.json"))
    folds = _task_folds(root)
    dataset = Dataset([])
    for part, split in (("Tr", None), ("Ts", "test")):
        masks = {case_id(path): path for path in walk(folder / f"labels{part}") if volume_suffix(path)}
        missing = []
        for path in filter(volume_suffix, walk(folder / f"images{part}")):
            name = case_id(path) if case_id(path) in masks else case_id(path).removesuffix(suffix)
            if name in masks:
                # A case that no split validates on is trained on in every one.
                fold = folds.get(name, ALWAYS_TRAINED) if folds else None
                dataset.records.append(
                    Record(name, find_cases(path)[0], outlines_at(masks[name]), split=split, fold=fold)
                )
            elif not re.search(r"_000\d$", name):  # another channel
                missing.append(name)
        if missing and split:
            dataset.notes.append(f"{len(missing)} images in images{part} have no labels, and are left out.")
        elif missing:
            dataset.problems.append(f"These images have no file in {folder / f'labels{part}'}: {listing(missing)}.")
    return with_tables(dataset, root, config)


def read_decathlon(root: Path, config: DataConfig) -> Dataset:
    """A Decathlon or nnU-Net task, whose masks hold classes."""
    given = _label_values(root)
    ignored = next((values[0] for name, values in given if name == "ignore"), None)  # nnU-Net reserves this name.
    labels = [Label(value, name) for value, name in _class_names(given).items() if value not in (0, ignored)]
    # The widest come last, so that they take in those inside them.
    regions = tuple(
        sorted((values for _, values in given if len(values) > 1 and not {0, ignored} & set(values)), key=len)
    )
    if labels and not chosen(labels, config.labels, root / "dataset.json"):
        raise DataError(f"{root}: '{config.labels}' chooses none of its labels, {in_words(labels)}.", HOW_TO_CHOOSE)
    classes = tuple((label.value, label) for label in labels)
    outlines_at = partial(MaskFile, pattern=config.labels, classes=classes, ignored=ignored, regions=regions)
    return _task(root, root, config, outlines_at)


def read_nndetection(root: Path, config: DataConfig) -> Dataset:
    """An nnDetection task, whose masks hold instances. Unless some classes are chosen, all are nodules."""
    names = _class_names(_label_values(root))

    def outlines_at(path: Path) -> MaskFile:
        instances = _json_in(path.with_name(f"{case_id(path)}.json")).get("instances", {})
        classes = tuple((int(value), Label(int(kind), names.get(int(kind), ""))) for value, kind in instances.items())
        return MaskFile(path, True, not config.ball_masks, config.labels, classes)

    return _task(root / "raw_splitted", root, config, outlines_at)
