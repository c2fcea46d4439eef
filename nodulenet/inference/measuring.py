"""From the pipeline's row for a finding to a measured nodule on the scan's own grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nodulenet.core.anatomy import Anatomy
from nodulenet.core.nodule import LOBES, TYPE_PROBABILITIES, Nodule, sphere_diameter
from nodulenet.core.nodule_outputs import BUILT_IN, TYPE
from nodulenet.core.scan import Scan
from nodulenet.core.shape import measure_shape
from nodulenet.core.solid_core import with_type
from nodulenet.model.model_file import ModelCard
from nodulenet.model.pipeline.labelling import LobeFinder, fill_voxels
from nodulenet.model.pipeline.measures import centroids_of


def volume_tensors(axial: Scan) -> tuple[Tensor, Tensor]:
    """The HU and spacing that `Pipeline`, and every export, takes."""
    hu = np.require(axial.hu, requirements=["C_CONTIGUOUS", "WRITEABLE"])  # torch warns of any other
    return torch.from_numpy(hu), torch.tensor(axial.grid.spacing, dtype=torch.float32)


def axial_boxes_mm(scan: Scan, nodules: Sequence[Nodule]) -> np.ndarray:
    """`[K, 6]`: the box around each nodule's voxels, in millimetres from the corner of `scan.axial()`."""
    axial = scan.grid.axial()
    corners = axial.to_voxels(np.reshape([nodule.box_mm for nodule in nodules], (-1, 2, 3)))
    for own, nodule in zip(corners, nodules):
        if nodule.mask.size:  # On an oblique grid, `box_mm` is wider than the mask.
            ends = np.array([[part.start, part.stop] for part in nodule.mask_region]).T
            own[:] = axial.to_voxels(scan.grid.to_world(ends))
    return (np.sort(corners, 1) * axial.spacing).reshape(-1, 6)


def _voxel_mask(box: np.ndarray, shares: np.ndarray, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """A finding's voxels on the scan's own grid, and where that array starts."""
    axial = scan.grid.axial()
    low, mask = fill_voxels(torch.from_numpy(box), torch.from_numpy(shares), torch.tensor(axial.shape))
    corners = scan.grid.to_voxels(axial.to_world([low.numpy(), low.numpy() + mask.shape]))
    return scan.grid.from_axial(mask.numpy()), corners.min(0).round().astype(int)


def site_of(anatomy: Anatomy, center_mm: np.ndarray, diameter_mm: float) -> dict[str, Any]:
    """A nodule's `lung`, `lobe` and `lobe_probability`. Each is None if it is unknown."""
    finder = LobeFinder(anatomy.cell_mm)
    centre = anatomy.cells.to_voxels(center_mm)
    reach = (diameter_mm / 2 + finder.near_mm) / anatomy.cell_mm
    low = np.maximum(centre - reach, 0).astype(int)
    region = (slice(None), *map(slice, low, np.maximum(centre + reach + 1, 0).astype(int)))
    lungs = torch.tensor(anatomy.lungs[region]).float()
    # Without lobes, equal chances of each still give the side.
    heights = lungs.new_ones(3, *lungs.shape[1:]) if anatomy.heights is None else torch.tensor(anatomy.heights[region])
    place = torch.tensor((centre - low) * anatomy.cell_mm).float()[None]
    number, probability = finder.lobes(lungs, heights.float(), place, torch.tensor([float(diameter_mm)]))
    lobe = [None, *LOBES][int(number)]
    has_lobe = lobe is not None and anatomy.heights is not None
    return {
        "lung": lobe and ("left" if lobe.startswith("L") else "right"),
        "lobe": lobe if has_lobe else None,
        "lobe_probability": round(float(probability), 3) if has_lobe else None,
    }


def border_warnings(nodules: tuple[Nodule, ...], shape: tuple[int, ...]) -> tuple[str, ...]:
    """For each nodule that the edge of a scan of `shape` cuts."""
    return tuple(
        f"Nodule {nodule.label} reaches the edge of the scan, so it may be larger than measured."
        for nodule in nodules
        if nodule.is_cut_by(shape)
    )


def _predicted_attributes(row: Mapping[str, np.ndarray], card: ModelCard) -> dict[str, Any]:
    values = {output.name: output.value(row[output.name]) for output in card.outputs}
    kind = values.pop(TYPE.name)
    has_types = card.calibration.has_types
    return {
        "probability": float(row["scores"]),
        "type": kind if has_types else None,
        **{name: round(each, 4) for name, each in zip(TYPE_PROBABILITIES, row[TYPE.name].tolist()) if has_types},
        "measured_core_mm": round(float(row["measured_core_mm"]), 2),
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
    shape = measure_shape(shares, cell * axial.upright_spacing, float(axial.spacing.max()))
    centre = axial.to_world(centroids_of(torch.tensor(shares[None]).double(), torch.tensor(box[None]))[0].numpy())
    mask, start = _voxel_mask(row["boxes"], shares, scan)
    said = site_of(anatomy, centre, sphere_diameter(shape.volume_mm3)) | _predicted_attributes(row, card)
    nodule = Nodule.from_mask(scan, mask, start, label=label, shape=shape, center_mm=centre, **said)
    return with_type(nodule, nodule.type, scan)
