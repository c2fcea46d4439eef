"""Comparing an export with the detector, in a fresh process and on sizes that it was not made with."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from nodulenet.base.errors import NoduleNetError
from nodulenet.core.phantom import make_phantom
from nodulenet.core.scan import Scan
from nodulenet.export.whole_call import as_nibabel, beyond_tolerance, differences, turned_chest
from nodulenet.export.whole_scan import AXIAL_INPUTS, NamedCandidates
from nodulenet.inference.detector import Detector
from nodulenet.inference.measuring import volume_tensors
from nodulenet.inference.model_file import StoredModel

SCORE_TOLERANCE = 1e-4
BOX_TOLERANCE_MM = 0.01
MASK_TOLERANCE = 1e-3
_PAST_ONE_TILE_MM = 50
_LONGEST_CHEST_MM = 300
_AIR_HU = -1000
_QUOTED_ERROR_CHARACTERS = 2000
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Agreement:
    """The largest differences over all candidates; or of an export that gives only findings, over those."""

    candidates: int
    score: float
    box_mm: float
    mask: float  # and of the other outputs

    @property
    def is_close_enough(self) -> bool:
        """Whether every difference is within its tolerance. A NaN is not."""
        return self.score <= SCORE_TOLERANCE and self.box_mm <= BOX_TOLERANCE_MM and self.mask <= MASK_TOLERANCE

    def __str__(self) -> str:
        return (
            f"{self.candidates} candidates differ from the detector's by at most {self.score:.1e} in score, "
            f"{self.box_mm:.1e} mm in box and {self.mask:.1e} in mask"
        )


def _examples(tile_mm: float) -> list[Scan]:
    """A chest that takes more than one tile, a crop, and empty air."""
    length_mm = min(tile_mm + _PAST_ONE_TILE_MM, _LONGEST_CHEST_MM)
    chest = make_phantom(
        seed=1, diameters_mm=(22, 12, 8, 6), extent_mm=(length_mm, 140, 190), spacing_zyx=(2.5, 0.9, 1.1)
    )
    crop = make_phantom(seed=2, diameters_mm=(9, 7), extent_mm=(47, 58, 83), spacing_zyx=(0.8, 1.2, 0.7))
    air = Scan.from_array(np.full((3, 9, 14), _AIR_HU), spacing_zyx=(3, 1, 1))
    return [chest.scan, crop.scan, air]


def _as_axial(scan: Scan) -> Arrays:
    hu, spacing = volume_tensors(scan.axial())
    return {"hu": hu.float().numpy(), "spacing": spacing.numpy()}


def _run_standalone(path: Path, format: str, library: Path | None, calls: Sequence[Arrays]) -> list[Arrays]:
    with tempfile.TemporaryDirectory() as folder:
        inputs = [Path(folder, f"{index}.npz") for index in range(len(calls))]
        for name, arrays in zip(inputs, calls):
            np.savez(name, **arrays)
        command = [
            sys.executable,
            str(Path(__file__).with_name("standalone.py")),
            format,
            str(path),
            str(library or ""),
        ]
        result = subprocess.run([*command, *map(str, inputs)], capture_output=True, text=True, check=False)
        if result.returncode:
            cause = result.stderr[-_QUOTED_ERROR_CHARACTERS:]
            raise NoduleNetError(f"The export does not run on its own, so it was not written: {cause}")
        return [dict(np.load(name.with_suffix(".out.npz"))) for name in inputs]


def _largest(*differences: np.ndarray) -> float:
    """0 if there are none, and NaN if any is."""
    return float(np.concatenate(differences, axis=None).max(initial=0))


def _compare(expected: list[np.ndarray], actual: list[np.ndarray], spacing: np.ndarray) -> Agreement:
    """The agreement on one scan, from outputs in an export's order."""
    our_boxes, our_scores, *our_others = expected
    their_boxes, their_scores, *their_others = actual
    if [array.shape for array in expected] != [array.shape for array in actual]:
        counts = f"{len(their_scores)} candidates where the detector finds {len(our_scores)}"
        raise NoduleNetError(f"The export finds {counts}, so it was not written.")

    # Candidates of all but equal score may swap places, so they are paired by box.
    distances = np.abs(our_boxes[:, None] - their_boxes).sum(2)
    _, pairs = linear_sum_assignment(np.nan_to_num(distances))
    paired_scores = np.abs(our_scores - their_scores[pairs])
    ranked_scores = np.abs(our_scores - their_scores)
    boxes_mm = np.abs(our_boxes - their_boxes[pairs]) * np.tile(spacing, 2)
    # Outputs that are no probabilities, such as lengths, are compared relative to their size.
    others = [
        np.abs(ours - theirs[pairs]) / np.abs(ours).max(initial=1) for ours, theirs in zip(our_others, their_others)
    ]
    return Agreement(
        candidates=len(our_scores),
        score=_largest(paired_scores, ranked_scores),
        box_mm=_largest(boxes_mm),
        mask=_largest(*others),
    )


def _worst(by_scan: Sequence[Agreement]) -> Agreement:
    return Agreement(  # numpy's maximum, since Python's may pass over a NaN
        candidates=sum(each.candidates for each in by_scan),
        score=float(np.max([each.score for each in by_scan])),
        box_mm=float(np.max([each.box_mm for each in by_scan])),
        mask=float(np.max([each.mask for each in by_scan])),
    )


def _check_candidates(model: StoredModel, scans: Sequence[Scan], outputs: Sequence[Arrays]) -> Agreement:
    module = NamedCandidates(model)
    by_scan = []
    for scan, actual in zip(scans, outputs):
        hu, spacing = volume_tensors(scan.axial())
        with torch.no_grad():
            every_output = [tensor.numpy() for tensor in module(hu, spacing).values()]
        expected = every_output[: len(actual)]  # A default export has only the first four.
        by_scan.append(_compare(expected, list(actual.values()), spacing.numpy()))
    agreement = _worst(by_scan)
    if not agreement.is_close_enough:
        raise NoduleNetError(f"The export is not exact enough, so it was not written: {agreement}.")
    return agreement


def _check_findings(model: StoredModel, scans: Sequence[Scan], outputs: Sequence[Arrays]) -> Agreement:
    detector = Detector(model, "cpu", "float32")
    by_scan = []
    for scan, actual in zip(scans, outputs):
        found = differences(detector(scan), actual)
        if wrong := beyond_tolerance(found):
            how = ", ".join(f"{name} by {found[name]:.2g}" for name in wrong)
            raise NoduleNetError(
                f"The export is not exact enough, so it was not written: its findings differ in {how}."
            )
        largest = (found.get(name, 0.0) for name in ("probability", "center_mm", "mask"))
        by_scan.append(Agreement(len(actual["probability"]), *largest))
    return _worst(by_scan)


def check_export(
    path: Path,
    format: str,
    model: StoredModel,
    library: Path | None = None,
    scans: Sequence[Scan] = (),
    takes: Sequence[str] = AXIAL_INPUTS,
) -> Agreement:
    """Raises unless the export, whose `forward` `takes` those inputs, agrees with the detector on `scans`.

    By default they are generated ones.
    """
    examples = scans or _examples(model.card.inference.tile[0] * model.card.model.spacing_mm)
    if tuple(takes) != AXIAL_INPUTS:
        whole = scans or [turned_chest(), *examples[1:]]
        return _check_findings(model, whole, _run_standalone(path, format, library, list(map(as_nibabel, whole))))
    whole = (scans or [turned_chest()]) if format == "torchscript" else []
    outputs = _run_standalone(path, format, library, [*map(_as_axial, examples), *map(as_nibabel, whole)])
    agreement = _check_candidates(model, examples, outputs[: len(examples)])
    if whole:
        _check_findings(model, whole, outputs[len(examples) :])
    return agreement
