import json

import numpy as np
import pytest

from nodulenet.evaluation.froc import MISSED, Froc, match_scan
from nodulenet.io.marks import Annotation, Prediction

HEADER = "seriesuid,coordX,coordY,coordZ,{}\n"


def mark(x, score):
    return Prediction((x, 0, 0), score)


def finding(x, diameter=4):
    return Annotation((x, 0, 0), diameter)


@pytest.mark.slow
def test_equals_the_challenges_script_on_deeplung(shared, cli, tmp_path):
    root = shared / "luna16"
    tables = ["--annotations", root / "annotations.csv", "--excluded", root / "annotations_excluded.csv"]
    status, out, _ = cli("evaluate", root / "deeplung_dpn26.tsv", *tables, "--scans", root / "seriesuids.csv", "--json")
    result = json.loads(out)
    assert status == 0 and round(result["cpm"], 6) == 0.841966
    assert np.round(result["sensitivities"], 6).tolist() == [
        0.692243,
        0.768971,
        0.823777,
        0.865093,
        0.892917,
        0.917369,
        0.93339,
    ]
    counts = ("marks", "true_positives", "false_positives", "false_negatives", "marks_on_excluded", "double_detections")
    assert [result[name] for name in counts] == [52708, 1136, 46078, 50, 5308, 186]
    assert 0.80 < result["cpm_interval"][0] < result["cpm"] < result["cpm_interval"][1] < 0.88
    assert sum(group["nodules"] for group in result["by_size"]) == 1186


def test_the_matching_rules():
    marks = [mark(1, 0.5), mark(-1, 0.7), mark(22, 0.9), mark(40, 0.8)]
    outcome = match_scan(marks, [finding(0), finding(2), finding(20)], [finding(0), finding(40)])
    assert outcome.nodule_scores.tolist() == [0.7, 0.5, MISSED]  # A mark on the very radius misses.
    assert (outcome.false_scores.tolist(), outcome.on_excluded, outcome.doubles) == ([0.9], 1, 1)
    assert match_scan([mark(9, 1.0)] * 99 + [mark(9, 0.5)] * 2, [], []).marks == 99


def test_a_curve_worked_by_hand():
    scan = match_scan([mark(0, 0.9), mark(9, 0.8), mark(20, 0.8), mark(30, 0.1)], [finding(0), finding(20)], [])
    froc = Froc([scan, match_scan([], [], [])])
    assert froc.sensitivities().tolist() == [0.625, 0.75, 1, 1, 1, 1, 1]
    assert froc.thresholds() == [0.9, 0.9, 0.8, 0.1, 0.1, 0.1, 0.1]


def test_crops_add_nodules_but_no_false_positives():
    crop = match_scan([mark(0, 0.3), mark(9, 0.9)], [finding(0)], [], is_whole=False)
    assert Froc([match_scan([mark(9, 0.5)], [], []), crop]).sensitivities().tolist() == [0, 0, 0, 1, 1, 1, 1]


@pytest.fixture
def evaluate(tmp_path, cli):
    def run(predictions, scans, *options):
        (tmp_path / "p.csv").write_text(HEADER.format("probability") + predictions)
        (tmp_path / "a.csv").write_text(HEADER.format("diameter_mm") + "a,0,0,0,5\nb,0,0,0,12\n")
        (tmp_path / "s.csv").write_text(scans)
        return cli(
            "evaluate", tmp_path / "p.csv", "--annotations", tmp_path / "a.csv", "--scans", tmp_path / "s.csv", *options
        )

    return run


def test_refuses_scans_outside_the_list(evaluate):
    status, _, error = evaluate("a,0,0,0,1\nstray,0,0,0,1", "a\nb")
    assert status == 1 and "stray" in error


def test_refuses_ids_that_lost_their_zeros(evaluate):
    status, _, error = evaluate("a,0,0,0,1", "a\n00b")
    assert status == 1 and "leading zeros, letter case or a suffix: b" in error


def test_refuses_a_scan_that_failed(evaluate):
    status, _, error = evaluate("a,0,0,0,1", "seriesuid,status\na,done\nb,failed")
    assert status == 1 and "could not be processed: b" in error


@pytest.mark.parametrize(("predictions", "cpm"), [("a,0,0,0,1", "0.500000"), ("", "0.000000")])
def test_warns_of_scans_without_predictions_and_draws(evaluate, tmp_path, predictions, cpm):
    status, out, error = evaluate(predictions, "a\nb\nc", "-o", tmp_path / "out")
    assert status == 0 and f"CPM {cpm}" in out and "of 3 scans have no prediction" in error
    assert (tmp_path / "out/froc.png").read_bytes().startswith(b"\x89PNG")


def tables(folder, **contents):
    for name, text in contents.items():
        (folder / f"{name}.csv").write_text(text)
    return [folder / f"{name}.csv" for name in contents]


def test_an_ignore_list_of_other_scans_warns_and_a_scan_may_be_called_mean(cli, tmp_path):
    head = "seriesuid,coordX,coordY,coordZ,"
    ours, true, excluded = tables(
        tmp_path,
        ours=f"{head}probability,type\nmean,1,2,3,0.9,solid",
        true=f"{head}diameter_mm\nmean,1,2,3,8",
        excluded=f"{head}diameter_mm\nanother,5,5,5,-1",
    )
    status, printed, errors = cli("evaluate", ours, "--annotations", true, "--excluded", excluded)
    assert status == 0 and "1 true positives" in printed and "names none of the scored scans" in errors


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        (
            "LNDbID,FindingID,x,y,z,DiamEq_Rad\n7,1,1,2,6,8",
            "seriesuid=LNDbID,coordX=x,coordY=y,coordZ=z,diameter_mm=DiamEq_Rad",
        ),
        ("SAMPLE_ID,coordX,coordY,coordZ,w,h,d\n7,1,2,6,4,4,12", "seriesuid=SAMPLE_ID,diameter_mm=w+h+d"),
    ],
)
def test_users_say_which_column_is_which(cli, tmp_path, table, columns):
    ours, true = tables(tmp_path, ours="seriesuid,coordX,coordY,coordZ,probability\n7,1,2,3,0.9", true=table)
    assert "--columns" in cli("evaluate", ours, "--annotations", true)[2]
    assert "1 true positives" in cli("evaluate", ours, "--annotations", true, "--columns", columns)[1]
