"""What the readers of volume files have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nodulenet.core.scan import Grid
from nodulenet.io import plausibility

TRUNCATED = "its voxels cannot be read, so it is truncated or damaged ({}). Copy or export it again."
GZIP_SIGNATURE = b"\x1f\x8b"


class Geometry(NamedTuple):
    """The grid that a header states, with warnings about whatever had to be assumed."""

    grid: Grid
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class VolumeFile:
    """A checked header. `read` loads the voxels, `[z, y, x]`."""

    grid: Grid
    read: Callable[[], np.ndarray]
    warnings: tuple[str, ...] = ()


def is_placeholder(grid: Grid) -> bool:
    """What a program writes that was given an array and no geometry."""
    return bool(plausibility.is_placeholder(grid.steps[::-1], grid.origin))
