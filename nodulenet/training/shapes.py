"""Random shapes of lesions: round, long, lobulated and spiculated."""

# ruff: noqa: RUF009  (a Range is immutable, so it is safe as a default)

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from nodulenet.training.ranges import Range

# Depths are only worked out this near the centre.
_REACH_DIAMETERS = 1.3
_REACH_MARGIN_VOXELS = 3
_LOWEST_EXPONENT = -30  # Subnormal numbers are slow.
_TINY = 1e-6  # keeps the centre's own distance from being zero


@dataclass(frozen=True)
class ShapeRecipe:
    """The shares and ranges that shapes are drawn from. Heights are shares of the radius."""

    turned_share: float = 0.8  # The others lie along the grid's axes.
    stretch_spreads: tuple[float, ...] = (0.0, 0.12, 0.3)  # of each radius's logarithm: a ball, an oval, a long one
    stretch_shares: tuple[float, ...] = (0.15, 0.5, 0.35)  # how often each spread is taken
    stretch_limits: Range = Range(-0.45, 0.45)

    lobulated_share: float = 0.7
    lobes: int = 14
    lobe_height_spread: Range = Range(0.05, 0.25)
    lobe_height_limits: Range = Range(-0.45, 0.5)
    lobe_width_radians: Range = Range(0.25, 0.55)

    spiculated_from_voxels: float = 7
    spiculated_share: float = 0.22
    fewest_spikes: int = 8
    most_spikes: int = 29
    spike_width_radians: Range = Range(0.07, 0.17)
    spike_height: Range = Range(0.4, 0.9)
    spiculated_shrinkage: float = 0.08  # makes up for the spikes' volume


SHAPES = ShapeRecipe()


@dataclass(frozen=True)
class LesionForm:
    """A shape, before it has a density."""

    depth: np.ndarray  # [D, H, W]: about how many voxels each voxel lies inside the surface; negative outside
    is_spiculated: bool


def _directions(count: int, rng: np.random.Generator) -> np.ndarray:
    vectors = rng.standard_normal((count, 3), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt((vectors**2).sum(0)) + _TINY


def _turn(recipe: ShapeRecipe, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < recipe.turned_share:
        return Rotation.from_quat(rng.normal(size=4)).as_matrix().astype(np.float32)
    return np.eye(3, dtype=np.float32)


def _radii(diameter: float, recipe: ShapeRecipe, rng: np.random.Generator) -> np.ndarray:
    spread = rng.choice(recipe.stretch_spreads, p=recipe.stretch_shares)
    stretch = rng.normal(0, spread, 3).clip(*recipe.stretch_limits)
    return (diameter / 2 * np.exp(stretch - stretch.mean())).astype(np.float32)


def _product(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`matrix @ columns`, without BLAS, whose idle threads would spin on the cores that the network needs."""
    return np.einsum("...i,ij->...j", matrix, columns)


def _bumps(directions: np.ndarray, count: int, width: float, rng: np.random.Generator) -> np.ndarray:
    """`[count, voxels]`: 1 in each of some random directions, fading over `width` radians."""
    exponents = _product(_directions(count, rng) / np.float32(width**2), directions)
    exponents -= np.float32(1 / width**2)
    return np.exp(np.maximum(exponents, _LOWEST_EXPONENT, out=exponents), out=exponents)


def _lobes(directions: np.ndarray, recipe: ShapeRecipe, rng: np.random.Generator) -> np.ndarray:
    spread = recipe.lobe_height_spread.draw(rng)
    heights = rng.normal(0, spread, recipe.lobes).astype(np.float32)
    bumps = _bumps(directions, recipe.lobes, recipe.lobe_width_radians.draw(rng), rng)
    return _product(heights, bumps).clip(*recipe.lobe_height_limits)


def _spikes(directions: np.ndarray, recipe: ShapeRecipe, rng: np.random.Generator) -> np.ndarray:
    count = int(rng.integers(recipe.fewest_spikes, recipe.most_spikes + 1))
    bumps = _bumps(directions, count, recipe.spike_width_radians.draw(rng), rng)
    return np.float32(recipe.spike_height.draw(rng)) * bumps.max(0) - recipe.spiculated_shrinkage


def random_shape(
    sides: tuple[int, ...], centre: np.ndarray, diameter: float, rng: np.random.Generator, recipe: ShapeRecipe = SHAPES
) -> LesionForm:
    """A shape of roughly the volume of a ball of `diameter` at `centre[3]`, in an array of `sides`. All in voxels."""
    offsets = np.indices(sides, np.float32).reshape(3, -1) + (0.5 - centre[:, None]).astype(np.float32)
    near = np.flatnonzero((offsets**2).sum(0) < (_REACH_DIAMETERS * diameter + _REACH_MARGIN_VOXELS) ** 2)
    offsets = _product(_turn(recipe, rng), offsets.take(near, 1))
    scaled = offsets / _radii(diameter, recipe, rng)[:, None]
    reach = _lengths(scaled)  # 1 on the plain ellipsoid
    directions = scaled / reach

    surface = np.ones_like(reach)
    if rng.random() < recipe.lobulated_share:
        surface += _lobes(directions, recipe, rng)
    is_spiculated = diameter > recipe.spiculated_from_voxels and rng.random() < recipe.spiculated_share
    if is_spiculated:
        surface += _spikes(directions, recipe, rng)

    depth = np.full(sides, -diameter, np.float32)
    depth.flat[near] = (surface - reach) * _lengths(offsets) / reach
    return LesionForm(depth, bool(is_spiculated))
