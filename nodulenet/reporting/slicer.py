"""`nodules.mrk.json`: a box for each nodule, in 3D Slicer's markups format."""

from pathlib import Path
from typing import Any

import numpy as np

from nodulenet.core.files import write_json
from nodulenet.core.nodule import Nodule
from nodulenet.reporting.result import Result

_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


def _markup(nodule: Nodule) -> dict[str, Any]:
    low, high = np.array(nodule.box_mm)
    centre = ((low + high) / 2).tolist()
    name = f"Nodule {nodule.label}"
    description = ", ".join(
        filter(None, [f"{nodule.diameter_mm:.1f} mm", nodule.type, nodule.lobe, f"p = {nodule.probability:.2f}"])
    )
    return {
        "type": "ROI",
        "roiType": "Box",
        "name": name,
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "locked": True,
        "center": centre,
        "size": (high - low).tolist(),
        "orientation": [-1.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 1.0],
        "controlPoints": [{"id": "1", "label": name, "description": description, "position": centre}],
    }


def write_markups(result: Result, path: Path) -> None:
    """With the boxes along the LPS axes."""
    write_json(path, {"@schema": _SCHEMA, "markups": [_markup(nodule) for nodule in result.findings]})
