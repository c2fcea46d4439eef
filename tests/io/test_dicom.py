import os
import random
import shutil
import subprocess
import zipfile

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.encaps import itemize_fragment
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation
from support.dicom import ct_slices, enhanced, save
from support.scans import AXIAL_STEPS, BALL_MM, assert_has_ball, ball_volume

from nodulenet import read_scan
from nodulenet.core.errors import ScanError
from nodulenet.io.cases import find_cases
from nodulenet.io.dicom import files

HU, ORIGIN = ball_volume()


def series(steps=AXIAL_STEPS, shape=(20, 40, 34), **tags):
    return ct_slices(*ball_volume(steps, shape), steps, **tags)


def decoy(steps=AXIAL_STEPS, shape=(20, 40, 34), **tags):
    return ct_slices(np.full(shape, -700), ORIGIN, steps, **tags)


def assert_is_clean(scan, warning=None):
    assert np.array_equal(scan.hu, HU)
    assert_has_ball(scan)
    assert [warning in text for text in scan.warnings] == [True] if warning else scan.warnings == ()


@pytest.mark.slow
@pytest.mark.lowest_versions
def test_the_real_series_matches_simpleitk(shared, real_scan):
    folder = shared / "lidc/images/scan-0001"
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    assert np.array_equal(real_scan.hu.clip(-1024), sitk.GetArrayViewFromImage(image).clip(-1024))
    np.testing.assert_allclose(
        real_scan.grid.to_world([100.5, 20.5, 3.5]), image.TransformIndexToPhysicalPoint((3, 20, 100))
    )
    assert real_scan.id == "scan-0001" and real_scan.warnings == ()


def test_shuffled_nameless_nested_files_among_strays(tmp_path):
    slices = series(InstanceNumber=1)
    random.Random(0).shuffle(slices)
    folder = save(slices, tmp_path / "my scan é" / "a" / "b", "IM{}")
    (folder / "notes.txt").write_text("hello")
    (folder / "empty").touch()
    (folder / "._IM1").write_bytes(bytes(128) + b"DICM")
    scan = read_scan(tmp_path / "my scan é")
    assert_is_clean(scan)
    assert scan.id == "my scan é" and scan.slice_number(BALL_MM) == 10


def test_the_slice_number_is_the_instance_number(tmp_path):
    slices = series()
    for index, one in enumerate(slices):
        one.InstanceNumber = 120 - index
    assert read_scan(save(slices, tmp_path)).slice_number(BALL_MM) == 111


def test_zip_dicomdir_and_single_file(tmp_path):
    tags = {"StudyDate": "20200101", "StudyTime": "120000", "StudyID": "1", "SeriesNumber": 1}
    folder = save(series(**tags), tmp_path / "ct")
    archive = read_scan(shutil.make_archive(tmp_path / "packed.v2", "zip", tmp_path, "ct"))
    disc = FileSet()
    for path in folder.iterdir():
        disc.add(path)
    disc.write(tmp_path / "disc")
    save(decoy(shape=(60, 8, 8)), folder, "other{}")
    scans = [archive, read_scan(tmp_path / "disc/DICOMDIR"), read_scan(folder / "007.dcm")]
    for scan in scans:
        assert_is_clean(scan)
    assert [scan.id for scan in scans] == ["packed.v2", "disc", "ct"]


def test_files_without_a_preamble(tmp_path):
    for index, one in enumerate(series()):
        del one.file_meta
        one.save_as(tmp_path / str(index), implicit_vr=True, little_endian=True)
    assert_is_clean(read_scan(tmp_path))


RIVALS = {
    "scout": lambda: decoy(shape=(2, 8, 8), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
    "dose report": lambda: decoy(shape=(1, 8, 8), Modality="SR"),
    "thicker": lambda: decoy(AXIAL_STEPS * [[2.5], [1], [1]], (8, 40, 34)),
    "coronal": lambda: decoy(AXIAL_STEPS[[1, 0, 2]], (60, 20, 34)),
    "mip": lambda: decoy(AXIAL_STEPS / 2, (40, 8, 8), SeriesDescription="AX_MIP"),
    "abdomen": lambda: decoy(AXIAL_STEPS / 2, (40, 8, 8), SeriesDescription="Abdomen 1mm", BodyPartExamined="CHEST"),
    "pet": lambda: decoy(AXIAL_STEPS / 2, (40, 8, 8), Modality="PT"),
}


@pytest.mark.parametrize("rival", RIVALS)
def test_chooses_the_axial_chest_ct_and_says_so(tmp_path, rival):
    ours = series(SeriesDescription="Lung 2mm")
    scan = read_scan(save(RIVALS[rival]() + ours, tmp_path))
    assert_is_clean(scan)
    assert ours[0].SeriesInstanceUID in scan.notes[0]


def test_series_overrides_the_choice(tmp_path):
    thick = RIVALS["thicker"]()
    save(series() + thick, tmp_path)
    scan = read_scan(tmp_path, thick[0].SeriesInstanceUID)
    assert scan.grid.spacing[0] == 5 and "5 mm apart" in scan.warnings[0]
    with pytest.raises(ScanError, match=r"no DICOM series 1\.2"):
        read_scan(tmp_path, "1.2")


@pytest.mark.parametrize("other", [{"StudyInstanceUID": "2.25.7"}, {"PatientID": "other"}], ids=["study", "patient"])
def test_several_studies_are_never_reduced_to_one(tmp_path, other):
    save(series(), tmp_path / "apart/first/deep")
    save(series(**other), tmp_path / "apart/second/deep")
    save(series() + series(**other), tmp_path / "mixed")
    assert sorted(case.id for case in find_cases(tmp_path / "apart")) == ["first", "second"]
    assert len({case.id for case in find_cases(tmp_path / "mixed")}) == 2
    with pytest.raises(ScanError, match="holds 2 scans"):
        read_scan(tmp_path / "mixed")


def test_duplicates_and_a_scout_within_the_series(tmp_path):
    slices = series()
    assert_is_clean(read_scan(save(slices + slices[3:6], tmp_path / "twice")), "3 slices repeat")
    scout = decoy(AXIAL_STEPS[[1, 0, 2]], (1, 9, 9), SeriesInstanceUID=slices[0].SeriesInstanceUID)
    assert_is_clean(read_scan(save(scout + slices, tmp_path / "scout")), "another orientation")


@pytest.mark.parametrize("shift", [0, 0.7])
def test_two_acquisitions_are_not_interleaved(tmp_path, shift):
    first = series(AcquisitionNumber=1)
    tags = {"AcquisitionNumber": 2, "SeriesInstanceUID": first[0].SeriesInstanceUID}
    second = ct_slices(np.full_like(HU, -700), ORIGIN + np.array([0, 0, shift]), AXIAL_STEPS, **tags)
    assert_is_clean(read_scan(save(second + first, tmp_path)), "2 acquisitions")


@pytest.mark.parametrize("per_acquisition", [1, 4])
def test_acquisitions_that_follow_each_other_are_one_volume(tmp_path, per_acquisition):
    slices = series()
    for index, one in enumerate(slices):
        one.AcquisitionNumber = index // per_acquisition
    assert_is_clean(read_scan(save(slices, tmp_path)))


def rescaled():
    slices = series()
    for index, (one, plane) in enumerate(zip(slices, HU)):
        one.RescaleSlope, one.RescaleIntercept = 0.5 ** (index % 3), -10 * index
        one.set_pixel_data(((plane + 10 * index) * 2 ** (index % 3)).astype(np.int16), "MONOCHROME2", 16)
    return slices


@pytest.mark.parametrize("pack", [list, enhanced])
@pytest.mark.parametrize("compressed", [False, True])
def test_rescaling_by_slice_in_classic_and_enhanced_files(tmp_path, pack, compressed):
    slices = pack(rescaled()[::-1])
    for one in slices if compressed else ():
        one.compress(pydicom.uid.RLELossless)
    assert_is_clean(read_scan(save(slices, tmp_path)))


def test_padding_becomes_air(tmp_path):
    slices = series()
    for one, plane in zip(slices, HU + 1024):
        plane[:3, :3] = -2000
        one.set_pixel_data(plane.astype(np.uint16), "MONOCHROME2", 16)
        one.add_new("PixelPaddingValue", "US", 63536)
    assert (read_scan(save(slices, tmp_path)).hu[:, :3, :3] == -1024).all()


@pytest.mark.parametrize("command", ["dcmcjpeg", "dcmcjpls", "dcmcrle", "dcmconv +tb", "dcmconv +td"])
def test_transfer_syntaxes(tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip("DCMTK is not installed")
    for path in list(save(rescaled(), tmp_path).iterdir()):
        subprocess.run([*command.split(), path, path.with_suffix("")], check=True)
        path.unlink()
    assert_is_clean(read_scan(tmp_path))


@pytest.mark.parametrize(
    "steps",
    [
        AXIAL_STEPS * [[-1], [1], [-1]],
        AXIAL_STEPS * [[1], [-1], [-1]],
        [[0, 2, 0], [0, 0, -0.8], [1.1, 0, 0]],
        [[-2, 0, 0], [0, 0, -0.8], [0, 1.1, 0]],
        Rotation.from_euler("xyz", (25, -15, 40), degrees=True).apply(AXIAL_STEPS),
    ],
    ids=["feet first", "prone", "coronal", "sagittal", "oblique"],
)
def test_any_plane(tmp_path, steps):
    scan = read_scan(save(series(np.array(steps)), tmp_path))
    assert_has_ball(scan)
    assert scan.warnings == () and (scan.axial().grid.axes[:, ::-1].diagonal() > 0.6).all()


def test_gantry_tilt_comes_from_the_positions(tmp_path):
    steps = np.vstack([AXIAL_STEPS[0], Rotation.from_euler("x", 20, degrees=True).apply(AXIAL_STEPS[1:])])
    scan = read_scan(save(series(steps, GantryDetectorTilt=0), tmp_path))
    assert_has_ball(scan)
    assert "tilt of 20.0" in scan.warnings[0]
    np.testing.assert_allclose(scan.grid.axes @ scan.grid.axes.T, np.eye(3), atol=1e-5)


@pytest.mark.parametrize("missing", [[17], [3, 4, 5, 20, 21], range(21, 40, 2)], ids=["one", "several", "step doubles"])
def test_missing_slices_are_resampled(tmp_path, missing):
    slices = series(AXIAL_STEPS * [[0.5], [1], [1]], (40, 40, 34))
    scan = read_scan(save([one for index, one in enumerate(slices) if index not in missing], tmp_path))
    assert_has_ball(scan, 0.1)
    assert "missing or unevenly" in scan.warnings[0]


def test_a_wide_gap_is_refused_but_a_thick_series_is_not(tmp_path):
    slices = series()
    with pytest.raises(ScanError, match=r"missing between z = 123\.0 and 131\.0 mm"):
        read_scan(save(slices[:5] + slices[8:], tmp_path / "gap"))
    assert read_scan(save(slices[::4], tmp_path / "thick")).grid.spacing[0] == 8


def test_rounded_positions_raise_nothing(tmp_path):
    slices = series(AXIAL_STEPS * [[0.3125], [1], [1]], (64, 40, 34))
    for one in slices:
        one.ImagePositionPatient = [round(value, 1) for value in one.ImagePositionPatient]
    scan = read_scan(save(slices, tmp_path))
    assert_has_ball(scan, 0.1)
    assert scan.warnings == ()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: series(Modality="MR"), "modality MR"),
        (lambda: series()[:1], "single slice"),
        (lambda: series(RescaleIntercept=0), "offset by 1024"),
        (lambda: series(PixelSpacing=[0.001, 0.001]), "implausible"),
        (lambda: series(ImagePositionPatient=None), "ImagePositionPatient"),
        (lambda: series(Rows=60000, Columns=60000), "limit"),
    ],
)
def test_refusals(tmp_path, make, message):
    with pytest.raises(ScanError, match=message) as caught:
        read_scan(save(make(), tmp_path))
    assert str(tmp_path) in str(caught.value)


@pytest.mark.parametrize("length", [140, 400, 720, 2000])
def test_a_truncated_file_is_named(tmp_path, length):
    os.truncate(save(series(), tmp_path) / "019.dcm", length)
    with pytest.raises(ScanError, match=r"019\.dcm.*truncated"):
        read_scan(tmp_path)


def test_a_zips_size_is_checked_before_unpacking(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(2000))
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(ScanError, match="unpacks to"):
        read_scan(tmp_path / "big.zip")


def test_empty_slices_at_the_end_warn(tmp_path):
    os.truncate(save(series(), tmp_path) / "019.dcm", 0)
    assert "slices may be missing: «019.dcm»" in read_scan(tmp_path).warnings[0]


def test_acquisitions_that_overlap_a_little_are_joined_without_mixing(tmp_path):
    slices = series(AcquisitionNumber=1)
    tags = {"AcquisitionNumber": 2, "SeriesInstanceUID": slices[0].SeriesInstanceUID}
    later = ct_slices(np.full((6, 40, 34), -800), ORIGIN + 17.5 * AXIAL_STEPS[0], AXIAL_STEPS, **tags)
    for one in later[:2]:
        one.RescaleIntercept = 0
    assert_has_ball(read_scan(save(slices + later, tmp_path)), 0.2)


def test_a_slice_without_the_others_intercept_is_refused(tmp_path):
    slices = series()
    del slices[4].RescaleIntercept
    with pytest.raises(ScanError, match=r"004\.dcm' has no RescaleIntercept"):
        read_scan(save(slices, tmp_path))


def test_what_cannot_be_read_in_a_folder_does_not_vanish(tmp_path):
    save(series(), tmp_path / "good")
    (tmp_path / "old.tar.gz").touch()
    (tmp_path / "link.nii").symlink_to("nowhere")
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as archive:
        archive.writestr("ct.nii.gz", b"")
    assert sorted(case.id for case in find_cases(tmp_path)) == ["good", "link", "old.tar.gz", "packed"]


def _compressed(one, syntax, content, offsets):
    content += bytes(len(content) % 2)
    cut = len(content) // 4 * 2
    items = (np.array(offsets(cut), "<u4").tobytes(), content[:cut], content[cut:])
    one.add_new("PixelData", "OB", b"".join(map(itemize_fragment, items)))
    one["PixelData"].is_undefined_length, one.file_meta.TransferSyntaxUID = True, syntax


ENCODERS = {
    pydicom.uid.JPEGLosslessSV1: lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=16),
    pydicom.uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    pydicom.uid.JPEG2000Lossless: lambda values: imagecodecs.jpeg2k_encode(values, reversible=True, codecformat="j2k"),
}


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize(
    "offsets", [lambda cut: [0, cut + 8], lambda cut: [], lambda cut: [12]], ids=["each", "none", "wrong"]
)
def test_a_frame_in_two_fragments_whatever_the_offset_table_says(tmp_path, syntax, offsets):
    slices = series()
    expected = read_scan(save(slices, tmp_path)).hu
    for one in slices:
        _compressed(one, syntax, bytes(ENCODERS[syntax](one.pixel_array.view(np.uint16))), offsets)
    assert np.array_equal(read_scan(save(slices, tmp_path)).hu, expected)


def test_half_a_jpeg_is_refused_and_not_made_up(tmp_path):
    slices = series()
    content = bytes(ENCODERS[pydicom.uid.JPEGLosslessSV1](slices[3].pixel_array.view(np.uint16)))
    _compressed(slices[3], pydicom.uid.JPEGLosslessSV1, content[: len(content) // 2], lambda cut: [])
    with pytest.raises(ScanError, match="stop before its end"):
        read_scan(save(slices, tmp_path))
