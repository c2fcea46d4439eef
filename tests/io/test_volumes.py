import os
from itertools import permutations, product

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from support.scans import AXIAL_STEPS, assert_has_ball, ball_volume, itk_image

from nodulenet import Scan, read_scan
from nodulenet.core.errors import ScanError

HU, ORIGIN = ball_volume()
SUFFIXES = [".nii", ".nii.gz", ".mhd", ".mha", ".nrrd"]


def nifti(values=HU, origin=ORIGIN, steps=AXIAL_STEPS):
    affine = np.eye(4)
    affine[:3] = np.diag([-1, -1, 1]) @ np.column_stack([steps[2], steps[1], steps[0], origin])
    return nibabel.Nifti1Image(values.T, affine)


def read(image, folder):
    image.to_filename(folder / "ct.nii")
    return read_scan(folder / "ct.nii")


def test_every_axis_order_and_direction(tmp_path):
    for index, (order, signs) in enumerate(product(permutations(range(3)), product((1, -1), repeat=3))):
        steps = AXIAL_STEPS[list(order)] * np.array(signs)[:, None]
        path = tmp_path / f"ct{SUFFIXES[index % len(SUFFIXES)]}"
        sitk.WriteImage(itk_image(*ball_volume(steps, tuple(np.take(HU.shape, order))), steps), path)
        scan = read_scan(path)
        assert_has_ball(scan)
        np.testing.assert_allclose(scan.axial().grid.steps, AXIAL_STEPS, atol=1e-6)
        assert np.array_equal(scan.grid.from_axial(scan.axial().hu), scan.hu)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_names_and_dtypes(tmp_path, suffix, dtype):
    folder = tmp_path / "a folder é"
    folder.mkdir()
    sitk.WriteImage(itk_image(HU.astype(dtype), ORIGIN, AXIAL_STEPS), folder / f"1.3.6 ü{suffix}")
    scan = read_scan((folder / f"1.3.6 ü{suffix}").rename(folder / f"1.3.6 ü{suffix.upper()}"))
    assert scan.id == "1.3.6 ü" and np.array_equal(scan.hu, HU)


def test_scaled_big_endian_nifti_with_a_fourth_axis_in_metres(tmp_path):
    little = nifti(((HU + 1000) * 2).astype(np.uint16)[None], ORIGIN / 1000, AXIAL_STEPS / 1000)
    image = nibabel.Nifti1Image(little.dataobj, little.affine, little.header.as_byteswapped(">"))
    image.header.set_slope_inter(0.5, -1000)
    image.header.set_xyzt_units("meter")
    scan = read(image, tmp_path)
    assert np.array_equal(scan.hu, HU)
    assert_has_ball(scan)


def test_a_slightly_sheared_matrix_is_kept_exactly(tmp_path):
    steps = AXIAL_STEPS + np.array([[0.03, 0.05, 0], [0.004, 0, 0], [0, 0, 0]])
    assert_has_ball(read(nifti(*ball_volume(steps), steps), tmp_path))


def test_sform_and_qform(tmp_path):
    image = nifti()
    right = image.affine.copy()
    image.header.set_qform(np.eye(4), code=1)
    disagreeing = read(image, tmp_path)
    image.set_qform(right, code=1)
    image.set_sform(None)
    for scan in (disagreeing, read(image, tmp_path)):
        assert_has_ball(scan)
    assert "disagree" in disagreeing.warnings[0] and scan.warnings == ()
    assert "neither" in read(nibabel.Nifti1Image(HU.T, None), tmp_path).warnings[0]


def test_images_and_arrays():
    assert_has_ball(read_scan(itk_image(HU, ORIGIN, AXIAL_STEPS)))
    assert_has_ball(read_scan(Scan.from_array(HU, spacing_zyx=(2, 0.8, 1.1), origin_lps=ORIGIN)))
    with pytest.raises(TypeError, match="from_array"):
        read_scan(HU)


def offset_with_padding():
    values = np.where(HU > -790, 1064, 30 + HU % 7 + np.indices(HU.shape)[2] % 2 * 1030)
    values[:, :5] = -1024
    return values.astype(np.int16)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (((HU + 800) / 800 * 255).astype(np.uint8), "not Hounsfield"),
        (((HU + 800) / 800).astype(np.float32), "not Hounsfield"),
        (HU + 1024, "offset by 1024"),
        (HU - 1024, "offset by 1024"),
        (offset_with_padding(), "offset by 1024"),
        (np.where(HU == 0, np.nan, HU), "NaN"),
        (HU[:1], "single slice"),
        (HU[0], "single slice"),
        (np.stack([HU, HU]), "time series"),
    ],
)
def test_refused_content(tmp_path, values, message):
    with pytest.raises(ScanError, match=rf"ct\.nii: .*{message}"):
        read(nifti(values), tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("share", [0, 0.9])
def test_truncated_files(tmp_path, suffix, share):
    path = tmp_path / f"ct{suffix}"
    sitk.WriteImage(itk_image(HU, ORIGIN, AXIAL_STEPS), path)
    data = path.with_suffix(".raw") if suffix == ".mhd" else path
    os.truncate(data, int(data.stat().st_size * share))
    with pytest.raises(ScanError, match="Copy or export it again"):
        read_scan(path)


@pytest.mark.parametrize(
    ("size", "spacing", "data", "message"),
    [
        ("9 9 9", "1 1 1", "gone.raw", "'gone.raw', which is missing"),
        ("9000 9000 9000", "0.1 0.1 0.1", "ct.raw", "limit"),
        ("500 500 500", "9 9 9", "ct.raw", "limits"),
        ("9 9 9", "700 700 2500", "ct.raw", "implausible"),
    ],
)
def test_refused_from_the_header_alone(tmp_path, size, spacing, data, message):
    (tmp_path / "ct.raw").touch()
    header = (
        f"NDims = 3\nDimSize = {size}\nElementSpacing = {spacing}\nElementType = MET_SHORT\nElementDataFile = {data}\n"
    )
    (tmp_path / "ct.mhd").write_text(header)
    with pytest.raises(ScanError, match=message):
        read_scan(tmp_path / "ct.mhd")


def test_a_header_without_spacing_and_a_name_that_itk_cannot_take(tmp_path):
    header = b"NDims = 3\nDimSize = 34 40 20\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    for name, message in (("ct.mha", "no spacing"), (os.fsdecode(b"M\xfcller.mha"), "Rename it")):
        (tmp_path / name).write_bytes(header + HU.tobytes())
        with pytest.raises(ScanError, match=message):
            read_scan(tmp_path / name)
