"""Labels in the forms that collections publish them in."""

import json

import nibabel
import numpy as np
import pydicom
import pytest
from support.dicom import save, slices_of
from support.labels import ball, write_seg, write_structures
from support.scans import write_scan

from nodulenet import Scan
from nodulenet.core.config import DataConfig
from nodulenet.core.errors import DataError
from nodulenet.core.scan import Grid
from nodulenet.io.datasets import read_dataset

GRID = Grid((40, 100, 110), np.array([-60.0, -35.0, 100.0]), np.array([[0, 0, 2.0], [0, 0.8, 0], [1.1, 0, 0]]))
BALLS = [((-30.0, 10.0, 130.0), 16.0), ((25.0, -5.0, 155.0), 10.0)]
FIRST, SECOND = (ball(GRID, *each) for each in BALLS)
SCAN = Scan(np.where(FIRST | SECOND, 0, -850).astype(np.int16), GRID, "case")


def loaded(root, labels=None):
    dataset = read_dataset(DataConfig(root=root, labels=labels))
    assert not dataset.problems
    return [record.load() for record in dataset.records]


def assert_has(case, balls=BALLS):
    nodules = sorted(case.nodules, key=lambda nodule: -nodule.diameter_mm)
    assert len(nodules) == len(balls)
    for nodule, (centre, diameter) in zip(nodules, balls):
        assert nodule.center_mm == pytest.approx(centre, abs=0.3)
        assert nodule.diameter_mm == pytest.approx(diameter, abs=0.4)
        assert (case.labels == nodule.label)[ball(GRID, centre, diameter - 2)].all()


@pytest.fixture
def series(tmp_path):
    slices = slices_of(SCAN)
    save(slices, tmp_path / "patient/ct")
    return slices


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_segmentation_anywhere_in_the_folder(tmp_path, series, kind):
    write_seg(tmp_path / "elsewhere/deep/1", series, {"Nodule 1": FIRST, "Nodule 2": SECOND}, kind)
    assert_has(*loaded(tmp_path))
    assert_has(*loaded(tmp_path, "nodule 2"), BALLS[1:])
    assert_has(*loaded(tmp_path, "1"), BALLS[:1])


def test_a_segmentation_goes_to_the_series_that_it_refers_to(tmp_path, series):
    thin = slices_of(Scan(SCAN.hu[:39], GRID.crop((0, 0, 0), (39, 100, 110)), "thin"))
    save(thin, tmp_path / "patient/other")
    write_seg(tmp_path / "seg.dcm", thin, {"Mass": FIRST[:39]})
    dataset = read_dataset(DataConfig(root=tmp_path))
    assert [record.id for record in dataset.records] == [thin[0].SeriesInstanceUID]
    assert dataset.notes == ["1 CT series have no labels, and are left out."]


def test_a_segmentation_as_older_tools_wrote_it(tmp_path, series):
    path = write_seg(tmp_path / "seg.dcm", series, {"Tumor": FIRST | SECOND})
    seg = pydicom.dcmread(path)
    again = pydicom.Dataset()
    again.StudyInstanceUID, again.ReferencedSeriesSequence = "2.25.7", seg.ReferencedSeriesSequence
    seg.StudiesContainingOtherReferencedInstancesSequence = [again]
    del seg.DimensionIndexSequence[0]
    assert "SegmentIdentificationSequence" in seg.SharedFunctionalGroupsSequence[0]
    for frame in seg.PerFrameFunctionalGroupsSequence:
        frame.FrameContentSequence[0].DimensionIndexValues = frame.FrameContentSequence[0].DimensionIndexValues[1]
    seg.save_as(path)
    assert_has(*loaded(tmp_path))


def test_several_readers_outlines_become_one_lesion(tmp_path, series):
    for reader, diameter in enumerate((13, 16, 19)):
        write_seg(tmp_path / f"reader{reader}.dcm", series, {"Nodule": ball(GRID, BALLS[0][0], diameter)})
    assert_has(*loaded(tmp_path), BALLS[:1])


def test_a_structure_set_with_organs_needs_a_choice(tmp_path, series):
    write_structures(tmp_path / "rs.dcm", series, {"Heart": [((0, 10, 140), 30)], "GTV-1": BALLS})
    with pytest.raises(DataError, match=r"5 'Heart', 6 'GTV-1'"):
        loaded(tmp_path)
    with pytest.raises(DataError, match=r"chooses none.*Heart"):
        loaded(tmp_path, "tumour")
    assert_has(*loaded(tmp_path, "gtv"))


def test_a_contour_inside_another_is_a_hole(tmp_path, series):
    centre = BALLS[0][0]
    write_structures(tmp_path / "rs.dcm", series, {"Tumor": [(centre, 20), (centre, 10)]})
    (case,) = loaded(tmp_path)
    assert not case.labels[ball(GRID, centre, 9)].any()
    assert np.count_nonzero(case.labels) * GRID.voxel_volume == pytest.approx(np.pi / 6 * 7000, rel=0.03)


def test_a_bad_label_file_is_named_and_stops_nothing(cli, tmp_path, series):
    write_structures(tmp_path / "good.dcm", series, {"Tumor": BALLS})
    other = slices_of(SCAN, FrameOfReferenceUID="2.25.9")
    save(other, tmp_path / "second")
    bad = pydicom.dcmread(write_structures(tmp_path / "bad.dcm", other, {"Tumor": BALLS}))
    del bad.StructureSetROISequence
    bad.save_as(tmp_path / "bad.dcm")
    dataset = read_dataset(DataConfig(root=tmp_path))
    assert len(dataset.records) == 1 and "bad.dcm: it is damaged" in dataset.notes[0]


def test_the_published_segmentation_is_one_reader_of_the_published_tumour(shared, tmp_path):
    from nodulenet import read_scan

    seg = pydicom.dcmread(shared / "clinic/published/qin-lung-01-0013.seg.dcm")
    scan = read_scan(next(shared.glob("clinic/images/qin-lung-01-0013*")))
    save(slices_of(scan, FrameOfReferenceUID=seg.FrameOfReferenceUID), tmp_path / "ct")
    seg.save_as(tmp_path / "seg.dcm")
    (case,) = loaded(tmp_path)
    (tumour,) = case.nodules
    assert tumour.center_mm == pytest.approx((-58.2, -155.3, 253.7), abs=2.5)
    assert tumour.diameter_mm == pytest.approx(46.25, abs=2.5)


def with_mask(root, mask, scan=SCAN):
    write_scan(root / "images/case.nii", SCAN)
    return write_scan(root / "masks/case.nii", scan, mask.astype(np.uint8))


def test_a_mask_of_classes_never_merges_nodules(tmp_path):
    with_mask(tmp_path, 2 * (FIRST | SECOND) + ball(GRID, (0, 20, 110), 5))
    with pytest.raises(DataError, match="they are classes"):
        loaded(tmp_path)
    assert_has(*loaded(tmp_path, "2"))


def test_lungs_in_a_mask_are_no_lesion(tmp_path):
    with_mask(tmp_path, 1 + (FIRST | SECOND))
    with pytest.raises(DataError, match="it is an organ"):
        loaded(tmp_path)
    assert_has(*loaded(tmp_path, "2"))


def test_a_cropped_mask_keeps_its_place(tmp_path):
    part = (FIRST + 2 * SECOND)[8:33, 20:80, 10:95]
    with_mask(tmp_path, part, Scan(part, GRID.crop((8, 20, 10), part.shape), "part"))
    assert_has(*loaded(tmp_path))


def test_labels_stored_with_a_scale(tmp_path):
    path = with_mask(tmp_path, FIRST + 2 * SECOND)
    image = nibabel.load(path, mmap=False)
    nibabel.Nifti1Image(image.get_fdata(), image.affine, dtype=np.int16).to_filename(path)
    assert nibabel.load(path).dataobj.slope != 1
    assert_has(*loaded(tmp_path))


@pytest.mark.parametrize(
    ("suffix", "description"),
    [
        ("", {"modality": {"0": "CT"}, "labels": {"0": "background", "1": "cancer"}}),
        ("_0001", {"channel_names": {"0": "PET", "1": "CT"}, "labels": {"background": 0, "tumour": 1}}),
    ],
)
def test_decathlon_and_nnunet_folders(tmp_path, suffix, description):
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    for part, name in (("Tr", "a"), ("Ts", "b")):
        write_scan(tmp_path / f"images{part}/{name}{suffix}.nii.gz", SCAN)
        write_scan(tmp_path / f"labels{part}/{name}.nii.gz", SCAN, np.uint8(FIRST | SECOND))
    write_scan(tmp_path / f"imagesTs/unlabelled{suffix}.nii.gz", SCAN)
    if suffix:
        write_scan(tmp_path / "imagesTr/a_0000.nii.gz", SCAN, SCAN.hu * 0)
    (tmp_path / "imagesTr/._a.nii.gz").write_bytes(bytes(120))
    records = read_dataset(DataConfig(root=tmp_path)).records
    assert [(record.id, record.split) for record in records] == [("a", None), ("b", "test")]
    for case in loaded(tmp_path):
        assert_has(case)
        assert case.scan.hu.min() == -850


def test_nndetection_keeps_its_classes(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"0": "benign", "1": "malignant"}}))
    write_scan(tmp_path / "raw_splitted/imagesTr/a_0000.nii.gz", SCAN)
    mask = FIRST + 2 * SECOND
    mask[15, 56, 34:38] = 1  # Perfect balls would be taken for stand-ins.
    write_scan(tmp_path / "raw_splitted/labelsTr/a.nii.gz", SCAN, np.uint8(mask))
    (tmp_path / "raw_splitted/labelsTr/a.json").write_text(json.dumps({"instances": {"1": 1, "2": 0}}))
    (case,) = loaded(tmp_path)
    assert [nodule.values["class"] for nodule in case.nodules] == ["malignant", "benign"]
    (nodule,) = loaded(tmp_path, "benign")[0].nodules
    assert nodule.center_mm == pytest.approx(BALLS[1][0], abs=0.3)
