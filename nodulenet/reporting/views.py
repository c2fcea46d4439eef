"""The report's pictures. Planes follow the patient's axes and are shown as radiologists expect, whatever the scan's."""

import base64
import io
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # It loads its parts on first use, which most runs are spared.
from contourpy import contour_generator
from numpy.typing import ArrayLike
from PIL import Image

from nodulenet.core.nodule import Nodule
from nodulenet.core.records import digest_of
from nodulenet.core.scan import AIR_HU, Grid, Scan


class Window(NamedTuple):
    """In HU."""

    level: int
    width: int


class Plane(NamedTuple):
    """One of the three ways of slicing."""

    directions: list[tuple[int, int, int]]  # in LPS: of scrolling, down and right
    letters: str  # at the top, right, bottom and left


WINDOWS = {"lung": Window(-600, 1500), "mediastinal": Window(40, 400)}
PLANES = {
    "Axial": Plane([(0, 0, 1), (0, 1, 0), (1, 0, 0)], "ALPR"),
    "Coronal": Plane([(0, 1, 0), (0, 0, -1), (1, 0, 0)], "SLIR"),
    "Sagittal": Plane([(1, 0, 0), (0, 0, -1), (0, 1, 0)], "SPIA"),
}
PIXELS = 128
_MOST_SLICES = 500  # A JPEG is at most 65,500 pixels tall.
_JPEG_QUALITY = 88
_MARKUP_BYTES_A_SLICE = 100
_SMALLEST_FIELD_MM = 60.0
_FIELD_STEP_MM = 10
_FIELD_OVER_NODULE = 1.8
_BEYOND_NODULE_MM = 4
_PARALLEL_COSINE = 0.99


@dataclass(frozen=True)
class View:
    """The slices of one plane around a point."""

    name: str
    letters: str
    images: dict[str, str]  # for each window: every slice, one above the other, as a data URL
    outlines: list[str]  # an SVG path for each slice, in pixels
    captions: list[str]
    centre: int
    field_mm: float

    @property
    def page_bytes(self) -> int:
        """About how much it adds to a page."""
        return sum(map(len, [*self.images.values(), *self.outlines])) + _MARKUP_BYTES_A_SLICE * len(self.captions)


def outline_digest(nodule: Nodule) -> str:
    """Of all that a nodule's pictures show of it."""
    return digest_of(nodule.center_mm, nodule.box_mm, nodule.record()["mask"])


def jpeg_url(gray: np.ndarray) -> str:
    """A data URL of a picture whose values run from 0 to 1."""
    buffer = io.BytesIO()
    Image.fromarray((gray.clip(0, 1) * 255).round().astype(np.uint8)).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def sample(values: np.ndarray, source: Grid, view: Grid, outside: float) -> np.ndarray:
    """Linear samples of `values` on the view's grid. Only the part in view is touched."""
    corners = source.to_voxels(view.to_world(np.indices((2, 2, 2)).reshape(3, -1).T * view.shape))
    low = np.clip(np.floor(corners.min(0)) - 1, 0, np.subtract(source.shape, 1)).astype(int)
    high = np.clip(np.ceil(corners.max(0)) + 1, low + 1, source.shape).astype(int)
    part = values[tuple(map(slice, low, high))].astype(np.float32)
    matrix = (view.steps @ np.linalg.inv(source.steps)).T
    first = source.to_voxels(view.origin) - low - 0.5
    return scipy.ndimage.affine_transform(part, matrix, first, view.shape, order=1, mode="grid-constant", cval=outside)


def _outline(shares: np.ndarray) -> str:
    if shares.max() < 0.5:
        return ""
    loops = contour_generator(z=np.pad(shares, 1)).lines(0.5)
    return "".join("M" + " ".join(f"{x:.1f} {y:.1f}" for x, y in np.asarray(loop)[::2] - 0.5) + "Z" for loop in loops)


def field_for(nodule: Nodule) -> float:
    """The side of its pictures, in millimetres."""
    needed_mm = np.ptp(nodule.box_mm, axis=0).max() * _FIELD_OVER_NODULE
    return max(_SMALLEST_FIELD_MM, _FIELD_STEP_MM * float(np.ceil(needed_mm / _FIELD_STEP_MM)))


def view_grid(scan: Scan, plane: str, centre: ArrayLike, field_mm: float, pixels: int, reach_mm: float = 0) -> Grid:
    """The slices within `reach_mm` of a point, at the scan's own step."""
    axial = scan.grid.axial()
    axis = list(PLANES).index(plane)
    middle = axial.to_world(np.floor(axial.to_voxels(centre)) + 0.5)  # on the scan's own slices
    # Across the slices that were acquired, finer steps than the picture's pixels would show nothing more.
    step = axial.spacing[axis] if plane == "Axial" else max(axial.spacing[axis], field_mm / pixels)
    side = min(int(np.ceil(reach_mm / step)), _MOST_SLICES // 2)
    steps = np.array(PLANES[plane].directions) * np.array([step, field_mm / pixels, field_mm / pixels])[:, None]
    return Grid((2 * side + 1, pixels, pixels), middle - np.array([side, *[pixels / 2 - 0.5] * 2]) @ steps, steps)


def view_of(
    scan: Scan, plane: str, centre: ArrayLike, field_mm: float, nodule: Nodule | None, reach_mm: float = 0
) -> View:
    """The slices within `reach_mm` of an LPS point, with the nodule's outline if there is one."""
    view = view_grid(scan, plane, centre, field_mm, PIXELS, reach_mm)
    axis = list(PLANES).index(plane)
    (directions, letters) = PLANES[plane]
    strip = sample(scan.hu, scan.grid, view, AIR_HU).reshape(-1, PIXELS)
    is_acquired = abs(scan.grid.axes[0] @ directions[0]) > _PARALLEL_COSINE
    captions = [
        (f"slice {scan.slice_number(point)}, " if is_acquired else "") + f"{'zyx'[axis]} = {point[2 - axis]:.1f} mm"
        for point in view.to_world([(index + 0.5, PIXELS / 2, PIXELS / 2) for index in range(view.shape[0])])
    ]
    outlines = [""] * len(captions)
    if nodule and nodule.mask.size:
        shares = sample(nodule.mask, scan.grid.crop(nodule.mask_start, nodule.mask.shape), view, 0)
        outlines = [_outline(share) for share in shares]
    images = {name: jpeg_url((strip - level) / width + 0.5) for name, (level, width) in WINDOWS.items()}
    return View(plane, letters, images, outlines, captions, len(captions) // 2, field_mm)


def nodule_views(scan: Scan, nodule: Nodule) -> list[View]:
    """Every slice through a nodule, in three planes."""
    reaches = np.abs(np.subtract(nodule.box_mm, nodule.center_mm)).max(0)[::-1] + _BEYOND_NODULE_MM
    return [
        view_of(scan, plane, nodule.center_mm, field_for(nodule), nodule, reach)
        for plane, reach in zip(PLANES, reaches)
    ]


def still_views(scan: Scan, centre: ArrayLike, field_mm: float, nodule: Nodule | None) -> list[View]:
    """One axial and one coronal slice through an LPS point."""
    return [view_of(scan, plane, centre, field_mm, nodule) for plane in ("Axial", "Coronal")]
