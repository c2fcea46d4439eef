"""One optimiser step: AMP, accumulation, clipping, the schedule and the weight average."""

import copy
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nodulenet.base.ranks import Ranks
from nodulenet.core.config import TrainConfig
from nodulenet.pipeline.devices import fastest_half_precision
from nodulenet.training.objective import Objective
from nodulenet.training.patch_batch import PatchBatch


def _optimizer(network: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in network.parameters() if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in network.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, config.learning_rate, momentum=0.9)
    return torch.optim.AdamW(groups, config.learning_rate, betas=(0.9, 0.99), foreach=True)


class Optimisation:
    def __init__(self, objective: Objective, config: TrainConfig, total_steps: int, ranks: Ranks) -> None:
        self.objective = objective
        self.config = config
        self.total_steps = total_steps
        self.device = ranks.device
        self.network = objective.network
        self.average = copy.deepcopy(self.network).eval().requires_grad_(False)
        self.parallel = DistributedDataParallel(objective) if ranks.count > 1 else None
        self.optimizer = _optimizer(self.network, config)
        chosen = {"off": None, "bf16": torch.bfloat16, "fp16": torch.float16}
        self.half = fastest_half_precision(self.device) if config.amp == "auto" else chosen[config.amp]
        self.scaler = torch.amp.GradScaler(self.device.type, 2.0**10, enabled=self.half == torch.float16)

    def parts(self) -> dict[str, Any]:
        """Everything that has a state dict to checkpoint."""
        return {"network": self.network, "average": self.average, "optimizer": self.optimizer, "scaler": self.scaler}

    def learning_rate(self, step: int) -> float:
        warm = min(1.0, (step + 1) / max(1.0, self.config.warmup * self.total_steps))
        return self.config.learning_rate * warm * (1 + math.cos(math.pi * step / self.total_steps)) / 2

    def losses(self, batch: PatchBatch, step: int, module: nn.Module) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, self.half, enabled=self.half is not None):
            return module(batch.to(self.device), step / self.total_steps)

    def step(self, batches: list[PatchBatch], step: int) -> dict[str, float] | None:
        """Returns the losses, or None for a non-finite step, which changes nothing.

        Ranks decide alike without talking, since they all hold the same averaged gradient.
        """
        buffers = [buffer.clone() for buffer in self.network.buffers()]
        self.optimizer.zero_grad()
        totals: dict[str, Tensor] = {}
        for index, batch in enumerate(batches):
            with self.parallel.no_sync() if self.parallel and index < len(batches) - 1 else nullcontext():
                losses = self.losses(batch, step, self.parallel or self.objective)
                total = torch.stack(list(losses.values())).sum() / len(batches)
                # The factor is 1, or NaN for a non-finite loss: that must reach the gradient even past a ReLU.
                self.scaler.scale(total * (1 + 0 * total.detach())).backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach() / len(batches)
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.config.clip_norm or math.inf, foreach=True)
        is_finite = bool(norm.isfinite())
        if is_finite:
            for group in self.optimizer.param_groups:
                group["lr"] = self.learning_rate(step)
            self.scaler.step(self.optimizer)
            self._update_average(step)
        else:
            for buffer, before in zip(self.network.buffers(), buffers):
                buffer.copy_(before)
        self.scaler.update()
        if not is_finite:
            return None
        return {f"loss/{name}": float(loss) for name, loss in totals.items()} | {"gradient_norm": float(norm)}

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        weight = 1 - min(self.config.average_decay, (1 + step) / (10 + step))
        for mean, value in zip(self.average.state_dict().values(), self.network.state_dict().values()):
            mean.lerp_(value, weight) if mean.is_floating_point() else mean.copy_(value)
