"""Comparing an export with the detector, in a fresh process and on sizes that it was not made with."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nodulenet.core.errors import NoduleNetError
from nodulenet.core.phantom import make_phantom
from nodulenet.core.scan import Scan
from nodulenet.diagnostics.deviations import Deviation, Section
from nodulenet.export.agreement import (
    LOG_VOLUME_TOLERANCE,
    Agreement,
    as_nibabel,
    candidate_deviations,
    finding_deviations,
    turned_chest,
)
from nodulenet.export.portable import make_portable
from nodulenet.export.whole_scan import AXIAL_INPUTS, NamedCandidates, NamedFindings
from nodulenet.inference.detector import Detector
from nodulenet.inference.measuring import volume_tensors
from nodulenet.model.model_file import StoredModel, load_model

FINDINGS_CHECK = "findings"
_PAST_ONE_TILE_MM = 50
_LONGEST_CHEST_MM = 300
_AIR_HU = -1000
_QUOTED_ERROR_CHARACTERS = 2000
Arrays = dict[str, Any]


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


def _candidate_rows(model: StoredModel, scans: Sequence[Scan], outputs: Sequence[Arrays]) -> list[Deviation]:
    module = NamedCandidates(model)
    rows = []
    for scan, actual in zip(scans, outputs):
        hu, spacing = volume_tensors(scan.axial())
        with torch.no_grad():
            expected = {name: tensor.numpy() for name, tensor in module(hu, spacing).items()}
        rows += candidate_deviations(expected, list(actual.values()), spacing.numpy())
    return rows


def _finding_rows(model: StoredModel, scans: Sequence[Scan], outputs: Sequence[Arrays]) -> list[Deviation]:
    detector = Detector(model, "cpu", "float32")
    return [row for scan, actual in zip(scans, outputs) for row in finding_deviations(detector(scan), actual)]


def findings_section(model: Path | None) -> Section:
    """For `verify`: scripts a model as `export` does, and checks it on a chest that is stored in an odd order."""
    module = NamedFindings(load_model(model, "torch"))
    make_portable(module)
    scan = turned_chest()
    actual = torch.jit.script(module)(*map(torch.from_numpy, as_nibabel(scan).values()))
    rows = _finding_rows(load_model(model), [scan], [{name: values.numpy() for name, values in actual.items()}])
    return Section(FINDINGS_CHECK, "TorchScript's `findings` against the detector", LOG_VOLUME_TOLERANCE, rows)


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
    if tuple(takes) == AXIAL_INPUTS:
        axial = examples
        whole = (scans or [turned_chest()]) if format == "torchscript" else []
    else:
        axial = []
        whole = scans or [turned_chest(), *examples[1:]]
    outputs = _run_standalone(path, format, library, [*map(_as_axial, axial), *map(as_nibabel, whole)])
    of_candidates = _candidate_rows(model, axial, outputs) if axial else []
    of_findings = _finding_rows(model, whole, outputs[len(axial) :]) if whole else []
    if wrong := [row for row in of_candidates + of_findings if not row.ok]:
        how = ", ".join(f"{row.name} ({row.problem or f'by {row.absolute:.2g}'})" for row in wrong)
        raise NoduleNetError(f"The export is not exact enough, so it was not written: it differs in {how}.")
    # A row for each candidate or finding.
    count = sum(len(next(iter(arrays.values()))) for arrays in outputs[: len(axial) or None])
    return Agreement.of(count, of_candidates or of_findings)
