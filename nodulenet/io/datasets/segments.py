"""From segments, which may overlap and lie on a grid of their own, to one instance for each lesion."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from nodulenet.core.nodule import tight_mask
from nodulenet.core.scan import Grid
from nodulenet.io.datasets.instances import Drawing, check_no_organ, describe_instances, separate_places

_SAME_LESION_SHARE = 0.25  # of the smaller of two outlines, that lies in the other


class Piece(NamedTuple):
    """A mask in its own box of the scan's voxels."""

    mask: np.ndarray
    start: tuple[int, ...]

    @property
    def region(self) -> tuple[slice, ...]:
        """Where it lies in the scan's array."""
        return tuple(map(slice, self.start, np.add(self.start, self.mask.shape)))

    def within(self, region: tuple[slice, ...]) -> np.ndarray:
        """As a mask of another region of the scan."""
        low = np.array([part.start for part in region])
        high = np.array([part.stop for part in region])
        voxels = np.argwhere(self.mask) + self.start
        mask = np.zeros(high - low, bool)
        mask[tuple((voxels[((voxels >= low) & (voxels < high)).all(1)] - low).T)] = True
        return mask


def on_scan(segment: np.ndarray, own: Grid, grid: Grid) -> np.ndarray:
    """A boolean `segment` on its `own` grid, as a mask on the scan's."""
    piece = Piece(*tight_mask(segment, (0, 0, 0)))
    mask = np.zeros(grid.shape, bool)
    if not piece.mask.size:
        return mask
    own = own.crop(piece.start, piece.mask.shape)
    corners = grid.to_voxels(own.to_world(np.indices((2, 2, 2)).reshape(3, -1).T * own.shape))
    low = np.floor(corners.min(0)).clip(0, grid.shape).astype(int)
    high = np.ceil(corners.max(0)).clip(0, grid.shape).astype(int)
    region = mask[tuple(map(slice, low, high))]
    places = own.to_voxels(grid.to_world(np.indices(region.shape).reshape(3, -1).T + low + 0.5)) - 0.5
    filled = ndimage.map_coordinates(piece.mask.astype(np.float32), places.T, order=1, mode="grid-constant")
    region[:] = filled.reshape(region.shape) >= 0.5
    return mask


def _same_lesions(pieces: list[Piece]) -> list[list[Piece]]:
    """Outlines that overlap, also through others, are one lesion's."""

    def overlap(first: Piece, second: Piece) -> bool:
        shared = np.count_nonzero(second.within(first.region) & first.mask)
        return bool(shared > _SAME_LESION_SHARE * min(first.mask.sum(), second.mask.sum()))

    groups: list[list[Piece]] = []
    for piece in pieces:
        touched = [any(overlap(piece, other) for other in group) for group in groups]
        joined = [other for group, is_touched in zip(groups, touched) if is_touched for other in group]
        groups = [*(group for group, is_touched in zip(groups, touched) if not is_touched), [*joined, piece]]
    return groups


def _consensus(pieces: list[Piece]) -> Piece:
    """The voxels that at least half of the outlines include."""
    low = np.min([piece.start for piece in pieces], 0)
    high = np.max([np.add(piece.start, piece.mask.shape) for piece in pieces], 0)
    votes = np.sum([piece.within(tuple(map(slice, low, high))) for piece in pieces], 0)
    return Piece(votes >= min(len(pieces) / 2, votes.max()), tuple(low))


def lesions_of(
    masks: Iterable[tuple[str, np.ndarray]], grid: Grid, read_hu: Callable[[], np.ndarray]
) -> tuple[np.ndarray, Drawing]:
    """Instance labels `[D, H, W]` and what they show, from masks that are not empty, each with a name for messages."""
    pieces = []
    for name, mask in masks:
        check_no_organ(mask, grid, read_hu, name)
        whole = Piece(*tight_mask(mask, (0, 0, 0)))
        places = separate_places(whole.mask, grid)
        pieces += [Piece(*tight_mask(places == number, whole.start)) for number in range(1, places.max() + 1)]
    labels = np.zeros(grid.shape, np.uint16)
    for number, lesion in enumerate(map(_consensus, _same_lesions(pieces)), 1):
        labels[lesion.region][lesion.mask] = number
    return labels, Drawing(tuple(describe_instances(labels, grid).values()))
