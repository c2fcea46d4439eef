"""Joins the LIDC folder and the partly labelled clinical scans into the one data set that the recipe trains on.

    python scripts/recipe/gather.py LIDC CLINIC OUT [--hold-out ID,...]

model_labelled.csv, beside this, adds verdicts on some of a first model's marks. A model gave them from pictures; no
radiologist has. What it was unsure of is ignored, and the rest of the clinical lungs counts as free of nodules.
"""

import argparse
import csv
from pathlib import Path

POSITION = ["seriesuid", "coordX", "coordY", "coordZ", "diameter_mm"]


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def write(path, rows, columns):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def model_labelled(verdict):
    return [row for row in read(Path(__file__).with_name("model_labelled.csv")) if row["verdict"] == verdict]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("lidc", "clinic", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--hold-out", default="", help="clinical scans to leave out")
    args = parser.parse_args()

    for kind in ("images", "masks"):
        (args.out / kind).mkdir(parents=True, exist_ok=True)
        for path in (*(args.lidc / kind).iterdir(), *(args.clinic / kind).iterdir()):
            if not (args.out / kind / path.name).is_symlink():
                (args.out / kind / path.name).symlink_to(path.resolve())

    cases = read(args.lidc / "cases.csv")
    for case in read(args.clinic / "cases.csv"):
        split = "test" if case["seriesuid"] in args.hold_out.split(",") else "train"
        cases.append(case | {"split": split})
    write(args.out / "cases.csv", cases, ["seriesuid", "patient", "split"])

    accepted = model_labelled("nodule")
    rejected = model_labelled("not a nodule")
    nodules = read(args.lidc / "annotations.csv")
    nodules += [row | {"texture": 5, "calcification": 6} for row in read(args.clinic / "annotations.csv") + accepted]
    doubtful = model_labelled("unsure")
    write(args.out / "annotations.csv", nodules, list(nodules[0]))
    write(args.out / "annotations_excluded.csv", read(args.lidc / "annotations_excluded.csv") + doubtful, POSITION)
    write(args.out / "annotations_rejected.csv", rejected, POSITION)


if __name__ == "__main__":
    main()
