"""Registering the lungs of two scans with SimpleITK: the best shift, an affine transform, then demons."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nodulenet.core.scan import Grid
from nodulenet.followup.alignment import Alignment
from nodulenet.followup.thumbnail import CELL_MM, LUNG_HU, Thumbnail


class _DemonsLevel(NamedTuple):
    shrink: int
    iterations: int
    smoothing_cells: float


_SHIFT_CELL_MM = 2 * CELL_MM
_LEAST_OVERLAP = 0.45  # of the smaller thumbnail
_LUNG_MARGIN_CELLS = 3
_AFFINE_SAMPLES = 64_000
_AFFINE_DESCENT = {
    "learningRate": 3.0,
    "minStep": 0.05,
    "numberOfIterations": 50,
    "relaxationFactor": 0.7,
    "gradientMagnitudeTolerance": 1e-9,
}
_DEMONS = (_DemonsLevel(4, 30, 1.3), _DemonsLevel(2, 40, 1.3), _DemonsLevel(1, 20, 1.8))
_FEWEST_CELLS_A_SIDE = 4
_FEWEST_INNER_CELLS = 200
_VESSELS_UP_TO_HU = -550
_VESSEL_SCALE_CELLS = 0.7
_FIELD_STEP_MM = 1 / 16  # Displacements are rounded to this, so that they are stored small and exactly.


def _image(values: np.ndarray, grid: Grid) -> sitk.Image:
    image = sitk.GetImageFromArray(values)
    image.SetOrigin(grid.origin.tolist())
    image.SetSpacing(grid.spacing[::-1].tolist())
    image.SetDirection(grid.axes[::-1].T.ravel().tolist())
    return image


def _upright(image: sitk.Image) -> sitk.Image:
    """On coarser cells, along the patient's axes."""
    grid = Grid.of_itk(image)
    corners = grid.to_world(np.indices((2, 2, 2)).reshape(3, -1).T * grid.shape)
    size = np.maximum(np.ptp(corners, axis=0) / _SHIFT_CELL_MM, 1).round().astype(int).tolist()
    origin = (corners.min(0) + _SHIFT_CELL_MM / 2).tolist()
    directions = np.eye(3).ravel().tolist()
    return sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, origin, [_SHIFT_CELL_MM] * 3, directions)


def _best_shift(fixed: sitk.Image, moving: sitk.Image) -> np.ndarray:
    """Over every shift, since table positions and fields of view may have nothing in common."""
    images = [_upright(image) for image in (fixed, moving)]
    masks = [sitk.Cast(_upright(image * 0 + 1) > 0.5, sitk.sitkFloat32) for image in (fixed, moving)]
    between_origins = np.subtract(images[1].GetOrigin(), images[0].GetOrigin())
    for image in (*images, *masks):
        image.SetOrigin([0.0] * 3)
    overlap = int(_LEAST_OVERLAP * min(sitk.GetArrayViewFromImage(mask).sum() for mask in masks))
    correlation = sitk.MaskedFFTNormalizedCorrelation(images[0], images[1], masks[0], masks[1], overlap, 0.0)
    scores = sitk.GetArrayViewFromImage(correlation)
    best = np.array(np.unravel_index(np.nan_to_num(scores).argmax(), scores.shape))[::-1]
    return between_origins - (best - np.array(images[1].GetSize()) + 1) * _SHIFT_CELL_MM


def _affine(fixed: sitk.Image, moving: sitk.Image, lungs: sitk.Image) -> sitk.AffineTransform:
    grid = Grid.of_itk(fixed)
    transform = sitk.AffineTransform(3)
    transform.SetCenter(grid.to_world(np.divide(grid.shape, 2)).tolist())
    transform.SetTranslation(_best_shift(fixed, moving).tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(sitk.BinaryDilate(lungs, [_LUNG_MARGIN_CELLS] * 3))
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(min(1.0, _AFFINE_SAMPLES / np.prod(grid.shape)), 1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(**_AFFINE_DESCENT)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([2])
    method.SetSmoothingSigmasPerLevel([CELL_MM])
    method.SetInitialTransform(transform, inPlace=True)
    method.Execute(fixed, moving)
    return transform


def _demons(fixed: sitk.Image, moving: sitk.Image) -> sitk.Image:
    field = sitk.Image(fixed.GetSize(), sitk.sitkVectorFloat64)
    field.CopyInformation(fixed)
    for level in _DEMONS:
        if level.shrink > 1 and min(fixed.GetSize()) < _FEWEST_CELLS_A_SIDE * level.shrink:
            continue
        pair = [sitk.BinShrink(image, [level.shrink] * 3) for image in (fixed, moving)]
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(level.iterations)
        demons.SetStandardDeviations(level.smoothing_cells)
        field = demons.Execute(*pair, sitk.Resample(field, pair[0], useNearestNeighborExtrapolator=True))
    return field


def _vessel_agreement(fixed: Thumbnail, warped: np.ndarray, is_shared: np.ndarray) -> float:
    """Any two chests can be bent to one outline. Only one patient's have the same vessels."""
    inner = ndimage.binary_erosion(fixed.is_lung & is_shared, iterations=_LUNG_MARGIN_CELLS)
    if inner.sum() < _FEWEST_INNER_CELLS:
        inner = is_shared
    soft = [np.minimum(image, _VESSELS_UP_TO_HU).astype(np.float32) for image in (fixed.hu, warped)]
    first, second = ((image - ndimage.gaussian_filter(image, _VESSEL_SCALE_CELLS))[inner] for image in soft)
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(first @ second) / lengths if lengths else 0.0


def register(earlier: Thumbnail, later: Thumbnail) -> Alignment:
    """Scans with too little in common to be registered get an agreement of 0."""
    fixed = _image(earlier.hu.astype(np.float32), earlier.cells)
    moving = _image(later.hu.astype(np.float32), later.cells)
    try:
        affine = _affine(fixed, moving, _image(earlier.is_lung.astype(np.uint8), earlier.cells))
        moved = sitk.GetArrayFromImage(sitk.Resample(moving, fixed, affine, sitk.sitkLinear, np.nan))
        is_shared = np.isfinite(moved)
        # What only one scan holds must pull at nothing.
        field = _demons(fixed, _image(np.where(is_shared, moved, earlier.hu).astype(np.float32), earlier.cells))
    except RuntimeError:
        return Alignment(earlier.cells, np.zeros((3, 1, 1, 1), np.float32), np.eye(3), np.zeros(3), 0.0)
    displacements = np.moveaxis(sitk.GetArrayFromImage(field), -1, 0)
    both = sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(field)])
    warped = sitk.GetArrayFromImage(sitk.Resample(moving, fixed, both, sitk.sitkLinear, np.nan))
    return Alignment(
        cells=earlier.cells,
        field=((displacements / _FIELD_STEP_MM).round() * _FIELD_STEP_MM).astype(np.float32),
        matrix=np.reshape(affine.GetMatrix(), (3, 3)),
        offset=np.array(affine.TransformPoint((0.0, 0.0, 0.0))),
        agreement=_vessel_agreement(earlier, np.nan_to_num(warped, nan=LUNG_HU), is_shared & np.isfinite(warped)),
    )
