"""One optimiser step: AMP, accumulation, clipping, the schedule and the EMA weights."""

import copy
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nodulenet.core.config import TrainConfig
from nodulenet.core.ranks import Ranks
from nodulenet.model.nodulenet import NoduleNet
from nodulenet.model.pipeline.devices import fastest_half_precision

Batch = tuple[Tensor, list[dict[str, Tensor]]]
_SGD_MOMENTUM = 0.9
_ADAM_BETAS = (0.9, 0.99)
_FIRST_LOSS_SCALE = 2.0**10
_EMA_WARMUP_STEPS = 10  # The average forgets quickly at first, or the random weights would linger in it.
_HALF_TYPES = {"off": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def _optimizer(network: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in network.parameters() if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in network.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, config.learning_rate, momentum=_SGD_MOMENTUM)
    return torch.optim.AdamW(groups, config.learning_rate, betas=_ADAM_BETAS, foreach=True)


class Optimisation:
    """A network with its optimiser, its loss scaler and the running average of its weights."""

    def __init__(self, network: NoduleNet, config: TrainConfig, total_steps: int, ranks: Ranks) -> None:
        self.config = config
        self.total_steps = total_steps
        self.device = ranks.device
        self.network = network
        self.ema = copy.deepcopy(self.network).eval().requires_grad_(False)
        self.parallel = DistributedDataParallel(network) if ranks.count > 1 else None
        self.optimizer = _optimizer(self.network, config)
        self.half = fastest_half_precision(self.device) if config.amp == "auto" else _HALF_TYPES[config.amp]
        self.scaler = torch.amp.GradScaler(self.device.type, _FIRST_LOSS_SCALE, enabled=self.half == torch.float16)

    def parts(self) -> dict[str, Any]:
        """Everything that has a state dict to checkpoint."""
        return {"network": self.network, "ema": self.ema, "optimizer": self.optimizer, "scaler": self.scaler}

    def learning_rate(self, step: int) -> float:
        """The rate at `step`, counted from 0: a linear warm-up, times a cosine that falls to zero."""
        warm = min(1.0, (step + 1) / max(1.0, self.config.warmup * self.total_steps))
        return self.config.learning_rate * warm * (1 + math.cos(math.pi * step / self.total_steps)) / 2

    def losses(self, batch: Batch, step: int, module: nn.Module) -> dict[str, Tensor]:
        """One forward pass at the run's precision. `module` is the network, or its parallel wrapper."""
        self.network.roi_sampler.trains_roi_head = step / self.total_steps >= self.config.roi_start
        self.network.roi_sampler.trains_mask_head = step / self.total_steps >= self.config.mask_start
        images, targets = batch
        with torch.autocast(self.device.type, self.half, enabled=self.half is not None):
            return module(images.to(self.device, non_blocking=True), targets)

    def step(self, batches: list[Batch], step: int) -> dict[str, float] | None:
        """Returns the losses, or None for a non-finite step, which changes nothing.

        Ranks decide alike without talking, since they all hold the same averaged gradient.
        """
        buffers = [buffer.clone() for buffer in self.network.buffers()]
        self.optimizer.zero_grad()
        totals = self._accumulate_gradients(batches, step)
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.config.clip_norm or math.inf, foreach=True)
        is_finite = bool(norm.isfinite())
        if is_finite:
            for group in self.optimizer.param_groups:
                group["lr"] = self.learning_rate(step)
            self.scaler.step(self.optimizer)
            self._update_ema(step)
        else:
            for buffer, before in zip(self.network.buffers(), buffers):
                buffer.copy_(before)
        self.scaler.update()
        if not is_finite:
            return None
        return {f"loss/{name}": float(loss) for name, loss in totals.items()} | {"gradient_norm": float(norm)}

    def _accumulate_gradients(self, batches: list[Batch], step: int) -> dict[str, Tensor]:
        """Returns each loss's mean over the batches. Ranks exchange gradients only after the last."""
        totals: dict[str, Tensor] = {}
        for index, batch in enumerate(batches):
            is_last = index == len(batches) - 1
            with self.parallel.no_sync() if self.parallel and not is_last else nullcontext():
                losses = self.losses(batch, step, self.parallel or self.network)
                total = torch.stack(list(losses.values())).sum() / len(batches)
                # A non-finite loss must reach the gradient even past a ReLU.
                one_or_nan = 1 + 0 * total.detach()
                self.scaler.scale(total * one_or_nan).backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach() / len(batches)
        return totals

    @torch.no_grad()
    def _update_ema(self, step: int) -> None:
        weight = 1 - min(self.config.ema_decay, (1 + step) / (_EMA_WARMUP_STEPS + step))
        for mean, value in zip(self.ema.state_dict().values(), self.network.state_dict().values()):
            if mean.is_floating_point():
                mean.lerp_(value, weight)
            else:
                mean.copy_(value)
