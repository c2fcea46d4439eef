"""Comparing `findings`, the whole call, with `Detector`."""

from collections.abc import Mapping

import numpy as np
from scipy.optimize import linear_sum_assignment

from nodulenet.core.findings import Findings
from nodulenet.core.nodule import LOBES, NODULE_TYPES
from nodulenet.core.phantom import make_phantom
from nodulenet.core.scan import Grid, Scan

CENTRE_TOLERANCE_MM = 0.05
SCORE_TOLERANCE = 1e-3
VOLUME_TOLERANCE = 5e-3  # relative
MASK_TOLERANCE = 0.01  # the share of labelled voxels that may differ
TOLERANCES = {
    "count": 0.0,
    "center_mm": CENTRE_TOLERANCE_MM,
    "probability": SCORE_TOLERANCE,
    "volume_mm3": VOLUME_TOLERANCE,
    "type": 0.0,
    "lobe": 0.0,
    "mask": MASK_TOLERANCE,
}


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


def differences(expected: Findings, actual: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The largest for each name of `TOLERANCES`. Where the counts differ, only that."""
    if len(expected) != len(actual["probability"]) or not expected:
        return {"count": float(abs(len(expected) - len(actual["probability"])))}
    # Findings of all but equal probability may swap places, so they are paired by position.
    distances = np.linalg.norm(np.array([n.center_mm for n in expected])[:, None] - actual["center_mm"], axis=2)
    own, theirs = linear_sum_assignment(np.nan_to_num(distances))
    types = [NODULE_TYPES.index(nodule.type) if nodule.type else -1 for nodule in expected]
    lobes = [[None, *LOBES].index(nodule.lobe) for nodule in expected]
    labels = np.append(0, theirs + 1)[expected.instance_mask().T]
    return {
        "count": 0.0,
        "center_mm": float(distances[own, theirs].max()),
        "probability": float(np.abs(actual["probability"][theirs] - [n.probability for n in expected]).max()),
        "volume_mm3": float(np.abs(actual["volume_mm3"][theirs] / [n.exact_volume_mm3 for n in expected] - 1).max()),
        "type": float(np.count_nonzero(actual["type"][theirs] != types)),
        "lobe": float(np.count_nonzero(actual["lobe"][theirs] != lobes)),
        "mask": np.count_nonzero(labels != actual["mask"]) / np.count_nonzero(labels),
    }


def beyond_tolerance(found: Mapping[str, float]) -> list[str]:
    """The names of those differences. A NaN is among them."""
    return [name for name, difference in found.items() if not difference <= TOLERANCES[name]]
