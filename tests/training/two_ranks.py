"""Run under torchrun. Rank 1 never sees a nodule, and one of its batches holds a NaN."""

import os
import sys
from pathlib import Path

import torch

from nodulenet.io.config_file import load_config
from nodulenet.training.dataset import ScheduledPatches
from nodulenet.training.loop import Trainer
from nodulenet.training.runs import train

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
sample, run = ScheduledPatches.__getitems__, Trainer.run


def uneven(patches, indices):
    batch = sample(patches, indices)
    if rank == 1:
        return [(image + (torch.nan if 40 in indices else 0), {"boxes": torch.zeros(0, 6)}) for image, _ in batch]
    return batch


def run_and_save(trainer):
    run(trainer)
    weights = [parameter.detach() for parameter in trainer.optimisation.network.parameters()]
    torch.save(
        {"weights": weights, "skipped": trainer.state.skipped, "pool": trainer.state.pool}, folder / f"rank{rank}.pt"
    )


ScheduledPatches.__getitems__, Trainer.run = uneven, run_and_save
overrides = ["device=cpu", "train.steps=8", "train.accumulate=2", "train.mine_every=4", "model.recompute_segment=2"]
train(load_config(Path(__file__).parents[2] / "configs/smoke.yaml", overrides), folder / "run")
