"""Volume files whose geometry or values are not what they seem."""

from dataclasses import replace

import nibabel
import numpy as np
import pytest
from scipy import ndimage
from support.scans import AXIAL_STEPS, assert_has_ball, ball_volume, write_scan

from nodulenet import Scan, read_scan
from nodulenet.core.errors import ScanError
from nodulenet.core.phantom import make_phantom
from nodulenet.io.cases import find_cases

HU, ORIGIN = ball_volume()
AFFINE = np.vstack([np.diag([-1, -1, 1]) @ np.column_stack([*AXIAL_STEPS[::-1], ORIGIN]), [0, 0, 0, 1]])
CHEST = make_phantom(0, (), (100, 200, 300), (3, 2, 2)).scan
IS_OUTSIDE = np.hypot(*np.ogrid[-1:1:100j, -1:1:150j]) > 1.05


def nifti(folder, sform=None, qform=None, pixdim=(1, 1.1, 0.8, 2)):
    header = nibabel.Nifti1Image(HU.T, None).header
    header.set_qform(qform, code=int(qform is not None))
    header.set_sform(sform, code=int(sform is not None))
    header["pixdim"][:4], header["vox_offset"] = pixdim, 352
    (folder / "ct.nii").write_bytes(header.binaryblock + bytes(4) + HU.tobytes())
    return folder / "ct.nii"


def nrrd(folder, *lines, scale=1, space="space: left-posterior-superior"):
    x, y, z, origin = ("({},{},{})".format(*vector * scale) for vector in (*AXIAL_STEPS[::-1], ORIGIN))
    geometry = [space, f"space directions: {x} {y} {z}", f"space origin: {origin}"] if space else []
    header = ["NRRD0004", "type: short", "dimension: 3", "sizes: 34 40 20", "endian: little", "encoding: raw"]
    (folder / "ct.nrrd").write_bytes("\n".join([*header, *geometry, *lines, "", ""]).encode() + HU.tobytes())
    return folder / "ct.nrrd"


def metaimage(folder, *lines, scale=1, hu=HU, origin=ORIGIN):
    geometry = [
        "ElementSpacing = {} {} {}".format(*np.multiply((1.1, 0.8, 2), scale)),
        "Offset = {} {} {}".format(*origin * scale),
    ]
    header = [
        "NDims = 3",
        "DimSize = 34 40 20",
        *geometry,
        *lines,
        "ElementType = MET_SHORT",
        "ElementDataFile = LOCAL",
    ]
    (folder / "ct.mha").write_bytes("\n".join([*header, ""]).encode() + hu.tobytes())
    return folder / "ct.mha"


def turned_metaimage(folder):
    hu, origin = ball_volume(AXIAL_STEPS * [[-1], [-1], [1]])
    return metaimage(folder, "AnatomicalOrientation = RPS", hu=hu, origin=origin)


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (lambda folder: nifti(folder, AFFINE / [1.1, 0.8, 2, 1]), "sizes follow pixdim"),
        (lambda folder: nifti(folder, AFFINE, pixdim=(1, 1, 1, 1)), "sizes follow the sform"),
        (lambda folder: nifti(folder, np.eye(4), AFFINE), "the qform was used"),
        (lambda folder: nifti(folder, None, AFFINE, pixdim=(0, 1.1, 0.8, 2)), None),
        (lambda folder: nifti(folder, AFFINE).rename(folder / "plain.nii.gz"), None),
        (lambda folder: nrrd(folder, 'space units: "cm" "cm" "cm"', scale=0.1), None),
        (lambda folder: nrrd(folder, 'space units: "microns" "microns" "microns"', scale=1000), None),
        (lambda folder: nrrd(folder, space="space dimension: 3"), "no patient `space`"),
        (lambda folder: metaimage(folder, "DistanceUnits = cm", scale=0.1), None),
        (lambda folder: metaimage(folder, "AnatomicalOrientation = RAI"), None),
        (turned_metaimage, "follow AnatomicalOrientation, RPS"),
    ],
)
def test_stated_geometry_is_converted(tmp_path, make, warning):
    scan = read_scan(make(tmp_path))
    assert [warning in text for text in scan.warnings] == [True] * bool(warning)
    assert_has_ball(scan)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: nrrd(folder, "spacings: 1.1 0.8 nan", space=None), "no spacing for some axis"),
        (lambda folder: nrrd(folder, 'space units: "px" "px" "px"'), "`space units` names the unknown unit 'px'"),
        (lambda folder: nifti(folder, pixdim=(1, 0, 0, 0)), "no spacing"),
    ],
)
def test_unknown_geometry_is_refused(tmp_path, make, message):
    with pytest.raises(ScanError, match=message):
        read_scan(make(tmp_path))


def test_a_placeholder_and_an_impossible_size_warn(tmp_path):
    assert "placeholder" in read_scan(nifti(tmp_path, np.eye(4), pixdim=(1, 1, 1, 1))).warnings[0]
    for spacing in ((0.25, 0.07, 0.07), (2.5, 7, 7)):
        assert "impossible size" in read_scan(Scan.from_array(CHEST.hu, spacing_zyx=spacing)).warnings[-1]


@pytest.mark.parametrize(
    "change",
    [
        lambda hu: ndimage.uniform_filter(np.where(IS_OUTSIDE, -1024, hu + 1024), (1, 3, 3)),
        lambda hu: np.where(IS_OUTSIDE, -2000, hu + 1000),
        lambda hu: hu + 500,
        lambda hu: hu - 1000,
        lambda hu: hu.clip(-500, 500),
        lambda hu: hu.clip(-1000, -300),
        lambda hu: (hu.clip(-1350, 150) + 600) / 750 * 1000,
    ],
)
def test_values_that_are_not_hounsfield_units(change):
    with pytest.raises(ScanError, match="not Hounsfield"):
        read_scan(replace(CHEST, hu=change(CHEST.hu)))


@pytest.mark.parametrize("window", [(-1000, 400), (-1350, 150), (-850, 3000)])
def test_a_window_that_leaves_the_lungs_warns(window):
    assert "cut to a window" in read_scan(replace(CHEST, hu=CHEST.hu.clip(*window))).warnings[0]


@pytest.mark.parametrize("padding", [31744, 3071, 1072])
def test_padding_that_wrapped_round_is_air(padding):
    hu = CHEST.hu.copy()
    hu[9, 50, 75] = min(padding, 3071)  # metal
    scan = read_scan(replace(CHEST, hu=np.where(IS_OUTSIDE, np.int16(padding), hu)))
    assert np.array_equal(scan.hu, np.where(IS_OUTSIDE, -1024, hu)) and scan.warnings == ()


@pytest.mark.parametrize("labels", ["seg-lungs-LUNA16/seg-lungs-LUNA16", "masks"])
def test_a_data_sets_masks_are_not_scans(tmp_path, crop, labels):
    scan = write_scan(tmp_path / "subset0/1.3.6.mhd", crop.scan)
    write_scan(tmp_path / labels / "1.3.6.mhd", crop.scan, crop.labels)
    assert [case.path for case in find_cases(tmp_path)] == [scan]
