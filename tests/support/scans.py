"""Small scans of known content, and SimpleITK as the independent reader and writer."""

import numpy as np
import SimpleITK as sitk

BALL_MM, BALL_RADIUS = np.array([11.0, -22.0, 133.0]), 6.0
AXIAL_STEPS = np.array([[0, 0, 2.0], [0, 0.8, 0], [1.1, 0, 0]])


def ball_volume(steps=AXIAL_STEPS, shape=(20, 40, 34)):
    """HU of a soft-edged ball in lung, off the volume's centre; and the volume's origin."""
    origin = BALL_MM - np.multiply(shape, (0.45, 0.55, 0.4)) @ steps
    distance = np.linalg.norm(origin + np.moveaxis(np.indices(shape), 0, -1) @ steps - BALL_MM, axis=-1)
    return np.round(-800 + 800 * np.clip(0.5 + (BALL_RADIUS - distance) / 4, 0, 1)).astype(np.int16), origin


def assert_has_ball(scan, tolerance_mm=0.05):
    for view in (scan, scan.axial()):
        weights = np.clip(view.hu + 790.0, 0, None)
        centroid = (np.indices(weights.shape) * weights).sum((1, 2, 3)) / weights.sum() + 0.5
        np.testing.assert_allclose(view.grid.to_world(centroid), BALL_MM, atol=tolerance_mm)
        assert abs(weights.sum() / 790 * view.grid.voxel_volume / 1005 - 1) < 0.04  # 4/3 pi (r^3 + 4 r)


def itk_image(values, origin, steps):
    image, spacing = sitk.GetImageFromArray(values), np.linalg.norm(steps, axis=1)
    image.SetOrigin(np.asarray(origin).tolist())
    image.SetSpacing(spacing[::-1].tolist())
    image.SetDirection((steps / spacing[:, None])[::-1].T.ravel().tolist())
    return image


def write_scan(path, scan, values=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(itk_image(scan.hu if values is None else values, scan.grid.origin, scan.grid.steps), path)
    return path
