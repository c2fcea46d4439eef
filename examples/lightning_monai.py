"""Fine-tunes the bundled model with Lightning, on NIfTI files that MONAI's transforms load and crop.

python examples/lightning_monai.py FOLDER mine.safetensors EPOCHS

FOLDER has images/NAME.nii.gz and masks/NAME.nii.gz, in which each nodule has its own value.
"""

import sys
from pathlib import Path

import lightning
import torch
from monai import transforms
from monai.data import CacheDataset
from torch.utils.data import DataLoader

from nodulenet import NoduleNet

KEYS = ("image", "mask")
PATCHES = transforms.Compose(
    [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.Orientationd(KEYS, axcodes="SPL", labels=(("L", "R"), ("P", "A"), ("I", "S"))),  # z, y, x
        transforms.Spacingd(KEYS, pixdim=1.0, mode=("bilinear", "nearest")),  # The values stay in Hounsfield units.
        transforms.RandCropByPosNegLabeld(KEYS, "mask", (32, 32, 32), num_samples=4, allow_smaller=True),
        transforms.RandFlipd(KEYS, prob=0.5, spatial_axis=2),
    ]
)


def target_of(instances):
    masks = instances == instances[instances > 0].unique()[:, None, None, None]
    boxes = [torch.cat([mask.nonzero().amin(0), mask.nonzero().amax(0) + 1]).tolist() for mask in masks]
    return {"boxes": torch.tensor(boxes), "masks": masks}


def collate(scans):
    patches = [patch for scan in scans for patch in scan]
    return [each["image"].as_tensor() for each in patches], [target_of(each["mask"].as_tensor()) for each in patches]


class FineTuning(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = NoduleNet.load()

    def training_step(self, batch):
        losses = self.model(*batch)
        self.log_dict(losses, batch_size=len(batch[0]))
        return sum(losses.values())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    files = [{"image": path, "mask": folder / "masks" / path.name} for path in sorted(folder.glob("images/*.nii.gz"))]
    loader = DataLoader(CacheDataset(files, PATCHES), batch_size=2, shuffle=True, collate_fn=collate)
    module = FineTuning()
    lightning.Trainer(max_epochs=int(sys.argv[3]), logger=False, enable_checkpointing=False).fit(module, loader)
    module.model.save(sys.argv[2])  # It keeps the bundled calibration, unless you call `calibrate` on other scans.
