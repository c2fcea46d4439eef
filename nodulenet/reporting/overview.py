"""The report's projections of the whole chest, with a ring and a number for each nodule."""

from dataclasses import dataclass

import numpy as np

from nodulenet.core.findings import Findings
from nodulenet.core.scan import Scan
from nodulenet.reporting.views import jpeg_url

_NUMBER_SHARE = 0.036  # a number's radius, over the picture's width where that is narrowest


@dataclass(frozen=True)
class Mark:
    """In the picture's millimetres. A line leads from the ring's `edge` to its `number`."""

    label: int
    centre: list[float]
    radius: float
    edge: list[float]
    number: list[float]


@dataclass(frozen=True)
class Projection:
    name: str
    letters: str
    image: str
    size_mm: tuple[float, float]
    marks: list[Mark]


def _marks(labels: list[int], centres: np.ndarray, radii: np.ndarray, size: np.ndarray) -> list[Mark]:
    """Each number takes the nearest place that is clear of every ring and of the other numbers."""
    own = _NUMBER_SHARE * size[0] * 1.3
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    headings = np.stack([np.cos(angles), np.sin(angles)], 1)
    taken = centres.copy()
    reaches = radii.copy()
    marks = []
    for label, centre, radius in zip(labels, centres, radii):
        places = (centre + (radius + own * np.arange(1.05, 12, 0.7))[:, None, None] * headings).reshape(-1, 2)
        places = places.clip(own, np.maximum(size - own, own))
        clearance = (np.linalg.norm(places[:, None] - taken, axis=2) - reaches - own).min(1)
        place = places[np.minimum(clearance, 0).argmax()]
        edge = centre + (place - centre) * radius / max(float(np.linalg.norm(place - centre)), 1e-6)
        taken = np.vstack([taken, place])
        reaches = np.append(reaches, own)
        marks.append(
            Mark(label, centre.round(1).tolist(), round(radius, 1), edge.round(1).tolist(), place.round(1).tolist())
        )
    return sorted(marks, key=lambda mark: -mark.radius)  # so that a small ring lies on top


def projections(scan: Scan, findings: Findings) -> list[Projection]:
    """Frontal and lateral views through the whole scan, like radiographs."""
    axial = scan.axial()
    stride = np.maximum(1, np.round(1.4 / axial.grid.spacing)).astype(int)
    thinned = np.clip(axial.hu[:: stride[0], :: stride[1], :: stride[2]], -1000, 400)
    size = thinned.shape * stride * axial.grid.spacing
    voxels = axial.grid.to_voxels(np.reshape([nodule.center_mm for nodule in findings], (-1, 3)))
    places = (voxels + (stride - 1) / 2) * axial.grid.spacing
    results = []
    for name, letters, through, across in (("Frontal", "SLIR", 1, 2), ("Lateral", "SPIA", 2, 1)):
        density = thinned.mean(through, dtype=np.float32)[::-1]
        low, high = np.percentile(density, [1, 99.8])
        image = jpeg_url(((density - low) / max(high - low, 1)).clip(0, 1) ** 1.5)
        sides = size[[across, 0]]
        centres = np.column_stack([places[:, across], size[0] - places[:, 0]])
        radii = np.array([nodule.diameter_mm for nodule in findings]) / 2 + 0.012 * sides.max()
        marks = _marks([nodule.label for nodule in findings], centres, radii, sides)
        results.append(Projection(name, letters, image, (sides[0], sides[1]), marks))
    return results
