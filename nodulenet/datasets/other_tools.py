"""Data sets prepared for MONAI and nnDetection."""

import json
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.base.errors import DataError, UsageError, listing
from nodulenet.core.config import DataConfig
from nodulenet.core.scan import RAS_TO_LPS
from nodulenet.datasets.folder import with_tables
from nodulenet.datasets.records import ALWAYS_TRAINED, Dataset, MaskFile, Record
from nodulenet.io.cases import case_id, find_cases
from nodulenet.io.marks import Annotation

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
    except (OSError, ValueError, KeyError, TypeError) as error:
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


def _nndetection_folds(root: Path) -> dict[str, int]:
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
    except (OSError, EOFError, ValueError, KeyError, TypeError, pickle.UnpicklingError) as error:
        raise DataError(
            f"{path}: its splits cannot be read ({error}). Remove it, or list folds in cases.csv."
        ) from error


def read_nndetection(root: Path, config: DataConfig) -> Dataset:
    """The training cases of a task. Every instance counts as a nodule, whatever its class."""
    images = root / "raw_splitted" / "imagesTr"
    labels = root / "raw_splitted" / "labelsTr"
    records = []
    missing = []
    folds = _nndetection_folds(root)
    for path in sorted(images.glob("*_0000.nii.gz")):
        name = path.name.removesuffix("_0000.nii.gz")
        mask = labels / f"{name}.nii.gz"
        if mask.exists():
            # A case that no split validates on is trained on in every one.
            fold = folds.get(name, ALWAYS_TRAINED) if folds else None
            case = find_cases(path)[0]
            outlines = MaskFile(mask, of_instances=True, drops_balls=not config.ball_masks)
            records.append(Record(name, case, outlines, fold=fold))
        else:
            missing.append(name)
    problems = [f"These images have no file in {labels}: {listing(missing)}."] if missing else []
    return with_tables(Dataset(records, problems), root, config)
