"""Joining the nodules of a patient's scans into tracks, one to one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import linear_sum_assignment

from nodulenet.core.nodule import Nodule
from nodulenet.followup.registration import Mapping

SLACK_MM = 5.0  # how far off registration may be


@dataclass
class Chain:
    """One nodule's detections, by the index of their scan."""

    nodules: dict[int, Nodule] = field(default_factory=dict)

    def nearest_to(self, index: int) -> int:
        """The scan nearest in order that shows it."""
        return min(self.nodules, key=lambda seen: (abs(seen - index), seen))

    def place_in(self, index: int, mappings: Sequence[Mapping]) -> np.ndarray:
        """Where it is expected. `mappings[i]` leads to scan i + 1."""
        known = self.nearest_to(index)
        place = np.array(self.nodules[known].center_mm)
        for mapping in mappings[known:index]:
            place = mapping.forward(place)[0]
        for mapping in reversed(mappings[index:known]):
            place = mapping.backward(place)[0]
        return place

    @property
    def latest(self) -> Nodule:
        return self.nodules[max(self.nodules)]


def _pairs(places: np.ndarray, sizes: np.ndarray, nodules: Sequence[Nodule]) -> list[tuple[int, int]]:
    centres = np.reshape([nodule.center_mm for nodule in nodules], (-1, 3))
    diameters = np.array([nodule.diameter_mm for nodule in nodules])
    distances = np.linalg.norm(places[:, None] - centres, axis=2)
    # A nodule that grows to one side moves its centre.
    reach = SLACK_MM + 0.35 * np.maximum(sizes[:, None], diameters)
    costs = distances / reach + 0.2 * np.abs(np.log((sizes[:, None] + 1) / (diameters + 1)))
    rows, columns = linear_sum_assignment(np.where(distances < reach, np.minimum(costs, 1.9), 2.0))
    return [(row, column) for row, column in zip(rows, columns) if distances[row, column] < reach[row, column]]


def chains_of(scans: Sequence[Sequence[Nodule]], mappings: Sequence[Mapping]) -> list[Chain]:
    chains: list[Chain] = []
    places = np.zeros((0, 3))  # of each chain, in the latest scan
    for index, nodules in enumerate(scans):
        places = mappings[index - 1].forward(places) if index else places
        pairs = _pairs(places, np.array([chain.latest.diameter_mm for chain in chains]), nodules)
        for row, column in pairs:
            chains[row].nodules[index] = nodules[column]
            places[row] = nodules[column].center_mm
        matched = {column for _, column in pairs}
        unmatched = [nodule for column, nodule in enumerate(nodules) if column not in matched]
        chains += [Chain({index: nodule}) for nodule in unmatched]
        places = np.vstack([places, np.reshape([nodule.center_mm for nodule in unmatched], (-1, 3))])
    return chains
