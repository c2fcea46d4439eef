"""The consensus of several readers' outlines, as LUNA16 has it for LIDC-IDRI."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from nodulenet.core.nodule import sphere_diameter
from nodulenet.core.scan import Grid
from nodulenet.io.marks import Annotation, with_derived_values


@dataclass(frozen=True)
class Outline:
    """One reader's nodule."""

    reader: int
    voxels: np.ndarray  # flat indices
    ratings: dict[str, float]


class Consensus(NamedTuple):
    """What a scan's readers agree on."""

    labels: np.ndarray  # [D, H, W] of instances
    nodules: tuple[Annotation, ...]  # those that enough readers outlined
    ignored: tuple[Annotation, ...]  # every other mark


def _median_ratings(cluster: list[Outline]) -> dict[str, float]:
    names = sorted({name for outline in cluster for name in outline.ratings})
    rated = {name: [outline.ratings[name] for outline in cluster if outline.ratings.get(name)] for name in names}
    return {name: float(np.median(ratings)) for name, ratings in rated.items() if ratings}


def _coordinates(voxels: np.ndarray, grid: Grid) -> np.ndarray:
    return grid.to_world(np.stack(np.unravel_index(voxels, grid.shape), 1) + 0.5)


def _clusters(outlines: list[Outline], grid: Grid) -> list[list[Outline]]:
    """Ids do not link readers, so outlines are joined where one's centre lies within the other's radius."""
    if not outlines:
        return []
    centres = np.array([_coordinates(outline.voxels, grid).mean(0) for outline in outlines])
    radii = np.array([sphere_diameter(len(outline.voxels) * grid.voxel_volume) / 2 for outline in outlines])
    distances = np.linalg.norm(centres[:, None] - centres, axis=2)
    count, cluster = connected_components(distances < np.maximum.outer(radii, radii))
    return [[outline for outline, own in zip(outlines, cluster) if own == index] for index in range(count)]


def _consensus(cluster: list[Outline], grid: Grid) -> np.ndarray:
    """The voxels that most readers included, as many as make their mean volume; ties go to the central ones."""
    readers = {outline.reader for outline in cluster}
    drawn = []
    for reader in readers:
        own = [outline.voxels for outline in cluster if outline.reader == reader]
        drawn.append(np.unique(np.concatenate(own)))
    voxels, votes = np.unique(np.concatenate(drawn), return_counts=True)
    points = _coordinates(voxels, grid)
    distances = np.linalg.norm(points - np.average(points, 0, votes), axis=1)
    best_first = np.lexsort((distances, -votes))
    mean_volume = round(votes.sum() / len(readers))
    return voxels[best_first[:mean_volume]]


def consensus_of(outlines: list[Outline], points: list[Annotation], grid: Grid, min_readers: int) -> Consensus:
    """A nodule needs the outlines of `min_readers`. The others are ignored, as are marks that are only `points`."""
    ignored = list(points)
    labels = np.zeros(grid.shape, np.uint16)
    nodules: list[Annotation] = []
    for cluster in _clusters(outlines, grid):
        voxels = _consensus(cluster, grid)
        centre = tuple(_coordinates(voxels, grid).mean(0).tolist())
        finding = Annotation(centre, sphere_diameter(len(voxels) * grid.voxel_volume))
        if len({outline.reader for outline in cluster}) < min_readers:
            ignored.append(finding)
            continue
        nodules.append(replace(finding, label=len(nodules) + 1, values=with_derived_values(_median_ratings(cluster))))
        labels.flat[voxels] = len(nodules)
    return Consensus(labels, tuple(nodules), tuple(ignored))
