"""From the pipeline's row for a finding to a measured nodule on the scan's own grid."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nodulenet.core.anatomy import Anatomy
from nodulenet.core.nodule import Nodule, sphere_diameter
from nodulenet.core.nodule_outputs import BUILT_IN, TYPE
from nodulenet.core.scan import Scan
from nodulenet.core.shape import measure_shape
from nodulenet.core.solid_core import with_measured_core
from nodulenet.inference.model_file import ModelCard
from nodulenet.ops import roi_align
from nodulenet.pipeline.measures import centroids_of


def volume_tensors(axial: Scan) -> tuple[Tensor, Tensor]:
    """The HU and spacing that `Pipeline`, and every export, takes."""
    hu = np.require(axial.hu, requirements=["C_CONTIGUOUS", "WRITEABLE"])  # torch warns of any other
    return torch.from_numpy(hu), torch.tensor(axial.grid.spacing, dtype=torch.float32)


def _voxel_mask(box: np.ndarray, shares: np.ndarray, count: int, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """The `count` voxels that the nodule fills most, on the scan's own grid, and where that array starts."""
    axial = scan.grid.axial()
    low = np.clip(np.floor(box[:3]), 0, np.subtract(axial.shape, 1))
    high = np.clip(np.ceil(box[3:]), low + 1, axial.shape)
    roi = (np.stack([low, high]) - box[:3]) * shares.shape / (box[3:] - box[:3]) + 1
    padded = torch.from_numpy(np.pad(shares, 1))[None, None]
    size = (high - low).astype(int).tolist()
    filled = roi_align(padded, torch.tensor([[0, *roi.ravel()]]), size, 1.0, 0).numpy().ravel()
    mask = np.zeros(size, bool)
    mask.flat[np.argsort(-filled, kind="stable")[: max(count, 1)]] = True
    return scan.grid.from_axial(mask), scan.grid.to_voxels(axial.to_world([low, high])).min(0).round().astype(int)


def border_warnings(nodules: tuple[Nodule, ...], shape: tuple[int, ...]) -> tuple[str, ...]:
    """For each nodule that the edge of a scan of `shape` cuts."""
    return tuple(
        f"Nodule {nodule.label} reaches the edge of the scan, so it may be larger than measured."
        for nodule in nodules
        if nodule.is_cut_by(shape)
    )


def _said_of(row: Mapping[str, np.ndarray], card: ModelCard) -> dict[str, Any]:
    values = {output.name: output.value(row[output.name]) for output in card.outputs}
    kind = values.pop(TYPE.name)
    has_types = card.calibration.has_types
    return {
        "probability": float(row["scores"]),
        "type": kind if has_types else None,
        "solid_diameter_mm": round(float(row["solid_diameter_mm"]), 2) if has_types else None,
        "pleura_mm": round(float(row["pleura_mm"]), 1) if row["pleura_mm"] >= 0 else None,
        **{name: values.pop(name, None) for name in BUILT_IN},
        "outputs": values,
    }


def measure_nodule(scan: Scan, anatomy: Anatomy, card: ModelCard, label: int, row: Mapping[str, np.ndarray]) -> Nodule:
    """The row's box is in the voxels of `scan.axial()`, and its mask holds probabilities over that box."""
    axial = scan.grid.axial()
    box = row["boxes"].astype(float)
    shares = row["masks"]
    cell = (box[3:] - box[:3]) / shares.shape
    shape = measure_shape(shares, cell * axial.upright_spacing)
    centre = axial.to_world(centroids_of(torch.tensor(shares[None]).double(), torch.tensor(box[None]))[0].numpy())
    mask, start = _voxel_mask(box, shares, round(shape.volume_mm3 / axial.voxel_volume), scan)
    said = anatomy.site_of(centre, sphere_diameter(shape.volume_mm3)) | _said_of(row, card)
    nodule = Nodule.from_mask(scan, mask, start, label=label, shape=shape, center_mm=centre, **said)
    return with_measured_core(scan, nodule)
