import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.scans import write_scan

from nodulenet import read_scan
from nodulenet.core.errors import DataError, UsageError
from nodulenet.core.phantom import make_phantom
from nodulenet.io.datasets import read_dataset
from nodulenet.io.datasets.lidc_xml import read_consensus, series_of
from nodulenet.io.marks import read_annotations
from nodulenet.training.data import prepare_data

PHANTOM = make_phantom(5, (11, 8), (48, 60, 90), (2.0, 0.8, 1.2))
IDS = ["001", "002", "003"]


def write_table(root, ids=IDS, shift=0):
    marks = list(zip(PHANTOM.centers_mm + shift, PHANTOM.diameters_mm))
    rows = [f"{name},{x},{y},{z},{size}" for name in ids for (x, y, z), size in marks]
    (root / "annotations.csv").write_text("\n".join(["seriesuid,coordX,coordY,coordZ,diameter_mm", *rows]))


def folder(root, mask=None, table=True):
    for name in IDS:
        write_scan(root / f"images/{name}.mha", PHANTOM.scan)
        if mask is not None:
            write_scan(root / f"masks/{name}.nii.gz", PHANTOM.scan, mask.astype(np.uint8))
    if table:
        write_table(root)
    return []


def luna16(root):
    for fold, name in enumerate(IDS):
        write_scan(root / f"subset{fold}/{name}.mhd", PHANTOM.scan)
    write_table(root, [*IDS, "in a subset that was not downloaded"])
    return []


def monai(root, flip=(1, 1, 1)):
    boxes = [[*centre * flip, size, size, size] for centre, size in zip(PHANTOM.centers_mm, PHANTOM.diameters_mm)]
    items = [{"image": write_scan(root / f"{name}.nii.gz", PHANTOM.scan).name, "box": boxes} for name in IDS]
    (root / "list.json").write_text(json.dumps({"training": items[:2], "validation": items[2:]}))
    return [f"data.datalist={root}/list.json"]


def nndetection(root):
    for name in IDS:
        write_scan(root / f"raw_splitted/imagesTr/{name}_0000.nii.gz", PHANTOM.scan)
        write_scan(root / f"raw_splitted/labelsTr/{name}.nii.gz", PHANTOM.scan, PHANTOM.labels)
    return ["data.ball_masks=true"]


LAYOUTS = {
    "table alone": (folder, False),
    "instance masks": (lambda root: folder(root, (3 - PHANTOM.labels) % 3), True),
    "binary masks": (lambda root: folder(root, (PHANTOM.labels > 0) * 255), True),
    "masks alone": (lambda root: folder(root, PHANTOM.labels > 0, table=False), True),
    "luna16": (luna16, False),
    "monai": (monai, False),
    "monai in RAS": (lambda root: [*monai(root, (-1, -1, 1)), "data.box_frame=ras"], False),
    "nndetection": (nndetection, True),
}


@pytest.fixture
def prepare(tmp_path, smoke):
    def run(*overrides):
        config = smoke("data.format=auto", f"data.root={tmp_path}", *overrides)
        return prepare_data(config, read_dataset(config.data))

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_nodules(tmp_path, prepare, layout):
    make, has_masks = LAYOUTS[layout]
    data = prepare(*make(tmp_path))
    assert sorted(case.id for case in data.train + data.held_out) == IDS
    case = data.train[0]
    nodules = sorted(case.nodules, key=lambda nodule: -nodule.diameter_mm)
    np.testing.assert_allclose([nodule.center_mm for nodule in nodules], PHANTOM.centers_mm, atol=0.4)
    np.testing.assert_allclose([nodule.diameter_mm for nodule in nodules], PHANTOM.diameters_mm, rtol=0.05)
    for nodule in nodules:
        voxel = tuple(case.grid.to_voxels(nodule.center_mm).astype(int))
        assert case.hu()[voxel] > -100
        assert nodule.label == (case.labels()[voxel] if has_masks else None)


def test_luna16s_subsets_are_its_folds(tmp_path, prepare):
    luna16(tmp_path)
    assert [case.id for case in prepare("data.fold=2").held_out] == ["003"]


def test_the_check_names_every_problem_at_once(tmp_path, prepare):
    folder(tmp_path)
    write_table(tmp_path, ["001"], shift=500)
    shifted = PHANTOM.scan.grid.crop((0.5, 0, 0), PHANTOM.labels.shape)
    write_scan(tmp_path / "masks/002.nii.gz", replace(PHANTOM.scan, grid=shifted), PHANTOM.labels)
    (tmp_path / "cases.csv").write_text("seriesuid,patient,split\n001,a,train\n002,a,val\n003,b,train\n004,c,val")
    with pytest.raises(DataError) as caught:
        prepare()
    for problem in ("001: the nodule at", "002: the mask", "without an image: 004", "both sides of the split: a"):
        assert problem in str(caught.value)


def test_repeated_ids_and_a_blank_fold_are_errors(tmp_path, prepare):
    folder(tmp_path)
    write_scan(tmp_path / "images/001.nrrd", PHANTOM.scan)
    (tmp_path / "cases.csv").write_text("seriesuid,fold\n001,0\n002,1\n003,")
    with pytest.raises(DataError, match=r"(?s)more than one case: 001.*have none: 003"):
        prepare()


@pytest.mark.parametrize("slip", ["1", "001.MHD"])
def test_ids_that_nearly_match_are_an_error(tmp_path, prepare, slip):
    luna16(tmp_path)
    write_table(tmp_path, [slip, "002"])
    with pytest.raises(DataError, match=f"labels but no image: {slip}"):
        prepare()


def test_a_table_that_contradicts_the_masks(tmp_path, prepare):
    folder(tmp_path, PHANTOM.labels)
    table = tmp_path / "annotations.csv"
    right = table.read_text()
    table.write_text(right + "\n002,{},{},{},6".format(*PHANTOM.scan.grid.to_world((1, 1, 1))))
    assert prepare().notes[0] == "These cases list a nodule that is not in their mask: 002. Positions must be LPS."
    write_table(
        tmp_path, shift=np.array([0, 0, 12]) * -np.sign(PHANTOM.centers_mm - PHANTOM.scan.grid.to_world((12, 0, 0)))
    )
    with pytest.raises(DataError, match="not in their mask: 001, 002, 003"):
        prepare()
    table.write_text(re.sub(r",11(\.0)?\n", ",1.1\n", right))
    with pytest.raises(DataError, match=r"1\.1 mm in the table and 1[01](\.\d)? mm in the mask"):
        prepare()


def test_an_unknown_type_is_an_error(tmp_path, prepare):
    folder(tmp_path)
    (tmp_path / "annotations.csv").write_text("seriesuid,coordX,coordY,coordZ,diameter_mm,type\n001,0,0,0,5,subsolid")
    with pytest.raises(DataError, match=r"line 2.*'type' is 'subsolid'"):
        prepare()


@pytest.mark.parametrize(
    ("override", "message"), [("data.root=.", "data.format=auto"), ("data.fold=7", "data.fold is 7")]
)
def test_settings_that_do_not_fit_the_data(smoke, override, message):
    config = smoke(override)
    with pytest.raises(UsageError, match=message):
        prepare_data(config, read_dataset(config.data))


@pytest.mark.slow
def test_lidc_xml_gives_luna16s_nodules(shared):
    root = shared / "lidc"
    names = {
        line.split(",")[4]: line.split(",")[0] for line in (root / "cases.csv").read_text().split() if "scan" in line
    }
    published = read_annotations(root / "annotations.csv", with_values=True)
    readings = {names[uid]: path for path in (root / "xml").iterdir() if (uid := series_of(path))}
    assert len(readings) == 4
    for name, path in readings.items():
        grid = read_scan(next((root / "images").glob(f"{name}*"))).grid
        labels, nodules, ignored = read_consensus(path, grid, 3)
        assert len(nodules) == len(published.get(name, [])) == labels.max() and ignored
        for theirs in published.get(name, []):
            ours = min(nodules, key=lambda nodule: np.linalg.norm(np.subtract(nodule.center_mm, theirs.center_mm)))
            assert ours.diameter_mm == pytest.approx(theirs.diameter_mm, rel=0.1) and ours.type == theirs.type
            assert ours.center_mm == pytest.approx(theirs.center_mm, abs=1.5)


@pytest.mark.slow
def test_lidc_as_downloaded(shared, tmp_path, smoke):
    shutil.copytree(shared / "lidc/images/scan-0001", tmp_path / "LIDC-IDRI-0001/study/series")
    shutil.copytree(shared / "lidc/xml", tmp_path / "xml")
    (record,) = read_dataset(smoke("data.format=auto", f"data.root={tmp_path}").data).records
    (nodule,) = record.load().nodules
    assert record.patient == "LIDC-IDRI-0001" and nodule.center_mm == pytest.approx((56.2, 86.3, -115.9), abs=1.5)
