"""How much lung a series holds, from a few of its slices."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from nodulenet.io.dicom.frames import Frame, heights_of
from nodulenet.io.dicom.pixels import read_plane

_SAMPLES = 12
_SMALLEST_LUNG_MM2 = 1500


@dataclass(frozen=True)
class LungContent:
    litres: float
    heights: np.ndarray  # of the sampled slices that show lung


def _lung_mm2(frame: Frame) -> float:
    """Air inside the body, in pieces that are larger and denser than the bowel's gas."""
    pixel_mm = np.linalg.norm(frame.steps, axis=1)
    stride = max(1, round(3 / pixel_mm.min()))
    hu = read_plane(frame)[::stride, ::stride]
    cell_mm2 = pixel_mm.prod() * stride**2
    pieces, count = ndimage.label(ndimage.binary_fill_holes(hu > -400) & (hu <= -400))
    areas = np.bincount(pieces.ravel(), minlength=count + 1)[1:] * cell_mm2
    densities = np.array([np.median(hu[pieces == label]) for label in np.flatnonzero(areas > _SMALLEST_LUNG_MM2) + 1])
    return float(areas[areas > _SMALLEST_LUNG_MM2][densities > -985].sum())


def lung_content(frames: list[Frame]) -> LungContent:
    heights = heights_of(frames)
    chosen = np.argsort(heights)[((np.arange(_SAMPLES) + 0.5) * len(frames) / _SAMPLES).astype(int)]
    areas = np.array([_lung_mm2(frames[index]) for index in chosen])
    return LungContent(float(areas.mean() * np.ptp(heights)) / 1e6, heights[chosen][areas > 0])
