"""The report's projections of the whole chest, with a ring and a number for each nodule."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nodulenet.core.findings import Findings
from nodulenet.core.scan import Scan
from nodulenet.reporting.views import jpeg_url

_PIXEL_MM = 1.4  # about; voxels are skipped, not blended
_DARKEST_HU = -1000
_BRIGHTEST_HU = 400
_BLACK_PERCENTILE = 1
_WHITE_PERCENTILE = 99.8
_NARROWEST_WINDOW_HU = 1
_GAMMA = 1.5

_RING_MARGIN_SHARE = 0.012  # of the picture's longer side
_NUMBER_SHARE = 0.036  # a number's radius, over the picture's width where that is narrowest
_NUMBER_ROOM = 1.3  # the radius that is kept clear for a number, over its own
_NUMBER_DISTANCES = np.arange(1.05, 12, 0.7)  # from the ring, in such radii
_HEADING_COUNT = 16
_ANGLES = np.linspace(0, 2 * np.pi, _HEADING_COUNT, endpoint=False)
_HEADINGS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)
_SHORTEST_LINE_MM = 1e-6  # A number may have been pushed onto its ring's centre.
_MM_DECIMALS = 1


class _View(NamedTuple):
    name: str
    letters: str
    through: int  # the axis of an axial scan that is looked along
    across: int  # and that which runs to the right


_VIEWS = (_View("Frontal", "SLIR", through=1, across=2), _View("Lateral", "SPIA", through=2, across=1))


@dataclass(frozen=True)
class Mark:
    """A nodule's ring, in the picture's millimetres, right and down. A line leads from its `edge` to its `number`."""

    label: int
    centre: list[float]
    radius: float
    edge: list[float]
    number: list[float]


@dataclass(frozen=True)
class Projection:
    """One view through the whole scan, with the head at the top."""

    name: str
    letters: str  # the patient's sides at the top, right, bottom and left
    image: str  # a JPEG as a data URL
    size_mm: tuple[float, float]  # width, height
    marks: list[Mark]


def _marks(labels: list[int], centres: np.ndarray, radii: np.ndarray, size: np.ndarray) -> list[Mark]:
    """Each number takes the nearest place that is clear of every ring and of the other numbers."""
    room = _NUMBER_SHARE * size[0] * _NUMBER_ROOM
    taken = centres.copy()
    reaches = radii.copy()
    marks = []
    for label, centre, radius in zip(labels, centres, radii):
        distances = radius + room * _NUMBER_DISTANCES
        places = (centre + distances[:, None, None] * _HEADINGS).reshape(-1, 2)
        places = places.clip(room, np.maximum(size - room, room))
        gaps = np.linalg.norm(places[:, None] - taken, axis=2) - reaches - room
        overlaps = np.maximum(-gaps.min(1), 0)
        place = places[overlaps.argmin()]  # Of those that tie, the first is the nearest.
        line = place - centre
        edge = centre + line * radius / max(float(np.linalg.norm(line)), _SHORTEST_LINE_MM)
        taken = np.vstack([taken, place])
        reaches = np.append(reaches, room)
        marks.append(
            Mark(
                label,
                centre=centre.round(_MM_DECIMALS).tolist(),
                radius=round(radius, _MM_DECIMALS),
                edge=edge.round(_MM_DECIMALS).tolist(),
                number=place.round(_MM_DECIMALS).tolist(),
            )
        )
    return sorted(marks, key=lambda mark: -mark.radius)  # so that a small ring lies on top


def _radiograph(hu: np.ndarray, through: int) -> str:
    density = hu.mean(through, dtype=np.float32)[::-1]
    black, white = np.percentile(density, [_BLACK_PERCENTILE, _WHITE_PERCENTILE])
    brightness = (density - black) / max(white - black, _NARROWEST_WINDOW_HU)
    return jpeg_url(brightness.clip(0, 1) ** _GAMMA)


@dataclass(frozen=True)
class Radiographs:
    """A scan's two projections, without marks."""

    images: list[str]  # JPEGs as data URLs
    stride: np.ndarray  # between the axial voxels that were used
    extent_mm: np.ndarray  # z, y, x


def radiographs(scan: Scan) -> Radiographs:
    """Frontal and lateral views through the whole scan."""
    axial = scan.axial()
    stride = np.maximum(1, np.round(_PIXEL_MM / axial.grid.spacing)).astype(int)
    thinned = np.clip(axial.hu[:: stride[0], :: stride[1], :: stride[2]], _DARKEST_HU, _BRIGHTEST_HU)
    images = [_radiograph(thinned, view.through) for view in _VIEWS]
    return Radiographs(images, stride, thinned.shape * stride * axial.grid.spacing)


def projections(pictures: Radiographs, findings: Findings) -> list[Projection]:
    """The radiographs of the findings' scan, with their marks."""
    axial = findings.grid.axial()
    voxels = axial.to_voxels(np.reshape([nodule.center_mm for nodule in findings], (-1, 3)))
    # A kept voxel is drawn as wide as the stride, which moves its centre.
    places = (voxels + (pictures.stride - 1) / 2) * axial.spacing
    labels = [nodule.label for nodule in findings]
    diameters = np.array([nodule.diameter_mm for nodule in findings])
    results = []
    for view, image in zip(_VIEWS, pictures.images):
        width = pictures.extent_mm[view.across]
        height = pictures.extent_mm[0]
        centres = np.column_stack([places[:, view.across], height - places[:, 0]])
        radii = diameters / 2 + _RING_MARGIN_SHARE * max(width, height)
        marks = _marks(labels, centres, radii, np.array([width, height]))
        results.append(Projection(view.name, view.letters, image, (width, height), marks))
    return results
