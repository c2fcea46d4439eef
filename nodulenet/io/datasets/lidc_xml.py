"""The LIDC readers' marks, and their consensus on a scan's grid."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from scipy.sparse.csgraph import connected_components

from nodulenet.core.errors import DataError
from nodulenet.core.nodule import sphere_diameter
from nodulenet.core.scan import Grid
from nodulenet.io.marks import UNKNOWN_DIAMETER_MM, Annotation, with_derived_values

_NAMESPACE = {"": "http://www.nih.gov"}
_FEWEST_POLYGON_POINTS = 3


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


def _parse(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError) as error:
        raise DataError(f"{path}: the XML cannot be read ({error}). Download it again, or remove it.") from error


def series_of(path: Path) -> str | None:
    """The series that a CT reading is of; None for other XML, such as a radiograph's."""
    uid = _parse(path).findtext("ResponseHeader/SeriesInstanceUid", "", _NAMESPACE)
    return uid.strip() or None


def _number(element: ElementTree.Element, name: str) -> float:
    return float(element.findtext(name, "", _NAMESPACE))


def _pixels(element: ElementTree.Element, name: str) -> list[tuple[int, int]]:
    return [
        (int(_number(point, "xCoord")), int(_number(point, "yCoord"))) for point in element.findall(name, _NAMESPACE)
    ]


def _slice_of(element: ElementTree.Element, grid: Grid) -> int:
    """By position, since converted volumes have no SOP UIDs."""
    z = _number(element, "imageZposition")
    index = round((z - grid.origin[2]) / grid.steps[0, 2])
    if not 0 <= index < grid.shape[0]:
        raise ValueError(f"a mark at z = {z} mm is outside the scan")
    return index


def _enclosed(contour: list[tuple[int, int]], grid: Grid, with_outline: bool) -> np.ndarray:
    """A contour runs through the first pixels outside the nodule: so it is not part of that, and is part of a hole."""
    from PIL import Image, ImageDraw

    _, height, width = grid.shape
    image = Image.new("1", (width, height))
    if len(contour) >= _FEWEST_POLYGON_POINTS:
        ImageDraw.Draw(image).polygon(contour, fill=1)
    if contour:
        ImageDraw.Draw(image).line([*contour, contour[0]], fill=int(with_outline))
    return np.flatnonzero(np.asarray(image))


def _voxels(nodule: ElementTree.Element, grid: Grid) -> np.ndarray:
    _, height, width = grid.shape
    included = [np.zeros(0, int)]
    holes = [np.zeros(0, int)]
    for roi in nodule.findall("roi", _NAMESPACE):
        is_hole = roi.findtext("inclusion", "TRUE", _NAMESPACE).strip().upper() == "FALSE"
        first = _slice_of(roi, grid) * height * width
        voxels = first + _enclosed(_pixels(roi, "edgeMap"), grid, with_outline=is_hole)
        if is_hole:
            holes.append(voxels)
        else:
            included.append(voxels)
    return np.setdiff1d(np.concatenate(included), np.concatenate(holes))


def _point(element: ElementTree.Element, name: str, grid: Grid) -> Annotation:
    x, y = _pixels(element, name)[0]
    centre = grid.to_world(np.add((_slice_of(element, grid), y, x), 0.5))
    return Annotation(tuple(centre.tolist()), UNKNOWN_DIAMETER_MM)


def _ratings(nodule: ElementTree.Element) -> dict[str, float]:
    ratings = {}
    for rating in nodule.findall("characteristics/*", _NAMESPACE):
        if rating.text and rating.text.strip():
            _, _, name = rating.tag.partition("}")  # The namespace comes first, in braces.
            ratings[name.lower()] = float(rating.text)
    return ratings


def _median_ratings(cluster: list[Outline]) -> dict[str, float]:
    names = sorted({name for outline in cluster for name in outline.ratings})
    rated = {name: [outline.ratings[name] for outline in cluster if outline.ratings.get(name)] for name in names}
    return {name: float(np.median(ratings)) for name, ratings in rated.items() if ratings}


def _marks(path: Path, grid: Grid) -> tuple[list[Outline], list[Annotation]]:
    outlines = []
    points = []
    for reader, session in enumerate(_parse(path).findall("readingSession", _NAMESPACE)):
        points += [_point(finding, "locus", grid) for finding in session.findall("nonNodule", _NAMESPACE)]
        for nodule in session.findall("unblindedReadNodule", _NAMESPACE):
            voxels = _voxels(nodule, grid)
            if len(voxels):
                outlines.append(Outline(reader, voxels, _ratings(nodule)))
            else:  # under 3 mm
                points += [_point(roi, "edgeMap", grid) for roi in nodule.findall("roi", _NAMESPACE)[:1]]
    return outlines, points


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


def read_consensus(path: Path, grid: Grid, min_readers: int) -> Consensus:
    """The readings in one XML file, on the scan's grid. A nodule needs the outlines of `min_readers`."""
    try:
        outlines, ignored = _marks(path, grid)
    except (ValueError, IndexError) as error:
        raise DataError(f"{path}: its marks do not fit the scan ({error}). Check that it is of this series.") from error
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
