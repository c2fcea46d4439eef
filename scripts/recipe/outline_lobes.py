"""Outlines the lobes by their fissures, as labels for the lobe segmenter. They are model-labelled: look at them.

    python scripts/recipe/outline_lobes.py IMAGES:LUNGS... -o OUT [--leave-out ID,...] [--no-horizontal ID,...]

LUNGS has a mask for each scan of IMAGES, with LUNA16's values: 3 is the left lung and 4 the right. OUT gets a mask
for each, with 1 to 5 for RUL, RML, RLL, LUL and LLL, and a picture of its fissures on sagittal slices. The search
always gives a surface, so name the scans without a horizontal fissure: their RUL and RML together get the value 6.

A fissure is a thin bright sheet in a band without vessels. It is sought as a height over the plane where it usually
lies: the smoothest surface through such sheets and bands, by dynamic programming along both of the plane's axes.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from outline_lungs import LEFT, RIGHT, labelled_scans
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.interpolate import RBFInterpolator

from nodulenet.reporting.nifti import write_nifti
from nodulenet.reporting.views import sample

VOXEL_MM = 1.0
POOLED = 3  # voxels along a fissure that are judged together
VESSEL_ABOVE_LUNG_HU = 170
OBLIQUE_BAND_MM = 12  # The oblique fissure's own band must not pass for the horizontal one's.
SHEET_HU = 14.0  # A brighter ridge is no more likely to be a fissure.
RUL, RML, RLL, LUL, LLL, RUL_OR_RML = 1, 2, 3, 4, 5, 6


@dataclass(frozen=True)
class Round:
    """One search, around the surface that the last one gave."""

    reach_mm: int
    stiffness: float  # the cost of a millimetre's step between neighbours
    smoothing: float  # of the spline through what was found


ROUNDS = (Round(32, 0.25, 3e4), Round(16, 0.4, 6e3), Round(8, 0.4, 2e3))
# Two points of each fissure's usual line on a sagittal slice, as shares of the lung's height and depth.
USUAL_LINES = {
    "left oblique": ((0.80, 0.88), (0.22, 0.26)),
    "right oblique": ((0.74, 0.88), (0.20, 0.28)),
    "horizontal": ((0.52, 0.60), (0.52, 0.05)),
}


class Fissure:
    """A surface through a lung, as heights over a plane that holds the x axis."""

    def __init__(self, ends, lung):
        voxels = np.argwhere(lung[::4, ::4, ::4]) * 4
        low, high = np.percentile(voxels, [0.05, 99.95], axis=0)
        first, last = (np.append(low[:2] + np.multiply(end, (high - low)[:2]), 0) for end in ends)
        along = (first - last) / np.linalg.norm(first - last)
        self.origin = last
        self.axes = np.array([along, [0, 0, 1], [along[1], -along[0], 0]])  # The last points up and forwards.
        places = (voxels - self.origin) @ self.axes.T
        self.stations = [np.arange(places[:, axis].min(), places[:, axis].max()) for axis in range(2)]
        self.stations = [line[: len(line) // POOLED * POOLED] for line in self.stations]
        self.heights = np.zeros([len(line) for line in self.stations])

    def flattened(self, values, reach_mm):
        """`[along, across, height]`: values around the surface, which lies in the middle."""
        along, across = np.meshgrid(*self.stations, indexing="ij")
        surface = self.origin + np.stack([along, across, self.heights], -1) @ self.axes
        offsets = np.arange(-reach_mm, reach_mm + 1)[:, None] * self.axes[2]
        points = (surface[:, :, None] + offsets).astype(np.float32)
        return ndimage.map_coordinates(values, np.moveaxis(points, -1, 0), order=1)

    def fit(self, hu, clearance, inner):
        """`clearance` is how free of vessels each voxel's surroundings are, and `inner` the lung without its rim."""
        for each in ROUNDS:
            flat = self.flattened(hu, each.reach_mm)
            ridge = ndimage.gaussian_filter(flat, (1, 1, 0.7)) - ndimage.gaussian_filter(flat, (1, 1, 2.5))
            is_inner = self.flattened(inner, each.reach_mm)
            free = self.flattened(clearance, each.reach_mm)
            merit = (1 + (ridge / SHEET_HU).clip(-1, 1)) * free
            # Outside the lung it is as good as usual, so that the surface neither flees the lung nor seeks it.
            merit = _pooled((merit - np.average(merit, weights=is_inner)) * is_inner)
            best = _smoothest_best(merit, each.stiffness)
            is_seen = np.take_along_axis(_pooled(is_inner), best[..., None], 2)[..., 0] > 0.7
            self._pass_through(_pooled(self.heights[..., None])[..., 0] + best - each.reach_mm, is_seen, each.smoothing)

    def _pass_through(self, heights, is_seen, smoothing):
        middles = [line[POOLED // 2 :: POOLED] for line in self.stations]
        places = np.stack(np.meshgrid(*middles, indexing="ij"), -1)
        thinned = np.zeros_like(is_seen)
        thinned[::2, ::2] = is_seen[::2, ::2]
        spline = RBFInterpolator(places[thinned], heights[thinned], smoothing=smoothing)
        smooth = spline(places.reshape(-1, 2)).reshape(heights.shape)
        self.heights = ndimage.zoom(smooth, POOLED, order=1, grid_mode=True, mode="nearest")

    def is_above(self, voxels):
        """For voxels `[N, 3]`: whether each lies above or in front of the surface."""
        along, across, height = ((voxels - self.origin) @ self.axes.T).T
        indices = [along - self.stations[0][0], across - self.stations[1][0]]
        return height > ndimage.map_coordinates(self.heights, indices, order=1, mode="nearest")


def _pooled(values):
    rows, columns, depth = values.shape
    return values.reshape(rows // POOLED, POOLED, columns // POOLED, POOLED, depth).mean((1, 3))


def _best_paths(merit, stiffness):
    """For each cell and height, the merit of the best path that leads there along the first axis, from either end."""
    heights = np.arange(merit.shape[2])
    steps = np.abs(heights[:, None] - heights).astype(np.float32)
    costs = stiffness * (steps + 0.3 * steps**2)
    total = -merit
    for order in (slice(None), slice(None, None, -1)):
        paths = merit[order].copy()
        for row in range(1, len(paths)):
            before = paths[row - 1] - paths[row - 1].max(1, keepdims=True)
            paths[row] += (before[:, None] - costs).max(2)
        total = total + paths[order]
    return total - total.max(2, keepdims=True)


def _smoothest_best(merit, stiffness):
    def across(values):
        return _best_paths(values.swapaxes(0, 1), stiffness).swapaxes(0, 1)

    return (across(0.25 * _best_paths(merit, stiffness)) + _best_paths(0.25 * across(merit), stiffness)).argmax(2)


def lobes_of(hu, lungs, has_horizontal):
    """Labels on the grid of `hu`, which is axial and has voxels of 1 mm."""
    smooth = ndimage.gaussian_filter(hu, 0.8)
    is_vessel = smooth > np.median(smooth[lungs > 0]) + VESSEL_ABOVE_LUNG_HU
    inner = ndimage.minimum_filter((lungs > 0).astype(np.float32), 7)
    vessels = ndimage.gaussian_filter(is_vessel * inner, 2.5)
    clearance = np.exp(-vessels / np.median(vessels[inner > 0]).clip(0.01))
    labels = np.zeros(hu.shape, np.uint8)

    def fissure(name, lung, within):
        found = Fissure(USUAL_LINES[name], lung)
        found.fit(hu, clearance, inner * within)
        return found

    left, right = lungs == LEFT, lungs == RIGHT
    labels[left] = np.where(fissure("left oblique", left, left).is_above(np.argwhere(left)), LUL, LLL)
    labels[right] = np.where(fissure("right oblique", right, right).is_above(np.argwhere(right)), RUL, RLL)
    front = labels == RUL
    if not has_horizontal:
        labels[front] = RUL_OR_RML
        return labels
    clear_of_oblique = front & ~ndimage.maximum_filter(labels == RLL, 2 * OBLIQUE_BAND_MM + 1)
    labels[front] = np.where(fissure("horizontal", right, clear_of_oblique).is_above(np.argwhere(front)), RUL, RML)
    # The horizontal fissure ends where it meets the oblique one. A sliver behind that is upper lobe.
    depths = np.arange(hu.shape[1])[:, None]
    is_thick = (labels == RML).sum(0) >= 2 * OBLIQUE_BAND_MM
    ends = ndimage.maximum_filter1d((is_thick * depths).max(0), 2 * OBLIQUE_BAND_MM)
    is_behind = (depths > ends + 2 * OBLIQUE_BAND_MM) & (ends > 0)
    labels[(labels == RML) & is_behind] = RUL
    return labels


def picture(hu, labels):
    """Three sagittal slices of each lung, with the lobes' borders dotted, so that the fissures show between."""
    panels = []
    for lobes in ((RUL, RML, RLL, RUL_OR_RML), (LUL, LLL)):
        voxels = np.argwhere(np.isin(labels[::2, ::2, ::2], lobes)) * 2
        for x in np.percentile(voxels[:, 2], [15, 45, 75]).astype(int):
            gray = (hu[::-1, :, x - 1 : x + 2].mean(2) - np.median(hu[labels > 0]) + 110) / 330
            panel = Image.fromarray((gray.clip(0, 1) * 255).astype(np.uint8)).convert("RGB")
            plane = labels[::-1, :, x]
            border = (plane[1:] != plane[:-1]) & (plane[1:] > 0) & (plane[:-1] > 0)
            for row, column in np.argwhere(border):
                if column % 8 == 0:
                    ImageDraw.Draw(panel).ellipse((column - 1, row - 1, column + 1, row + 1), "red")
            panels.append(panel)
    return Image.fromarray(np.hstack(panels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="IMAGES:LUNGS")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--leave-out", default="", help="ids of scans with partial lungs, or whose outlines look wrong")
    parser.add_argument("--no-horizontal", default="", help="ids of scans that show no horizontal fissure")
    args = parser.parse_args()
    for scan, mask, mask_grid in labelled_scans(args.pairs):
        if scan.id in args.leave_out.split(",") or (args.output / f"{scan.id}.png").exists():
            continue
        whole = scan.grid.axial().isotropic(VOXEL_MM)
        corners = whole.to_voxels(mask_grid.to_world(np.argwhere(np.isin(mask, (LEFT, RIGHT)))[::20]))
        low = np.maximum(corners.min(0) - 5, 0).astype(int)
        grid = whole.crop(low, tuple(np.minimum(corners.max(0) + 5, whole.shape).astype(int) - low))
        hu = sample(scan.hu, scan.grid, grid, -1000)
        lungs = sum(side * (sample(mask == side, mask_grid, grid, 0) > 0.5) for side in (LEFT, RIGHT))
        labels = lobes_of(hu, lungs, scan.id not in args.no_horizontal.split(","))
        write_nifti(args.output / f"{scan.id}.nii.gz", labels, grid)
        picture(hu, labels).save(args.output / f"{scan.id}.png")


if __name__ == "__main__":
    main()
