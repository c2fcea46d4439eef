"""Trains the lobe segmenter, and puts it into a model file.

    python scripts/recipe/train_lobes.py IMAGES:LOBES... --model IN -o OUT [--hold-out ID,...] [--steps N]

LOBES has a mask for each scan of IMAGES, on any grid, as outline_lobes.py writes them.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from optimise import optimise
from outline_lungs import labelled_scans
from scipy.spatial.transform import Rotation
from sick_chests import add_mass, field
from train_lungs import example

from nodulenet.allocator import keep_freed_memory
from nodulenet.model.lobe_net import LOWER, LobeNet
from nodulenet.model.model_file import load_model, save_model

CROP = (80, 64, 80)
LOBES = (1, 2, 3, 4, 5, 6)
PEAK_RATE = 3e-3
BEND_CELLS = 2.2  # how far a smooth random field moves the cells
CUT_SHARE = 0.25  # of examples whose scan stops short of the apex or of the base


def by_height(volume):
    """From HU and the labels' shares to HU and the shares of: upper, middle, lower, and either upper or middle."""
    hu, right_upper, middle, right_lower, left_upper, left_lower, either = volume
    return torch.stack([hu, right_upper + left_upper, middle, right_lower + left_lower, either])


def log_probabilities(logits):
    """`[4, D, H, W]`, in the order of `by_height`, from the network's `logits[3, D, H, W]`."""
    own = logits.contiguous().log_softmax(0)
    return torch.cat([own, own[:LOWER].logsumexp(0, keepdim=True)])


def bent_crop(volume, rng):
    """The lungs turned, stretched and bent; and which cells were scanned."""
    sides = np.array(volume.shape[1:])
    lung = (volume[1:].sum(0) > 0.5).nonzero().numpy()
    centre = (lung.min(0) + lung.max(0)) / 2 + rng.normal(0, 3, 3)
    turn = Rotation.from_rotvec(rng.normal(0, (0.12, 0.06, 0.09))).as_matrix()
    matrix = turn * np.exp(rng.normal(0.03, 0.06) + rng.normal(0, 0.08, 3))
    cells = np.moveaxis(np.indices(CROP, np.float32), 0, -1) - np.array(CROP, np.float32) / 2
    bend = np.stack([field(CROP, 22, rng) for _ in range(3)], -1) * BEND_CELLS * rng.random()
    grid = torch.tensor((cells @ matrix.T + bend + centre) * 2 / sides - 1).float().flip(3)
    crop = F.grid_sample(volume[None], grid[None], padding_mode="zeros", align_corners=False)[0]
    return crop, grid[..., 2].abs() <= 1


def sample(network, volume, rng):
    crop, scanned = bent_crop(volume, rng)
    hu, labels = crop[0], crop[1:]
    lung = labels.sum(0)
    for _ in range(rng.poisson(0.4)):
        add_mass(hu.numpy(), lung.numpy(), rng)
    hu += torch.from_numpy(field(CROP, 1, rng) * rng.uniform(0, 35) + field(CROP, 12, rng) * rng.uniform(0, 30))
    heights = (lung > 0.5).nonzero()[:, 0].numpy()
    z = torch.arange(CROP[0])[:, None, None]
    if rng.random() < CUT_SHARE:
        scanned &= z > np.percentile(heights, rng.uniform(0, 45))
    if rng.random() < CUT_SHARE:
        scanned &= z < np.percentile(heights, rng.uniform(55, 100))
    if rng.random() < 0.5:  # Where a scan ends beyond the lungs must say nothing.
        scanned |= (z > heights.max()) | (z < heights.min())
    return network.normalise(hu, lung * scanned, scanned), labels * scanned


def train(network, volumes, steps, checkpoint):
    def loss_at(step, rng):
        network.train(step < 0.7 * steps)  # The last steps use the norms' running statistics, as inference does.
        image, labels = sample(network, volumes[rng.integers(len(volumes))], rng)
        return -(labels * log_probabilities(network(image[None])[0])).sum() / labels.sum()

    optimise(network, loss_at, steps, PEAK_RATE, weight_decay=0.1, checkpoint=checkpoint)


@torch.no_grad()
def agreement(network, volume):
    """The share of the lungs' cells that get their label's lobe."""
    padding = [part for side in volume.shape[:0:-1] for part in (0, -side % network.alignment)]
    volume = F.pad(volume, padding)
    lung = volume[1:].sum(0)
    found = network(network.normalise(volume[0], lung, torch.ones_like(lung, dtype=torch.bool))[None])[0]
    found, labels = found.argmax(0), volume[1:].argmax(0)
    agrees = torch.where(labels > LOWER, found < LOWER, found == labels)
    return float(agrees[lung > 0.5].float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="IMAGES:LOBES")
    parser.add_argument("--model", type=Path, help="the model file to put it into (default: the bundled one)")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--hold-out", default="", help="ids to score, and not to learn from")
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()
    keep_freed_memory()
    examples = {scan.id: by_height(example(scan, *mask, LOBES)) for scan, *mask in labelled_scans(args.pairs)}
    held_out = args.hold_out.split(",")
    torch.manual_seed(0)
    network = LobeNet()
    volumes = [volume for name, volume in examples.items() if name not in held_out]
    checkpoint = args.output.with_suffix(".pt")
    train(network, volumes, args.steps, checkpoint)
    for name, volume in examples.items():
        print(f"{name}{' (held out)' if name in held_out else ''}: {agreement(network.eval(), volume):.3f}")
    model = load_model(args.model)
    save_model(args.output, model.network, model.lungs, model.card, network)
    checkpoint.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
