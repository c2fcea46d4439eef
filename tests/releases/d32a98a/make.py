"""Made the archive beside it, with release d32a98a installed and its tests/ on the path. It is never made again.

The scans are those in the archive of 2b280e2, and are not stored twice.
"""

import shutil
import sys
import tarfile
from pathlib import Path

from support.results import decided, items

from nodulenet.cli import main
from nodulenet.training.run_folder import RunFolder

RELEASES = Path(sys.argv[1], "tests/releases")
LABELLED = RELEASES / "f96997d/data"
TRAIN = ("train", "--config", Path(sys.argv[1], "configs/smoke.yaml"), "data.format=auto", f"data.root={LABELLED}")


def nodulenet(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


with tarfile.open(RELEASES / "2b280e2/stored.tar.xz") as archive:
    archive.extractall(members=[each for each in archive if each.name.startswith("ct/")], filter="data")

nodulenet("compare", "ct", "-o", "results", "--guideline", "lung-rads", "--write", "csv,json,mask,dicom")
largest, *_, smallest = items(Path("results"), "later")
decided(Path("results"), "later", "reject", id=smallest.nodule.id)
decided(Path("results"), "later", "grow", id=largest.nodule.id)
decided(Path("results"), "later", "accept", id=largest.nodule.id)
decided(Path("results"), "later", "fully read")

keep = RunFolder.save_checkpoint


def keep_the_middle(self, name, state):
    keep(self, name, state)
    if name == "last" and state["state"]["step"] == 40:
        shutil.copytree(self.path, "half-run", ignore=shutil.ignore_patterns("best.pt", "*.safetensors"))


RunFolder.save_checkpoint = keep_the_middle
nodulenet(*TRAIN, "data.folds=3", "-o", "run")
shutil.copy("run/log.jsonl", "whole-run.jsonl")
nodulenet("evaluate", "run/validation.csv", "--annotations", LABELLED / "annotations.csv", "-o", "evaluation")
for format, weights in (("monai", "models/model.ts"), ("triton", "nodulenet/1/model.pt")):
    nodulenet("export", "--format", format, "-o", format)
    Path(format, weights).write_bytes(b"Left out, for its size.")

with tarfile.open("stored.tar.xz", "w:xz") as archive:
    for name in ("results", "half-run", "whole-run.jsonl", "evaluation", "monai", "triton"):
        archive.add(name)
