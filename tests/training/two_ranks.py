"""Run under torchrun. Rank 1 never sees a nodule, and one of its batches holds a NaN."""

import os
import sys
from pathlib import Path

import torch

from nodulenet.io.config_file import load_config
from nodulenet.training.loop import Trainer
from nodulenet.training.patch_batch import FAR_AWAY
from nodulenet.training.runs import train
from nodulenet.training.sampling import PatchSampler

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
sample, run = PatchSampler.__getitem__, Trainer.run


def uneven(sampler, index):
    batch = sample(sampler, index)
    if rank == 1:
        batch.boxes.fill_(FAR_AWAY)
        batch.hu += torch.nan if index == 5 else 0
    return batch


def run_and_save(trainer):
    run(trainer)
    weights = [parameter.detach() for parameter in trainer.objective.parameters()]
    torch.save(
        {"weights": weights, "skipped": trainer.state.skipped, "pool": trainer.state.pool}, folder / f"rank{rank}.pt"
    )


PatchSampler.__getitem__, Trainer.run = uneven, run_and_save
overrides = ["device=cpu", "train.steps=8", "train.accumulate=2", "train.mine_every=4", "model.recompute_segment=2"]
train(load_config(Path(__file__).parents[2] / "configs/smoke.yaml", overrides), folder / "run")
