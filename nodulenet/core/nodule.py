"""One finding. Positions are LPS millimetres, ordered x, y, z."""

import base64
import hashlib
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from nodulenet.core import codes
from nodulenet.core.attributes import HU, MM, MM3, SHARE, Attribute, attributes_of, learnt_attribute
from nodulenet.core.calcification import BENIGN_PATTERNS, calcification_of
from nodulenet.core.errors import UsageError
from nodulenet.core.scan import Scan
from nodulenet.core.shape import AXIAL, Axes, Shape, measure_shape

NODULE_TYPES = ("solid", "part-solid", "non-solid")
TYPE_PROBABILITIES = ("solid_probability", "part_solid_probability", "non_solid_probability")  # fields of `Nodule`
LOBES = {
    "RUL": "right upper lobe",
    "RML": "right middle lobe",
    "RLL": "right lower lobe",
    "LUL": "left upper lobe",
    "LLL": "left lower lobe",
}  # in the order of their labels, from 1
Point = tuple[float, float, float]
_ID_HEX_DIGITS = 8
_CORE_FROM_HU = -300  # about halfway from ground glass to soft tissue
_MEAN_HU_BY_CORE_SHARE = (-480, 140)  # with no core, and with nothing else: a line through LIDC's nodules


def sphere_diameter(volume_mm3: float) -> float:
    """In millimetres, of a sphere of that volume."""
    return float(np.cbrt(6 * volume_mm3 / np.pi))


def as_point(values: ArrayLike) -> Point:
    """Three plain numbers, to a micrometre."""
    x, y, z = np.round(np.asarray(values, float), 3).tolist()
    return x, y, z


def _has_type(value: object, declared: Any) -> bool:
    """JSON does not keep whole numbers and others apart."""
    is_number = isinstance(value, int | float) and (isinstance(0, declared) or isinstance(0.0, declared))
    return is_number or isinstance(value, declared)


def core_diameter(values_hu: np.ndarray, voxel_mm3: float) -> float:
    """In millimetres, by volume, of those of a nodule's voxels that are as dense as soft tissue."""
    return sphere_diameter(np.count_nonzero(values_hu >= _CORE_FROM_HU) * voxel_mm3)


def _axis_fields(axes_mm: Mapping[str, Axes], plane: str) -> dict[str, Any]:
    long_axis, short_axis = axes_mm[plane]
    mean = (round(10 * (long_axis + short_axis)) + 1) // 2 / 10  # half up, as guidelines have it
    return {"plane": plane, "long_axis_mm": long_axis, "short_axis_mm": short_axis, "mean_diameter_mm": mean}


def tight_mask(mask: np.ndarray, start: ArrayLike) -> tuple[np.ndarray, tuple[int, ...]]:
    """A mask that starts at the voxel `start`, cut to its own box; and where that starts."""
    filled = [np.flatnonzero(mask.any(tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    if not len(filled[0]):
        return np.zeros((0, 0, 0), bool), (0, 0, 0)
    region = tuple(slice(indices[0], indices[-1] + 1) for indices in filled)
    return mask[region].astype(bool), tuple(np.add(start, [part.start for part in region]).tolist())


def shape_of_voxels(scan: Scan, mask: np.ndarray) -> Shape:
    """The sizes of a mask whose axes are the scan's."""
    spacing = scan.grid.axial().upright_spacing
    return measure_shape(scan.grid.to_axial(mask).astype(float), spacing, float(spacing.max()))


@dataclass(frozen=True)
class Nodule:
    """A finding, and the table of its attributes. docs/results.md says what each means.

    `mask` covers only the nodule's own box of the scan, from the voxel `mask_start` (z, y, x).
    """

    label: Annotated[int, Attribute("Nodule")]
    probability: Annotated[float, Attribute("Probability", SHARE, 0, codes.CERTAINTY, is_shown=True)]
    type: Annotated[str | None, Attribute("Type", code=codes.TEXTURE, value_codes=codes.TYPES, is_shown=True)]
    center_mm: Point
    box_mm: tuple[Point, Point]
    diameter_mm: Annotated[float, Attribute("Diameter by volume", MM, 1, codes.DIAMETER, codes.OF_A_SPHERE)]
    volume_mm3: Annotated[int, Attribute("Volume", MM3, 0, codes.VOLUME, codes.SUM_OF_VOXELS, is_shown=True)]
    long_axis_mm: Annotated[float, Attribute("Long axis", MM, 1, codes.LONG_AXIS, is_shown=True)]
    short_axis_mm: Annotated[float, Attribute("Short axis", MM, 1, codes.SHORT_AXIS, is_shown=True)]
    mean_diameter_mm: Annotated[float, Attribute("Mean diameter", MM, 1, codes.DIAMETER, codes.MEAN_OF_AXES)]
    mean_hu: Annotated[float, Attribute("Mean density", HU, 0, codes.ATTENUATION, is_shown=True)]
    min_hu: Annotated[float, Attribute("Lowest density", HU, 0, codes.LOWEST_ATTENUATION)]
    max_hu: Annotated[float, Attribute("Highest density", HU, 0, codes.HIGHEST_ATTENUATION)]
    lung: Annotated[str | None, Attribute("Lung")]
    slice_number: Annotated[int, Attribute("Slice", is_shown=True)]
    mask: np.ndarray = field(repr=False, compare=False)
    mask_start: tuple[int, ...] = field(repr=False)
    id: Annotated[str, Attribute("Id")] = ""  # It stays when others are added, dropped or ranked anew.
    exact_volume_mm3: Annotated[float, Attribute("Exact volume", MM3)] = 0.0
    calcified: Annotated[float | None, Attribute("Calcified", SHARE, 0, codes.CALCIFIED, is_shown=True)] = None
    spiculated: Annotated[float | None, Attribute("Spiculated", SHARE, 0, codes.SPICULATED, is_shown=True)] = None
    solid_diameter_mm: Annotated[
        float | None, Attribute("Solid part", MM, 1, codes.SOLID_PART, codes.OF_A_SPHERE, is_shown=True)
    ] = None
    pleura_mm: Annotated[float | None, Attribute("From pleura", MM, 0, codes.PLEURAL_GAP, is_shown=True)] = None
    outputs: Mapping[str, float | str] = field(default_factory=dict, hash=False)  # whatever else the model has learnt
    category: Annotated[str | None, Attribute("Category", is_occasional=True)] = None
    category_row: Annotated[str | None, Attribute("Row", is_occasional=True)] = None
    tracking_uid: Annotated[str | None, Attribute("Tracking UID", is_occasional=True)] = None
    change: Annotated[str | None, Attribute("Change", is_occasional=True)] = None
    review: Annotated[str | None, Attribute("Review", is_occasional=True)] = None
    lobe: Annotated[str | None, Attribute("Lobe", code=codes.LOBE, value_codes=codes.LOBES)] = None
    lobe_probability: Annotated[float | None, Attribute("Lobe's probability", SHARE, 0, codes.LOBE_CERTAINTY)] = None
    brock_risk: Annotated[
        float | None, Attribute("Brock risk", SHARE, 1, codes.CANCER, codes.BROCK_MODEL, is_shown=True)
    ] = None
    brock_inputs: Annotated[str | None, Attribute("Brock's inputs", is_occasional=True)] = None
    solid_long_axis_mm: Annotated[float | None, Attribute("Solid part's long axis", MM, 1, codes.SOLID_AXIS)] = None
    is_graded: Annotated[bool | None, Attribute("Graded")] = None
    is_confirmed: Annotated[bool, Attribute("Accepted or added by a reader", is_occasional=True)] = False
    is_redrawn: Annotated[bool, Attribute("Outline changed by a reader", is_occasional=True)] = False
    solid_probability: Annotated[float | None, Attribute("Probability of solid", SHARE, 0)] = None
    part_solid_probability: Annotated[float | None, Attribute("Probability of part-solid", SHARE, 0)] = None
    non_solid_probability: Annotated[float | None, Attribute("Probability of non-solid", SHARE, 0)] = None
    plane: Annotated[str, Attribute("Plane", code=codes.PLANE)] = AXIAL  # of the long and the short axis
    axes_mm: Mapping[str, Axes] = field(default_factory=dict, hash=False)  # in each plane that can be measured
    measured_core_mm: Annotated[float | None, Attribute("Measured core", MM)] = None  # whatever its type
    calcification: Annotated[str | None, Attribute("Calcification", code=codes.CALCIFICATION, is_shown=True)] = None
    has_chosen_type: Annotated[bool, Attribute("Type set by a reader", is_occasional=True)] = False

    def __post_init__(self) -> None:
        if self.type not in (*NODULE_TYPES, None):
            raise UsageError(f"A nodule's type is {', '.join(NODULE_TYPES)} or None, not {self.type!r}.")
        if not self.id:
            place = ascii((as_point(self.center_mm), int(self.volume_mm3), int(self.label)))
            object.__setattr__(self, "id", "n" + hashlib.sha256(place.encode()).hexdigest()[:_ID_HEX_DIGITS])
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
        shape = shape or shape_of_voxels(scan, mask)
        values = scan.hu[tuple(map(slice, first, last))][mask]
        corners = scan.grid.to_world(list(product(*zip(first, last))))
        centre = known.pop("center_mm", scan.grid.to_world(np.argwhere(mask).mean(0) + first + 0.5))
        axes_mm = {plane: (round(long, 1), round(short, 1)) for plane, (long, short) in shape.axes_mm.items()}
        diameter_mm = round(sphere_diameter(shape.volume_mm3), 2)
        longest_mm = max(long for long, _ in axes_mm.values())
        known = {
            "probability": 1.0,
            "type": None,
            "lung": None,
            "measured_core_mm": min(round(core_diameter(values, scan.grid.voxel_volume), 2), diameter_mm),
            "calcification": calcification_of(scan, mask, first, longest_mm),
            **_axis_fields(axes_mm, shape.plane),
            **known,
        }
        return cls(
            **known,
            label=label,
            center_mm=as_point(centre),
            box_mm=(as_point(corners.min(0)), as_point(corners.max(0))),
            diameter_mm=diameter_mm,
            volume_mm3=round(shape.volume_mm3),
            exact_volume_mm3=shape.volume_mm3,
            axes_mm=axes_mm,
            mean_hu=round(float(values.mean()), 1),
            min_hu=round(float(values.min()), 1),
            max_hu=round(float(values.max()), 1),
            slice_number=scan.slice_number(centre),
            mask=mask,
            mask_start=first,
        )

    @property
    def mask_region(self) -> tuple[slice, ...]:
        """Where `mask` lies in the scan's array."""
        return tuple(slice(start, start + size) for start, size in zip(self.mask_start, self.mask.shape))

    @property
    def site(self) -> str | None:
        """Its lobe in words, or else its lung."""
        if self.lobe:
            return LOBES[self.lobe]
        return self.lung and f"{self.lung} lung"

    @property
    def is_benignly_calcified(self) -> bool:
        """Whether its calcium has a pattern that the guidelines take as benign."""
        return self.calcification in BENIGN_PATTERNS

    @property
    def shape(self) -> Shape:
        """Its sizes. Versions before 0.4 stored them for the axial plane alone."""
        axes_mm = {**self.axes_mm, self.plane: (self.long_axis_mm, self.short_axis_mm)}
        return Shape(self.exact_volume_mm3, axes_mm, self.plane)

    @property
    def core_mm(self) -> float:
        """`measured_core_mm`. Versions before 0.4 stored it only if part-solid; else the mean density tells it."""
        if self.measured_core_mm is not None:
            return self.measured_core_mm
        if self.type == "part-solid" and self.solid_diameter_mm is not None:
            return self.solid_diameter_mm
        return self.diameter_mm * float(np.cbrt(np.interp(self.mean_hu, _MEAN_HU_BY_CORE_SHARE, (0, 1))))

    def in_plane(self, plane: str) -> "Nodule":
        """With the axes and the mean diameter of one of `axes_mm`."""
        return self if plane == self.plane else replace(self, **_axis_fields(self.axes_mm, plane))

    def facts(self) -> list[tuple[Attribute, Any]]:
        """Each attribute with its value, and then each learnt output."""
        declared = [(attribute, getattr(self, name)) for name, attribute in ATTRIBUTES.items()]
        return declared + [(learnt_attribute(name, value), value) for name, value in self.outputs.items()]

    def as_measured(self) -> "Nodule":
        """Without all that was concluded of it: category, change, risk and review."""
        blank: dict[str, Any] = dict.fromkeys(_CONCLUSIONS)
        return replace(self, **blank, is_confirmed=False, has_chosen_type=False)

    def overlaps(self, other: "Nodule") -> bool:
        """Whether the centres lie within the smaller one's radius, as those of two outlines of one nodule do."""
        return math.dist(self.center_mm, other.center_mm) < min(self.diameter_mm, other.diameter_mm) / 2

    def is_cut_by(self, shape: tuple[int, ...]) -> bool:
        """Whether it reaches the edge of a scan of that shape."""
        at_edges = (part.start == 0 or part.stop == size for part, size in zip(self.mask_region, shape))
        return bool(self.mask.size) and any(at_edges)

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
        if wrong := [name for name in ATTRIBUTES.keys() & known if not _has_type(known[name], ATTRIBUTES[name].type)]:
            raise TypeError(f"a nodule's {wrong[0]} is {known[wrong[0]]!r}")
        known.update(center_mm=tuple(record["center_mm"]), box_mm=tuple(map(tuple, record["box_mm"])))
        known["axes_mm"] = {plane: tuple(axes) for plane, axes in record.get("axes_mm", {}).items()}
        return cls(**known, mask=mask, mask_start=start)


ATTRIBUTES = attributes_of(Nodule)
_CONCLUSIONS = (
    *("category", "category_row", "tracking_uid", "change", "review", "brock_risk", "brock_inputs", "is_graded"),
)


@dataclass(frozen=True)
class Unmeasured:
    """A point that was given, and has no nodule."""

    label: int
    center_mm: Point
    remark: str
