"""The report's pictures. Planes follow the patient's axes and are shown as radiologists expect, whatever the scan's."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from contourpy import contour_generator
from PIL import Image
from scipy import ndimage

from nodulenet.findings import Findings
from nodulenet.nodule import Nodule
from nodulenet.scan import AIR_HU, Grid, Scan

WINDOW_LEVEL, WINDOW_WIDTH = -600, 1500
PIXELS = 128
_SLICES_EACH_SIDE = 8
# The LPS directions of scrolling, down and right; then the letters at the top, right, bottom and left.
_PLANES = {
    "Axial": ([(0, 0, 1), (0, 1, 0), (1, 0, 0)], "ALPR"),
    "Coronal": ([(0, 1, 0), (0, 0, -1), (1, 0, 0)], "SLIR"),
    "Sagittal": ([(1, 0, 0), (0, 0, -1), (0, 1, 0)], "SPIA"),
}


@dataclass(frozen=True)
class View:
    name: str
    letters: str
    image: str  # every slice, one above the other, as a data URL
    outlines: list[str]  # an SVG path for each slice, in pixels
    captions: list[str]
    centre: int
    field_mm: float


@dataclass(frozen=True)
class Projection:
    name: str
    letters: str
    image: str
    size_mm: tuple[float, float]
    marks: list[tuple[Nodule, float, float]]


def _jpeg(gray: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray((gray.clip(0, 1) * 255).round().astype(np.uint8)).save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _sample(values: np.ndarray, source: Grid, view: Grid, outside: float) -> np.ndarray:
    """Linear samples of `values` on the view's grid. Only the part in view is touched."""
    corners = source.to_voxels(view.to_world(np.indices((2, 2, 2)).reshape(3, -1).T * view.shape))
    low = np.clip(np.floor(corners.min(0)) - 1, 0, np.subtract(source.shape, 1)).astype(int)
    high = np.clip(np.ceil(corners.max(0)) + 1, low + 1, source.shape).astype(int)
    part = values[tuple(map(slice, low, high))].astype(np.float32)
    matrix, first = (view.steps @ np.linalg.inv(source.steps)).T, source.to_voxels(view.origin) - low - 0.5
    return ndimage.affine_transform(part, matrix, first, view.shape, order=1, mode="grid-constant", cval=outside)


def _outline(shares: np.ndarray) -> str:
    if shares.max() < 0.5:
        return ""
    loops = contour_generator(z=np.pad(shares, 1)).lines(0.5)
    return "".join("M" + " ".join(f"{x:.1f} {y:.1f}" for x, y in np.asarray(loop)[::2] - 0.5) + "Z" for loop in loops)


def nodule_views(scan: Scan, nodule: Nodule) -> list[View]:
    axial = scan.grid.axial()
    field = max(60.0, 10 * np.ceil(nodule.long_axis_mm * 0.2))
    centre = axial.to_world(np.floor(axial.to_voxels(nodule.center_mm)) + 0.5)  # on the scan's own slices
    mask_grid = scan.grid.crop(nodule.mask_start, nodule.mask.shape)
    views = []
    for axis, (name, (directions, letters)) in enumerate(_PLANES.items()):
        reach = (nodule.box_mm[1][2 - axis] - nodule.box_mm[0][2 - axis]) / 2 + 4
        step = axial.spacing[axis] * np.ceil(reach / _SLICES_EACH_SIDE / axial.spacing[axis])
        side = int(np.ceil(reach / step))
        steps = np.array(directions) * np.array([step, field / PIXELS, field / PIXELS])[:, None]
        view = Grid((2 * side + 1, PIXELS, PIXELS), centre - np.array([side, *[PIXELS / 2 - 0.5] * 2]) @ steps, steps)
        hu = _sample(scan.hu, scan.grid, view, AIR_HU)
        points = [centre + steps[0] * offset for offset in range(-side, side + 1)]
        is_acquired = abs(scan.grid.axes[0] @ directions[0]) > 0.99
        captions = [
            (f"slice {scan.slice_number(point)}, " if is_acquired else "") + f"{'zyx'[axis]} = {point[2 - axis]:.1f} mm"
            for point in points
        ]
        image = _jpeg((hu.reshape(-1, PIXELS) - WINDOW_LEVEL) / WINDOW_WIDTH + 0.5)
        outlines = [_outline(plane) for plane in _sample(nodule.mask, mask_grid, view, 0)]
        views.append(View(name, letters, image, outlines, captions, side, field))
    return views


def projections(scan: Scan, findings: Findings) -> list[Projection]:
    """Frontal and lateral views through the whole scan, like radiographs."""
    axial = scan.axial()
    stride = np.maximum(1, np.round(1.4 / axial.grid.spacing)).astype(int)
    thinned = np.clip(axial.hu[:: stride[0], :: stride[1], :: stride[2]], -1000, 400)
    size = thinned.shape * stride * axial.grid.spacing
    places = [(axial.grid.to_voxels(nodule.center_mm) + (stride - 1) / 2) * axial.grid.spacing for nodule in findings]
    results = []
    for name, letters, through, across in (("Frontal", "SLIR", 1, 2), ("Lateral", "SPIA", 2, 1)):
        density = thinned.mean(through, dtype=np.float32)[::-1]
        low, high = np.percentile(density, [1, 99.8])
        image = _jpeg(((density - low) / max(high - low, 1)).clip(0, 1) ** 1.5)
        marks = [(nodule, place[across], size[0] - place[0]) for nodule, place in zip(findings, places)]
        results.append(Projection(name, letters, image, (size[across], size[0]), marks))
    return results
