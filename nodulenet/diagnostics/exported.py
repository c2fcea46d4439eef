"""The check of an export's whole call against the detector."""

import math
from pathlib import Path

import torch

from nodulenet.diagnostics.deviations import Deviation, Section
from nodulenet.export.portable import make_portable
from nodulenet.export.whole_call import VOLUME_TOLERANCE, as_nibabel, beyond_tolerance, differences, turned_chest
from nodulenet.export.whole_scan import NamedFindings
from nodulenet.inference.detector import Detector
from nodulenet.inference.model_file import load_model

FINDINGS = "findings"
_RELATIVE = ("volume_mm3", "mask")


def findings_section(model: Path | None) -> Section:
    """Scripts the model as `export` does, and runs both on a generated chest that is stored in an odd order."""
    module = NamedFindings(load_model(model, "torch"))
    make_portable(module)
    scan = turned_chest()
    actual = torch.jit.script(module)(*map(torch.from_numpy, as_nibabel(scan).values()))
    expected = Detector.load(model, "cpu", precision="float32")(scan)
    found = differences(expected, {name: values.numpy() for name, values in actual.items()})
    rows = [
        Deviation(name, size, size if name in _RELATIVE else None, ok=name not in beyond_tolerance(found))
        if math.isfinite(size)
        else Deviation(name, absolute=None, relative=None, ok=False, problem="not finite")
        for name, size in found.items()
    ]
    return Section(FINDINGS, "TorchScript's `findings` against the detector", VOLUME_TOLERANCE, rows)
