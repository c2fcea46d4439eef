"""The check of a scan's orientation, on real scans as they are and with their voxels turned against their headers.

python scripts/benchmarks/anatomy.py SCAN... [--model FILE]
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from nodulenet import Detector
from nodulenet.inference.coverage import Coverage
from nodulenet.io.cases import find_cases
from nodulenet.io.scans import read_case

FLIPS = {
    "as it is": (),
    "left to right": (2,),
    "front to back": (1,),
    "both, as LPS for RAS": (1, 2),
    "upside down": (0,),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="+", type=Path)
    parser.add_argument("--model", type=Path)
    args = parser.parse_args()
    detector = Detector.load(args.model)
    cases = [case for path in args.scans for case in find_cases(path)]
    warned = Counter()
    for case in cases:
        scan = read_case(case).axial()
        for name, axes in FLIPS.items():
            turned = replace(scan, hu=np.flip(scan.hu, axes))
            warned[name] += bool(Coverage(turned, detector.anatomy(turned)).doubts())
        for start in range(3):
            part = scan.hu[len(scan.hu) * start // 4 : len(scan.hu) * (start + 2) // 4]
            half = replace(scan, hu=part, grid=scan.grid.crop((0, 0, 0), part.shape))
            if doubts := Coverage(half, detector.anatomy(half)).doubts():
                print(f"{case.id}, from quarter {start}: {doubts[0]}")
                warned["half"] += 1
    for name in FLIPS:
        print(f"{name}: a warning on {warned[name]} of {len(cases)}")
    print(f"half of a scan, as it is: a warning on {warned['half']} of {3 * len(cases)}")


if __name__ == "__main__":
    main()
