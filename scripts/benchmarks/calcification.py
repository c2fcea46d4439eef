"""How often the measured pattern of calcium is benign, by the ratings of LIDC's readers."""

import argparse
from pathlib import Path

from nodulenet import Detector
from nodulenet.allocator import keep_freed_memory
from nodulenet.core.config import DataConfig
from nodulenet.io.datasets import read_dataset

# Ratings are means over the readers. Calcification 3 is solid and 6 is absent; malignancy runs from 1 to 5.
GROUPS = {
    "rated as solid calcium": lambda ratings: ratings.get("calcification") == 3,
    "rated as free of calcium": lambda ratings: ratings.get("calcification") == 6,
    "rated as likely malignant": lambda ratings: ratings.get("malignancy", 0) > 3,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder whose annotations have `calcification` and `malignancy`")
    args = parser.parse_args()
    keep_freed_memory()
    detector = Detector.load()
    measured = []
    for record in read_dataset(DataConfig(root=args.data)).records:
        case = record.load()
        for nodule in detector.measure(case.scan, [truth.center_mm for truth in case.nodules]) if case.nodules else ():
            measured.append((case.nodules[nodule.label - 1].values, nodule.is_benignly_calcified))
    for name, belongs in GROUPS.items():
        benign = [is_benign for ratings, is_benign in measured if belongs(ratings)]
        print(f"{name}: {sum(benign)} of {len(benign)} have a benign pattern")
