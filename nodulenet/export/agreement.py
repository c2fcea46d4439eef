"""Pairing an export's results with the detector's, and the tolerances within which they must agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import LOBES, NODULE_TYPES
from nodulenet.core.phantom import make_phantom
from nodulenet.core.scan import Grid, Scan
from nodulenet.diagnostics.deviations import Deviation, deviation

LOG_VOLUME_TOLERANCE = 5e-3
_OTHER_TOLERANCE = 1e-3  # both absolute and relative
_SCORE_OFFSET = 1e-3  # under the logarithm, since runtimes approximate the sigmoid of a very low logit
_TOLERANCES = {
    "count": 0.0,
    # Of candidates.
    "boxes_mm": 0.01,
    "scores": 1e-4,
    "ranked_scores": 1e-4,
    "log_scores": 1e-3,  # A good model's scores are near 0 or 1, where a wrong logit hardly changes them.
    # Of findings.
    "center_mm": 0.05,
    "probability": 1e-3,
    "log_volume": LOG_VOLUME_TOLERANCE,
    "type": 0.0,
    "lobe": 0.0,
    "mask": 0.01,  # the share of labelled voxels that may differ
}


@dataclass(frozen=True)
class Agreement:
    """The largest differences over all candidates; or of an export that gives only findings, over those."""

    candidates: int
    score: float
    box_mm: float
    mask: float

    @classmethod
    def of(cls, candidates: int, rows: Sequence[Deviation]) -> "Agreement":
        """From the rows of all the scans that were compared."""
        groups = (("scores", "probability"), ("boxes_mm", "center_mm"), ("masks", "mask"))
        return cls(
            candidates, *(max((r.absolute or 0 for r in rows if r.name in names), default=0) for names in groups)
        )

    def __str__(self) -> str:
        return (
            f"{self.candidates} candidates differ from the detector's by at most {self.score:.1e} in score, "
            f"{self.box_mm:.1e} mm in box and {self.mask:.1e} in mask"
        )


def turned_chest() -> Scan:
    """A generated chest whose array is neither in axial order nor in its direction."""
    scan = make_phantom(seed=3, diameters_mm=(14, 9), extent_mm=(110, 130, 190), spacing_zyx=(2.0, 0.9, 1.1)).scan
    order = [1, 2, 0]
    hu = scan.hu[::-1].transpose(order)
    steps = scan.grid.steps * [[-1], [1], [1]]
    return Scan(hu, Grid(hu.shape, scan.grid.to_world((len(scan.hu) - 0.5, 0.5, 0.5)), steps[order]), scan.id)


def as_nibabel(scan: Scan) -> dict[str, np.ndarray]:
    """The `voxels` and the `affine` that nibabel would give for it."""
    return {"voxels": np.asfortranarray(scan.hu.T, np.float32), "affine": scan.grid.ras_affine.astype(np.float32)}


def _compared(pairs: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> list[Deviation]:
    rows = []
    for name, sides in pairs.items():
        expected, actual = (torch.tensor(np.asarray(side, float)) for side in sides)
        relative = 0.0 if name in _TOLERANCES else _OTHER_TOLERANCE
        rows.append(deviation(name, expected, actual, relative, _TOLERANCES.get(name, _OTHER_TOLERANCE)))
    return rows


def _partners(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """For each expected row, the actual one. Rows of nearly equal score may swap places, so positions decide."""
    return linear_sum_assignment(np.nan_to_num(np.abs(expected[:, None] - actual).sum(2)))[1]


def candidate_deviations(
    expected: Mapping[str, np.ndarray], actual: Sequence[np.ndarray], spacing: np.ndarray
) -> list[Deviation]:
    """Compares an export's outputs, in their order, with the first of the `expected` ones."""
    named = dict(zip(expected, actual))
    if len(expected["scores"]) != len(named["scores"]):
        return _compared({"count": (len(expected["scores"]), len(named["scores"]))})
    order = _partners(expected["boxes"], named["boxes"])
    pairs = {name: (expected[name], values[order]) for name, values in named.items()}
    ours, theirs = (boxes * np.tile(spacing, 2) for boxes in pairs.pop("boxes"))
    pairs["log_scores"] = tuple(np.log(scores + _SCORE_OFFSET) for scores in pairs["scores"])
    return _compared({"boxes_mm": (ours, theirs), **pairs, "ranked_scores": (expected["scores"], named["scores"])})


def finding_deviations(expected: Findings, actual: Mapping[str, np.ndarray]) -> list[Deviation]:
    """Compares what an export's `findings` gives with the detector's. Where the counts differ, only those."""
    count = {"count": (len(expected), len(actual["probability"]))}
    if len(expected) != len(actual["probability"]) or not expected:
        return _compared(count)
    centres = np.array([nodule.center_mm for nodule in expected])
    order = _partners(centres, actual["center_mm"])
    labels = np.append(0, order + 1)[expected.instance_mask().T]
    return _compared(
        {
            **count,
            "center_mm": (centres, actual["center_mm"][order]),
            "probability": ([nodule.probability for nodule in expected], actual["probability"][order]),
            "log_volume": (np.log([n.exact_volume_mm3 for n in expected]), np.log(actual["volume_mm3"][order])),
            "type": ([NODULE_TYPES.index(n.type) if n.type else -1 for n in expected], actual["type"][order]),
            "lobe": ([[None, *LOBES].index(nodule.lobe) for nodule in expected], actual["lobe"][order]),
            "mask": (0, np.count_nonzero(labels != actual["mask"]) / np.count_nonzero(labels)),
        }
    )
