import json
import shutil
import subprocess
from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation
from support.dicom import ct_slices, enhanced, save, slices_of
from support.paths import ROOT
from support.scans import itk_image

from nodulenet import read_scan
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


SOURCES = {
    "classic": slices_of,
    "anonymised": lambda scan: slices_of(scan, PatientSex="U", PatientBirthDate="00000000", PatientName=""),
    "feet first": lambda scan: ct_slices(scan.hu, scan.grid.origin, scan.grid.steps * [[-1], [1], [-1]]),
    "tilted": tilted,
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
    assert_valid(tmp_path / "seg.dcm", tmp_path / "sr.dcm")


def test_no_finding_gives_no_segmentation(tmp_path, detector, crop):
    scan = read_scan(save(slices_of(crop.scan), tmp_path / "ct"))
    write_results(tmp_path, scan, replace(detector(scan), nodules=()), ["dicom"])
    assert not (tmp_path / "seg.dcm").exists() and b"No nodule was found" in (tmp_path / "sr.dcm").read_bytes()
    assert_valid(tmp_path / "sr.dcm")
