"""The model card's figures on lesions where they are hardest to see, painted into the validation split's whole scans.

Shapes and places share no code with those that training generates, and follow the data set's own lung masks.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from model import held_out, is_whole
from scipy import ndimage
from sizes import inside

from nodulenet import Detector, Findings, Scan
from nodulenet.allocator import keep_freed_memory
from nodulenet.core.nodule import sphere_diameter
from nodulenet.io.volumes import open_volume

LEFT, RIGHT = 3, 4  # in LUNA16's masks
COARSE = (1, 4, 4)  # Places are sought on every so many voxels.
TUMOUR_HU = 35
TISSUE_FROM_HU = -150  # A lesion fills only what is lighter, so it takes the shape of what it lies against.
LEAST_SHARE_OF_DIAMETER = 0.6  # A smaller mark has found a part, and not the lesion.
MASS_DIAMETERS_MM = (40, 55, 75)
NODULES_A_SITE = 6
NODULES_APART_MM = 25


@dataclass(frozen=True)
class Lesion:
    site: str
    voxels: np.ndarray  # [n, 3]
    centre_mm: np.ndarray
    diameter_mm: float


class Chest:
    """An axial scan, with the voxels `[n, 3]` of each lung that suit each site."""

    def __init__(self, scan: Scan, lungs_path: Path) -> None:
        self.scan = scan.axial()
        mask = open_volume(lungs_path)
        every = tuple(slice(None, None, step) for step in COARSE)
        self.labels = mask.grid.to_axial(mask.read())[every]
        self.coarse_hu = self.scan.hu[every]
        self.spacing = self.scan.grid.spacing * COARSE
        self.depth_mm = ndimage.distance_transform_edt(np.isin(self.labels, (LEFT, RIGHT)), self.spacing)

    def places(self, site: str, side: int) -> np.ndarray:
        cells = np.argwhere(self.labels == side)
        depth_mm = self.depth_mm[tuple(cells.T)]
        height, back, outward = ((cells - cells.min(0)) / np.ptp(cells, axis=0)).T
        outward = outward if side == LEFT else 1 - outward
        is_at_surface = depth_mm < 5
        lowest = np.argmax(self.labels == side, 0)[cells[:, 1], cells[:, 2]]
        is_level = (height > 0.35) & (height < 0.75)
        suits = {
            "hilum": is_at_surface & is_level & (outward < 0.45) & (outward > 0.2) & (np.abs(back - 0.55) < 0.1),
            "mediastinum": is_at_surface & is_level & (outward < 0.35),
            "diaphragm": (cells[:, 0] == lowest + 1) & (height < 0.35),
            "pleura": (depth_mm < 3) & (outward > 0.5) & (height > 0.1),
            "vessel": (depth_mm > 8) & (self.coarse_hu[tuple(cells.T)] > TISSUE_FROM_HU),
            "edge": (depth_mm > 18) & is_level,
        }
        return cells[suits[site]] * COARSE


def paint(scan: Scan, site: str, centre: np.ndarray, kind: str, diameter_mm: float, rng: np.random.Generator) -> Lesion:
    """Changes the scan's voxels."""
    reach = np.ceil(0.8 * diameter_mm / scan.grid.spacing).astype(int) + 1
    low = np.maximum(centre - reach, 0)
    hu = scan.hu[tuple(map(slice, low, centre + reach + 1))]
    points = (np.moveaxis(np.indices(hu.shape, np.float32), 0, -1) + low - centre) * scan.grid.spacing
    shape = (
        np.linalg.norm(points, axis=-1) < diameter_mm / 2 if kind == "ball" else inside(kind, diameter_mm, points, rng)
    )
    if site != "vessel":
        parts, _ = ndimage.label(shape & (ndimage.gaussian_filter(hu, 0.7 / scan.grid.spacing) < TISSUE_FROM_HU))
        own = np.bincount(parts[(parts > 0) & (np.linalg.norm(points, axis=-1) < diameter_mm / 3)]).argmax()
        shape = ndimage.binary_closing(parts == own, iterations=2) & shape | (parts == own)
    share = ndimage.gaussian_filter(shape.astype(np.float32), 0.6 / scan.grid.spacing)
    beside_wall = ndimage.binary_dilation(shape, iterations=2) & (hu > 3 * TISSUE_FROM_HU)  # or a seam would show
    hu += np.where(beside_wall, 1, share) * (rng.normal(TUMOUR_HU, 12, hu.shape) - hu) * (hu < TUMOUR_HU)
    voxels = np.argwhere(shape) + low
    centre_mm = scan.grid.to_world(voxels.mean(0) + 0.5)
    return Lesion(site, voxels, centre_mm, sphere_diameter(len(voxels) * scan.grid.voxel_volume))


def has_room(scan: Scan, place: np.ndarray) -> bool:
    """A nodule inside a larger vessel would change no voxel."""
    reach = np.round(3 / scan.grid.spacing).astype(int)
    return np.mean(scan.hu[tuple(map(slice, place - reach, place + reach + 1))] < 3 * TISSUE_FROM_HU) > 0.5


def with_nodules(chest: Chest, rng: np.random.Generator) -> tuple[Scan, list[Lesion]]:
    scan = replace(chest.scan, hu=chest.scan.hu.astype(np.float32))
    lesions: list[Lesion] = []
    for site in ("vessel", "pleura", "diaphragm"):
        wanted = len(lesions) + NODULES_A_SITE
        for place in rng.permutation(np.concatenate([chest.places(site, side) for side in (LEFT, RIGHT)])):
            gaps = [np.linalg.norm(scan.grid.to_world(place) - other.centre_mm) for other in lesions]
            if min(gaps, default=np.inf) > NODULES_APART_MM and (site != "vessel" or has_room(scan, place)):
                lesions.append(replace(paint(scan, site, place, "ball", 8, rng), site=f"8 mm, {site}"))
            if len(lesions) == wanted:
                break
    return scan, lesions


def with_masses(chest: Chest, rng: np.random.Generator) -> Iterator[tuple[Scan, list[Lesion]]]:
    """Each scan has a mass in each lung, at different sites."""
    sites = ("hilum", "mediastinum", "diaphragm")
    for turn in range(len(sites) * len(MASS_DIAMETERS_MM) // 2 + 1):
        scan = replace(chest.scan, hu=chest.scan.hu.astype(np.float32))
        lesions = []
        for number, side in enumerate(rng.permutation([LEFT, RIGHT]), 2 * turn):
            site = sites[number % len(sites)]
            diameter_mm = MASS_DIAMETERS_MM[number // len(sites) % len(MASS_DIAMETERS_MM)]
            place = rng.choice(chest.places(site, side))
            lesion = paint(scan, site, place, rng.choice(["lobulated", "ellipsoid"]), diameter_mm, rng)
            lesions.append(replace(lesion, site=f"mass, {site}"))
        yield scan, lesions


def with_halved_nodule(chest: Chest, side: int, rng: np.random.Generator) -> tuple[Scan, list[Lesion]]:
    """The scan ends at the middle of a nodule of 23 mm: above it in the left lung, and below it in the right."""
    scan = replace(chest.scan, hu=chest.scan.hu.astype(np.float32))
    place = rng.choice(chest.places("edge", side))
    whole = paint(scan, "edge", place, "lobulated", 23, rng)
    first, end = (0, place[0] + 1) if side == LEFT else (place[0], len(scan.hu))
    hu = scan.hu[first:end]
    scan = replace(scan, hu=hu, grid=scan.grid.crop((first, 0, 0), hu.shape))
    voxels = whole.voxels[(whole.voxels[:, 0] >= first) & (whole.voxels[:, 0] < end)] - (first, 0, 0)
    diameter_mm = sphere_diameter(len(voxels) * scan.grid.voxel_volume)
    return scan, [Lesion("halved by the edge", voxels, scan.grid.to_world(voxels.mean(0) + 0.5), diameter_mm)]


def outcome(findings: Findings, lesion: Lesion) -> tuple[float, float, bool]:
    """The score, the Dice and whether it is flagged as cut; zeros if the lesion is missed."""
    for nodule in findings:
        is_near = np.linalg.norm(lesion.centre_mm - nodule.center_mm) < lesion.diameter_mm / 2
        if is_near and nodule.diameter_mm >= LEAST_SHARE_OF_DIAMETER * lesion.diameter_mm:
            marked = np.zeros(findings.grid.shape, bool)
            marked[nodule.mask_region] = nodule.mask
            dice = 2 * marked[tuple(lesion.voxels.T)].sum() / (nodule.mask.sum() + len(lesion.voxels))
            return nodule.probability, dice, nodule.is_cut_by(findings.grid.shape)
    return 0.0, 0.0, False


def edited_scans(chest: Chest, rng: np.random.Generator) -> Iterator[tuple[Scan, list[Lesion]]]:
    yield with_nodules(chest, rng)
    yield from with_masses(chest, rng)
    for side in (LEFT, RIGHT):
        yield with_halved_nodule(chest, side, rng)


def show(chests: list[tuple[Detector, Chest]], most_scans: int | None) -> None:
    rng = np.random.default_rng(0)
    by_site = defaultdict(list)
    for detector, chest in chests:
        for scan, lesions in islice(edited_scans(chest, rng), most_scans):
            findings = detector(scan)
            for lesion in lesions:
                by_site[lesion.site].append(outcome(findings, lesion))
    for site, rows in by_site.items():
        scores, dice, is_cut = np.array(rows).T
        graded = (scores >= chests[0][0].grading_threshold).sum()
        print(
            f"{site}: of {len(rows)}, {(scores > 0).sum()} found, {graded} graded, {is_cut.sum():.0f} flagged as cut; "
            f"median score {np.median(scores):.2f}; mean Dice, with 0 for a miss, {dice.mean():.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a LUNA16-style folder with lungs/ and a `val` split")
    parser.add_argument("--model", type=Path, help="a model file")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    keep_freed_memory()
    whole = [(detector, case.scan) for detector, case in held_out(args.data, args.model) if is_whole(case)]
    chests = [(detector, Chest(scan, args.data / "lungs" / f"{scan.id}.nii.gz")) for detector, scan in whole]
    show(chests, most_scans=1 if args.tiny else None)
