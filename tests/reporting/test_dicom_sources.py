"""Results of scans that are stored in unusual ways, and of a nodule with a cavity."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from support.dicom import enhanced, save, slices_of
from support.labels import ball

from nodulenet import Findings, Scan, read_scan
from nodulenet.core.scan import Grid
from nodulenet.io.datasets.contours import structure_mask
from nodulenet.reporting.outputs import write_results

GRID = Grid((20, 50, 40), np.array([-20.0, -20.0, 100.0]), np.array([[0, 0, 2.0], [0, 0.8, 0], [1.0, 0, 0]]))
CENTRE = (0.0, 0.0, 114.0)
HOLLOW = ball(GRID, CENTRE, 22) & ~ball(GRID, (-5.0, 0.0, 114.0), 7) & ~ball(GRID, (5.0, 0.0, 114.0), 6)


def written(tmp_path, slices, outputs):
    scan = read_scan(save(slices, tmp_path / "ct"))
    findings = Findings("ct", (), scan.grid, 0.1, "0" * 64, source=scan.describe()).with_added(scan, scan.hu > -400)
    write_results(
        tmp_path / "out", scan, replace(findings, lung_mask=lambda: (scan.hu > -400).astype(np.uint8)), outputs
    )
    return tmp_path / "out"


def hollow_slices(**tags):
    return slices_of(Scan(np.where(HOLLOW, 0, -950).astype(np.int16), GRID), **tags)


@pytest.mark.parametrize("order", [1, -1])
def test_a_mask_overlays_a_multi_frame_file_in_itk(tmp_path, order):
    out = written(tmp_path, enhanced(hollow_slices()[::order]), "mask,lungs,json,slicer")
    image = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "ct/000.dcm"))
    for name in ("mask.nii.gz", "lungs.nii.gz", "nodules.seg.nrrd"):
        mask = sitk.ReadImage(out / name)
        assert np.array_equal(sitk.GetArrayFromImage(mask) > 0, image > image.min())
        assert mask[mask.TransformPhysicalPointToIndex((0.0, 0.0, 106.0))] == 1
    assert np.array_equal(Findings.load(out).lung_mask(), HOLLOW)


@pytest.mark.parametrize("stored", [list, enhanced])
@pytest.mark.parametrize("flag", ["00", "01"])
def test_the_seg_of_a_lossy_scan_says_so(tmp_path, stored, flag):
    slices = stored(hollow_slices())
    slices[-1].LossyImageCompression = flag
    assert pydicom.dcmread(written(tmp_path, slices, "dicom") / "seg.dcm").LossyImageCompression == flag


@pytest.mark.parametrize("stored", [list, lambda slices: enhanced(slices[::-1])], ids=["classic", "multi-frame"])
def test_holes_are_keyholes_and_each_contour_names_its_image(tmp_path, stored):
    slices = stored(hollow_slices())
    structures = pydicom.dcmread(written(tmp_path, slices, "rtstruct") / "rtstruct.dcm")
    contours = structures.ROIContourSequence[0].ContourSequence
    assert len(contours) == HOLLOW.any((1, 2)).sum()
    assert np.array_equal(structure_mask(structures, 1, GRID, False), HOLLOW)
    images = {one.SOPInstanceUID: one for one in slices}
    for contour in contours:
        (reference,) = contour.ContourImageSequence
        image = images[reference.ReferencedSOPInstanceUID]
        if len(slices) == 1:
            image = image.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1].PlanePositionSequence[0]
        assert contour.ContourData[2] == pytest.approx(image.ImagePositionPatient[2])
