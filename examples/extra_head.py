"""Adds a head with its own loss to the bundled model. This one learns each nodule's diameter.

python examples/extra_head.py configs/smoke.yaml
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from nodulenet import NoduleNet
from nodulenet.io.config_file import load_config
from nodulenet.ops import roi_align
from nodulenet.training import PatchDataset, collate


class WithDiameter(NoduleNet):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.diameter_head = nn.Sequential(nn.Flatten(), nn.Linear(self.backbone.early_width * 6**3, 1))

    def extra_losses(self, maps, targets):
        boxes = [target["boxes"].to(maps.early.device) for target in targets]
        centres = [(own[:, :3] + own[:, 3:]) / 2 for own in boxes]
        # Windows of one size, 24 voxels, on the backbone's map at stride 2.
        pooled = roi_align(maps.early, [torch.cat([own - 12, own + 12], 1) for own in centres], 6, spatial_scale=0.5)
        diameters = torch.cat([(own[:, 3:] - own[:, :3]).mean(1) for own in boxes])
        errors = self.diameter_head(pooled)[:, 0] - diameters.log()
        return {"diameter": errors.square().sum() / max(len(errors), 1)}


if __name__ == "__main__":
    config = load_config(sys.argv[1], sys.argv[2:])
    dataset = PatchDataset(config, length=config.train.steps * config.train.batch_size)
    model = WithDiameter.load()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for images, targets in DataLoader(dataset, config.train.batch_size, shuffle=True, collate_fn=collate):
        losses = model(images, targets)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        print(f"{losses['diameter'].item():.3f}")
