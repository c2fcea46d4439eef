"""Follow-up on simulated pairs: tracks, changes and doubling times; repeatability; and measuring at points.

Each whole scan gets real nodules from the crops, which stay, grow, shrink, come and go. The later scan has another
breath, is turned and moved, and has more noise and other slices.
"""

import argparse
import time
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from model import held_out, is_whole
from scipy import ndimage
from scipy.spatial.transform import Rotation
from sizes import central_nodule

from nodulenet import Scan, compare, read_scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.core.scan import Grid
from nodulenet.followup.registration import register
from nodulenet.followup.thumbnail import CELL_MM, thumbnail_of

DAYS = 366
# What becomes of a nodule: its volume in the two scans, over its own, and what the second row should say.
FATES = [(1, 1, "stable")] * 4 + [(1, 2, "growing")] * 2 + [(2, 1, "shrinking"), (0, 1, "new"), (1, 0, "resolved")]


def sampled(values, grid, points):
    where = torch.from_numpy((2 * grid.to_voxels(points) / grid.shape - 1)[..., ::-1].astype(np.float32))
    volume = torch.as_tensor(values, dtype=torch.float32)[None, None]
    return F.grid_sample(volume, where[None], padding_mode="border", align_corners=False)[0, 0].numpy()


def points_of(grid, z=slice(None)):
    return grid.to_world(
        np.stack(np.meshgrid(np.arange(grid.shape[0])[z], *map(np.arange, grid.shape[1:]), indexing="ij"), -1) + 0.5
    )


def rescanned(scan, step_mm, to_source, noise_hu, rng, offset=(0, 0, 0)):
    """`to_source` gives the place in `scan` that each point of the new scan shows."""
    fine = max(1, round(step_mm / max(scan.grid.spacing[0], 1.25)))
    scale = np.array([step_mm / fine, 0.85, 0.85]) / scan.grid.spacing
    shape = (np.array(scan.grid.shape) / scale / (fine, 1, 1)).astype(int) * (fine, 1, 1)
    grid = Grid(tuple(shape), scan.grid.to_world(0.5 * scale) + offset, scan.grid.steps * scale[:, None])
    volume = torch.as_tensor(scan.hu.clip(-1024), dtype=torch.float32)
    hu = np.stack(
        [
            sampled(volume, scan.grid, to_source(points_of(grid, slice(z, z + fine)))).mean(0)
            for z in range(0, shape[0], fine)
        ]
    )
    hu += rng.standard_normal(hu.shape, np.float32) * noise_hu
    return Scan(hu, Grid(hu.shape, grid.to_world((fine / 2, 0.5, 0.5)), grid.steps * [[fine], [1], [1]]), scan.id)


def with_nodule(hu, grid, place, crop, volume):
    truth = central_nodule(crop)
    reach = 18 / grid.spacing
    low = np.maximum(grid.to_voxels(place) - reach, 0).astype(int)
    region = tuple(map(slice, low, (low + 2 * reach).astype(int)))
    inside = ndimage.gaussian_filter((crop.labels == truth.label).astype(np.float32), 0.8) * 3
    excess = np.minimum(inside, 1) * (crop.scan.hu + 850.0).clip(0)
    points = (points_of(grid.crop(low, hu[region].shape)) - place) / np.cbrt(volume) + truth.center_mm
    through = [points + grid.steps[0] * part for part in (-1 / 3, 0, 1 / 3)]
    added = np.mean([sampled(excess, crop.scan.grid, each) for each in through], 0)
    hu[region] += added * ((40 - hu[region]) / 890).clip(0, 1)


def free_places(scan, is_lung, count, rng):
    """In air, two of them only 13 mm apart."""
    cells = scan.grid.isotropic(CELL_MM)
    is_air = ndimage.maximum_filter(sampled(scan.hu, scan.grid, points_of(cells)), 3) < -600
    options = rng.permutation(cells.to_world(np.argwhere(is_air & ndimage.binary_erosion(is_lung, iterations=2)) + 0.5))
    places = []
    for option in options:
        if len(places) < count - 1 and all(np.linalg.norm(option - other) > 30 for other in places):
            places.append(option)
    return np.array([*places, options[np.abs(np.linalg.norm(options - places[0], axis=1) - 13).argmin()]])


def simulated_pair(scan, detector, crops, step_mm, rng, count):
    places = free_places(scan, detector.lung_cells(scan, CELL_MM), count, rng)
    fates = [FATES[index % len(FATES)] for index in rng.permutation(len(places))]
    small = [crop for crop in crops if 5 < central_nodule(crop).diameter_mm < 9]
    volumes = [scan.hu.astype(np.float32) for _ in range(2)]
    for index, (place, status) in enumerate(zip(places, fates)):
        choices = small if index in (0, len(places) - 1) else crops
        crop = choices[rng.integers(len(choices))]
        for hu, volume in (pair for pair in zip(volumes, status) if pair[1]):
            with_nodule(hu, scan.grid, place, crop, volume)

    centre = places.mean(0)
    (low, top) = (places[:, 2].min() - 20, places[:, 2].max() + 20)
    turn = Rotation.from_rotvec(rng.normal(0, 2.5, 3), degrees=True)
    table = rng.uniform(-60, 60, 3)
    breath = rng.uniform(-25, 25)

    def to_source(points):
        points = (points - table - centre) @ turn.as_matrix() + centre
        depth = ((top - points[..., 2:]) / (top - low)).clip(0, 1.2) ** 1.5
        sway = np.sin(points[..., [1, 2, 0]] / 45) * 2.5
        return points + breath * depth * (0, 0.15, 1) + sway

    earlier = rescanned(replace(scan, hu=volumes[0]), scan.grid.spacing[0], lambda points: points, 5, rng)
    later = rescanned(replace(scan, hu=volumes[1]), step_mm, to_source, 25, rng, table)
    return earlier, later, places, fates, to_source


def show_tracks(chests, crops, rng, is_tiny):
    right = Counter()
    doubling_errors = []
    seconds = []
    agreements = []
    wrong_sizes = []
    for (detector, case), step_mm in ((chest, step) for chest in chests for step in ((3,) if is_tiny else (1.25, 3))):
        count = 3 if is_tiny else 2 * len(FATES)
        pair = simulated_pair(case.scan.axial(), detector, crops, step_mm, rng, count)
        earlier, later, places, fates, to_source = pair
        started = time.perf_counter()
        followup = compare([earlier, later], detector, ["2024-01-01", "2025-01-01"])
        compared = time.perf_counter()
        detector(earlier)
        detector(later)
        seconds.append((compared - started) - (time.perf_counter() - compared))
        agreements += followup.agreements
        for place, status in zip(places, fates):
            tracks = [
                t for t in followup.tracks if np.linalg.norm(to_source(np.array(t.entries[1].center_mm)) - place) < 6
            ]
            said = " + ".join(track.change for track in tracks) or "never detected"
            right[status[2], said] += 1
            if said != status[2]:
                wrong_sizes += [min(e.nodule.diameter_mm for e in track.entries if e.nodule) for track in tracks]
            if said == status[2] == "growing":
                doubling_errors.append(abs(tracks[0].entries[1].growth.doubling_days / DAYS - 1))
    print("truth, and what was said:", dict(sorted(right.items())))
    print(f"right: {sum(count for (truth, said), count in right.items() if truth == said)} of {right.total()}")
    print("the smaller diameter of each that is wrong:", sorted(wrong_sizes))
    print(f"doubling times within 25%: {np.sum(np.array(doubling_errors) < 0.25)} of {len(doubling_errors)}")
    print(
        f"beyond detection: {np.median(seconds):.1f} s a pair; vessels agree by {min(agreements)} to {max(agreements)}"
    )


def measured_anew(detector, crop, step_mm, rng):
    """In a rescan that is turned a little, moved by part of a voxel, and has its own noise."""
    centre = central_nodule(crop).center_mm
    move = rng.uniform(-2, 2, 3)
    turn = Rotation.from_rotvec(rng.normal(0, 3, 3), degrees=True).as_matrix()
    scan = rescanned(crop.scan.axial(), step_mm, lambda points: (points - move - centre) @ turn + centre, 25, rng)
    return detector.measure(scan, [centre + move])


def show_repeatability(detector, crops, rng):
    for step_mm in (1.25, 3, 5):
        by_size = defaultdict(list)
        for crop in crops:
            truth = central_nodule(crop)
            found = [nodule for _ in range(2) for nodule in measured_anew(detector, crop, step_mm, rng)]
            if len(found) == 2:
                differences = (
                    np.log(found[0].exact_volume_mm3 / found[1].exact_volume_mm3),
                    found[0].mean_diameter_mm - found[1].mean_diameter_mm,
                )
                by_size[int(np.digitize(truth.diameter_mm, (6, 9, 15)))].append(differences)
        spreads = {
            size: (np.sqrt(np.mean(np.square(rows), 0) / 2).round(3).tolist(), len(rows))
            for size, rows in sorted(by_size.items())
        }
        print(
            f"{step_mm} mm slices; under 6, 9, 15 mm and above: SD of log volume and mean diameter, n: {spreads}",
            flush=True,
        )


def show_measuring(detector, crops, rng):
    errors = []
    for crop in crops:
        truth = central_nodule(crop)
        found = detector.measure(crop.scan, [truth.center_mm + rng.uniform(-1, 1, 3) * truth.diameter_mm / 6])
        errors += [abs(nodule.diameter_mm - truth.diameter_mm) for nodule in found]
    print(
        f"from points off centre: {len(errors)} of {len(crops)} measured, mean diameter error {np.mean(errors):.2f} mm"
    )


def show_real_pairs(detector, paths):
    scans = [read_scan(path) for path in paths]
    thumbnails = {scan.id: thumbnail_of(scan, detector.lung_cells(scan, CELL_MM)) for scan in scans}
    for first, second in combinations(thumbnails, 2):
        print(
            f"{first}, {second}: vessels agree by {register(thumbnails[first], thumbnails[second]).agreement:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a LUNA16-style folder whose `val` split has whole scans and crops")
    parser.add_argument("--model", type=Path, help="a model file")
    parser.add_argument("--only", choices=("measuring", "repeatability", "tracks"))
    parser.add_argument("--register", nargs="+", metavar="SCAN", help="instead, register each two of these")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    keep_freed_memory()
    trials = held_out(args.data, args.model)
    rng = np.random.default_rng(0)
    detector = trials[0][0]
    crops = [case for _, case in trials if not is_whole(case)]
    if args.register:
        show_real_pairs(detector, args.register)
    if not args.register and args.only in (None, "measuring"):
        show_measuring(detector, crops, rng)
    if not args.register and args.only in (None, "repeatability"):
        show_repeatability(detector, crops, rng)
    if not args.register and args.only in (None, "tracks"):
        pasted = [
            crop for crop in crops if central_nodule(crop).type == "solid" and 5 < central_nodule(crop).diameter_mm < 16
        ]
        show_tracks([trial for trial in trials if is_whole(trial[1])], pasted, rng, args.tiny)
