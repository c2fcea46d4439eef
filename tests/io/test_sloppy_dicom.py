"""Series as anonymisers, converters and scanners really leave them. Each reads as the clean one, or says why not."""

import copy
import subprocess
import warnings

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate
from pydicom.tag import Tag
from pydicom.uid import generate_uid
from support.dicom import ct_slices, save, slices_of
from support.scans import AXIAL_STEPS, assert_has_ball, ball_volume

from nodulenet import read_scan
from nodulenet.core.errors import ScanError
from nodulenet.core.phantom import make_phantom
from nodulenet.io.cases import find_cases

HU, ORIGIN = ball_volume()
SERIES = {"SeriesInstanceUID": "2.25.55"}


def series(hu=HU, shift=0.0, **tags):
    return ct_slices(hu, ORIGIN + np.array([0, 0, shift]), AXIAL_STEPS, **SERIES | tags)


def changed(slices, **tags):
    """Each tag's value is a function of the slice's index; one of None removes it."""
    for index, one in enumerate(slices):
        for keyword, value in tags.items():
            delattr(one, keyword) if value is None else setattr(one, keyword, value(index))
    return slices


def written_as(keyword, vr, content):
    slices = series()
    for one in slices:
        one[keyword] = RawDataElement(Tag(keyword), vr, len(content), content, 0, False, True)
        one.set_original_encoding(False, True, one._character_set)
    return slices


def stray(**tags):
    one = pydicom.Dataset()
    one.file_meta = copy.deepcopy(series()[0].file_meta)
    one.update({"SOPClassUID": pydicom.uid.RawDataStorage, "SOPInstanceUID": generate_uid(), "Modality": "OT"} | tags)
    return [one]


def picture(**tags):
    return changed(series(HU[:1, :9, :9], **tags), ImagePositionPatient=None, ImageOrientationPatient=None)


def encoded(syntax, encode):
    slices = series()
    for one in slices:
        one.PixelData = encapsulate([encode(one.pixel_array)])
        one["PixelData"].VR, one["PixelData"].is_undefined_length, one.file_meta.TransferSyntaxUID = "OB", True, syntax
    return slices


def new_uids(*keywords):
    return changed(series(), **dict.fromkeys(keywords, lambda _: generate_uid()))


OTHER = np.full_like(HU, -700)
KINDS = {
    "blank UIDs": (lambda: series(SeriesInstanceUID="", StudyInstanceUID="", FrameOfReferenceUID=""), None),
    "no series UID": (lambda: changed(series(), SeriesInstanceUID=None), None),
    "a series UID a file": (lambda: new_uids("SeriesInstanceUID"), "own SeriesInstanceUID"),
    "a study UID a file": (lambda: new_uids("StudyInstanceUID"), "own StudyInstanceUID"),
    "decimal commas": (lambda: written_as("PixelSpacing", "DS", b"0,8\\1,1 "), None),
    "commas between": (lambda: written_as("PixelSpacing", "DS", b"0.8,1.1 "), None),
    "text for numbers": (lambda: written_as("RescaleIntercept", "LO", b"-1024,0 "), None),
    "unknown VR": (lambda: written_as("PixelSpacing", "UN", b"0.8\\1.1 "), None),
    "binary VR": (lambda: written_as("PixelSpacing", "FD", np.array([0.8, 1.1]).tobytes()), None),
    "a stray object": (lambda: series() + stray(StudyInstanceUID="2.25.100") + stray(), None),
    "a picture in the series": (lambda: picture() + series(), None),
    "a picture beside it": (lambda: picture(SeriesInstanceUID="2.25.7") + series(), None),
    "no HighBit": (lambda: changed(series(), HighBit=None, PhotometricInterpretation=None), None),
    "HTJ2K": (lambda: encoded(pydicom.uid.HTJ2KLossless, lambda x: imagecodecs.htj2k_encode(x, reversible=True)), None),
    "marked lossy": (lambda: series(LossyImageCompression="01"), "compressed with loss"),
    "two kernels": (lambda: series(OTHER, ConvolutionKernel="B70") + series(ConvolutionKernel="B30"), "2 acquisitions"),
    "a pass numbered on": (
        lambda: series() + changed(series(OTHER, 1), InstanceNumber=lambda i: 40 - i),
        "2 acquisitions",
    ),
    "a pass numbered anew": (lambda: series(OTHER, 1) + series(), "2 acquisitions"),
    "a later pass": (
        lambda: series(OTHER, AcquisitionTime="101530") + series(AcquisitionTime="101500"),
        "2 acquisitions",
    ),
    "an iodine map": (lambda: series() + finer(RescaleType="MGML"), None),
    "virtual non-contrast": (lambda: series() + finer(ImageType=["DERIVED", "PRIMARY", "AXIAL", "VNC"]), None),
}


def finer(**tags):
    return ct_slices(OTHER.repeat(2, 0), ORIGIN, AXIAL_STEPS * [[0.5], [1], [1]], **tags)


@pytest.mark.parametrize("kind", KINDS)
def test_reads_as_the_clean_series(tmp_path, kind):
    if kind == "HTJ2K" and not hasattr(imagecodecs, "htj2k_encode"):
        pytest.skip("this imagecodecs reads HTJ2K, but cannot write it")
    make, warning = KINDS[kind]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        save(make(), tmp_path)
    scan = read_scan(tmp_path)
    assert np.array_equal(scan.hu, HU) and [warning in text for text in scan.warnings] == [True] * bool(warning)
    assert_has_ball(scan)


def test_one_file_stands_for_a_series_that_has_no_common_uid(tmp_path):
    assert np.array_equal(read_scan(save(new_uids("SeriesInstanceUID"), tmp_path) / "003.dcm").hu, HU)


def test_patients_with_blank_uids_stay_apart(tmp_path):
    for name in ("a", "b"):
        save(series(StudyInstanceUID="", SeriesInstanceUID="", PatientID=""), tmp_path / name)
    assert sorted(case.id for case in find_cases(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("overlap", [2, 6, 9])
def test_slices_that_overlap_nothing_are_kept(tmp_path, overlap):
    short = series(AcquisitionNumber=2)[: 5 + overlap]
    changed(short[5:], RescaleIntercept=lambda _: -900)
    assert np.array_equal(read_scan(save(short + series(AcquisitionNumber=1)[5:], tmp_path)).hu, HU)


def test_adjoining_parts_of_other_pixel_sizes_are_joined(tmp_path):
    steps = AXIAL_STEPS * [[1], [0.8], [0.8]]
    fine = ct_slices(*ball_volume(steps, (20, 50, 44)), steps, **SERIES)
    scan = read_scan(save(fine[:9] + series()[9:], tmp_path))
    assert "differ in pixel size" in scan.warnings[0] and len(scan.hu) == 20
    assert_has_ball(scan, 0.1)


def test_lungs_settle_which_series_is_the_chest(tmp_path):
    chest = make_phantom(0, (), (200, 200, 280), (4, 4, 4)).scan
    below = chest.grid.origin - (0, 0, 250)
    abdomen = ct_slices(chest.hu[:1].repeat(120, 0), below, chest.grid.steps * [[0.5], [1], [1]])
    scan = read_scan(save(abdomen + slices_of(chest), tmp_path / "both"))
    assert np.array_equal(scan.hu, chest.hu) and not any("beyond" in text for text in scan.warnings)
    halves = slices_of(chest)[:30] + slices_of(chest)[30:]
    assert "Lung beyond this series was not searched" in read_scan(save(halves, tmp_path / "halves")).warnings[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: series(RescaleType="MGML"), "RescaleType is 'MGML'"),
        (lambda: series() + series(OTHER), "two different images at each position"),
        (lambda: encoded(pydicom.uid.MPEG2MPML, bytes), r"transfer syntax 1\.2\.840\.10008\.1\.2\.4\.100 \(MPEG2"),
        (lambda: changed(series(), PixelSpacing=None), "no valid PixelSpacing"),
    ],
)
def test_a_refusal_names_the_cause_and_calls_nothing_damaged(tmp_path, make, message):
    with pytest.raises(ScanError, match=message) as caught:
        read_scan(save(make(), tmp_path))
    assert "damaged" not in str(caught.value) and "truncated" not in str(caught.value)


@pytest.mark.parametrize("command", ["dcmcjpeg", "dcmcjpls", "dcmcjpeg +el +sv 6"])
def test_signed_values_in_12_bits(tmp_path, command):
    slices = series(RescaleIntercept=0)
    for one, plane in zip(slices, HU):
        one.set_pixel_data(plane, "MONOCHROME2", 12)
    for path in list(save(slices, tmp_path).iterdir()):
        subprocess.run([*command.split(), path, path], check=True)
    assert np.array_equal(read_scan(tmp_path).hu, HU)


def test_lossy_jpeg_of_12_bits_is_read_with_a_warning(tmp_path):
    slices = series()
    for one, plane in zip(slices, HU):
        one.set_pixel_data((plane + 1024).astype(np.uint16), "MONOCHROME2", 12)
    for path in list(save(slices, tmp_path).iterdir()):
        subprocess.run(["dcmcjpeg", "+ee", "+un", "+q", "98", path, path], check=True)
    scan = read_scan(tmp_path)
    assert np.abs(scan.hu - HU).max() < 20 and "compressed with loss" in scan.warnings[0]
