"""How much lung a series holds, from a few of its slices."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from nodulenet.io.dicom.frames import Frame, heights_of
from nodulenet.io.dicom.pixels import read_plane
from nodulenet.io.limits import MM3_IN_A_LITRE

_SAMPLED_SLICES = 12
_SAMPLED_PIXEL_MM = 3
_BODY_ABOVE_HU = -400
_LUNG_ABOVE_HU = -985  # Plain gas is darker.
_SMALLEST_LUNG_MM2 = 1500


@dataclass(frozen=True)
class LungContent:
    """A rough volume of lung, and where it was seen."""

    litres: float
    heights: np.ndarray  # in mm, of the sampled slices that show lung


def _lung_mm2(frame: Frame) -> float:
    """Air inside the body, in pieces that are larger and denser than the bowel's gas."""
    pixel_mm = np.linalg.norm(frame.steps, axis=1)
    stride = max(1, round(_SAMPLED_PIXEL_MM / pixel_mm.min()))
    hu = read_plane(frame)[::stride, ::stride]
    cell_mm2 = pixel_mm.prod() * stride**2
    body = ndimage.binary_fill_holes(hu > _BODY_ABOVE_HU)
    pieces, count = ndimage.label(body & (hu <= _BODY_ABOVE_HU))
    areas = np.bincount(pieces.ravel(), minlength=count + 1)[1:] * cell_mm2
    large = np.flatnonzero(areas > _SMALLEST_LUNG_MM2)
    densities = np.array([np.median(hu[pieces == index + 1]) for index in large])
    return float(areas[large][densities > _LUNG_ABOVE_HU].sum())


def lung_content(frames: list[Frame]) -> LungContent:
    """Reads a few evenly spread slices of a series, and estimates its lung from them."""
    heights = heights_of(frames)
    ranks = ((np.arange(_SAMPLED_SLICES) + 0.5) * len(frames) / _SAMPLED_SLICES).astype(int)
    chosen = np.argsort(heights)[ranks]
    areas_mm2 = np.array([_lung_mm2(frames[index]) for index in chosen])
    volume_mm3 = float(areas_mm2.mean() * np.ptp(heights))
    return LungContent(volume_mm3 / MM3_IN_A_LITRE, heights[chosen][areas_mm2 > 0])
