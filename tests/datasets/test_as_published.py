"""Labels in the forms that collections publish them in."""

import json

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import slicerio
from support.dicom import save, slices_of
from support.labels import ball, write_seg, write_structures
from support.scans import write_scan

from nodulenet import Findings, Scan
from nodulenet.core.config import DataConfig
from nodulenet.core.errors import DataError
from nodulenet.core.scan import Grid
from nodulenet.evaluation.lesions import score_scan
from nodulenet.io.datasets import read_dataset
from nodulenet.io.marks import Prediction
from nodulenet.reporting.outputs import write_results
from nodulenet.training.cache import TrainingCache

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


def _contoured(tmp_path, series, loops, kind="CLOSED_PLANAR", drawn_on=None):
    """The voxels of one structure. Each loop is a slice's index, and the corners of a rectangle in rows and columns."""
    path = write_structures(tmp_path / "rs.dcm", series, {"GTV": BALLS[:1]})
    file = pydicom.dcmread(path)
    contours = file.ROIContourSequence[0].ContourSequence[: len(loops)]
    for contour, (index, top, left, bottom, right) in zip(contours, loops):
        corners = [
            (index + 0.5, row, column) for row, column in ((top, left), (top, right), (bottom, right), (bottom, left))
        ]
        contour.ContourData = GRID.to_world(corners).round(3).ravel().tolist()
        contour.NumberOfContourPoints, contour.ContourGeometricType = 4, kind
    file.ROIContourSequence[0].ContourSequence = contours
    if drawn_on:
        study = pydicom.Dataset()
        study.RTReferencedSeriesSequence = [pydicom.Dataset()]
        study.RTReferencedSeriesSequence[0].SeriesInstanceUID = drawn_on
        file.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence = [study]
    file.save_as(path)
    return loaded(tmp_path)[0].labels > 0


@pytest.mark.parametrize("slices", [(5, 6, 35), (5, 20, 35), (5, 7, 9), (12,)])
def test_a_contour_belongs_to_the_slice_that_it_lies_on(tmp_path, series, slices):
    expected = np.zeros(GRID.shape, bool)
    expected[slices, 20:30, 40:52] = True
    assert np.array_equal(_contoured(tmp_path, series, [(index, 20, 40, 30, 52) for index in slices]), expected)


def test_contours_of_a_thicker_series_fill_its_slices(tmp_path, series):
    mask = _contoured(tmp_path, series, [(index, 20, 40, 30, 52) for index in (5, 8, 11, 29)], drawn_on="1.2.3")
    assert np.flatnonzero(mask.any((1, 2))).tolist() == [*range(4, 13), 28, 29, 30]


@pytest.mark.parametrize(
    ("kind", "second", "voxels"),
    [
        ("CLOSED_PLANAR", (22, 42, 26, 46), 100 - 16),
        ("CLOSED_PLANAR", (25, 45, 35, 55), 200 - 25),
        ("CLOSED_PLANAR", (20, 40, 30, 50), 100),
        ("CLOSEDPLANAR_XOR", (25, 45, 35, 55), 200 - 50),
    ],
    ids=["a hole", "overlapping", "repeated", "XOR"],
)
def test_two_contours_on_a_slice(tmp_path, series, kind, second, voxels):
    assert _contoured(tmp_path, series, [(5, 20, 40, 30, 50), (5, *second)], kind).sum() == voxels


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_structure_set_reads_as_in_rt_utils(tmp_path):
    rt_utils = pytest.importorskip("rt_utils")
    square = Grid((40, 100, 100), GRID.origin, np.diag([2.0, 0.8, 0.8])[:, ::-1])  # It mixes up rows and columns.
    mask = (FIRST | SECOND)[..., :100]
    series = slices_of(Scan(SCAN.hu[..., :100], square), StudyDate="20200101", StudyTime="", StudyID="1")
    save(series, tmp_path / "patient/ct")
    theirs = rt_utils.RTStructBuilder.create_new(str(tmp_path / "patient/ct"))
    theirs.add_roi(mask.transpose(1, 2, 0), name="GTV")
    theirs.save(str(tmp_path / "rs.dcm"))
    ours = loaded(tmp_path)[0].labels > 0
    reference = theirs.get_roi_mask_by_name("GTV").transpose(2, 0, 1)
    assert [(ours != each).sum() for each in (reference, mask)] == [0, 0]


def _slicer(root, segments, name="case.seg.nrrd", region=np.s_[:, :, :], zoom=1, has_values=True):
    """As 3D Slicer saves `segments`, which are names, layers, values and masks; `zoom` is its oversampling."""
    write_scan(root / "images/case.nii.gz", SCAN)
    layers = np.zeros((1 + max(layer for _, layer, *_ in segments), *GRID.shape), np.uint8)
    header = {"space": "right-anterior-superior", "encoding": "gzip"}
    for index, (title, layer, value, mask) in enumerate(segments):
        layers[layer][mask] = value
        keys = {"ID": f"Segment_{index}", "Name": title} | ({"Layer": layer, "LabelValue": value} if has_values else {})
        header |= {f"Segment{index}_{key}": str(text) for key, text in keys.items()}
    layers = np.kron(layers[(slice(None), *region)], np.ones((1, zoom, zoom, zoom), np.uint8))
    steps = (GRID.steps[::-1] / zoom * [-1, -1, 1]).tolist()
    header["space origin"] = GRID.to_world([(part.start or 0) + 0.5 / zoom for part in region]) * [-1, -1, 1]
    header["space directions"] = [[np.nan] * 3, *steps] if len(layers) > 1 else steps
    header["kinds"] = ["list"] * (len(layers) > 1) + ["domain"] * 3
    (root / "masks").mkdir()
    nrrd.write(str(root / "masks" / name), layers.transpose(0, 3, 2, 1) if len(layers) > 1 else layers[0].T, header)


@pytest.mark.parametrize(
    "how",
    [{}, {"name": "case.nrrd"}, {"region": np.s_[8:33, 20:80, 15:90]}, {"zoom": 2}, {"has_values": False}],
    ids=str,
)
def test_slicers_segmentations(tmp_path, how):
    _slicer(
        tmp_path, [("Segment_1", 0, 1, FIRST), ("Segment_2", 1, 1, SECOND), ("Segment_3", 2, 1, FIRST & SECOND)], **how
    )
    assert_has(*loaded(tmp_path))


def test_slicers_segments_are_chosen_by_name_also_where_they_overlap(tmp_path):
    lobe = ball(GRID, BALLS[0][0], 30)
    _slicer(tmp_path, [("lobe", 0, 1, lobe), ("lymph node", 0, 2, SECOND), ("nodule", 1, 1, FIRST)])
    with pytest.raises(DataError, match="1 'lobe', 2 'lymph node', 1 'nodule'"):
        loaded(tmp_path)
    with pytest.raises(DataError, match="chooses none"):
        loaded(tmp_path, "mass")
    assert_has(*loaded(tmp_path, "nodule"), BALLS[:1])


def test_a_slicer_segmentation_of_one_slice(tmp_path):
    _slicer(tmp_path, [("nodule", 0, 1, FIRST)], region=np.s_[15:16, 20:80, 15:90])
    assert np.array_equal(np.argwhere(loaded(tmp_path)[0].labels)[:, 1:], np.argwhere(FIRST[15]))


def test_our_segmentation_opens_in_slicers_reader_and_trains(tmp_path):
    findings = Findings("case", (), GRID, 0.1, "").with_added(SCAN, FIRST).with_added(SCAN, SECOND)
    write_results(tmp_path / "out", SCAN, findings, "slicer")
    theirs = slicerio.read_segmentation(str(tmp_path / "out/nodules.seg.nrrd"))
    assert [(each["name"], each["labelValue"]) for each in theirs["segments"]] == [("Nodule 1", 1), ("Nodule 2", 2)]
    assert theirs["segments"][0]["terminology"]["type"][2] == "Nodule"
    assert np.array_equal(theirs["voxels"].T, FIRST + 2 * SECOND)
    np.testing.assert_allclose(np.array(theirs["ijkToLPS"])[:3] @ [3, 2, 1, 1], GRID.to_world([1.5, 2.5, 3.5]))
    write_scan(tmp_path / "images/case.nii.gz", SCAN)
    (tmp_path / "masks").mkdir()
    (tmp_path / "out/nodules.seg.nrrd").rename(tmp_path / "masks/case.seg.nrrd")
    assert_has(*loaded(tmp_path))


def _nnunet(root, labels, mask):
    write_scan(root / "imagesTr/case_0000.nii.gz", SCAN)
    write_scan(root / "labelsTr/case.nii.gz", SCAN, mask.astype(np.uint8))
    (root / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "CT"}, "labels": {"background": 0, **labels}})
    )


def test_the_parts_of_an_nnunet_region_are_one_lesion(tmp_path):
    core = ball(GRID, BALLS[0][0], 8)
    _nnunet(tmp_path, {"whole tumour": [1, 2], "core": [2]}, FIRST * 1 + core + 2 * SECOND)
    assert_has(*loaded(tmp_path))
    assert sorted(round(nodule.diameter_mm) for nodule in loaded(tmp_path, "^core$")[0].nodules) == [8, 10]


def test_nnunets_ignore_label_teaches_nothing_and_makes_no_mark_false(tmp_path):
    mask = FIRST * 1
    mask[22:] = 2
    _nnunet(tmp_path, {"nodule": 1, "ignore": 2}, mask)
    (case,) = loaded(tmp_path)
    assert_has(case, BALLS[:1])
    places = [BALLS[0][0], BALLS[1][0], (25.0, -5.0, 110.0)]
    scored = score_scan(
        "case", [Prediction(place, 0.9) for place in places], case.nodules, (), case.labels, GRID, False
    )
    assert [(lesion.status, lesion.mark.center_mm) for lesion in scored.lesions] == [
        ("found", places[0]),
        ("false", places[2]),
    ]
    cached = TrainingCache(None, 1.0).case(read_dataset(DataConfig(root=tmp_path)).records[0])
    assert cached.is_unlabelled(cached.grid.to_voxels(places)).tolist() == [False, True, False]
    assert cached.nodules[0].label == 1


def test_an_outline_that_runs_into_the_ignore_label_teaches_no_mask(tmp_path):
    mask = FIRST * 1
    mask[16:] = 2
    _nnunet(tmp_path, {"nodule": 1, "ignore": 2}, mask)
    cached = TrainingCache(None, 1.0).case(read_dataset(DataConfig(root=tmp_path)).records[0])
    assert [nodule.label for nodule in cached.nodules] == [None]
