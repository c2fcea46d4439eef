"""CT voxels with their geometry: the only place that converts between voxels and the world.

The world is LPS millimetres, ordered x, y, z. Voxel coordinates are z, y, x and continuous: voxel `i`
spans `[i, i + 1)`, so its centre is at `i + 0.5`.
"""

import hashlib
import re
from collections.abc import MutableSequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nodulenet.core.errors import ScanError

AIR_HU = -1024
RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])
_STUDY_KEYWORDS = {
    "study_uid": "StudyInstanceUID",
    "frame_of_reference_uid": "FrameOfReferenceUID",
    "maker": "Manufacturer",
    "kernel": "ConvolutionKernel",
    "series_number": "SeriesNumber",
}
_PATIENT_KEYWORDS = {"patient_id": "PatientID", "patient_name": "PatientName", "accession_number": "AccessionNumber"}
_UID_HEX_DIGITS = 32
_SAME_PLACE_VOXELS = 0.1
_REFERENCE_STRIDES = (slice(None, None, 2), slice(None, None, 5), slice(None, None, 5))
_REFERENCE_HEX_DIGITS = 8


def as_array(values: Any) -> np.ndarray:
    """An array from an array or a tensor, on any device and of any precision. It does not import torch."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
        return values.numpy()
    return np.asarray(values)


def reference_number(reference: str) -> int:
    """A scan's `reference` as a number, which a tensor can hold."""
    return int(reference[1:], 16)


def reference_of_number(number: int) -> str:
    """The inverse of `reference_number`."""
    return f"r{number:0{_REFERENCE_HEX_DIGITS}x}"


def uid_from(*parts: object) -> str:
    """A DICOM UID that is the same for the same parts."""
    return f"2.25.{int(hashlib.sha256(ascii(parts).encode()).hexdigest()[:_UID_HEX_DIGITS], 16)}"


@dataclass(frozen=True)
class Grid:
    """Where an array's voxels lie. `steps[i]` is the LPS vector from one voxel to the next along array axis i."""

    shape: tuple[int, ...]
    origin: np.ndarray  # the centre of the first voxel
    steps: np.ndarray

    @classmethod
    def of_itk(cls, image: Any) -> "Grid":
        """The grid of a `SimpleITK.Image` or `ImageFileReader`, less any axis after the third."""
        rank = len(image.GetSize())
        columns = np.reshape(image.GetDirection(), (rank, rank))[:3, :3] * image.GetSpacing()[:3]
        return cls(tuple(image.GetSize()[2::-1]), np.array(image.GetOrigin()[:3]), columns.T[::-1].copy())

    @classmethod
    def of_ras_affine(cls, affine: np.ndarray, shape_ijk: tuple[int, ...]) -> "Grid":
        """The grid of the transposed array, from an `affine[4, 4]` as NIfTI has it. `ras_affine` is the inverse."""
        lps = affine[:3] * RAS_TO_LPS[:, None]
        return cls(tuple(map(int, shape_ijk[2::-1])), origin=lps[:, 3], steps=lps[:, 2::-1].T.copy())

    @classmethod
    def of_lists(cls, shape: list[int], origin: list[float], steps: list[list[float]]) -> "Grid":
        """From plain lists, as JSON holds them."""
        return cls(tuple(shape), np.array(origin, float), np.array(steps, float))

    def as_lists(self) -> list[Any]:
        """The arguments of `of_lists`."""
        return [list(self.shape), self.origin.tolist(), self.steps.tolist()]

    @property
    def spacing(self) -> np.ndarray:
        """Millimetres between voxels, z, y, x."""
        return np.linalg.norm(self.steps, axis=1)

    @property
    def axes(self) -> np.ndarray:
        """`[3, 3]`: the LPS unit vector of each array axis."""
        return self.steps / self.spacing[:, None]

    @property
    def voxel_volume(self) -> float:
        """In cubic millimetres."""
        return abs(float(np.linalg.det(self.steps)))

    @property
    def upright_spacing(self) -> np.ndarray:
        """`spacing`, with the slices' distance taken across them: less where a gantry's tilt has sheared them."""
        _, rows, columns = self.spacing
        return np.array([self.voxel_volume / (rows * columns), rows, columns])

    @property
    def ras_affine(self) -> np.ndarray:
        """`[4, 4]`, as NIfTI has it: from a voxel's indices x, y, z to RAS millimetres."""
        affine = np.eye(4)
        affine[:3] = np.column_stack([self.steps[::-1].T, self.origin]) * RAS_TO_LPS[:, None]
        return affine

    def to_world(self, voxels: ArrayLike) -> np.ndarray:
        """Converts voxel coordinates to world coordinates.

        Args:
            voxels: `[..., 3]`: z, y, x, where voxel `i` spans `[i, i + 1)`.

        Returns:
            `[..., 3]`: x, y, z in LPS millimetres.
        """
        return self.origin + (np.asarray(voxels, float) - 0.5) @ self.steps

    def to_voxels(self, points: ArrayLike) -> np.ndarray:
        """Converts world coordinates to voxel coordinates.

        Args:
            points: `[..., 3]`: x, y, z in LPS millimetres.

        Returns:
            `[..., 3]`: z, y, x, where voxel `i` spans `[i, i + 1)`.
        """
        return (np.asarray(points, float) - self.origin) @ np.linalg.inv(self.steps) + 0.5

    def contains(self, points: ArrayLike, margin_mm: float = 0.0) -> np.ndarray:
        """For LPS points `[..., 3]`: whether each lies inside the grid by the margin, which may be negative."""
        voxels = self.to_voxels(points)
        margin = margin_mm / self.spacing
        return np.all((voxels >= margin) & (voxels <= self.shape - margin), axis=-1)

    def matches(self, other: "Grid") -> bool:
        """Whether both place every voxel within a tenth of a voxel of each other."""
        corners = np.vstack([np.zeros(3), np.diag(self.shape)])
        return self.shape == other.shape and np.allclose(
            other.to_voxels(self.to_world(corners)), corners, 0, _SAME_PLACE_VOXELS
        )

    def crop(self, start: ArrayLike, shape: tuple[int, ...]) -> "Grid":
        """The grid of the part with `shape` that begins at the voxel `start`."""
        return Grid(shape, self.to_world(np.asarray(start) + 0.5), self.steps)

    def reversed(self) -> "Grid":
        """The grid of the same voxels with the slices in the opposite order."""
        return Grid(self.shape, self.to_world((self.shape[0] - 0.5, 0.5, 0.5)), self.steps * [[-1], [1], [1]])

    def isotropic(self, spacing_mm: float) -> "Grid":
        """A grid of cubes over the same extent, from the same corner."""
        scale = spacing_mm / self.spacing
        shape = tuple(max(1, round(cells)) for cells in self.shape / scale)
        return Grid(shape, self.to_world(0.5 * scale), self.steps * scale[:, None])

    def _axial_order(self) -> tuple[list[int], tuple[int, ...]]:
        """The transposition, then the axes to flip, that bring the array nearest to z, y, x in LPS."""
        along = self.axes[:, ::-1]
        order = max(permutations(range(3)), key=lambda order: np.abs(along[list(order)].diagonal()).sum())
        return list(order), tuple(axis for axis in range(3) if along[order[axis], axis] < 0)

    def axial(self) -> "Grid":
        """The same voxels, in the order that `to_axial` gives."""
        order, flips = self._axial_order()
        first = np.full(3, 0.5)
        steps = self.steps[order]
        for axis in flips:
            first[order[axis]] = self.shape[order[axis]] - 0.5
            steps[axis] *= -1
        return Grid(tuple(self.shape[axis] for axis in order), self.to_world(first), steps)

    def to_axial(self, array: np.ndarray) -> np.ndarray:
        """A view of an array on this grid, in the order of `axial()`."""
        order, flips = self._axial_order()
        return np.flip(array.transpose(order), flips)

    def from_axial(self, array: np.ndarray) -> np.ndarray:
        """The inverse of `to_axial`."""
        order, flips = self._axial_order()
        return np.flip(array, flips).transpose(np.argsort(order))


@dataclass(frozen=True)
class DicomSource:
    """The series that a scan was read from."""

    series_uid: str
    description: str
    headers: list[Any]  # a pydicom Dataset without pixels for each file that was used
    positions: np.ndarray  # of each original slice's first pixel
    numbers: list[int]  # each original slice's number, as a viewer shows it
    resampled: bool
    frames: list[tuple[int, int]]  # each original slice's index in `headers`, and among that file's frames

    @property
    def has_reversed_frames(self) -> bool:
        """Whether it is one file whose frames run against the scan's slices. ITK keeps a file's order."""
        return len(self.headers) == 1 and self.frames == sorted(self.frames, reverse=True)

    def text(self, keyword: str) -> str | None:
        """An element of the first slice, with backslashes between several values; None if it is empty."""
        value = self.headers[0].get(keyword)
        several = isinstance(value, MutableSequence)
        return ("\\".join(map(str, value)) if several else str(value or "")).strip() or None

    @property
    def study_date(self) -> str | None:
        """In ISO form. Anonymisers leave dates that do not exist."""
        day = self.day("StudyDate")
        return day.isoformat() if day else None

    def day(self, keyword: str) -> date | None:
        """A date of the first slice; None if it is empty or does not exist."""
        digits = re.sub(r"\D", "", self.text(keyword) or "")
        try:
            return date(int(digits[:4]), int(digits[4:6]), int(digits[6:]))
        except ValueError:
            return None


@dataclass(frozen=True, repr=False)
class Scan:
    """A CT volume in Hounsfield units.

    Examples:
        >>> Scan.from_array(np.zeros((4, 5, 6)), spacing_zyx=(2.5, 0.7, 0.7))
        Scan('scan', 6x5x4 voxels of 0.7x0.7x2.5 mm)
    """

    hu: np.ndarray
    grid: Grid
    id: str = "scan"
    source: str = ""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    dicom: DicomSource | None = field(default=None, compare=False)
    is_partial: bool = False  # Its files hold lung that it does not.
    # Not an argument, so that a copy with other voxels is checked again.
    checked: bool = field(default=False, init=False, compare=False)

    @classmethod
    def from_array(
        cls,
        hu: ArrayLike,
        *,
        spacing_zyx: ArrayLike | None = None,
        origin_lps: ArrayLike | None = None,
        direction: ArrayLike | None = None,
        affine: ArrayLike | None = None,
        id: str = "scan",
    ) -> "Scan":
        """Makes a scan from voxels in memory, with their geometry in either SimpleITK's or nibabel's terms.

        Args:
            hu: Hounsfield units, as a 3D array or a tensor on any device. With `spacing_zyx` its axes are z, y, x;
                with `affine` they are that matrix's i, j, k.
            spacing_zyx: The millimetres between voxels along the array's axes.
            origin_lps: The first voxel's centre. The default is 0.
            direction: SimpleITK's matrix, flat or 3x3. Its columns are the LPS directions of the array's last, middle
                and first axis. The default, the identity, is axial.
            affine: Instead of those three, `[4, 4]` from a voxel's indices to RAS millimetres, as in nibabel.
            id: The scan's name in results and messages.

        Returns:
            The scan. With `affine`, its `hu` is the array transposed, as if it had been read from a NIfTI file.
        """
        hu = as_array(hu)
        if affine is not None and all(part is None for part in (spacing_zyx, origin_lps, direction)):
            return cls._from_affine(hu, as_array(affine).astype(float), id)
        if affine is not None or spacing_zyx is None:
            raise ScanError(f"{id}: give either an affine, or spacing_zyx with an optional origin and direction.")
        spacing = np.asarray(spacing_zyx, float)
        origin = np.zeros(3) if origin_lps is None else np.asarray(origin_lps, float)
        matrix = np.eye(3) if direction is None else np.asarray(direction, float)
        if hu.ndim != 3 or spacing.shape != (3,) or origin.shape != (3,) or matrix.size != 9:
            raise ScanError(f"{id}: give a 3D array, three spacings, three origin coordinates and a 3x3 direction.")
        axes = matrix.reshape(3, 3).T[::-1]
        if np.any(spacing <= 0) or not np.allclose(np.linalg.norm(axes, axis=1), 1, atol=1e-3):
            raise ScanError(f"{id}: spacings must be positive, and the columns of the direction unit vectors.")
        return cls(hu, Grid(hu.shape, origin, axes * spacing[:, None]), id)

    @classmethod
    def _from_affine(cls, voxels: np.ndarray, affine: np.ndarray, id: str) -> "Scan":
        if voxels.ndim != 3 or affine.shape != (4, 4) or not np.allclose(affine[3], [0, 0, 0, 1]):
            raise ScanError(
                f"{id}: give a 3D array and a 4x4 affine whose last row is 0, 0, 0, 1; "
                f"their shapes are {voxels.shape} and {affine.shape}."
            )
        return cls(voxels.T, Grid.of_ras_affine(affine, voxels.shape), id)

    def marked_checked(self) -> "Scan":
        """Itself, marked so that reading it again checks nothing."""
        object.__setattr__(self, "checked", True)
        return self

    def axial(self) -> "Scan":
        """Transposes and flips the scan so that its axes are nearest to z, y, x in LPS.

        Returns:
            A view of the same voxels. Nothing is resampled.
        """
        return replace(self, hu=self.grid.to_axial(self.hu), grid=self.grid.axial())

    def slice_number(self, point: ArrayLike) -> int:
        """The slice through a point: its DICOM instance number, or else its place in the file, from 1."""
        if self.dicom is None:
            return int(np.clip(self.grid.to_voxels(point)[0], 0, self.grid.shape[0] - 1)) + 1
        distances = (self.dicom.positions - np.asarray(point)) @ self.grid.axes[0]
        return self.dicom.numbers[int(np.abs(distances).argmin())]

    def describe(self, identify: bool = False) -> dict[str, Any]:
        """Where it is from and of which study; with `identify`, whose it is. What a file does not say is None."""
        keywords = _STUDY_KEYWORDS | (_PATIENT_KEYWORDS if identify else {})
        return {
            "path": self.source,
            "series_uid": self.dicom.series_uid if self.dicom else None,
            "study_date": self.dicom.study_date if self.dicom else None,
            **{name: self.dicom.text(keyword) if self.dicom else None for name, keyword in keywords.items()},
            "slice_step_mm": round(float(self.grid.spacing[0] if self.dicom else self.grid.axial().spacing[0]), 4),
            "reference": self.reference,
            **({"frames_reversed": True} if self.dicom and self.dicom.has_reversed_frames else {}),
        }

    @property
    def reference(self) -> str:
        """A short name that follows from the voxels, for pages that must name no patient."""
        sample = np.ascontiguousarray(self.hu[_REFERENCE_STRIDES], np.float32)
        return "r" + hashlib.sha256(sample.tobytes()).hexdigest()[:_REFERENCE_HEX_DIGITS]

    def __repr__(self) -> str:
        size = "x".join(map(str, self.grid.shape[::-1]))
        spacing = "x".join(f"{step:.3g}" for step in self.grid.spacing[::-1])
        return f"Scan({self.id!r}, {size} voxels of {spacing} mm)"
