"""Joining the nodules of a patient's scans into chains, one to one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy  # It loads its parts on first use, which most runs are spared.

from nodulenet.core.nodule import Nodule
from nodulenet.followup.alignment import Alignment
from nodulenet.followup.probes import DRIFT, SLACK_MM
from nodulenet.followup.visit import Match, Visit

_SIZE_WEIGHT = 0.2
_WORST_MATCH = 1.9
_NO_MATCH = 2.0


@dataclass
class Chain:
    """One nodule's detections, by the index of their scan."""

    nodules: dict[int, Nodule] = field(default_factory=dict)

    def known_from(self, index: int) -> int:
        """The last scan up to `index` that shows it; or else the first. So a later scan changes no earlier finding."""
        return max((seen for seen in self.nodules if seen <= index), default=min(self.nodules))

    def place_in(self, index: int, alignments: Sequence[Alignment]) -> np.ndarray:
        """Where it is expected, in LPS millimetres. `alignments[i]` leads to scan i + 1."""
        known = self.known_from(index)
        place = np.array(self.nodules[known].center_mm)
        for alignment in alignments[known:index]:
            place = alignment.forward(place)[0]
        for alignment in reversed(alignments[index:known]):
            place = alignment.backward(place)[0]
        return place

    @property
    def latest(self) -> Nodule:
        """Its last detection."""
        return self.nodules[max(self.nodules)]


def nearest_pairs(places: np.ndarray, sizes: np.ndarray, nodules: Sequence[Nodule]) -> list[tuple[int, int]]:
    """The best one-to-one pairs of an expected place `[N, 3]`, with its diameter, and a nodule; as their indices."""
    centres = np.reshape([nodule.center_mm for nodule in nodules], (-1, 3))
    diameters = np.array([nodule.diameter_mm for nodule in nodules])
    distances = np.linalg.norm(places[:, None] - centres, axis=2)
    reach = SLACK_MM + DRIFT * np.maximum(sizes[:, None], diameters)
    costs = distances / reach + _SIZE_WEIGHT * np.abs(np.log((sizes[:, None] + 1) / (diameters + 1)))
    rows, columns = scipy.optimize.linear_sum_assignment(
        np.where(distances < reach, np.minimum(costs, _WORST_MATCH), _NO_MATCH)
    )
    return [(row, column) for row, column in zip(rows, columns) if distances[row, column] < reach[row, column]]


def _named_by(match: Match, chains: Sequence[Chain], visits: Sequence[Visit]) -> Chain | None:
    """The chain of the earlier nodule that a reader pointed to, if that is still a finding."""
    assert match.center_mm is not None
    near = [
        (distance, number)
        for number, chain in enumerate(chains)
        for index, nodule in chain.nodules.items()
        if visits[index].findings.source.get("reference") == match.reference
        and (distance := math.dist(nodule.center_mm, match.center_mm)) < nodule.diameter_mm / 2 + 1
    ]
    return chains[min(near)[1]] if near else None


def _extend(chains: list[Chain], index: int, visits: Sequence[Visit], alignments: Sequence[Alignment]) -> None:
    """Adds one scan's nodules: first as readers have said, and then by their places."""
    visit = visits[index]
    free = []
    for nodule in visit.findings:
        match = visit.matches.get(nodule.id)
        named = _named_by(match, chains, visits) if match and match.center_mm else None
        if named and index not in named.nodules:
            named.nodules[index] = nodule
        elif not match or match.center_mm:
            free.append(nodule)

    waiting = [chain for chain in chains if index not in chain.nodules]
    places = np.reshape([chain.place_in(index, alignments) for chain in waiting], (-1, 3))
    for row, column in nearest_pairs(places, np.array([chain.latest.diameter_mm for chain in waiting]), free):
        chain = waiting[row]
        last = max(chain.nodules)
        # A nodule beyond the edge of an earlier scan is not one that this scan shows near its edge.
        if visits[last].findings.grid.contains(Chain({index: free[column]}).place_in(last, alignments), -SLACK_MM / 2):
            chain.nodules[index] = free[column]

    joined = {chain.nodules[index].id for chain in chains if index in chain.nodules}
    chains += [Chain({index: nodule}) for nodule in visit.findings if nodule.id not in joined]


def chains_of(visits: Sequence[Visit], alignments: Sequence[Alignment]) -> list[Chain]:
    """Every finding of the visits, oldest first, is in exactly one."""
    chains: list[Chain] = []
    for index in range(len(visits)):
        _extend(chains, index, visits, alignments)
    return chains
