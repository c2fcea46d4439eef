"""`evaluate --data`, on results whose every fate is known."""

import json

import numpy as np
import pytest
from support.browser import opened
from support.dicom import save, slices_of
from support.labels import write_seg
from support.results import table
from support.scans import write_scan

from nodulenet.batch import predict_batch
from nodulenet.evaluation.intervals import of_difference, wilson
from nodulenet.evaluation.roc import roc_of
from nodulenet.jobs.job import Options

UNSEEN_MM = 5  # a listed lesion where there is none


@pytest.fixture(scope="module")
def scored(tmp_path_factory, chest, detector):
    """The first nodule is listed, the second is not, and a third is listed in clear lung."""
    root = tmp_path_factory.mktemp("scored")
    write_scan(root / "data/images/a.nii.gz", chest.scan)
    rows = [[*chest.centers_mm[0], 14, "<b>north</b>"], [*chest.centers_mm[0] + (0, 0, 22), UNSEEN_MM, "south"]]
    lines = ["seriesuid,coordX,coordY,coordZ,diameter_mm,site", *(",".join(["a", *map(str, row)]) for row in rows)]
    (root / "data/annotations.csv").write_text("\n".join(lines))
    predict_batch([root / "data/images"], root / "results", detector, Options(threshold=0.5))
    return root


def test_every_lesion_and_false_mark_has_a_row(cli, scored, chest, tmp_path):
    assert cli("evaluate", scored / "results", "--data", scored / "data", "-o", tmp_path)[0] == 0
    found, missed, false = table(tmp_path / "lesions.csv")
    assert [row["outcome"] for row in (found, missed, false)] == ["found", "missed", "false"]
    assert abs(float(found["size_error_mm"])) < 1 and float(found["probability"]) > 0.5 and found["site"]
    assert (missed["probability"], float(missed["diameter_mm"])) == ("", UNSEEN_MM)
    assert [float(false[f"coord{axis}"]) for axis in "XYZ"] == pytest.approx(chest.centers_mm[1], abs=1.5)
    groups = json.loads((tmp_path / "evaluation.json").read_text())["sensitivity_by"]
    assert {(row["group"], row["found"]) for row in groups["size"]} == {("under 6 mm", 0), ("10 to under 20 mm", 1)}
    assert [row["sensitivity"] for row in groups["site"]] == [1, 0] and {"lobe", "slice step"} <= groups.keys()


def test_no_mark_is_false_where_only_the_main_tumour_is_labelled(cli, scored, tmp_path):
    cli("evaluate", scored / "results", "--data", scored / "data", "--partly-labelled", "-o", tmp_path)
    assert [row["outcome"] for row in table(tmp_path / "lesions.csv")] == ["found", "missed"]


def test_outlines_in_a_segmentation_give_dice(cli, chest, detector, tmp_path):
    slices = slices_of(chest.scan)
    save(slices, tmp_path / "data/ct")
    write_seg(tmp_path / "data/seg.dcm", slices, {"Nodule": chest.labels == 1, "Scar": chest.labels == 2})
    predict_batch([tmp_path / "data"], tmp_path / "results", detector, Options(threshold=0.5))
    arguments = ("evaluate", tmp_path / "results", "--data", tmp_path / "data", "-o", tmp_path / "errors")
    status, _, error = cli(*arguments)
    assert status and "Scar" in error and "--labels" in error
    assert cli(*arguments, "--labels", "nodule")[0] == 0
    found, false = table(tmp_path / "errors/lesions.csv")
    mask = detector(tmp_path / "data/ct", 0.5).instance_mask()
    mark = mask == mask[chest.labels == 1].max()
    truth = chest.labels == 1
    assert float(found["dice"]) == pytest.approx(2 * (mark & truth).sum() / (mark.sum() + truth.sum()), abs=1e-3)
    assert false["outcome"] == "false"


def test_points_without_diameters(cli, scored, chest, tmp_path):
    write_scan(tmp_path / "data/images/a.nii.gz", chest.scan)
    x, y, z = chest.centers_mm[0] + (5.5, 0, 0)
    (tmp_path / "data/annotations.csv").write_text(f"SeriesInstanceUID,CoordX,CoordY,CoordZ,label\na,{x},{y},{z},1")
    assert cli("evaluate", scored / "results", "--data", tmp_path / "data", "-o", tmp_path)[0] == 0
    found = table(tmp_path / "lesions.csv")[0]
    assert (found["outcome"], found["diameter_mm"], found["size_error_mm"]) == ("found", "", "")


def test_four_of_four_is_not_certainty():
    assert wilson(1.0, 4) == pytest.approx([0.5101, 1.0], abs=1e-4)
    assert wilson(81 / 263, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe 1998, table I


def test_one_nodule_shows_no_model_to_be_better():
    assert of_difference(np.full(100, 0.43), 0.43, 1)[0] < 0 < of_difference(np.full(100, 0.43), 0.43, 50)[0]


def test_the_area_under_a_roc_is_the_share_of_pairs_in_order():
    random = np.random.default_rng(0)
    is_sick = random.random(60) < 0.4
    scores = (random.random(60) + 0.3 * is_sick).round(1)
    pairs = np.sign(scores[is_sick, None] - scores[~is_sick])
    assert roc_of(scores, is_sick).area == pytest.approx((pairs.mean() + 1) / 2)
    assert roc_of([0.1, 0.9], [True, True]) is None


@pytest.mark.slow
def test_the_page_pictures_the_errors(cli, scored, tmp_path):
    cli("evaluate", scored / "results", "--data", scored / "data", "-o", tmp_path)
    with opened((tmp_path / "errors.html").as_uri(), width=390) as page:
        assert "<b>north</b>" in page.inner_text("body")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert [page.locator(f"#{status} figure").count() for status in ("missed", "false")] == [1, 1]
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
