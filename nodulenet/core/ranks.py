"""The processes of a `torchrun` job. Without torchrun there is one, and nothing is sent."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nodulenet.core.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")
_LONGEST_WAIT = timedelta(days=2)  # Ranks wait for each other through hours of preprocessing or prediction.


@dataclass(frozen=True)
class Ranks:
    """This process's device, and its `rank`, from 0, among the job's `count` processes."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which does what is done only once."""
        return self.rank == 0

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Shares the items out, and gives every rank all results in order."""
        own_items = items[self.rank :: self.count]
        shares = self.gather([function(item) for item in own_items])
        return [shares[index % self.count][index // self.count] for index in range(len(items))]

    def on_first(self, function: Callable[[], Result]) -> Result:
        """Runs on rank 0 alone; every rank gets its result, or its exception."""
        if self.count == 1:
            return function()
        outcome: Any = None
        if self.is_first:
            try:
                outcome = function()
            except Exception as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@contextmanager
def joined(device: torch.device, trains: bool = True) -> Iterator[Ranks]:
    """Joins the job's process group. Only gradients on GPUs need NCCL, which allows one rank on each."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks(device)
        return
    is_ours = not dist.is_initialized()
    needs_nccl = trains and device.type == "cuda"
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if needs_nccl and local_ranks > torch.cuda.device_count():
        raise UsageError(
            f"Training needs a GPU for each rank, and there are {local_ranks} ranks for {torch.cuda.device_count()}. "
            "Start fewer ranks, or train on the CPU."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if is_ours:
        dist.init_process_group("nccl" if needs_nccl else "gloo", timeout=_LONGEST_WAIT)
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        if is_ours:
            dist.destroy_process_group()
