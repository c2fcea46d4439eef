"""Mapping points from one scan of a chest to another, by SimpleITK's affine and demons registration of the lungs."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import ndimage

from nodulenet.base.errors import NoduleNetError
from nodulenet.core.scan import Grid, Scan

CELL_MM = 4.0
_WINDOW_HU = (-1000.0, 200.0)
_MARGIN_CELLS = 6
# The correlation of the lungs' vessels. docs/followup.md gives what one patient, and what two, come to.
REFUSED_BELOW = 0.1
DOUBTED_BELOW = 0.3


class RegistrationError(NoduleNetError):
    """Two scans that cannot be shown to be of one chest."""


@dataclass(frozen=True)
class Sketch:
    """What registration needs of a scan, small enough to keep for many."""

    image: sitk.Image
    lungs: sitk.Image
    grid: Grid  # the scan's own


def _image(values: np.ndarray, grid: Grid) -> sitk.Image:
    image = sitk.GetImageFromArray(values)
    image.SetOrigin(grid.origin.tolist())
    image.SetSpacing(grid.spacing[::-1].tolist())
    image.SetDirection(grid.axes[::-1].T.ravel().tolist())
    return image


def _averaged(hu: np.ndarray, spacing: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cells of `CELL_MM`. Picking voxels would keep noise, and lose vessels."""
    weights = []
    for voxels, step, cells in zip(hu.shape, spacing, shape):
        distance = np.abs((np.arange(cells)[:, None] + 0.5) * CELL_MM - (np.arange(voxels) + 0.5) * step)
        tent = np.clip(1 - distance / max(CELL_MM, step), 1e-9, None).astype(np.float32)
        weights.append(tent / tent.sum(1, keepdims=True))
    planes = np.stack([weights[1] @ plane.clip(*_WINDOW_HU).astype(np.float32) @ weights[2].T for plane in hu])
    return np.tensordot(weights[0], planes, 1)


def sketch_of(scan: Scan, is_lung: np.ndarray) -> Sketch:
    """`is_lung` is on `scan.axial()`'s grid of `CELL_MM`. Where there is none, as in a crop, all of it counts."""
    axial = scan.axial()
    cells = axial.grid.isotropic(CELL_MM)
    is_lung = is_lung if is_lung.any() else np.ones(cells.shape, bool)
    (box,) = ndimage.find_objects(is_lung.astype(np.uint8))
    region = tuple(slice(max(part.start - _MARGIN_CELLS, 0), part.stop + _MARGIN_CELLS) for part in box)
    hu = _averaged(axial.hu, axial.grid.spacing, cells.shape)[region]
    # Lung is denser after breathing out, which must not pass for motion.
    lung_hu = min(float(np.median(hu[is_lung[region]])), -500)
    hu = np.interp(hu, [lung_hu - 200, lung_hu, 0, _WINDOW_HU[1]], [-1050, -850, 0, _WINDOW_HU[1]]).astype(np.float32)
    grid = cells.crop([part.start for part in region], hu.shape)
    return Sketch(_image(hu, grid), _image(is_lung[region].astype(np.uint8), grid), scan.grid)


def _upright(image: sitk.Image, outside: float = 0.0) -> sitk.Image:
    """At twice the cell size, along the patient's axes."""
    grid = Grid.of_itk(image)
    corners = grid.to_world(np.indices((2, 2, 2)).reshape(3, -1).T * grid.shape)
    size = np.maximum(np.ptp(corners, axis=0) / (2 * CELL_MM), 1).round().astype(int).tolist()
    origin = (corners.min(0) + CELL_MM).tolist()
    spacing = [2 * CELL_MM] * 3
    return sitk.Resample(
        image, size, sitk.Transform(), sitk.sitkLinear, origin, spacing, np.eye(3).ravel().tolist(), outside
    )


def _best_shift(fixed: Sketch, moving: Sketch) -> np.ndarray:
    """Over every shift, since table positions and fields of view may have nothing in common."""
    images = [_upright(sketch.image) for sketch in (fixed, moving)]
    masks = [sitk.Cast(_upright(sketch.image * 0 + 1) > 0.5, sitk.sitkFloat32) for sketch in (fixed, moving)]
    origins = [np.array(image.GetOrigin()) for image in images]
    for image in (*images, *masks):
        image.SetOrigin([0.0] * 3)
    fewest = min(int(sitk.GetArrayViewFromImage(mask).sum()) for mask in masks)
    correlation = sitk.MaskedFFTNormalizedCorrelation(images[0], images[1], masks[0], masks[1], int(0.45 * fewest), 0.0)
    scores = sitk.GetArrayViewFromImage(correlation)
    best = np.array(np.unravel_index(np.nan_to_num(scores).argmax(), scores.shape))[::-1]
    return origins[1] - origins[0] - (best - np.array(images[1].GetSize()) + 1) * 2 * CELL_MM


def _affine(fixed: Sketch, moving: Sketch) -> sitk.AffineTransform:
    transform = sitk.AffineTransform(3)
    grid = Grid.of_itk(fixed.image)
    transform.SetCenter(grid.to_world(np.divide(grid.shape, 2)).tolist())
    transform.SetTranslation(_best_shift(fixed, moving).tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(sitk.BinaryDilate(fixed.lungs, [3] * 3))
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(min(1.0, 8 * 8000 / np.prod(grid.shape)), 1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        3.0, 0.05, 50, relaxationFactor=0.7, gradientMagnitudeTolerance=1e-9
    )
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([2])
    method.SetSmoothingSigmasPerLevel([CELL_MM])
    method.SetInitialTransform(transform, inPlace=True)
    method.Execute(fixed.image, moving.image)
    return transform


def _demons(fixed: sitk.Image, moving: sitk.Image) -> sitk.Image:
    field = sitk.Image(fixed.GetSize(), sitk.sitkVectorFloat64)
    field.CopyInformation(fixed)
    for shrink, iterations in ((4, 30), (2, 40), (1, 20)):
        if min(fixed.GetSize()) < 4 * shrink and shrink > 1:
            continue
        pair = [sitk.BinShrink(image, [shrink] * 3) for image in (fixed, moving)]
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(iterations)
        demons.SetStandardDeviations(1.3 if shrink > 1 else 1.8)
        field = demons.Execute(*pair, sitk.Resample(field, pair[0], useNearestNeighborExtrapolator=True))
    return field


def _vessel_agreement(fixed: Sketch, warped: np.ndarray, is_shared: np.ndarray) -> float:
    """Any two chests can be bent to one outline. Only one patient's have the same vessels."""
    inner = ndimage.binary_erosion(sitk.GetArrayViewFromImage(fixed.lungs) & is_shared, iterations=3)
    if inner.sum() < 200:
        inner = is_shared
    soft = [np.minimum(image, -550) for image in (sitk.GetArrayViewFromImage(fixed.image), warped)]
    first, second = ((image - ndimage.gaussian_filter(image, 0.7))[inner] for image in soft)
    return float(first @ second / (np.sqrt((first @ first) * (second @ second)) + 1e-9))


class Mapping:
    """From the `earlier` scan's LPS millimetres to the `later` one's, and back."""

    def __init__(self, earlier: Sketch, later: Sketch) -> None:
        try:
            affine = _affine(earlier, later)
            moved = sitk.Resample(later.image, earlier.image, affine, sitk.sitkLinear, np.nan)
            values = sitk.GetArrayFromImage(moved)
            is_shared = np.isfinite(values)
            # What only one scan holds must pull at nothing.
            filled = np.where(is_shared, values, sitk.GetArrayViewFromImage(earlier.image))
            self._cells = Grid.of_itk(earlier.image)
            field = _demons(earlier.image, _image(filled, self._cells))
        except RuntimeError as error:
            raise RegistrationError("they have too little in common to be registered") from error
        self._field = np.moveaxis(sitk.GetArrayFromImage(field), -1, 0)
        self.lattice = self._cells.to_world(
            (np.indices((5, 4, 5)).reshape(3, -1).T + 0.5) / (5, 4, 5) * self._cells.shape
        )
        self._matrix = np.reshape(affine.GetMatrix(), (3, 3))
        self._offset = np.array(affine.TransformPoint((0.0, 0.0, 0.0)))
        both = sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(field)])
        warped = sitk.GetArrayFromImage(sitk.Resample(later.image, earlier.image, both, sitk.sitkLinear, np.nan))
        self.agreement = _vessel_agreement(earlier, np.nan_to_num(warped, nan=-850), is_shared & np.isfinite(warped))

    @property
    def is_doubted(self) -> bool:
        return self.agreement < DOUBTED_BELOW

    def _displacements(self, points: np.ndarray) -> np.ndarray:
        cells = (self._cells.to_voxels(points) - 0.5).T
        return np.stack([ndimage.map_coordinates(part, cells, order=1, mode="nearest") for part in self._field], 1)

    def forward(self, points: ArrayLike) -> np.ndarray:
        earlier = np.reshape(points, (-1, 3)).astype(float)
        return (earlier + self._displacements(earlier)) @ self._matrix.T + self._offset

    def backward(self, points: ArrayLike) -> np.ndarray:
        displaced = (np.reshape(points, (-1, 3)) - self._offset) @ np.linalg.inv(self._matrix).T
        earlier = displaced
        for _ in range(20):
            earlier = (earlier + displaced - self._displacements(earlier)) / 2
        return earlier
