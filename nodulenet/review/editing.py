"""What a reader can change of a nodule. Points are LPS millimetres, and an `axis` is one of the axial order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import ndimage

from nodulenet.core.errors import UsageError
from nodulenet.core.nodule import TYPE_PROBABILITIES, Nodule, Point, core_diameter, shape_of_voxels
from nodulenet.core.scan import Grid, Scan
from nodulenet.core.shape import Shape, clearest_plane
from nodulenet.core.solid_core import with_type

SURFACE_STEP_MM = 0.25
_SMALLEST_MM = 1.0
_FINEST_MM = 0.3  # of the lattice on which a surface is found
_FINE_CELLS = 48  # across a large nodule
_SMOOTHING_VOXELS = 0.5
_KEPT = (
    "id",
    "probability",
    "type",
    "lung",
    "lobe",
    "lobe_probability",
    "calcified",
    "spiculated",
    "outputs",
    *TYPE_PROBABILITIES,
)
_NEW_PLANE_FROM = 0.1  # the change in volume from which the plane is chosen again


@dataclass(frozen=True)
class _Canvas:
    """A box of the scan's voxels, with a nodule's mask in it."""

    grid: Grid
    start: np.ndarray  # in the scan
    mask: np.ndarray

    @classmethod
    def around(cls, scan: Scan, nodule: Nodule, points: Sequence[Point] = (), margin_mm: float = 0) -> "_Canvas":
        if not nodule.mask.size:
            raise UsageError("This finding was stored without an outline. Outline it again.")
        end = np.add(nodule.mask_start, nodule.mask.shape)
        voxels = np.vstack([nodule.mask_start, end, scan.grid.to_voxels(np.reshape(points, (-1, 3)))])
        margin = margin_mm / scan.grid.spacing + 1
        low = np.floor(voxels.min(0) - margin).clip(0, scan.grid.shape).astype(int)
        high = np.ceil(voxels.max(0) + margin).clip(0, scan.grid.shape).astype(int)
        mask = np.pad(nodule.mask, list(zip(nodule.mask_start - low, high - end)))
        return cls(scan.grid.crop(low, mask.shape), low, mask)

    def places(self, chosen: np.ndarray) -> np.ndarray:
        """The centres of the `chosen` voxels, `[N, 3]`."""
        return self.grid.to_world(np.argwhere(chosen) + 0.5)


def pieces_of(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """A number for each piece of a mask, and how many there are. Voxels that share a corner are of one piece."""
    return ndimage.label(mask, np.ones((3, 3, 3)))


def _largest_piece(mask: np.ndarray) -> np.ndarray:
    pieces, _ = pieces_of(mask)
    return pieces == np.bincount(pieces.ravel())[1:].argmax() + 1


def _core_after(scan: Scan, before: Nodule, after: Nodule) -> float:
    """The core stays as the model measured it, but for the dense voxels that come or go."""
    old, new = (core_diameter(scan.hu[each.mask_region][each.mask], scan.grid.voxel_volume) for each in (before, after))
    return round(min(float(np.cbrt(max(before.core_mm**3 + new**3 - old**3, 0))), after.diameter_mm), 2)


def _redrawn(scan: Scan, nodule: Nodule, canvas: _Canvas, mask: np.ndarray, shape: Shape) -> Nodule:
    """The same finding with another mask, on the canvas that holds its old one."""
    kept = {name: getattr(nodule, name) for name in _KEPT}
    old_centre, new_centre = (canvas.places(_largest_piece(each)).mean(0) for each in (canvas.mask, mask))
    centre = nodule.center_mm + new_centre - old_centre
    changed = Nodule.from_mask(scan, mask, canvas.start, label=nodule.label, shape=shape, center_mm=centre, **kept)
    widening_mm = changed.diameter_mm - nodule.diameter_mm
    pleura_mm = None if nodule.pleura_mm is None else round(max(nodule.pleura_mm - widening_mm / 2, 0), 1)
    changed = replace(
        changed, measured_core_mm=_core_after(scan, nodule, changed), pleura_mm=pleura_mm, is_redrawn=True
    )
    return with_type(changed, nodule.type, scan)


def _shape_after(scan: Scan, nodule: Nodule, old: np.ndarray, new: np.ndarray) -> Shape:
    """The model measures more finely than voxels show, so its sizes stay, and change by what the edit changes.

    The axes are those of the largest piece, and never span a gap.
    """
    ratio = float(new.sum() / old.sum())
    old, new = _largest_piece(old), _largest_piece(new)
    before, after = (shape_of_voxels(scan, each).axes_mm for each in (old, new))
    edited = np.argwhere(old != new)
    reach_mm = float(np.linalg.norm(np.ptp(edited, axis=0) * scan.grid.spacing)) if len(edited) else 0.0
    reach_mm += float(scan.grid.spacing.min()) / 2
    limits = (0, reach_mm) if ratio > 1 else (-reach_mm, 0)
    axes_mm = {}
    for plane, axes in nodule.shape.axes_mm.items():
        long, short = np.add(axes, np.subtract(after[plane], before[plane]).clip(*limits)).clip(0.1).tolist()
        axes_mm[plane] = long, min(long, short)
    is_same_plane = abs(ratio - 1) < _NEW_PLANE_FROM
    return Shape(nodule.exact_volume_mm3 * ratio, axes_mm, nodule.plane if is_same_plane else clearest_plane(axes_mm))


def _changed(scan: Scan, nodule: Nodule, canvas: _Canvas, mask: np.ndarray) -> Nodule:
    """After an edit that only adds voxels, or only takes them."""
    if np.array_equal(mask, canvas.mask):
        return nodule
    if not mask.any():
        raise UsageError("That would leave nothing of the finding. Reject it instead.")
    return _redrawn(scan, nodule, canvas, mask, _shape_after(scan, nodule, canvas.mask, mask))


def ball(scan: Scan, centre: Point, diameter_mm: float) -> Nodule:
    """A finding of that size, where the model outlines nothing. It has no type."""
    voxel = scan.grid.to_voxels(centre)
    reach = diameter_mm / 2 / scan.grid.spacing + 1
    low, high = (np.clip(end, 0, scan.grid.shape).astype(int) for end in (voxel - reach, voxel + reach + 1))
    canvas = _Canvas(scan.grid.crop(low, tuple(high - low)), low, np.zeros(high - low, bool))
    mask = _under_brush(canvas, np.array([centre]), diameter_mm / 2)
    axes_mm = dict.fromkeys(shape_of_voxels(scan, mask).axes_mm, (diameter_mm, diameter_mm))
    shape = Shape(np.pi / 6 * diameter_mm**3, axes_mm)
    return Nodule.from_mask(scan, mask, low, label=1, shape=shape, center_mm=centre, probability=0.0, is_redrawn=True)


def _distances_to(places: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """From `places[N, 3]` to a line's segment."""
    along = last - first
    shares = ((places - first) @ along / max(along @ along, np.finfo(float).eps)).clip(0, 1)
    return np.linalg.norm(places - first - shares[:, None] * along, axis=1)


def _under_brush(canvas: _Canvas, points: np.ndarray, radius_mm: float) -> np.ndarray:
    voxels = canvas.grid.to_voxels(points)
    reach = radius_mm / canvas.grid.spacing + 1
    covered = np.zeros_like(canvas.mask)
    for first, last in pairwise([0, *range(len(points))]):
        ends = voxels[[first, last]]
        low = (ends.min(0) - reach).clip(0).astype(int)
        high = (ends.max(0) + reach).clip(0).astype(int)
        region = covered[tuple(map(slice, low, high))]
        places = canvas.grid.to_world(np.indices(region.shape).reshape(3, -1).T + low + 0.5)
        region |= (_distances_to(places, points[first], points[last]) <= radius_mm).reshape(region.shape)
    is_inside = ((voxels >= 0) & (voxels < covered.shape)).all(1)
    covered[tuple(voxels[is_inside].astype(int).T)] = True  # However small the brush, it marks what it touches.
    return covered


def stroked(
    scan: Scan, nodule: Nodule, points: Sequence[Point], diameter_mm: float, axis: int | None, paints: bool
) -> Nodule:
    """After a stroke of a brush or an eraser: a disc in the plane across `axis`, or with no axis a ball."""
    canvas = _Canvas.around(scan, nodule, points if paints else (), diameter_mm / 2 if paints else 0)
    covered = _under_brush(canvas, np.array(points), diameter_mm / 2)
    if axis is not None:
        planes = np.moveaxis(canvas.grid.to_axial(covered), axis, 0)
        own_plane = np.floor(canvas.grid.axial().to_voxels(points[0])[axis])
        planes[np.arange(len(planes)) != own_plane] = False
    return _changed(scan, nodule, canvas, canvas.mask | covered if paints else canvas.mask & ~covered)


def cut(scan: Scan, nodule: Nodule, line: Sequence[Point], axis: int, kept: Point | None) -> Nodule:
    """Without all that lies beyond a line, in every plane across `axis`. The side of `kept`, or its centre's, stays."""
    canvas = _Canvas.around(scan, nodule)
    first, last = np.array([line[0], line[-1]])
    normal = np.cross(last - first, scan.grid.axial().axes[axis])
    side = (np.array(kept or nodule.center_mm) - first) @ normal
    if not side:
        raise UsageError("Draw a line, beside the part that is to stay.")
    mask = canvas.mask.copy()
    mask[canvas.mask] = (canvas.places(canvas.mask) - first) @ normal * side > 0
    return _changed(scan, nodule, canvas, mask)


def within_ball(scan: Scan, nodule: Nodule, centre: Point, diameter_mm: float) -> Nodule:
    """Without all that lies outside a ball."""
    canvas = _Canvas.around(scan, nodule)
    mask = canvas.mask.copy()
    mask[canvas.mask] = np.linalg.norm(canvas.places(canvas.mask) - centre, axis=1) <= diameter_mm / 2
    return _changed(scan, nodule, canvas, mask)


def _depths_mm(canvas: _Canvas, diameter_mm: float) -> np.ndarray:
    """How far inside the outline each voxel lies. The surface is found between the voxels, which thick slices need."""
    fine_mm = max(_FINEST_MM, diameter_mm / _FINE_CELLS)
    smooth = ndimage.gaussian_filter(canvas.mask.astype(np.float32), _SMOOTHING_VOXELS)
    fine = ndimage.zoom(smooth, canvas.grid.spacing / fine_mm, order=1, mode="nearest", grid_mode=True)
    is_inside = fine >= np.quantile(fine, 1 - canvas.mask.mean())
    depths = (ndimage.distance_transform_edt(is_inside) - ndimage.distance_transform_edt(~is_inside)) * fine_mm
    return ndimage.zoom(depths, np.divide(canvas.mask.shape, depths.shape), order=1, mode="nearest", grid_mode=True)


def with_moved_surface(scan: Scan, nodule: Nodule, outwards_mm: float) -> Nodule:
    """Its whole surface moved evenly, so that each diameter changes by twice as much."""
    if not outwards_mm:
        return nodule
    gain_mm = 2 * outwards_mm
    if min(nodule.diameter_mm, nodule.short_axis_mm) + gain_mm < _SMALLEST_MM:
        raise UsageError("It cannot be made any smaller.")
    canvas = _Canvas.around(scan, nodule, margin_mm=max(outwards_mm, 0) + float(scan.grid.spacing.max()))
    volume_mm3 = np.pi / 6 * (nodule.diameter_mm + gain_mm) ** 3
    count = max(round(volume_mm3 / scan.grid.voxel_volume), 1)
    # Growing takes no voxel away, and shrinking adds none.
    deepest_first = np.lexsort((-_depths_mm(canvas, nodule.diameter_mm).ravel(), ~canvas.mask.ravel()))
    mask = np.zeros_like(canvas.mask)
    mask.flat[deepest_first[:count]] = True
    axes_mm = {plane: (long + gain_mm, short + gain_mm) for plane, (long, short) in nodule.shape.axes_mm.items()}
    return _redrawn(scan, nodule, canvas, mask, Shape(volume_mm3, axes_mm, nodule.plane))
