import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.sr.codedict import codes
from scipy.spatial.transform import Rotation
from support.dicom import ct_slices, enhanced, save, slices_of
from support.paths import ROOT
from support.scans import itk_image

from nodulenet import Findings, read_scan
from nodulenet.reporting.outputs import write_results


@pytest.fixture(scope="module")
def written(tmp_path_factory, detector, crop):
    folder = tmp_path_factory.mktemp("written")
    image = sitk.DICOMOrient(itk_image(crop.scan.hu, crop.scan.grid.origin, crop.scan.grid.steps), "PIR")
    scan = read_scan(image)
    return folder, image, write_results(folder, scan, detector(scan), ("json", "mask", "slicer", "dicom"))


def test_the_mask_lies_on_the_inputs_grid(written, crop):
    folder, image, _ = written
    mask, shapes = sitk.ReadImage(folder / "mask.nii.gz"), sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(mask)
    assert mask.GetSize() == image.GetSize() and mask.IsSameImageGeometryAs(image, 1e-4)
    assert shapes.GetCentroid(1) == pytest.approx(crop.centers_mm[0], abs=0.7)


def test_every_field_of_the_json_is_documented(written, crop):
    result, page = json.loads((written[0] / "nodules.json").read_text()), (ROOT / "docs/results.md").read_text()
    assert result["schema_version"] == 1 and "not DICOM" in result["notes"][-1]
    assert result["nodules"][0]["center_mm"] == pytest.approx(crop.centers_mm[0], abs=0.6)
    assert [key for key in (*result, *result["input"], *result["nodules"][0]) if f"`{key}`" not in page] == []


def test_slicer_markups(written, crop):
    box = json.loads((written[0] / "nodules.mrk.json").read_text())["markups"][0]
    assert (box["type"], box["coordinateSystem"], box["controlPoints"][0]["position"]) == ("ROI", "LPS", box["center"])
    assert box["center"] == pytest.approx(crop.centers_mm[0], abs=1.2) and box["size"] == pytest.approx(
        [11.5] * 3, abs=3
    )


def segment_centre(segmentation, number):
    """From the frames' own positions, with pydicom alone."""
    shared, points = segmentation.SharedFunctionalGroupsSequence[0], []
    along_row, along_column = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    steps = np.stack([along_column, along_row]) * np.reshape(shared.PixelMeasuresSequence[0].PixelSpacing, (2, 1))
    for frame, pixels in zip(segmentation.PerFrameFunctionalGroupsSequence, segmentation.pixel_array):
        (segment,) = frame.get("SegmentIdentificationSequence") or shared.SegmentIdentificationSequence
        if segment.ReferencedSegmentNumber == number:
            points.append(np.argwhere(pixels) @ steps + frame.PlanePositionSequence[0].ImagePositionPatient)
    return np.concatenate(points).mean(0)


def assert_valid(*paths):
    for path in paths if shutil.which("dciodvfy") else ():
        report = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr
        assert "Error" not in report, report


def tilted(scan):
    steps = np.vstack([scan.grid.steps[0], Rotation.from_euler("x", 8, degrees=True).apply(scan.grid.steps[1:])])
    return ct_slices(scan.hu, scan.grid.origin, steps)


def with_noisy_orientation(scan):
    slices = slices_of(scan)
    for index, one in enumerate(slices):
        one.ImageOrientationPatient = ["1", "0", f"{index % 2 * 1e-9:.9f}", "0", "1", "0"]
    return slices


NAMES = ("Yamada^Tarou=山田^太郎", "Hong^Gildong=洪^吉洞=홍^길동")
SOURCES = {
    "classic": slices_of,
    "anonymised": lambda scan: slices_of(scan, PatientSex="U", PatientBirthDate="00000000", PatientName=""),
    "feet first": lambda scan: ct_slices(scan.hu, scan.grid.origin, scan.grid.steps * [[-1], [1], [-1]]),
    "tilted": tilted,
    "japanese": lambda scan: slices_of(scan, SpecificCharacterSet=["", "ISO 2022 IR 87"], PatientName=NAMES[0]),
    "korean": lambda scan: slices_of(scan, SpecificCharacterSet=["", "ISO 2022 IR 149"], PatientName=NAMES[1]),
    "noisy orientation": with_noisy_orientation,
    "blank UIDs": lambda scan: slices_of(scan, FrameOfReferenceUID="", StudyInstanceUID="", SeriesInstanceUID=""),
    "wrong step": lambda scan: slices_of(scan, SpacingBetweenSlices=5),
    "missing slice": lambda scan: [one for index, one in enumerate(slices_of(scan)) if index != 2],
    "enhanced": lambda scan: enhanced(slices_of(scan)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_segmentation_and_report_read_back(tmp_path, detector, crop, source):
    scan = read_scan(save(SOURCES[source](crop.scan), tmp_path / "ct"))
    findings = write_results(tmp_path, scan, detector(scan, 0), ["dicom"])
    segmentation = pydicom.dcmread(tmp_path / "seg.dcm")
    groups = hd.sr.srread(tmp_path / "sr.dcm").content.get_volumetric_roi_measurement_groups()
    for nodule, segment, group in zip(findings, segmentation.SegmentSequence, groups, strict=True):
        voxels = np.argwhere(findings.instance_mask() == nodule.label) + 0.5
        assert segment_centre(segmentation, nodule.label) == pytest.approx(scan.grid.to_world(voxels.mean(0)), abs=0.01)
        assert segment.TrackingUID == group.tracking_uid and group.referenced_segment.referenced_segment_numbers == [
            nodule.label
        ]
        values = {measurement.name.value: measurement.value for measurement in group.get_measurements()}
        assert (values["118565006"], values["103339001"]) == (nodule.volume_mm3, nodule.long_axis_mm)
    assert len(findings) >= 1
    for name in ("seg.dcm", "sr.dcm"):
        assert pydicom.dcmread(tmp_path / name).PatientName == scan.dicom.headers[0].PatientName
    assert_valid(tmp_path / "seg.dcm", tmp_path / "sr.dcm")


def test_the_report_says_what_was_measured_how_and_where(tmp_path, detector, chest):
    scan = read_scan(save(slices_of(chest.scan, PatientAge="065Y", PatientSex="F"), tmp_path / "ct"))
    found = detector(scan)[:1]
    (nodule,) = write_results(
        tmp_path, scan, found.with_changed(found[0].id, outputs={"margin": 2.5, "kind": "lobed"}), "dicom,rtstruct"
    )
    report = hd.sr.srread(tmp_path / "sr.dcm")
    (group,) = report.content.get_volumetric_roi_measurement_groups()
    diameters = {each.method.meaning: each.value for each in group.get_measurements(name=codes.SCT.Diameter)}
    assert sorted(diameters.values()) == sorted([nodule.diameter_mm, nodule.mean_diameter_mm]) and len(diameters) == 2
    values = {each.name.meaning: each.value for each in group.get_measurements()}
    assert values["margin"] == 2.5 and pytest.approx(100 * nodule.brock_risk) in values.values()
    words = str(report).lower()
    assert all(text in words for text in ("lobed", "lobe of", "image library"))

    (long_axis,) = group.get_measurements(name=codes.SCT.LongAxis)
    (line,) = long_axis[0].ContentSequence
    uid = line.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID
    (index,) = (index for index, header in enumerate(scan.dicom.headers) if header.SOPInstanceUID == uid)
    ends = scan.grid.to_world([[index + 0.5, row, column] for column, row in np.reshape(line.GraphicData, (2, 2))])
    assert np.linalg.norm(ends - chest.centers_mm[0], axis=1) == pytest.approx([7, 7], abs=1)

    contours = pydicom.dcmread(tmp_path / "rtstruct.dcm").ROIContourSequence[0].ContourSequence
    points = np.concatenate([np.reshape(each.ContourData, (-1, 3)) for each in contours])
    assert np.linalg.norm(points - chest.centers_mm[0], axis=1) == pytest.approx(7, abs=1.2)
    assert_valid(tmp_path / "sr.dcm", tmp_path / "rtstruct.dcm")


def test_no_finding_gives_no_segmentation(tmp_path, detector, crop):
    scan = read_scan(save(slices_of(crop.scan), tmp_path / "ct"))
    for nodules in (detector(scan).nodules, ()):
        write_results(tmp_path, scan, replace(detector(scan), nodules=nodules), ["dicom"])
    assert not (tmp_path / "seg.dcm").exists() and b"No nodule was found" in (tmp_path / "sr.dcm").read_bytes()
    assert_valid(tmp_path / "sr.dcm")


@pytest.mark.parametrize("source", ["wrong step", "tilted", "enhanced", "feet first"])
def test_dcmqi_reads_the_true_volume(tmp_path, detector, crop, source):
    scan = read_scan(save(SOURCES[source](crop.scan), tmp_path / "ct"))
    (nodule,) = write_results(tmp_path, scan, detector(scan)[:1], ["dicom"])
    command = [Path(sys.executable).with_name("segimage2itkimage"), "--inputDICOM", tmp_path / "seg.dcm"]
    subprocess.run([*command, "--outputDirectory", tmp_path], check=True, capture_output=True)
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(sitk.ReadImage(tmp_path / "1.nrrd"))
    assert shapes.GetPhysicalSize(1) == pytest.approx(nodule.volume_mm3, rel=0.01)
    assert shapes.GetCentroid(1) == pytest.approx(nodule.center_mm, abs=0.6)


def own_uids(folder, scan, findings):
    write_results(folder, scan, findings, ["dicom"])
    elements = [element for name in ("seg.dcm", "sr.dcm") for element in pydicom.dcmread(folder / name).iterall()]
    return [(element.keyword, element.value) for element in elements if element.VR == "UI"]


def test_uids_follow_from_the_content(tmp_path, detector, crop):
    scan = read_scan(save(slices_of(crop.scan), tmp_path / "ct"))
    findings = detector(scan)
    first = own_uids(tmp_path, scan, findings)
    findings.save(tmp_path)
    assert own_uids(tmp_path, scan, detector(scan)) == first == own_uids(tmp_path, scan, Findings.load(tmp_path))
    other_scan = read_scan(save(slices_of(crop.scan), tmp_path / "other"))
    retyped, other_model = (
        findings.with_changed(findings[0].id, type="non-solid"),
        replace(findings, model_sha256="a" * 64),
    )
    for changed in ((scan, retyped), (scan, other_model), (other_scan, findings)):
        assert "SOPInstanceUID" not in dict(set(own_uids(tmp_path, *changed)) & set(first))


def test_an_output_that_fails_costs_no_other(tmp_path, cli, crop, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hd.seg, "Segmentation", None)
        command = [
            "predict",
            save(slices_of(crop.scan), tmp_path / "ct"),
            "-o",
            tmp_path / "out",
            "--write",
            "csv,json,dicom",
        ]
        status, _, errors = cli(*command)
    assert status == 1 and "seg.dcm and sr.dcm could not be written" in errors
    assert "could not be written" in Findings.load(tmp_path / "out/ct").warnings[0]
    assert "\nct," in (tmp_path / "out/predictions.csv").read_text()
    assert cli(*command)[0] == 0 and Findings.load(tmp_path / "out/ct").warnings == ()
