"""Data sets prepared for MONAI and nnDetection."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.config import DataConfig
from nodulenet.errors import DataError, UsageError, listing
from nodulenet.io.cases import case_id, find_cases
from nodulenet.io.datasets.folder import with_case_list
from nodulenet.io.datasets.records import Dataset, Record
from nodulenet.io.marks import Annotation
from nodulenet.io.volumes import RAS_TO_LPS


def _box_annotation(box: Any, frame: str) -> Annotation:
    centre, sizes = np.array(box, float).reshape(2, 3)
    if not (sizes > 0).all():
        raise ValueError(f"the box {box} has a side that is not positive")
    return Annotation(tuple((centre * RAS_TO_LPS if frame == "ras" else centre).tolist()), float(sizes.mean()))


def read_monai(root: Path, config: DataConfig) -> Dataset:
    if config.datalist is None:
        raise UsageError("data.format is monai, so data.datalist must name the JSON file.")
    records, folders = [], []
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
    return with_case_list(Dataset(records), root, config)


def read_nndetection(root: Path, config: DataConfig) -> Dataset:
    """Every instance counts as a nodule, whatever its class."""
    images, labels = root / "raw_splitted" / "imagesTr", root / "raw_splitted" / "labelsTr"
    records, missing = [], []
    for path in sorted(images.glob("*_0000.nii.gz")):
        name = path.name.removesuffix("_0000.nii.gz")
        mask = labels / f"{name}.nii.gz"
        if mask.exists():
            records.append(Record(name, find_cases(path)[0], mask=mask, instances=True))
        else:
            missing.append(name)
    problems = [f"These images have no file in {labels}: {listing(missing)}."] if missing else []
    return with_case_list(Dataset(records, problems), root, config)
