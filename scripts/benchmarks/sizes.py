"""The model card's figures on sizes: how they move with the grid and with thick slices, and against known shapes."""

import argparse
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
from model import held_out, is_whole, match, shifted, thick_slices
from scipy import ndimage

from nodulenet import Scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.core.nodule import sphere_diameter
from nodulenet.core.scan import Grid
from nodulenet.io.marks import Annotation

SHIFTS = 2  # besides the scan as it is
SMALL_BELOW_MM = 8
FINE_MM = 0.35


def central_nodule(case):
    middle = case.scan.grid.to_world(np.divide(case.scan.grid.shape, 2))
    return min(case.nodules, key=lambda nodule: np.linalg.norm(middle - nodule.center_mm))


def volume_of(detector, scan, truth):
    nodule = match(detector(scan, 0.01), truth)
    return nodule.exact_volume_mm3 if nodule else np.nan


def moved(scan, voxels, order):
    """The same anatomy on a grid that lies `voxels[3]` further on, by a spline of that order."""
    hu = ndimage.shift(scan.hu.astype(np.float32), -voxels, order=order, mode="nearest")
    return replace(scan, hu=hu, grid=Grid(hu.shape, scan.grid.to_world(voxels + 0.5), scan.grid.steps))


def show_shifts(crops, volumes):
    """Linear interpolation also blurs, by up to half a voxel."""
    rng = np.random.default_rng(0)
    for name, order in (("cubic", 3), ("linear", 1)):
        variations = []
        for (detector, case), volume in zip(crops, volumes):
            scans = [moved(case.scan, rng.uniform(-0.5, 0.5, 3), order) for _ in range(SHIFTS)]
            each = [volume, *(volume_of(detector, scan, central_nodule(case)) for scan in scans)]
            variations.append(np.std(each, ddof=1) / np.mean(each))
        kept = 100 * np.array([value for value in variations if np.isfinite(value)])
        rms = np.sqrt(np.mean(kept**2))
        print(f"{name} shifts: CV of volume {rms:.2f}% RMS, {kept.max():.1f}% at worst, n = {len(kept)}", flush=True)


def show_crops(crops, volumes):
    """Cropping changes no voxel's value, but moves the nodule against the network's stride."""
    rng = np.random.default_rng(0)
    changes = [
        volume_of(detector, shifted(case.scan, rng.integers(1, 4, 3)), central_nodule(case)) / volume - 1
        for (detector, case), volume in zip(crops, volumes)
        for _ in range(SHIFTS)
    ]
    kept = 100 * np.abs([change for change in changes if np.isfinite(change)])
    rms = np.sqrt(np.mean(kept**2))
    print(f"1 to 3 voxels cropped: the volume changes by {rms:.2f}% RMS, {kept.max():.1f}% at worst, n = {len(kept)}")


def show_thick_slices(crops, volumes):
    is_small = [central_nodule(case).diameter_mm < SMALL_BELOW_MM for _, case in crops]
    small = list(compress(crops, is_small))
    thin = np.array(volumes)[is_small]
    for step in (3, 5):
        thick = [volume_of(detector, thick_slices(case.scan, step), central_nodule(case)) for detector, case in small]
        change = 100 * (np.array(thick) / thin - 1)
        print(
            f"{step} mm slices, under 8 mm: median bias {np.nanmedian(change):+.1f}%, "
            f"spread {np.nanstd(change):.0f}%, n = {np.isfinite(change).sum()} of {len(small)}"
        )


def inside(kind, diameter, points, rng):
    """Shapes as physical phantoms have them. They share no code with those that training generates."""
    reach = np.linalg.norm(points, axis=-1) / (diameter / 2)
    if kind == "ellipsoid":
        return np.linalg.norm(points / rng.permutation([1.5, 0.816, 0.816]), axis=-1) < diameter / 2
    headings = rng.normal(size=(5 if kind == "lobulated" else 16, 3))
    headings /= np.linalg.norm(headings, axis=1, keepdims=True)
    if kind == "lobulated":
        lobes = [np.linalg.norm(points - 0.27 * diameter * heading, axis=-1) < 0.31 * diameter for heading in headings]
        return np.any([reach < 0.75, *lobes], 0)
    angle = np.arccos(((points @ headings.T).max(-1) / (reach * diameter / 2 + 1e-9)).clip(-1, 1))
    return reach < 0.93 + 0.75 * (1 - angle / 0.2).clip(0)


def scanned(fine_hu, rng, slice_cells=4):
    """Blurred, sampled and noisy, with its middle at the origin."""
    hu = ndimage.gaussian_filter(fine_hu, (1.6, 1.1, 1.1))[slice_cells // 2 :: slice_cells, 1::2, 1::2]
    first = (np.array([1, 1, slice_cells // 2]) + 0.5 - len(fine_hu) / 2) * FINE_MM
    spacing = np.array([slice_cells, 2, 2]) * FINE_MM
    return Scan.from_array(hu + rng.normal(0, 15, hu.shape), spacing_zyx=spacing, origin_lps=first)


def fine_points():
    return (np.moveaxis(np.indices((160, 160, 160), np.float32), 0, -1) + 0.5 - 80) * FINE_MM


def show_known_shapes(detector, kinds):
    rng = np.random.default_rng(0)
    points = fine_points()
    rows = []
    for kind in kinds:
        for diameter in (10, 20):
            shape = inside(kind, diameter, points, rng)
            wall = points[..., 2] > 0.55 * diameter if kind == "spiculated" else points[..., 2] > 24
            truth = Annotation((0, 0, 0), sphere_diameter((shape & ~wall).sum() * FINE_MM**3))
            for hu, wanted in ((100, "solid"), (-630, "non-solid")):
                scan = scanned(np.select([wall, shape], [30, hu], -1000).astype(np.float32), rng)
                found = match(detector(scan), truth)
                error = 100 * (found.diameter_mm / truth.diameter_mm - 1) if found else np.nan
                rows.append((bool(found), bool(found) and found.type == wanted, round(error, 1)))
    found, typed, errors = zip(*rows)
    print(f"shapes in air: {sum(found)} of {len(rows)} found, {sum(typed)} of the right type; diameters, %: {errors}")


def show_solid_cores(detector):
    rng = np.random.default_rng(0)
    reach = np.linalg.norm(fine_points(), axis=-1)
    errors = []
    for whole, core, glass in [
        (10, 4, -600),
        (12, 6, -550),
        (15, 5, -650),
        (16, 9, -500),
        (20, 8, -600),
        (26, 12, -550),
    ]:
        scan = scanned(np.select([reach < core / 2, reach < whole / 2], [30, glass], -850).astype(np.float32), rng, 6)
        found = match(detector(scan), Annotation((0, 0, 0), whole))
        errors.append(round(found.solid_diameter_mm - core, 1) if found else None)
    print("solid cores of 4 to 12 mm, error in mm:", errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a LUNA16-style folder whose `val` split has crops around nodules")
    parser.add_argument("--model", type=Path, help="a model file")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    keep_freed_memory()
    crops = [(detector, case) for detector, case in held_out(args.data, args.model) if not is_whole(case)]
    volumes = [volume_of(detector, case.scan, central_nodule(case)) for detector, case in crops]
    show_shifts(crops, volumes)
    show_crops(crops, volumes)
    show_thick_slices(crops, volumes)
    show_known_shapes(crops[0][0], ["ellipsoid"] if args.tiny else ["ellipsoid", "lobulated", "spiculated"])
    show_solid_cores(crops[0][0])
