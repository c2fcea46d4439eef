"""Generated lesions with exact masks, for what real data has too little of: masses, and sub-solid nodules."""

# ruff: noqa: RUF009  (a Range is immutable, so it is safe as a default)

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from nodulenet.core.nodule_outputs import Value
from nodulenet.training.patches import MASK_LEVEL
from nodulenet.training.ranges import Range
from nodulenet.training.shapes import random_shape

NODULE_DIAMETER_MM = Range(4.0, 26.0)
MASS_DIAMETER_MM = Range(18.0, 125.0)
TYPE_SHARES = {"solid": 0.68, "part-solid": 0.13, "non-solid": 0.19}  # about what comes out

SOFT_TISSUE_HU = 40
_TRUNCATE_SIGMAS = 2
_NEIGHBOURHOOD_VOXELS = 3
_MASK_EDGE_VOXELS = 1.0
_FEWEST_MASK_VOXELS = 8
_LUNG_PERCENTILE = 40  # of the voxels under a lesion; below the median, since some are vessels

AIRY_BELOW_HU = -400
_WALL_RAMP_HU = Range(-700, -150)  # from no wall to all wall
_WALL_BLUR_MM = 2.5
_LEAST_WALL_BLUR_VOXELS = 0.9
_WALL_FROM_DENSITY = 0.7  # No vessel stays this dense once it is blurred.
_WALL_FADE_POWER = 4  # A voxel that is only partly wall is still painted, or a dark seam would show.
_ORGAN_RAMP_HU = Range(-60, 0)  # from fat to heart, vessel or muscle
_ORGAN_BLUR_VOXELS = 0.6
_INFILTRATED_MM = 5
_CREEP_RAMP_HU = Range(-800, 0)  # from nothing to creep along to all tissue


@dataclass(frozen=True)
class LesionRecipe:
    """The shares and ranges that lesions are drawn from. A share is of the lesions that can have the feature."""

    nodule_below_mm: float = 30
    nodule_subsolid_share: float = 0.5
    subsolid_below_mm: float = 50
    mass_subsolid_share: float = 0.1
    part_solid_from_mm: float = 7
    part_solid_share: float = 0.5

    plain_share: float = 0.3  # Plain lesions are even throughout.
    large_from_mm: float = 15
    edge_mm: Range = Range(0.8, 2.0)
    least_edge_voxels: Range = Range(0.5, 1)

    ragged_share: float = 0.65
    ragged_blob_voxels: Range = Range(2, 6)
    ragged_diameters: Range = Range(0.03, 0.13)
    creep_blur_voxels: Range = Range(0.6, 2)
    creep_from_density: float = 0.2  # Where the lung is emptier, the lesion draws back.
    creep_diameters: Range = Range(0, 0.25)

    least_in_lung: float = 0.25  # of a lesion's volume
    least_new_in_nodule: float = 0.55  # of its volume was air: the rest of a vessel would pass for a lesion
    invasive_least_in_lung: float = 0.5
    invasive_from_mm: float = 25
    contained_share: float = 0.8
    plain_contained_share: float = 0.4
    infiltrating_share: float = 0.4  # of the masses that are contained

    noise_hu: Range = Range(4, 25)
    mottle_blob_voxels: Range = Range(1.5, 5)
    solid_mean_hu: float = 35
    solid_spread_hu: float = 35
    solid_mottle_hu: Range = Range(3, 25)
    calcified_below_mm: float = 15
    calcified_share: float = 0.08
    calcified_hu: Range = Range(350, 900)

    rim_share: float = 0.3
    rim_reach_voxels: float = 1
    rim_edge_voxels: float = 4
    rim_on_lung_below_hu: float = -500
    rim_rise_hu: Range = Range(50, 300)

    cavity_share: float = 0.15
    cavity_diameters: float = 0.4
    cavity_shifts_per_diameter: float = 12  # Its centre is off by about the diameter over this.
    cavity_wall_voxels: float = 1.5
    cavity_drop_hu: float = 950

    bronchi_share: float = 0.3
    bronchi_blob_voxels: float = 1.6
    bronchi_from_sigmas: Range = Range(1.7, 2.6)  # of a mottle
    bronchi_edge_sigmas: float = 0.8
    bronchi_drop_hu: float = 800

    glass_on_lung_up_to_hu: float = -620
    glass_hu: Range = Range(-820, -420)
    glass_least_contrast_hu: float = 130
    glass_mottle_hu: Range = Range(10, 50)
    glass_edge_factor: Range = Range(1, 2.5)
    glass_largest_gain: float = 1.2  # on voxels that are darker than the lung around

    core_diameters: Range = Range(0.25, 0.65)
    smallest_core_mm: float = 3
    core_shifts_per_diameter: float = 14  # as for a cavity


LESIONS = LesionRecipe()


class SyntheticLesion(NamedTuple):
    """A volume with a generated lesion in it."""

    hu: np.ndarray  # [D, H, W]
    mask: np.ndarray  # [D, H, W]: the share of each voxel that is lesion
    labels: dict[str, Value]


@dataclass(frozen=True)
class _Plan:
    """What is settled before the lung is looked at. Lengths without a unit are in voxels."""

    recipe: LesionRecipe
    centre: np.ndarray
    diameter: float
    voxel_mm: float
    kind: str
    edge: float
    is_plain: bool

    @property
    def diameter_mm(self) -> float:
        return self.diameter * self.voxel_mm

    @property
    def may_invade(self) -> bool:
        return self.kind == "solid" and self.diameter_mm >= self.recipe.invasive_from_mm

    @property
    def may_infiltrate(self) -> bool:
        """From further off, one voxel is as thick as the chest's wall."""
        return self.may_invade and self.voxel_mm < _INFILTRATED_MM

    @property
    def may_be_irregular(self) -> bool:
        return self.diameter_mm > self.recipe.large_from_mm and not self.is_plain


@dataclass(frozen=True)
class _Body:
    """Where a lesion lies, as arrays `[D, H, W]`."""

    depth: np.ndarray  # voxels inside the surface
    share: np.ndarray  # how much of each voxel is painted
    mask: np.ndarray  # how much of it is labelled


@dataclass(frozen=True)
class _Texture:
    """What a lesion is made of."""

    noise_hu: np.ndarray
    mottle: np.ndarray  # of unit spread
    solid_hu: np.ndarray | float
    is_calcified: bool


def _mottle(shape: tuple[int, ...], voxels: float, rng: np.random.Generator) -> np.ndarray:
    """Noise of unit spread, with blobs about `voxels` wide."""
    white = rng.standard_normal(shape, np.float32)
    noise = ndimage.gaussian_filter(white, voxels / 2, mode="wrap", truncate=_TRUNCATE_SIGMAS)
    return noise / noise.std()


def _share(depth: np.ndarray, edge: float) -> np.ndarray:
    """From 0 outside to 1 inside, over a border that is `edge` wide."""
    return np.clip(0.5 + depth / np.float32(edge), 0, 1)


def _density(hu: np.ndarray, ramp_hu: Range) -> np.ndarray:
    return np.clip((hu - ramp_hu.low) / (ramp_hu.high - ramp_hu.low), 0, 1)


def outside_lung(hu: np.ndarray, voxel_mm: float) -> np.ndarray:
    """The share of each voxel that is wall, mediastinum or diaphragm: dense, and too thick for a vessel."""
    dense = _density(hu, _WALL_RAMP_HU)
    blur = max(_WALL_BLUR_MM / voxel_mm, _LEAST_WALL_BLUR_VOXELS)
    is_thick = ndimage.gaussian_filter(dense, blur, truncate=_TRUNCATE_SIGMAS) > _WALL_FROM_DENSITY
    return np.where(ndimage.maximum_filter(is_thick, _NEIGHBOURHOOD_VOXELS), dense, 0)


def _infiltrated(hu: np.ndarray, wall: np.ndarray, voxel_mm: float) -> np.ndarray:
    """What is left of the `wall` without the fat that lines it, and without its rim of partial volume."""
    organs = _density(ndimage.gaussian_filter(hu, _ORGAN_BLUR_VOXELS, truncate=_TRUNCATE_SIGMAS), _ORGAN_RAMP_HU)
    reach = max(1, round(_INFILTRATED_MM / voxel_mm))
    is_lining = ndimage.maximum_filter(wall < MASK_LEVEL, 2 * reach + 1)
    return np.where(is_lining, wall * organs, wall)


def main_part(mask: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """A lesion is one piece, the nearest to its centre, and does not go on beyond a wall."""
    parts, count = ndimage.label(mask > MASK_LEVEL)
    if count <= 1:
        return np.ones_like(mask, bool)
    voxels = np.argwhere(parts)
    nearest = voxels[np.linalg.norm(voxels + 0.5 - centre, axis=1).argmin()]
    return ndimage.maximum_filter(parts == parts[tuple(nearest)], _NEIGHBOURHOOD_VOXELS)


def _kind(diameter_mm: float, recipe: LesionRecipe, rng: np.random.Generator) -> str:
    if diameter_mm < recipe.nodule_below_mm:
        subsolid_share = recipe.nodule_subsolid_share
    elif diameter_mm < recipe.subsolid_below_mm:
        subsolid_share = recipe.mass_subsolid_share
    else:
        subsolid_share = 0.0
    if rng.random() >= subsolid_share:
        return "solid"
    if diameter_mm > recipe.part_solid_from_mm and rng.random() < recipe.part_solid_share:
        return "part-solid"
    return "non-solid"


def _plan(
    centre: np.ndarray, diameter: float, voxel_mm: float, recipe: LesionRecipe, rng: np.random.Generator
) -> _Plan:
    kind = _kind(diameter * voxel_mm, recipe, rng)
    edge = max(recipe.edge_mm.draw(rng) / voxel_mm, recipe.least_edge_voxels.draw(rng))
    is_plain = rng.random() < recipe.plain_share
    return _Plan(recipe, centre, diameter, voxel_mm, kind, edge, is_plain)


def _made_ragged(depth: np.ndarray, hu: np.ndarray, plan: _Plan, rng: np.random.Generator) -> np.ndarray:
    """Cancers are ragged, and creep along vessels and walls."""
    recipe = plan.recipe
    blur = recipe.creep_blur_voxels.draw(rng)
    density = ndimage.gaussian_filter(_density(hu, _CREEP_RAMP_HU), blur, truncate=_TRUNCATE_SIGMAS)
    ragged = _mottle(hu.shape, recipe.ragged_blob_voxels.draw(rng), rng) * recipe.ragged_diameters.draw(rng)
    creep = (density - recipe.creep_from_density) * recipe.creep_diameters.draw(rng)
    return depth + plan.diameter * (ragged + creep)


def _stops_at_walls(in_lung: float, plan: _Plan, rng: np.random.Generator) -> bool:
    """Most lesions take the shape of the wall that they lie against. Some masses grow through it."""
    recipe = plan.recipe
    if not plan.may_invade or in_lung < recipe.invasive_least_in_lung:
        return True
    return rng.random() < (recipe.plain_contained_share if plan.is_plain else recipe.contained_share)


def _fitted_to_lung(depth: np.ndarray, hu: np.ndarray, plan: _Plan, rng: np.random.Generator) -> _Body | None:
    share = _share(depth, plan.edge)
    wall = outside_lung(hu, plan.voxel_mm)
    in_lung = (share * (1 - wall)).sum() / max(share.sum(), 1)
    if in_lung < plan.recipe.least_in_lung:
        return None
    mask = _share(depth, _MASK_EDGE_VOXELS)
    fewest_voxels = max(_FEWEST_MASK_VOXELS, plan.recipe.least_in_lung * mask.sum())
    if _stops_at_walls(in_lung, plan, rng):
        if plan.may_infiltrate and rng.random() < plan.recipe.infiltrating_share:
            wall = _infiltrated(hu, wall, plan.voxel_mm)  # No plane of fat is left to show where the mass ends.
        mask = mask * (1 - wall)
        share = np.where(hu < SOFT_TISSUE_HU, share, 0) * (1 - wall**_WALL_FADE_POWER)
    is_own = main_part(mask, plan.centre)
    mask = np.where(is_own, mask, 0)
    share = np.where(is_own, share, 0)
    if np.count_nonzero(mask > MASK_LEVEL) < fewest_voxels:
        return None
    is_nodule = plan.diameter_mm < plan.recipe.large_from_mm
    if is_nodule and np.average(hu < AIRY_BELOW_HU, weights=mask) < plan.recipe.least_new_in_nodule:
        return None
    return _Body(depth, share, mask)


def _texture(hu: np.ndarray, plan: _Plan, rng: np.random.Generator) -> _Texture:
    recipe = plan.recipe
    noise_hu = rng.standard_normal(hu.shape, np.float32) * recipe.noise_hu.draw(rng)
    mottle = np.zeros_like(hu) if plan.is_plain else _mottle(hu.shape, recipe.mottle_blob_voxels.draw(rng), rng)
    may_calcify = plan.kind == "solid" and plan.diameter_mm < recipe.calcified_below_mm
    if may_calcify and rng.random() < recipe.calcified_share:
        return _Texture(noise_hu, mottle, recipe.calcified_hu.draw(rng), is_calcified=True)
    solid_hu = rng.normal(recipe.solid_mean_hu, recipe.solid_spread_hu) + mottle * recipe.solid_mottle_hu.draw(rng)
    return _Texture(noise_hu, mottle, solid_hu, is_calcified=False)


def _with_rim(hu: np.ndarray, body: _Body, texture: _Texture, plan: _Plan, rng: np.random.Generator) -> np.ndarray:
    """A rim of ground glass, or of lung that is pressed together."""
    recipe = plan.recipe
    rim = _share(body.depth + recipe.rim_reach_voxels + texture.mottle, recipe.rim_edge_voxels)
    rim = np.where(hu < recipe.rim_on_lung_below_hu, rim, 0)
    return hu + rim * np.float32(recipe.rim_rise_hu.draw(rng))


def _cavity(body: _Body, plan: _Plan, rng: np.random.Generator) -> np.ndarray:
    """The share of each voxel that is hollow."""
    recipe = plan.recipe
    centre = plan.centre + rng.normal(0, plan.diameter / recipe.cavity_shifts_per_diameter, 3)
    hollow = random_shape(body.depth.shape, centre, plan.diameter * recipe.cavity_diameters, rng)
    return _share(np.minimum(hollow.depth, body.depth - recipe.cavity_wall_voxels), plan.edge)


def _open_bronchi(shape: tuple[int, ...], recipe: LesionRecipe, rng: np.random.Generator) -> np.ndarray:
    """The share of each voxel that is an airway."""
    mottle = _mottle(shape, recipe.bronchi_blob_voxels, rng)
    return _share(mottle - recipe.bronchi_from_sigmas.draw(rng), recipe.bronchi_edge_sigmas)


def _with_solid(hu: np.ndarray, body: _Body, texture: _Texture, plan: _Plan, rng: np.random.Generator) -> np.ndarray:
    recipe = plan.recipe
    solid_hu = texture.solid_hu
    if not plan.is_plain and rng.random() < recipe.rim_share:
        hu = _with_rim(hu, body, texture, plan, rng)
    if plan.may_be_irregular and rng.random() < recipe.cavity_share:
        solid_hu = solid_hu - recipe.cavity_drop_hu * _cavity(body, plan, rng)
    if plan.may_be_irregular and rng.random() < recipe.bronchi_share:
        solid_hu = solid_hu - recipe.bronchi_drop_hu * _open_bronchi(hu.shape, recipe, rng)
    return hu + body.share * (solid_hu + texture.noise_hu - hu)


def _with_ground_glass(
    hu: np.ndarray, lung_hu: float, body: _Body, texture: _Texture, plan: _Plan, rng: np.random.Generator
) -> np.ndarray:
    recipe = plan.recipe
    faintest_hu = max(lung_hu + recipe.glass_least_contrast_hu, recipe.glass_hu.low)
    level_hu = rng.uniform(faintest_hu, recipe.glass_hu.high)
    glass_hu = level_hu + texture.mottle * recipe.glass_mottle_hu.draw(rng) + texture.noise_hu
    share = body.share
    if not plan.is_plain:
        softer = _share(body.depth, plan.edge * recipe.glass_edge_factor.draw(rng))
        share = np.minimum(softer, ndimage.maximum_filter(share, _NEIGHBOURHOOD_VOXELS))
    # Only air is filled, so vessels show through.
    air = np.clip((SOFT_TISSUE_HU - hu) / (SOFT_TISSUE_HU - lung_hu), 0, recipe.glass_largest_gain)
    return hu + share * (glass_hu - lung_hu) * air


def _with_core(hu: np.ndarray, body: _Body, texture: _Texture, plan: _Plan, rng: np.random.Generator) -> np.ndarray:
    recipe = plan.recipe
    diameter = max(plan.diameter * recipe.core_diameters.draw(rng), recipe.smallest_core_mm / plan.voxel_mm)
    centre = plan.centre + rng.normal(0, plan.diameter / recipe.core_shifts_per_diameter, 3)
    core = random_shape(hu.shape, centre, diameter, rng)
    return hu + _share(core.depth, plan.edge) * body.mask * (texture.solid_hu + texture.noise_hu - hu)


def add_lesion(
    hu: np.ndarray,
    centre: np.ndarray,
    diameter: float,
    voxel_mm: float,
    rng: np.random.Generator,
    recipe: LesionRecipe = LESIONS,
) -> SyntheticLesion | None:
    """A copy of `hu[D, H, W]` with a lesion of `diameter` at `centre[3]`, both in voxels.

    None if too little of it is in aerated lung, or if the lung is too dense for its ground glass to show.
    """
    shape = random_shape(hu.shape, centre, diameter, rng)
    plan = _plan(centre, diameter, voxel_mm, recipe, rng)
    depth = shape.depth
    if plan.may_be_irregular and rng.random() < recipe.ragged_share:
        depth = _made_ragged(depth, hu, plan, rng)
    body = _fitted_to_lung(depth, hu, plan, rng)
    if body is None:
        return None

    texture = _texture(hu, plan, rng)
    if plan.kind == "solid":
        hu = _with_solid(hu, body, texture, plan, rng)
    else:
        lung_hu = float(np.percentile(hu[body.mask > MASK_LEVEL], _LUNG_PERCENTILE))
        if lung_hu > recipe.glass_on_lung_up_to_hu:
            return None
        hu = _with_ground_glass(hu, lung_hu, body, texture, plan, rng)
        if plan.kind == "part-solid":
            hu = _with_core(hu, body, texture, plan, rng)

    labels: dict[str, Value] = {"type": plan.kind, "calcified": float(texture.is_calcified)}
    if plan.is_plain or shape.is_spiculated:  # Readers would differ over the others.
        labels["spiculated"] = float(shape.is_spiculated)
    return SyntheticLesion(hu.astype(np.float32), body.mask.astype(np.float32), labels)
