"""Which types a nodule's densities allow. The limits lie beyond nearly all that LIDC's readers gave that type.

The network's pipeline asks this of tensors and the guidelines ask it of numbers, so the functions use only what both
have. A core is what is as dense as soft tissue. Sizes are the diameters of spheres of the same volume, in mm.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # TorchScript knows this name by itself.
    Tensor = Any


def can_be_solid(diameter: Tensor, core: Tensor) -> Tensor:
    """A small solid nodule may be blurred into looking like ground glass, but a large one is not."""
    return (diameter < 10) | (core**3 >= 0.05 * diameter**3)


def has_ground_glass(diameter: Tensor, core: Tensor) -> Tensor:
    """Whether more surrounds the core than the blurred edge that every solid nodule has."""
    return ((diameter - core > 2.4) & (core**3 < 0.6 * diameter**3)) | (core**3 < 0.1 * diameter**3)


def can_be_part_solid(diameter: Tensor, core: Tensor) -> Tensor:
    """A core under 2 mm cannot be told from a vessel or from noise."""
    return has_ground_glass(diameter, core) & (core >= 2)


def can_be_non_solid(diameter: Tensor, core: Tensor) -> Tensor:
    """Vessels that cross ground glass count as its core, so it may have a small one."""
    return (core < 6) & (core**3 < 0.2 * diameter**3)
