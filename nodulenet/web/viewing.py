"""What the viewer is told of a scan. Its voxels are in axial order: z, y, x, nearest to LPS."""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.core.output_kinds import FOLLOWUP_FILES
from nodulenet.core.scan import Grid, Scan
from nodulenet.review.decisions import Item, Review


def _item(item: Item, grid: Grid, category: tuple[str | None, str | None]) -> dict[str, Any]:
    nodule = item.nodule
    corners = grid.axial().to_voxels(grid.to_world(np.cumsum([nodule.mask_start, nodule.mask.shape], 0)))
    mask = grid.to_axial(nodule.mask)
    packed = {
        "start": corners.min(0).round().astype(int).tolist(),
        "shape": mask.shape,
        "bits": base64.b64encode(np.packbits(mask).tobytes()).decode(),
    }
    decided = {"verdict": item.verdict, "comment": item.comment, "who": item.who, "when": item.when}
    return nodule.record() | decided | {"mask": packed, "category": category[0], "category_row": category[1]}


def prior_of(root: Path, name: str) -> dict[str, Any] | None:
    """The scan before this one, if `compare` or the service has matched them, with points that are the same in both."""
    for path in (folder / FOLLOWUP_FILES[0] for folder in (root / name, root)):
        for patient in json.loads(path.read_bytes())["patients"] if path.exists() else ():
            names = [scan["seriesuid"] for scan in patient["scans"]]
            if name in names[1:]:
                index = names.index(name) - 1
                return {
                    "id": names[index],
                    "date": patient["scans"][index]["date"],
                    "landmarks": patient["landmarks"][index],
                }
    return None


def described(name: str, review: Review) -> dict[str, Any]:
    findings = review.reviewed()
    axial = review.findings.grid.axial()
    categories = {nodule.id: (nodule.category, nodule.category_row) for nodule in findings}
    last = review.last_decision
    return {
        "id": name,
        "reference": findings.source.get("reference"),
        "date": findings.source.get("study_date"),
        "grid": dict(zip(("shape", "origin", "steps"), axial.as_lists())),
        "items": [_item(item, findings.grid, categories.get(item.nodule.id, (None, None))) for item in review.items],
        "warnings": findings.warnings,
        "assessment": findings.assessment,
        "progress": review.progress,
        "last": last and {key: last[key] for key in ("number", "action", "who")},
    }


def plane_of(scan: Scan, axis: int, index: int, slab_mm: float) -> bytes:
    """Little-endian 16-bit HU of a plane, or of the maximum through a slab around it."""
    axial = scan.axial()
    if index >= axial.grid.shape[axis]:
        raise LookupError("There is no such plane.")
    reach = int(slab_mm / 2 / axial.grid.spacing[axis] + 0.5)
    planes = np.moveaxis(axial.hu, axis, 0)[max(index - reach, 0) : index + reach + 1]
    return np.ascontiguousarray(planes.max(0).clip(-32768, 32767).round(), "<i2").tobytes()
