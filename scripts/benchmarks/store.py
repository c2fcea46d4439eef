"""What keeping a large results folder true costs: one decision, and a run with nothing new."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from nodulenet import Detector
from nodulenet.batch import Options, predict_batch
from nodulenet.core.phantom import make_phantom
from nodulenet.reporting.nifti import write_nifti
from nodulenet.reporting.results.folder import ResultsFolder
from nodulenet.review.acts import decide
from nodulenet.review.requests import Decision

DECISIONS = 10


def copy_case(case: Path, count: int) -> None:
    """The copies have its facts, and no outputs yet."""
    for index in range(count):
        copy = case.with_name(f"{case.name}{index}")
        (copy / ".nodulenet").mkdir(parents=True)
        for path in (case / ".nodulenet.json", *case.glob(".nodulenet/detection-*")):
            shutil.copyfile(path, copy / path.relative_to(case))


def times_of_files(root: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in root.rglob("*") if path.is_file() and path.name != "lock"}


def show_decisions(results: ResultsFolder, name: str) -> None:
    nodule = results.conclusion(name).found[0]
    seconds = []
    for action in ("reject", "accept") * (DECISIONS // 2):
        started = time.perf_counter()
        decide(results, name, Decision(action=action, id=nodule.id), "the benchmark")
        results.derive()
        seconds.append(time.perf_counter() - started)
    print(f"a decision, with all outputs: {statistics.median(seconds):.2f} s, and {max(seconds):.2f} s at worst")


def show_nothing_new(root: Path) -> None:
    before = times_of_files(root)
    started = time.perf_counter()
    ResultsFolder(root).derive()
    seconds = time.perf_counter() - started
    written = sum(before.get(path) != modified for path, modified in times_of_files(root).items())
    print(f"a fresh start with nothing new: {seconds:.2f} s, and {written} files written")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=3000)
    count = parser.parse_args().scans
    scan = make_phantom(3, (14, 9), (110, 130, 190), (2.0, 0.9, 1.1)).scan
    with tempfile.TemporaryDirectory() as name:
        out = Path(name, "out")
        write_nifti(Path(name, "ct.nii.gz"), scan.hu, scan.grid)
        detector = Detector.load()
        predict_batch(Path(name, "ct.nii.gz"), out, detector, Options(write="csv,json", guideline="lung-rads"))
        copy_case(out / "ct", count - 1)
        results = ResultsFolder(out)
        started = time.perf_counter()
        results.derive()
        print(f"deriving {count} scans from their facts: {time.perf_counter() - started:.1f} s")
        # The case that is decided on has every usual output.
        predict_batch(Path(name, "ct.nii.gz"), out, detector, Options())
        os.sync()
        results.derive()
        show_decisions(results, "ct")
        show_nothing_new(out)
