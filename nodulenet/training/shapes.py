"""Random shapes of lesions: round, long, lobulated and spiculated."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation


@dataclass(frozen=True)
class LesionForm:
    depth: np.ndarray  # about how many voxels each voxel lies inside the surface; negative outside
    is_spiculated: bool


def _directions(count: int, rng: np.random.Generator) -> np.ndarray:
    vectors = rng.standard_normal((count, 3), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _radii(diameter: float, rng: np.random.Generator) -> np.ndarray:
    stretch = rng.normal(0, rng.choice([0.0, 0.12, 0.3], p=[0.15, 0.5, 0.35]), 3).clip(-0.45, 0.45)
    return (diameter / 2 * np.exp(stretch - stretch.mean())).astype(np.float32)


def _bumps(directions: np.ndarray, count: int, width: float, rng: np.random.Generator) -> np.ndarray:
    """`[count, voxels]`: 1 in each of some random directions, fading over `width` radians."""
    return np.exp((_directions(count, rng) @ directions - 1) / np.float32(width**2))


def random_shape(sides: tuple[int, ...], centre: np.ndarray, diameter: float, rng: np.random.Generator) -> LesionForm:
    """A shape of roughly the volume of a ball of `diameter`, in an array of `sides`."""
    offsets = np.indices(sides, np.float32).reshape(3, -1) + (0.5 - centre[:, None]).astype(np.float32)
    near = np.flatnonzero((offsets**2).sum(0) < (1.3 * diameter + 3) ** 2)
    turn = Rotation.from_quat(rng.normal(size=4)).as_matrix() if rng.random() < 0.8 else np.eye(3)
    offsets = turn.astype(np.float32) @ offsets[:, near]
    scaled = offsets / _radii(diameter, rng)[:, None]
    reach = np.sqrt((scaled**2).sum(0)) + 1e-6
    directions = scaled / reach

    surface = np.ones_like(reach)
    if rng.random() < 0.7:
        heights = rng.normal(0, rng.uniform(0.05, 0.25), 14).astype(np.float32)
        surface += (heights @ _bumps(directions, 14, rng.uniform(0.25, 0.55), rng)).clip(-0.45, 0.5)
    is_spiculated = diameter > 7 and rng.random() < 0.22
    if is_spiculated:
        spikes = _bumps(directions, int(rng.integers(8, 30)), rng.uniform(0.07, 0.17), rng)
        surface += np.float32(rng.uniform(0.4, 0.9)) * spikes.max(0) - 0.08

    depth = np.full(sides, -diameter, np.float32)
    depth.flat[near] = (surface - reach) * (np.sqrt((offsets**2).sum(0)) + 1e-6) / reach
    return LesionForm(depth, bool(is_spiculated))
