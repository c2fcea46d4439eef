"""Edits a healthy chest and its lung labels, on the segmenter's grid, into the chests that clinics see."""

import numpy as np
from scipy import ndimage

from nodulenet.model.lung_net import CELL_MM, LEFT, RIGHT
from nodulenet.training.shapes import random_shape


def field(shape, cells, rng):
    """Smooth noise of unit spread, with blobs about `cells` wide."""
    coarse = rng.standard_normal([side // cells + 2 for side in shape], np.float32)
    for axis, side in enumerate(shape):
        position = np.arange(side) / cells
        weights = np.clip(1 - np.abs(position[:, None] - np.arange(coarse.shape[axis])), 0, 1).astype(np.float32)
        coarse = np.moveaxis(np.tensordot(weights, coarse, (1, axis)), 0, axis)
    return coarse / coarse.std()


def tissue(shape, rng):
    return rng.uniform(-10, 70) + rng.standard_normal(shape, np.float32) * rng.uniform(0, 12)


def change_air(hu, lungs, rng):
    """Emphysema, down to the plain air of a physical phantom; or a lung that has breathed out."""
    is_air = (ndimage.maximum_filter(lungs, 3) > 0.5) * np.clip((-350 - hu) / 300, 0, 1)
    usual = np.median(hu[lungs > 0.5])
    wanted = rng.uniform(-1005, -940) if rng.random() < 0.7 else rng.uniform(-780, -520)
    changed = wanted + (hu - usual) * rng.uniform(0.15, 1)
    if rng.random() < 0.3:
        is_air = is_air * np.clip(0.7 + field(hu.shape, 10, rng), 0, 1)
    hu += is_air * (changed - hu)


def fill(hu, lungs, rng):
    """A lung filled whole, in patches, or from the back and below as by an effusion."""
    kind = rng.random()
    share = np.clip(ndimage.maximum_filter(lungs, 2 + (kind < 0.35)) * 2, 0, 1)
    if kind > 0.65:
        share *= np.clip(field(hu.shape, rng.integers(5, 16), rng) * rng.uniform(0.6, 3) - rng.uniform(0, 1.5), 0, 1)
    elif kind > 0.35:
        z, y, _ = np.ogrid[tuple(map(slice, hu.shape))]
        height = np.broadcast_to(y - z * rng.uniform(0, 1.5) + 2 * field(hu.shape, 12, rng), hu.shape)
        share *= np.clip(height - np.percentile(height[lungs > 0.5], rng.uniform(40, 90)), 0, 1)
    hu += share * np.maximum(tissue(hu.shape, rng) - hu, 0)


def add_mass(hu, lungs, rng):
    """Half lie on the lung's surface, where a mass is most like the heart, the aorta or the liver."""
    is_lung = lungs > 0.5
    places = np.argwhere(
        is_lung & ~ndimage.minimum_filter(is_lung, 3, mode="constant") if rng.random() < 0.5 else is_lung
    )
    centre = places[rng.integers(len(places))]
    diameter = np.exp(rng.uniform(np.log(16), np.log(110))) / CELL_MM
    low = np.maximum(centre - int(diameter), 0)
    region = tuple(map(slice, low, centre + int(diameter)))
    share = np.clip(0.5 + random_shape(hu[region].shape, centre - low, diameter, rng).depth, 0, 1)
    if rng.random() < 0.85:
        share *= np.clip(ndimage.maximum_filter(lungs[region], 2) * 2, 0, 1)
    hu[region] += share * (tissue(share.shape, rng) - hu[region])


def add_gas(hu, lungs, rng):
    """Stomach and bowel, with their contents, as near under the lungs as a thin diaphragm allows."""
    above = np.maximum.accumulate(lungs[::-1] > 0.5, 0)[::-1]
    is_below = above & ~np.maximum.accumulate(lungs > 0.5, 0)
    free = ndimage.minimum_filter((hu > -200) & (hu < 130) & (lungs < 0.1), 2)
    places = np.argwhere(ndimage.minimum_filter(is_below & free, (1, 5, 5)))
    for centre in places[rng.integers(len(places), size=rng.integers(1, 4))] if len(places) else ():
        diameter = rng.uniform(20, 75) / CELL_MM
        low = np.maximum(centre - int(diameter), 0)
        region = tuple(map(slice, low, centre + int(diameter)))
        share = np.clip(0.5 + random_shape(hu[region].shape, centre - low, diameter, rng).depth, 0, 1)
        share *= free[region] * is_below[region]
        if rng.random() < 0.5:
            share *= np.clip(rng.uniform(0.6, 1.6) + field(share.shape, 2, rng) / 2, 0, 1)
        hu[region] += share * (-1000 - hu[region])


def add_bedding(hu, lungs, rng):
    """Foam, cushions and boards around the body, with or without a cover. They are as light as lung."""
    in_plane = np.pad(np.ones((1, 3, 3), bool), ((1, 1), (0, 0), (0, 0)))
    solid = ndimage.binary_opening((hu > -400) | (lungs > 0.2), in_plane)
    gaps, _ = ndimage.label(~solid, in_plane)
    rims = np.concatenate([gaps[:, [0, -1]].ravel(), gaps[:, :, [0, -1]].ravel()])
    is_outside = np.isin(gaps, rims) & ~solid
    if solid.sum() < 100 or not is_outside.any():
        return
    _, y, x = np.ogrid[tuple(map(slice, hu.shape))]
    middle = np.argwhere(solid).mean(0)
    reach = 2 * int(rng.integers(3, 20)) + 1
    near = ndimage.maximum_filter(~is_outside, (1, reach, reach))
    rise = rng.uniform(0, 0.02) * (x - middle[2]) ** 2
    foam = is_outside & near & (y + rise > middle[1] + rng.uniform(-25, 15))
    if rng.random() < 0.3:
        foam &= field(hu.shape, 14, rng) > -0.6
    resolution = field(hu.shape, int(rng.integers(1, 4)), rng) * rng.uniform(3, 70)
    hu[foam] = np.maximum(hu, rng.uniform(-970, -680) + resolution)[foam]
    if rng.random() < 0.7:
        thickness = 2 * int(rng.integers(1, 3)) + 1
        cover = ndimage.maximum_filter(foam, (1, thickness, thickness)) & ~foam & is_outside
        hu[cover] = rng.uniform(-600, 250)


def make_sick(hu, labels, rng):
    """Changes `hu` in place. `labels` are the shares of each class, `[3, D, H, W]`; disease moves no outline."""
    both = labels[LEFT] + labels[RIGHT]
    if rng.random() < 0.4:
        add_bedding(hu, both, rng)
    if not (both > 0.5).any():
        return
    if rng.random() < 0.35:
        change_air(hu, both, rng)
    if rng.random() < 0.4:
        add_gas(hu, both, rng)
    for side in (LEFT, RIGHT):
        if (labels[side] > 0.5).any() and rng.random() < 0.11:
            fill(hu, labels[side], rng)
        for _ in range(rng.poisson(0.9) if (labels[side] > 0.5).any() else 0):
            add_mass(hu, labels[side], rng)
