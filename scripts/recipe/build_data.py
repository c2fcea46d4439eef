"""Rebuilds the recipe's folders lidc/ and clinic/ from a download of the series in manifest.csv.

    python scripts/recipe/build_data.py DOWNLOAD OUT [--excluded LUNA16_TABLE]

A row of the manifest with a centre and a size is a cube of 1 mm voxels, in LPS millimetres. Any other is a whole scan.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from gather import POSITION, read, write

from nodulenet import read_scan
from nodulenet.core.config import DataConfig
from nodulenet.core.scan import AIR_HU, Grid
from nodulenet.io.datasets import read_dataset
from nodulenet.io.datasets.records import LabelledScan
from nodulenet.io.marks import read_annotations
from nodulenet.reporting.nifti import write_nifti
from nodulenet.reporting.views import sample

RATINGS = ["texture", "calcification", "spiculation", "malignancy", "subtlety"]
HERE = Path(__file__).parent


def cube_grid(row):
    shape = np.array([int(side) for side in row["size"].split()])[::-1]
    centre = np.array([float(value) for value in row["centre"].split()])
    return Grid(tuple(shape.tolist()), centre - (shape[::-1] - 1) / 2, np.eye(3)[::-1])


def cut(case, grid):
    """The case on the cube's grid, with the nodules whose centres are in it and the ignored findings that reach it."""
    scan = case.scan
    labels = np.zeros(grid.shape, np.uint16)
    for nodule in case.nodules:
        labels[sample(case.labels == nodule.label, scan.grid, grid, 0) >= 0.5] = nodule.label
    hu = sample(scan.hu, scan.grid, grid, AIR_HU).round().astype(np.int16)
    nodules = tuple(nodule for nodule in case.nodules if grid.contains(nodule.center_mm))
    ignored = tuple(mark for mark in case.ignored if grid.contains(mark.center_mm, -mark.diameter_mm / 2))
    return LabelledScan(replace(scan, hu=hu, grid=grid), labels, nodules, ignored)


def table_rows(name, marks):
    positions = (
        dict(zip(POSITION, (name, *np.round(mark.center_mm, 3), round(mark.diameter_mm, 3)))) for mark in marks
    )
    return [{**mark.values, **position, "label": mark.label} for mark, position in zip(marks, positions)]


def load(folder, row):
    """A series, with the labels that the manifest chooses."""
    if row["folder"] == "lidc" or row["labels"]:
        records = read_dataset(DataConfig(root=folder.parent, format="dicom", labels=row["labels"] or None)).records
        return next(record for record in records if record.id == row["seriesuid"]).load()
    return LabelledScan(read_scan(folder), None, (), ())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("download", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--manifest", type=Path, default=HERE / "manifest.csv")
    parser.add_argument("--excluded", type=Path, help="LUNA16's annotations_excluded.csv, for LIDC's smallest marks")
    args = parser.parse_args()
    excluded = read_annotations(args.excluded, excluded=True) if args.excluded else {}
    by_series = defaultdict(list)
    for row in read(args.manifest):
        by_series[row["seriesuid"]].append(row)

    tables = defaultdict(list)
    tables["clinic", "annotations.csv"] = read(HERE / "boxed_tumours.csv")
    for uid, rows in by_series.items():
        whole = load(next(args.download.glob(f"*/CT_{uid}")), rows[0])
        whole = replace(whole, ignored=(*whole.ignored, *excluded.get(uid, ())))
        for row in rows:
            name, folder = row["case"], row["folder"]
            case = cut(whole, cube_grid(row)) if row["size"] else whole
            write_nifti(args.out / folder / "images" / f"{name}.nii.gz", case.scan.hu, case.scan.grid)
            if case.labels is not None:
                write_nifti(args.out / folder / "masks" / f"{name}.nii.gz", case.labels, case.scan.grid)
            tables[folder, "cases.csv"].append(row | {"seriesuid": name, "kind": "cube" if row["size"] else "scan"})
            tables[folder, "annotations.csv"] += table_rows(name, case.nodules)
            tables[folder, "annotations_excluded.csv"] += table_rows(name, case.ignored)
    columns = {
        "cases.csv": ["seriesuid", "patient", "kind", "split"],
        "annotations.csv": [*POSITION, "label", *RATINGS],
        "annotations_excluded.csv": POSITION,
    }
    for (folder, name), rows in tables.items():
        (args.out / folder).mkdir(exist_ok=True)
        write(args.out / folder / name, rows, columns[name])


if __name__ == "__main__":
    main()
