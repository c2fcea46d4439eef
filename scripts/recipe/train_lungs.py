"""Trains the lung segmenter, and writes a model file for `train.segmenters`. The detector in that file is untrained.

    python scripts/recipe/train_lungs.py IMAGES:LUNGS... -o OUT [--hold-out ID,...] [--steps N]

LUNGS has a mask for each scan of IMAGES, on any grid, with LUNA16's values: 3 is the left lung and 4 the right.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from optimise import optimise
from outline_lungs import labelled_scans
from scipy import ndimage
from scipy.spatial.transform import Rotation
from sick_chests import make_sick

from nodulenet.allocator import keep_freed_memory
from nodulenet.core.phantom import make_phantom
from nodulenet.model.lung_net import CELL_MM, LEFT, RIGHT, LungNet
from nodulenet.model.model_file import save_model
from nodulenet.model.network import DetectionNetwork
from nodulenet.model.nodulenet import NoduleNet
from nodulenet.model.pipeline.devices import fastest_half_precision
from nodulenet.model.pipeline.resample import resample_nearest

CROP = (48, 56, 72)
BATCH = 2
PEAK_RATE = 4e-3


def halved(values):
    return F.avg_pool3d(torch.as_tensor(values).float()[None], 2)[0]


def example(scan, mask, mask_grid, values=(3, 4)):
    """`[1 + len(values), D, H, W]` at the segmenter's cell size: HU, and the share of each of the mask's values."""
    scan = scan.axial()
    grid = scan.grid.isotropic(CELL_MM / 2)
    step = torch.tensor(CELL_MM / 2 / scan.grid.spacing).float()
    hu = resample_nearest(torch.from_numpy(scan.hu.copy()), step, list(grid.shape)).clamp(min=-1024)
    voxels = mask_grid.to_voxels(grid.to_world(np.indices(grid.shape).reshape(3, -1).T + 0.5)) - 0.5
    labels = ndimage.map_coordinates(mask, voxels.T, order=0, mode="grid-constant").reshape(grid.shape)
    return torch.stack([halved(hu), *(halved(labels == value) for value in values)])


def phantom_example(seed):
    """So that the demo's and the tests' generated chests, of any size, have lungs too."""
    extent = np.random.default_rng(seed).uniform((90, 125, 180), (280, 260, 360))
    phantom = make_phantom(seed, (12.0,), tuple(extent), (2.0, 2.0, 2.0))
    z, y, x = np.ogrid[tuple(slice(-0.5, 0.5, side * 1j) for side in phantom.labels.shape)]
    is_lung = (z / 0.44) ** 2 + (y / 0.33) ** 2 + ((np.abs(x) - 0.22) / 0.17) ** 2 < 1
    return example(phantom.scan, is_lung * np.where(x > 0, 3, 4), phantom.scan.grid)


def moved_crop(volume, at_bases, is_far, rng):
    """Turned, stretched and perhaps mirrored; mirroring swaps the lungs."""
    sides = np.array(volume.shape[1:])
    lung = (volume[1] + volume[2] > 0.5).nonzero().numpy()
    centre = lung.mean(0) + rng.normal(0, (11, 6, 8))
    if is_far:  # The head, the arms and the belly.
        heights = rng.uniform(0, sides[0], 3)
        centre[0] = heights[np.abs(heights - centre[0]).argmax()]
        centre[1:] += rng.normal(0, 12, 2)
    elif rng.random() < 0.35:  # The air around the body, and the table.
        centre += rng.normal((0, 18, 0), (25, 18, 25))
    elif at_bases:
        centre[0] = np.percentile(lung[:, 0], 5) + rng.normal(0, 5)
    turn = Rotation.from_rotvec(rng.normal(0, (0.15, 0.06, 0.06))).as_matrix()
    matrix = turn * np.exp(rng.normal(0.02, 0.1) + rng.normal(0, 0.07, 3))
    is_prone = rng.random() < 0.04
    is_mirrored = rng.random() < 0.4
    matrix = matrix * (1, -1 if is_prone else 1, -1 if is_mirrored else 1)
    theta = np.column_stack([matrix * CROP / sides[:, None], 2 * centre / sides - 1])[::-1][:, [2, 1, 0, 3]]
    grid = F.affine_grid(torch.tensor(theta.copy()).float()[None], [1, 3, *CROP], align_corners=False)
    hu, left, right = F.grid_sample(volume[None], grid, padding_mode="border", align_corners=False)[0].numpy()
    if is_mirrored:
        left, right = right, left
    labels = np.stack([1 - left - right, left, right])
    beyond = (grid[0].abs() > 1).numpy()
    if rng.random() < 0.35:
        return hu, labels, beyond.any(3)
    beside = beyond[..., :2].any(3)  # as in a wider field of view
    hu[beside] = rng.uniform(-1024, -990)
    labels[:, beside] = [[1], [0], [0]]
    return hu, labels, beyond[..., 2]


def narrow_view(hu, labels, unscanned, at_bases, rng):
    """A cardiac field of view, or a scan that holds only the bases, the apices or a slab."""
    z, y, x = np.ogrid[tuple(map(slice, CROP))]
    is_lung = labels[0] < 0.5
    if rng.random() < 0.25:
        across = (y - rng.normal(26, 4), x - rng.normal(37, 4))
        radius = rng.uniform(70, 125) / CELL_MM
        outside = np.broadcast_to(np.hypot(*across) > radius, CROP)
        if rng.random() < 0.7:
            hu[outside] = -1024
            labels[:, outside] = [[1], [0], [0]]
        unscanned |= np.maximum(np.abs(across[0]), np.abs(across[1])) > radius
    if not is_lung.any():
        return
    heights = np.nonzero(is_lung)[0]
    kind = rng.random()
    if at_bases and kind < 0.55:
        unscanned |= z > np.percentile(heights, rng.uniform(3, 50))
    elif kind < 0.2:
        unscanned |= z > np.percentile(heights, rng.uniform(60, 95))
    if not at_bases and kind < 0.1:
        unscanned |= z < np.percentile(heights, rng.uniform(0, 45))


def sample(volumes, rng):
    """Scans that reach far beyond the lungs are few, so they are asked for more often."""
    is_far = rng.random() < 0.2
    beyond = np.array([1 + float((volume[1:].sum((0, 2, 3)) == 0).sum()) ** 2 if is_far else 1 for volume in volumes])
    volume = volumes[rng.choice(len(volumes), p=beyond / beyond.sum())]
    at_bases = not is_far and rng.random() < 0.4
    hu, labels, unscanned = moved_crop(volume, at_bases, is_far, rng)
    make_sick(hu, labels, rng)
    hu += rng.standard_normal(CROP, np.float32) * rng.uniform(0, 20) + rng.normal(0, 12)
    narrow_view(hu, labels, unscanned, at_bases, rng)
    return torch.from_numpy(hu), torch.from_numpy(labels), torch.from_numpy(unscanned)


def loss_of(network, hu, labels, unscanned):
    half = fastest_half_precision(hu.device)
    with torch.autocast("cpu", half, enabled=half is not None):
        logits = network(network.normalise(hu).masked_fill(unscanned, network.unscanned))
    entropy = -(labels * logits.float().contiguous().log_softmax(1)).sum(1)
    is_enclosed = F.avg_pool2d((hu > -300).float(), 9, 1, 4) > 0.4
    weights = 1 + 3 * labels[:, 0] * (hu < -300) * is_enclosed  # Bowel gas is rare, and must not pass for lung.
    return (entropy * weights * ~unscanned).mean()


def train(network, volumes, phantoms, steps, checkpoint):
    def loss_at(step, rng):
        network.train(step < 0.7 * steps)  # Two crops are a poor sample, so the last steps use running statistics.
        groups = [phantoms if rng.random() < 0.06 else volumes for _ in range(BATCH)]
        batch = [sample(group, rng) for group in groups]
        return loss_of(network, *map(torch.stack, zip(*batch)))

    optimise(network, loss_at, steps, PEAK_RATE, weight_decay=0.03, checkpoint=checkpoint)
    network.eval()


@torch.no_grad()
def dice(network, volume):
    padding = [part for side in volume.shape[:0:-1] for part in (0, -side % network.alignment)]
    found = network(F.pad(network.normalise(volume[:1]), padding, value=network.unscanned))[0].argmax(0)
    found = found[tuple(map(slice, volume.shape[1:]))]
    pairs = [(found == side, volume[side] > 0.5) for side in (LEFT, RIGHT)]
    return [round(float(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())), 3) for ours, theirs in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="IMAGES:LUNGS")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--hold-out", default="", help="ids to score, and not to learn from")
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()
    keep_freed_memory()
    examples = [(scan.id, example(scan, *mask)) for scan, *mask in labelled_scans(args.pairs)]
    held_out = args.hold_out.split(",")
    volumes = [volume for name, volume in examples if name not in held_out]
    torch.manual_seed(0)
    network = LungNet()
    phantoms = [phantom_example(seed) for seed in range(100, 112)]
    checkpoint = args.output.with_suffix(".pt")
    train(network, volumes, phantoms, args.steps, checkpoint)
    for name, volume in examples:
        if name in held_out:
            print(f"{name}: Dice of the left and the right lung {dice(network, volume)}")
    card = NoduleNet().card
    save_model(args.output, DetectionNetwork(card.model), network, card)
    checkpoint.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
