"""Trains NoduleNet with a plain PyTorch loop, calibrates it, and saves it.

python examples/plain_loop.py configs/smoke.yaml mine.safetensors
"""

import sys

import torch
from torch.utils.data import DataLoader

from nodulenet import NoduleNet
from nodulenet.io.config_file import load_config
from nodulenet.training import PatchDataset, calibrate, collate

if __name__ == "__main__":
    config = load_config(sys.argv[1], sys.argv[3:])
    torch.manual_seed(config.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = PatchDataset(config, length=config.train.steps * config.train.batch_size)
    loader = DataLoader(
        dataset, config.train.batch_size, shuffle=True, num_workers=config.train.workers, collate_fn=collate
    )
    model = NoduleNet(config.model, dataset.outputs, config.inference).to(device)  # or NoduleNet.load(), to fine-tune
    optimizer = torch.optim.AdamW(model.parameters(), config.train.learning_rate)

    for step, (images, targets) in enumerate(loader):
        losses = model(images.to(device), targets)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        if step % config.train.log_every == 0:
            print(step, {name: round(loss.item(), 3) for name, loss in losses.items()})

    print("Validation CPM:", calibrate(model, dataset)["cpm"])
    model.save(sys.argv[2])
