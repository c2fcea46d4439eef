"""Emphysema by density: the share of lung under -950 HU, and the 15th percentile of its values."""

import re
from typing import Any

import numpy as np

from nodulenet.core.anatomy import SIDES, Anatomy
from nodulenet.core.nodule import LOBES
from nodulenet.core.scan import Scan

_EMPTY_BELOW_HU = -950
_PERCENTILE = 15
_TISSUE_FROM_HU = -250  # The wall, large vessels and tumours that the coarse outline takes in.
_LOWEST_HU = -1024
_POINTS_IN_A_CELL = (0.25, 0.75)  # along each axis
_THICK_ABOVE_MM = 2.6
_SHARP_FROM_NUMBER = 50
# Siemens and Toshiba number their kernels by sharpness; GE and Philips name theirs.
_NUMBERED_KERNEL = re.compile(r"^(?:B[LRV]?|I|FC)(\d\d)")
_SHARP_KERNEL = re.compile(r"^(?:LUNG|BONE|EDGE|SHARP|Y[A-F]|[DEL]$)")
_NOISY_ABOVE_HU = 45
_DEVIATIONS_IN_A_MEDIAN = 0.6745 * np.sqrt(2)  # of the difference between two normal values
_SHALLOW_ABOVE_HU = -760


def _sampled(scan: Scan, cells: np.ndarray, cell_mm: float) -> tuple[np.ndarray, float]:
    """The HU of eight voxels in each of `cells[N, 3]`, as `[8, N]`; and the lung's noise, in HU.

    Voxels are picked and never averaged, which would hide the emptiest.
    """
    axial = scan.axial()
    last = np.subtract(axial.grid.shape, 1)
    z, y, x = (
        [np.minimum((cells[:, axis] + part) * cell_mm / step, last[axis]).astype(int) for part in _POINTS_IN_A_CELL]
        for axis, step in enumerate(axial.grid.spacing)
    )
    values = np.stack([axial.hu[plane, row, column] for plane in z for row in y for column in x])
    differences = np.abs(values[0].astype(np.float32) - values[1])
    return values, float(np.median(differences) / _DEVIATIONS_IN_A_MEDIAN)


def _figures(counts: np.ndarray) -> dict[str, float | None]:
    """From how many voxels have each whole HU, from the lowest up."""
    total = counts.sum()
    if not total:
        return {"percent": None, "percentile_15_hu": None}
    empty = counts[: _EMPTY_BELOW_HU - _LOWEST_HU].sum()
    rank = np.searchsorted(counts.cumsum(), total * _PERCENTILE / 100)
    return {"percent": round(float(100 * empty / total), 2), "percentile_15_hu": float(rank + _LOWEST_HU)}


def _is_sharp(kernel: str) -> bool:
    numbered = _NUMBERED_KERNEL.match(kernel.upper())
    return int(numbered[1]) >= _SHARP_FROM_NUMBER if numbered else bool(_SHARP_KERNEL.match(kernel.upper()))


def _notes(scan: Scan, counts: np.ndarray, noise_hu: float) -> list[str]:
    notes = []
    kernel = scan.dicom.text("ConvolutionKernel") if scan.dicom else None
    if kernel and _is_sharp(kernel):
        notes.append("The kernel is sharp, which overstates emphysema: the figures are unreliable.")
    elif noise_hu > _NOISY_ABOVE_HU:
        notes.append("The lungs are noisy, as from a sharp kernel or a low dose, which overstates emphysema.")
    step_mm = scan.grid.axial().spacing[0]
    if step_mm > _THICK_ABOVE_MM:
        notes.append(
            f"The slices are thick ({step_mm:.3g} mm), which understates emphysema: the figures are unreliable."
        )
    if np.searchsorted(counts.cumsum(), counts.sum() / 2) + _LOWEST_HU > _SHALLOW_ABOVE_HU:
        notes.append("The lungs are dense, as after a shallow breath, which understates emphysema.")
    return notes


def measure_emphysema(scan: Scan, anatomy: Anatomy) -> dict[str, Any] | None:
    """As `nodules.json` has it: the figures of both lungs, then `lungs`, `lobes` and `notes`. None without lungs."""
    is_lung = anatomy.is_lung
    if not is_lung.any():
        return None
    values, noise_hu = _sampled(scan, np.argwhere(is_lung), anatomy.cell_mm)
    bins = _TISSUE_FROM_HU - _LOWEST_HU
    # One bin more, for what is not lung.
    binned = np.floor(values.clip(_LOWEST_HU, _TISSUE_FROM_HU)).astype(np.int32) - _LOWEST_HU

    def counts_by(parts: np.ndarray, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        counts = np.bincount((binned + parts * (bins + 1)).ravel(), minlength=len(names) * (bins + 1))
        return dict(zip(names, counts.reshape(len(names), -1)[:, :bins]))

    sides = counts_by(anatomy.cells_of("right")[is_lung], SIDES)
    lobes = {} if anatomy.heights is None else counts_by(anatomy.lobes_of(is_lung) - 1, tuple(LOBES))
    both = sides["left"] + sides["right"]
    return {
        **_figures(both),
        "lungs": {side: _figures(counts) for side, counts in sides.items()},
        "lobes": {lobe: _figures(counts) for lobe, counts in lobes.items()},
        "notes": _notes(scan, both, noise_hu),
    }
