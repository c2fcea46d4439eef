"""One finding. Positions are LPS millimetres, ordered x, y, z."""

import base64
import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nodulenet.base.errors import UsageError
from nodulenet.core.scan import Scan
from nodulenet.core.shape import Shape, measure_shape

NODULE_TYPES = ("solid", "part-solid", "non-solid")
Point = tuple[float, float, float]


def sphere_diameter(volume_mm3: float) -> float:
    return float(np.cbrt(6 * volume_mm3 / np.pi))


def as_point(values: ArrayLike) -> Point:
    x, y, z = np.round(np.asarray(values, float), 3).tolist()
    return x, y, z


def tight_mask(mask: np.ndarray, start: ArrayLike) -> tuple[np.ndarray, tuple[int, ...]]:
    """A mask that starts at the voxel `start`, cut to its own box; and where that starts."""
    filled = [np.flatnonzero(mask.any(tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    if not len(filled[0]):
        return np.zeros((0, 0, 0), bool), (0, 0, 0)
    region = tuple(slice(indices[0], indices[-1] + 1) for indices in filled)
    return mask[region].astype(bool), tuple(np.add(start, [part.start for part in region]).tolist())


@dataclass(frozen=True)
class Nodule:
    """`mask` covers only the nodule's own box of the scan, from the voxel `mask_start` (z, y, x)."""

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
    id: str = ""  # It stays when others are added, dropped or ranked anew.
    exact_volume_mm3: float = 0.0
    calcified: float | None = None
    spiculated: float | None = None
    solid_diameter_mm: float | None = None
    pleura_mm: float | None = None
    outputs: Mapping[str, float | str] = field(default_factory=dict, hash=False)  # whatever else the model has learnt
    category: str | None = None  # by a guideline, if one was asked for
    category_row: str | None = None
    tracking_uid: str | None = None  # shared with the same nodule in other scans, once they are compared
    change: str | None = None  # since the scan before, in words
    review: str | None = None  # what a reader decided, in words

    def __post_init__(self) -> None:
        if self.type not in (*NODULE_TYPES, None):
            raise UsageError(f"A nodule's type is {', '.join(NODULE_TYPES)} or None, not {self.type!r}.")
        if not self.id:
            place = ascii((as_point(self.center_mm), int(self.volume_mm3), int(self.label)))
            object.__setattr__(self, "id", "n" + hashlib.sha256(place.encode()).hexdigest()[:8])
        if round(self.exact_volume_mm3) != self.volume_mm3:  # It was not stored, or the volume was edited.
            object.__setattr__(self, "exact_volume_mm3", float(self.volume_mm3))

    @classmethod
    def from_mask(
        cls,
        scan: Scan,
        mask: np.ndarray,
        start: ArrayLike = (0, 0, 0),
        *,
        label: int,
        shape: Shape | None = None,
        **known: Any,
    ) -> "Nodule":
        """Measures a mask that lies on the scan's grid from the voxel `start`. `known` sets fields, such as `type`.

        `shape` gives the sizes, where they are known more finely than the voxels show.
        """
        mask, first = tight_mask(np.asarray(mask), start)
        last = np.add(first, mask.shape)
        if not mask.size or min(first) < 0 or (last > scan.grid.shape).any():
            raise UsageError("A nodule's mask must hold a voxel, and lie within its scan.")
        shape = shape or measure_shape(scan.grid.to_axial(mask).astype(float), scan.grid.axial().spacing)
        values = scan.hu[tuple(map(slice, first, last))][mask]
        corners = scan.grid.to_world(list(product(*zip(first, last))))
        centre = known.pop("center_mm", scan.grid.to_world(np.argwhere(mask).mean(0) + first + 0.5))
        long_axis = round(shape.long_axis_mm, 1)
        short_axis = round(shape.short_axis_mm, 1)
        known = {"probability": 1.0, "type": None, "lung": None, **known}
        return cls(
            **known,
            label=label,
            center_mm=as_point(centre),
            box_mm=(as_point(corners.min(0)), as_point(corners.max(0))),
            diameter_mm=round(sphere_diameter(shape.volume_mm3), 2),
            volume_mm3=round(shape.volume_mm3),
            exact_volume_mm3=shape.volume_mm3,
            long_axis_mm=long_axis,
            short_axis_mm=short_axis,
            mean_diameter_mm=(round(10 * (long_axis + short_axis)) + 1) // 2 / 10,  # half up, as guidelines have it
            mean_hu=round(float(values.mean()), 1),
            min_hu=round(float(values.min()), 1),
            max_hu=round(float(values.max()), 1),
            slice_number=scan.slice_number(centre),
            mask=mask,
            mask_start=first,
        )

    @property
    def mask_region(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.mask_start, self.mask.shape))

    def record(self) -> dict[str, Any]:
        """As `nodules.json` has it."""
        bits = base64.b64encode(zlib.compress(np.packbits(self.mask).tobytes())).decode()
        packed = {"start": self.mask_start, "shape": self.mask.shape, "bits": bits}
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr} | {"mask": packed}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], labels: np.ndarray | None = None) -> "Nodule":
        """A record of the first release has no mask; it is then cut from the instance `labels`, or is empty."""
        if "mask" in record:
            shape = record["mask"]["shape"]
            start = tuple(record["mask"]["start"])
            bits = np.frombuffer(zlib.decompress(base64.b64decode(record["mask"]["bits"])), np.uint8)
            mask = np.unpackbits(bits)[: np.prod(shape, dtype=int)].reshape(shape).astype(bool)
        else:
            mask, start = tight_mask(np.zeros((1, 1, 1)) if labels is None else labels == record["label"], (0, 0, 0))
        known = {each.name: record[each.name] for each in fields(cls) if each.repr and each.name in record}
        known.update(center_mm=tuple(record["center_mm"]), box_mm=tuple(map(tuple, record["box_mm"])))
        return cls(**known, mask=mask, mask_start=start)


@dataclass(frozen=True)
class Unmeasured:
    """A point that was given, and has no nodule."""

    label: int
    center_mm: Point
    remark: str
