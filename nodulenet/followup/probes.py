"""Looking at the place where another scan's nodule is expected, and where no finding is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nodulenet.core.nodule import Nodule, Point
from nodulenet.core.scan import Scan
from nodulenet.core.words import StrEnum
from nodulenet.followup.thumbnail import Thumbnail

if TYPE_CHECKING:
    from nodulenet.inference.detector import Detector

SLACK_MM = 5.0  # how far off registration may be
DRIFT = 0.35  # of its diameter: how far the centre of a nodule moves that grows to one side
_REACH_MM = 3.0
_LOW_THRESHOLD_SHARE = (
    0.25  # of the model's default threshold: what scores that much at the expected place is the nodule
)
_ALIKE_RATIO = 1.25  # of diameters
_ALIKE_HU = 150
_POSSIBLE_RATIO = 4
_AERATED_HU = -400
_LEAST_AERATED_SHARE = 0.1
_RIM_MM = 2
_PADDING_UP_TO_HU = -1000
_PADDING_VOXELS = 4
_VISIBLE_IN_THUMBNAIL_MM = 7.0
_EMPTY_IN_THUMBNAIL_HU = -750


class Visibility(StrEnum):
    """Whether a place could show a nodule; if not, the words say why."""

    CLEAR = "clear"
    OUTSIDE = "its place is outside the scan"
    HIDDEN = "its place holds no air"
    UNSEEN = "its position could not be examined, since the scan's images are not available"
    NO_MODEL = "its position could not be examined, since the scan's model is not available"


class Place(NamedTuple):
    """Where a nodule of that diameter would lie."""

    center_mm: Point
    diameter_mm: float


@dataclass(frozen=True)
class Probe:
    """What is at a place."""

    visibility: Visibility
    nodule: Nodule | None = None  # whatever the model outlines there
    passes_low_threshold: bool = False

    def shows(self, known: Nodule, place: Point) -> bool:
        """Whether this is the `known` nodule: it must pass a lower threshold, or have the same size and density."""
        if self.nodule is None or math.dist(self.nodule.center_mm, place) >= SLACK_MM + DRIFT * known.diameter_mm:
            return False
        smaller, larger = sorted((self.nodule.diameter_mm, known.diameter_mm))
        looks_alike = larger < _ALIKE_RATIO * smaller and abs(self.nodule.mean_hu - known.mean_hu) < _ALIKE_HU
        return looks_alike or (self.passes_low_threshold and larger < _POSSIBLE_RATIO * smaller)


def _margin_mm(place: Place) -> float:
    """A place so near the scan's edge may truly lie beyond it."""
    return max(place.diameter_mm / 4, SLACK_MM)


def _is_padding(scan: Scan, point: Point) -> bool:
    """Outside the round field of view, all is one value."""
    low = np.maximum(scan.grid.to_voxels(point) - _PADDING_VOXELS / 2, 0).astype(int)
    around = scan.hu[tuple(map(slice, low, low + _PADDING_VOXELS))]
    return bool(np.ptp(around) == 0 and around.max() <= _PADDING_UP_TO_HU)


def _visibility_of(scan: Scan, place: Place) -> Visibility:
    if not scan.grid.contains(place.center_mm, _margin_mm(place)) or _is_padding(scan, place.center_mm):
        return Visibility.OUTSIDE
    centre = scan.grid.to_voxels(place.center_mm)
    reach = (place.diameter_mm / 2 + _RIM_MM) / scan.grid.spacing
    around = scan.hu[tuple(map(slice, np.maximum(centre - reach, 0).astype(int), np.ceil(centre + reach).astype(int)))]
    # In an effusion or in collapsed lung, a nodule would not show.
    return Visibility.HIDDEN if np.mean(around < _AERATED_HU) < _LEAST_AERATED_SHARE else Visibility.CLEAR


def probe_scan(scan: Scan, places: Sequence[Place], detector: "Detector") -> list[Probe]:
    """One for each place."""
    measured = detector.measure(scan, [place.center_mm for place in places], reach_mm=_REACH_MM)
    by_number = {nodule.label: nodule.as_measured() for nodule in measured}
    low_threshold = _LOW_THRESHOLD_SHARE * detector.threshold_for()
    probes = []
    for number, place in enumerate(places, 1):
        nodule = by_number.get(number)
        probes.append(
            Probe(_visibility_of(scan, place), nodule, nodule is not None and nodule.probability >= low_threshold)
        )
    return probes


def probe_thumbnail(thumbnail: Thumbnail | None, place: Place) -> Probe:
    """For a scan whose images are gone. Its thumbnail shows only that nothing large and dense was there."""
    if thumbnail is None or place.diameter_mm < _VISIBLE_IN_THUMBNAIL_MM:
        return Probe(Visibility.UNSEEN)
    if not thumbnail.cells.contains(place.center_mm, _margin_mm(place)):
        return Probe(Visibility.OUTSIDE)
    low = np.maximum(thumbnail.cells.to_voxels(place.center_mm) - 0.5, 0).astype(int)
    around = tuple(map(slice, low, low + 2))
    is_empty_lung = thumbnail.is_lung[around].all() and thumbnail.hu[around].max() < _EMPTY_IN_THUMBNAIL_HU
    return Probe(Visibility.CLEAR if is_empty_lung else Visibility.UNSEEN)
