"""What the detector reports. Positions are LPS millimetres, ordered x, y, z."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from nodulenet.scan import Grid

NOTICE = "Research software, not a medical device. Not for clinical decisions."
NODULE_TYPES = ("solid", "part-solid", "non-solid")
Point = tuple[float, float, float]


def sphere_diameter(volume_mm3: float) -> float:
    return float(np.cbrt(6 * volume_mm3 / np.pi))


@dataclass(frozen=True)
class Nodule:
    """One finding. `mask` covers only the nodule's own box of the scan, from the voxel `mask_start` (z, y, x)."""

    label: int
    probability: float
    type: str | None
    center_mm: Point
    box_mm: tuple[Point, Point]
    diameter_mm: float  # of a sphere of the nodule's volume
    volume_mm3: int
    long_axis_mm: float
    short_axis_mm: float
    mean_diameter_mm: float
    mean_hu: float
    min_hu: float
    max_hu: float
    lung: str | None
    slice_number: int
    mask: np.ndarray = field(repr=False, compare=False)
    mask_start: tuple[int, ...] = field(repr=False)

    @property
    def mask_region(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.mask_start, self.mask.shape))


@dataclass(frozen=True)
class Findings:
    """The nodules of one scan, most probable first."""

    scan_id: str
    nodules: tuple[Nodule, ...]
    grid: Grid = field(repr=False, compare=False)
    threshold: float
    model_sha256: str
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Nodule]:
        return iter(self.nodules)

    def __len__(self) -> int:
        return len(self.nodules)

    def __getitem__(self, index: int) -> Nodule:
        return self.nodules[index]

    def instance_mask(self) -> np.ndarray:
        """One volume on the scan's grid, with each nodule's label. Where two overlap, the more probable one shows."""
        labels = np.zeros(self.grid.shape, np.uint8 if len(self) < 256 else np.uint16)
        for nodule in reversed(self.nodules):
            labels[nodule.mask_region][nodule.mask] = nodule.label
        return labels
