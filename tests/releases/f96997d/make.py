"""Made the files beside it, with release f96997d installed. They are never made again."""

import shutil
import sys
from pathlib import Path

import numpy as np

from nodulenet.cli import main
from nodulenet.io.csv_writer import write_table
from nodulenet.phantom import make_phantom
from nodulenet.reporting.nifti import write_nifti
from nodulenet.training.run_folder import RunFolder

SMOKE = Path(sys.argv[1], "configs/smoke.yaml")
DATA = ["data.format=auto", "data.root=data", "data.folds=3", "device=cpu"]


def save(path, phantom):
    write_nifti(path, (phantom.scan.hu // 64 * 64).astype(np.int16), phantom.scan.grid)


def nodulenet(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


rows = []
for seed in range(3):
    phantom = make_phantom(seed, (9.0, 7.0), (44, 52, 80), (2.0, 1.0, 1.2))
    save(Path(f"data/images/case-{seed}.nii.gz"), phantom)
    write_nifti(Path(f"data/masks/case-{seed}.nii.gz"), phantom.labels, phantom.scan.grid)
    marks = zip(phantom.centers_mm.round(3).tolist(), (9, 7), (1, 2), (5, 1))
    rows += [(f"case-{seed}", *centre, *rest) for centre, *rest in marks]
columns = ("seriesuid", "coordX", "coordY", "coordZ", "diameter_mm")
write_table(Path("data/annotations.csv"), (*columns, "label", "texture"), rows)
write_table(Path("data/annotations_excluded.csv"), columns, [("case-0", 0, 10, -150, -1)])

keep = RunFolder.save_checkpoint


def keep_the_middle(self, name, state):
    keep(self, name, state)
    if name == "last" and state["state"]["step"] == 40:
        shutil.copytree(self.path, "half-run", ignore=shutil.ignore_patterns("tensorboard", "best.pt"))


RunFolder.save_checkpoint = keep_the_middle
nodulenet("train", "--config", SMOKE, *DATA, "-o", "run")
shutil.copy("run/model.safetensors", "model.safetensors")
shutil.copy("run/log.jsonl", "whole-run.jsonl")
shutil.rmtree("run")

RunFolder.save_checkpoint = keep
tuning = ["train.init_from=bundled", "train.steps=2", "train.batch_size=2", "inference.max_candidates=5"]
Path("empty.yaml").touch()
nodulenet("train", "--config", "empty.yaml", *DATA, *tuning, "-o", "run")
shutil.copy("run/config.yaml", "fine-tune.yaml")
shutil.rmtree("run")
Path("empty.yaml").unlink()

save(Path("chest.nii.gz"), make_phantom(3, (14.0, 9.0), (110, 130, 190), (2.5, 1.3, 1.5)))
nodulenet("predict", "chest.nii.gz", "-o", "results", "--write", "csv,json,mask,slicer")
nodulenet("predict", "data/images", "-o", "own-results", "--model", "model.safetensors", "--write", "csv,json")
nodulenet("evaluate", "own-results/predictions.csv", "--annotations", "data/annotations.csv", "-o", ".")
Path("froc.png").unlink()
