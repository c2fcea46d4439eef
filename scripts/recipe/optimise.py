"""The optimiser's loop that the segmenters of lungs and lobes share."""

import numpy as np
import torch

from nodulenet.core.files import replacing

CHECKPOINT_EVERY = 100  # steps


def optimise(network, loss_at, steps, peak_rate, weight_decay, checkpoint):
    """One cycle of AdamW on `loss_at(step, rng)`. It goes on from the file `checkpoint`, if a run left one."""
    network.to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.AdamW(network.parameters(), peak_rate, weight_decay=weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak_rate, steps, pct_start=0.05, cycle_momentum=False)
    parts = {"network": network, "optimizer": optimizer, "schedule": schedule}
    if checkpoint.exists():
        stored = torch.load(checkpoint, weights_only=True)
        if stored["schedule"]["total_steps"] != steps:
            raise SystemExit(f"{checkpoint} is of a run with another number of steps. Delete it to start anew.")
        for name, part in parts.items():
            part.load_state_dict(stored[name])

    losses = []
    for step in range(schedule.last_epoch, steps):
        loss = loss_at(step, np.random.default_rng([steps, step]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if (step + 1) % CHECKPOINT_EVERY == 0:
            print(f"step {step + 1}: loss {np.mean(losses[-CHECKPOINT_EVERY:]):.4f}", flush=True)
            with replacing(checkpoint) as partial:
                torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
