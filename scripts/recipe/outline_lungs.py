"""Outlines the lungs of well-aerated chests by their air, as labels for the lung segmenter. Look at what it draws.

    python scripts/recipe/outline_lungs.py FOLDER OUT

FOLDER has images/, and perhaps masks/ and annotations.csv of tumours, which count as lung, as do the
nodules of model_labelled.csv. OUT gets a mask for each scan, with LUNA16's values: 3 is the left lung and 4 the right.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from gather import POSITION, model_labelled, read
from scipy import ndimage

from nodulenet import read_scan
from nodulenet.io.cases import case_id
from nodulenet.io.volumes import open_volume
from nodulenet.model.pipeline.resample import resample
from nodulenet.reporting.nifti import write_nifti

VOXEL_MM = 2.0
LEFT = 3
RIGHT = 4
INSIDE_TUMOUR = 0.42  # of its diameter, from its centre


def labelled_scans(pairs):
    """For texts IMAGES:MASKS of two folders: each scan that has a mask, with that mask and its grid."""
    for images, masks in (map(Path, pair.split(":")) for pair in pairs):
        paths = {case_id(path): path for path in images.iterdir()}
        for path in sorted(masks.glob("*.nii.gz")):
            if case_id(path) in paths:
                mask = open_volume(path)
                yield read_scan(paths[case_id(path)]), mask.read(), mask.grid


def on_grid(values, source, grid):
    step = torch.tensor(VOXEL_MM / source.spacing).float()
    return resample(torch.from_numpy(values.astype(np.float32)), torch.zeros(3), step, list(grid.shape)).numpy()


def two_lungs(air):
    """Erodes until the lungs part from each other and from the airways and the bowel, then lets all grow back."""
    depth = ndimage.distance_transform_edt(air)
    for erosion in np.arange(3.5, 8, 0.5):
        seeds, _ = ndimage.label(depth > erosion)
        sizes = np.bincount(seeds.ravel())[1:]
        first, second = np.argsort(-sizes)[:2] + 1
        if sizes[second - 1] > sizes[first - 1] / 5:
            break
    left, right = sorted((first, second), key=lambda seed: -np.nonzero(seeds == seed)[2].mean())
    return np.select([seeds == left, seeds == right], [LEFT, RIGHT]).astype(np.uint8), seeds


def outline(hu, tumours):
    # Nothing may grow round the ends.
    hu = np.pad(hu, 1, constant_values=-1000)
    tumours = np.pad(tumours, 1)
    smooth = ndimage.uniform_filter(hu, 2)
    body = np.stack([ndimage.binary_fill_holes(plane > -500) for plane in smooth])
    air = body & (hu < -450)
    labels, seeds = two_lungs(air & (smooth < -550))
    # Small seeds at the lungs' rims are lung too; one that holds plain air is bowel or windpipe, and grows as a rival.
    others = (seeds > 0) & (labels == 0)
    is_gas = ndimage.mean(hu, seeds, np.arange(seeds.max() + 1)) < min(np.median(hu[labels > 0]) - 25, -880)
    labels[others & is_gas[seeds]] = 1
    for _ in range(45):
        grown = np.max([np.roll(labels, shift, axis) for shift in (-1, 1) for axis in range(3)], 0)
        labels = np.where((labels == 0) & air, grown, labels)
    nearest = tuple(ndimage.distance_transform_edt(labels < LEFT, return_distances=False, return_indices=True))
    labels = np.where(tumours, labels[nearest], labels)
    closed = np.zeros_like(labels, np.uint8)
    for side in (LEFT, RIGHT):
        wide = ndimage.distance_transform_edt(np.pad(labels != side, 5, "edge")) <= 4
        filled = (ndimage.distance_transform_edt(ndimage.binary_fill_holes(wide)) > 4)[5:-5, 5:-5, 5:-5]
        closed[filled] = side
    return closed[1:-1, 1:-1, 1:-1]


def main(folder, out):
    unmasked = [row for row in read(folder / "annotations.csv") if not row.get("label")] + model_labelled("nodule")
    for path in sorted((folder / "images").iterdir()):
        if path.name.startswith("cube-"):
            continue
        scan = read_scan(path).axial()
        grid = scan.grid.isotropic(VOXEL_MM)
        hu = on_grid(scan.hu, scan.grid, grid)
        tumours = np.zeros(grid.shape, bool)
        if (folder / "masks" / path.name).exists():
            mask = open_volume(folder / "masks" / path.name)
            tumours = on_grid(mask.grid.to_axial(mask.read() > 0), scan.grid, grid) > 0.5
        for row in unmasked:
            if row["seriesuid"] == scan.id:
                *centre, diameter = (float(row[column]) for column in POSITION[1:])
                points = grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1) + 0.5)
                tumours |= np.linalg.norm(points - centre, axis=-1) < INSIDE_TUMOUR * diameter
        write_nifti(out / f"{scan.id}.nii.gz", outline(hu, tumours), grid)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
