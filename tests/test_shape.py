import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nodulenet.core.shape import measure_shape


def fractional_ellipsoid(diameters_zyx, spacing, degrees, offset):
    shape = np.ceil((max(diameters_zyx) + 2) / spacing).astype(int) + 2
    fine = np.ceil(spacing / min(0.3, min(diameters_zyx) / 24)).astype(int)
    points = (np.moveaxis(np.indices(shape * fine), 0, -1) + 0.5) / fine - shape / 2 + offset
    turned = (points * spacing) @ Rotation.from_euler("x", degrees, degrees=True).as_matrix()
    inside = ((2 * turned / diameters_zyx) ** 2).sum(-1) <= 1
    return inside.reshape(np.stack([shape, fine], 1).ravel()).mean((1, 3, 5))


@pytest.mark.parametrize("spacing", [(0.6, 0.5, 0.5), (1.25, 0.7, 0.9), (2.5, 0.7, 0.7)], ids=str)
@pytest.mark.parametrize(
    "diameters", [(5, 5, 5), (12, 12, 12), (30, 30, 30), (6, 5, 9), (26, 12, 20), (10, 30, 18)], ids=str
)
def test_ellipsoids_of_known_size(spacing, diameters):
    for degrees, offset in ((0, 0.0), (33, 0.5), (110, 0.27)):
        shape = measure_shape(fractional_ellipsoid(diameters, np.array(spacing), degrees, offset), np.array(spacing))
        assert shape.axes_mm["axial"][::-1] == pytest.approx(sorted(diameters[1:]), abs=0.5)
        if degrees == 0 and spacing[0] < 2:
            assert shape.axes_mm["coronal"][::-1] == pytest.approx(sorted(diameters[::2]), abs=0.5)
            assert shape.axes_mm["sagittal"][::-1] == pytest.approx(sorted(diameters[:2]), abs=0.5)
