"""The LIDC readers' marks, from their XML."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from nodulenet.core.errors import DataError
from nodulenet.core.scan import Grid
from nodulenet.io.datasets.consensus import Consensus, Outline, consensus_of
from nodulenet.io.marks import UNKNOWN_DIAMETER_MM, Annotation

_NAMESPACE = {"": "http://www.nih.gov"}
_FEWEST_POLYGON_POINTS = 3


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


def read_consensus(path: Path, grid: Grid, min_readers: int) -> Consensus:
    """The readings in one XML file, on the scan's grid. A nodule needs the outlines of `min_readers`."""
    try:
        outlines, ignored = _marks(path, grid)
    except (ValueError, IndexError) as error:
        raise DataError(f"{path}: its marks do not fit the scan ({error}). Check that it is of this series.") from error
    return consensus_of(outlines, ignored, grid, min_readers)
