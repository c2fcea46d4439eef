"""`Findings.load`. It only reads, whichever release wrote the folder."""

import json
from dataclasses import replace
from pathlib import Path

from nodulenet.base.errors import DataError
from nodulenet.core.findings import Findings
from nodulenet.core.output_kinds import file_of
from nodulenet.results.documents import NO_GRID, findings_in, naming_damage, stored_lungs

_NO_MASKS = "This result was stored without masks, so its nodules have no outlines."


def load_findings(folder: Path) -> Findings:
    """From a scan's folder among the results, or from its `nodules.json`."""
    folder = folder.parent if folder.name == file_of("json") else folder
    path = folder / file_of("json")
    if path.exists():
        with naming_damage(folder):
            findings = findings_in(json.loads(path.read_bytes()), folder)
    else:
        findings = _unwritten(folder)
    if findings.grid.shape == NO_GRID.shape:
        raise DataError(f"{folder}: it was written with neither JSON nor a mask. Run the scan again.")
    if any(not nodule.mask.size for nodule in findings):
        findings = replace(findings, warnings=(*findings.warnings, _NO_MASKS))
    return replace(findings, lung_mask=findings.lung_mask or stored_lungs(folder))


def _unwritten(folder: Path) -> Findings:
    """What `nodules.json` would say, had it been asked for."""
    from nodulenet.results.folder import conclusion_at  # It takes much that reading one file does not.

    return conclusion_at(folder).found
