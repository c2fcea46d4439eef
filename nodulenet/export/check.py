"""Comparing an export with the detector, in a fresh process and on sizes that it was not made with."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from nodulenet.base.errors import NoduleNetError
from nodulenet.core.phantom import make_phantom
from nodulenet.core.scan import Scan
from nodulenet.export.formats import NamedOutputs
from nodulenet.inference.detector import volume_tensors
from nodulenet.inference.model_file import StoredModel

SCORE_TOLERANCE = 1e-4
BOX_TOLERANCE_MM = 0.01
MASK_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Agreement:
    """The largest differences over all candidates."""

    candidates: int
    score: float
    box_mm: float
    mask: float  # and of the other outputs

    def __str__(self) -> str:
        return (
            f"{self.candidates} candidates differ from the detector's by at most {self.score:.1e} in score, "
            f"{self.box_mm:.1e} mm in box and {self.mask:.1e} in mask"
        )


def _examples(tile_mm: float) -> list[Scan]:
    """A chest that takes more than one tile, a crop, and empty air."""
    chest = make_phantom(1, (22, 12, 8, 6), (min(tile_mm + 50, 300), 140, 190), (2.5, 0.9, 1.1))
    crop = make_phantom(2, (9, 7), (47, 58, 83), (0.8, 1.2, 0.7))
    return [chest.scan, crop.scan, Scan.from_array(np.full((3, 9, 14), -1000), spacing_zyx=(3, 1, 1))]


def _run_standalone(path: Path, format: str, library: Path | None, scans: Sequence[Scan]) -> list[list[np.ndarray]]:
    with tempfile.TemporaryDirectory() as folder:
        inputs = [Path(folder, f"{index}.npz") for index in range(len(scans))]
        for name, scan in zip(inputs, scans):
            hu, spacing = volume_tensors(scan.axial())
            np.savez(name, hu=hu.float().numpy(), spacing=spacing.numpy())
        command = [
            sys.executable,
            str(Path(__file__).with_name("standalone.py")),
            format,
            str(path),
            str(library or ""),
        ]
        result = subprocess.run([*command, *map(str, inputs)], capture_output=True, text=True, check=False)
        if result.returncode:
            raise NoduleNetError(f"The export does not run on its own, so it was not written: {result.stderr[-2000:]}")
        return [list(np.load(name.with_suffix(".out.npz")).values()) for name in inputs]


def _differences(expected: list[np.ndarray], actual: list[np.ndarray], spacing: np.ndarray) -> list[float]:
    if [array.shape for array in expected] != [array.shape for array in actual]:
        counts = f"{len(actual[1])} candidates where the detector finds {len(expected[1])}"
        raise NoduleNetError(f"The export finds {counts}, so it was not written.")
    # Candidates of all but equal score may swap places, so they are paired by box.
    pairs = linear_sum_assignment(np.nan_to_num(np.abs(expected[0][:, None] - actual[0]).sum(2)))[1]
    boxes, scores, *maps = (np.abs(ours - theirs[pairs]) for ours, theirs in zip(expected, actual))
    order = np.abs(expected[1] - actual[1])
    # Outputs that are no probabilities, such as lengths, are compared relative to their size.
    maps = [difference / np.abs(ours).max(initial=1) for difference, ours in zip(maps, expected[2:])]
    largest = [np.append(scores, order), boxes * np.tile(spacing, 2), np.concatenate(maps, axis=None)]
    return [float(values.max(initial=0)) for values in largest]


def check_export(
    path: Path, format: str, model: StoredModel, library: Path | None = None, scans: Sequence[Scan] = ()
) -> Agreement:
    """Raises unless the export agrees with the detector on `scans`, by default generated ones."""
    scans = scans or _examples(model.card.inference.tile[0] * model.card.model.spacing_mm)
    module = NamedOutputs(model.pipeline())
    candidates = 0
    differences = []
    for scan, actual in zip(scans, _run_standalone(path, format, library, scans)):
        hu, spacing = volume_tensors(scan.axial())
        with torch.no_grad():
            expected = [tensor.numpy() for tensor in module(hu, spacing).values()][: len(actual)]
        differences.append(_differences(expected, actual, spacing.numpy()))
        candidates += len(expected[1])
    agreement = Agreement(candidates, *np.max(differences, 0).tolist())
    if not (
        agreement.score <= SCORE_TOLERANCE and agreement.box_mm <= BOX_TOLERANCE_MM and agreement.mask <= MASK_TOLERANCE
    ):
        raise NoduleNetError(f"The export is not exact enough, so it was not written: {agreement}.")
    return agreement
