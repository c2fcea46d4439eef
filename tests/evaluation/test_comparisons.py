"""Paired comparisons of several models."""

import json

import numpy as np
import pytest
from scipy import stats

from nodulenet.evaluation.froc import Froc, match_scan
from nodulenet.evaluation.summary import paired_difference
from nodulenet.io.marks import Annotation, Prediction


def curve(is_found):
    """Each scan has one nodule and no false mark, so every sensitivity is the share that is found."""
    nodule, mark = Annotation((0, 0, 0), 8), Prediction((0, 0, 0), 0.9)
    return Froc([match_scan([mark] * bool(found), [nodule], []) for found in is_found])


@pytest.mark.parametrize(("gained", "lost"), [(22, 10), (16, 10), (14, 14)])
def test_the_p_value_is_near_mcnemars(gained, lost):
    old = np.array([0] * gained + [1] * lost + [1] * 150)
    new = np.array([1] * gained + [0] * lost + [1] * 150)
    paired = paired_difference(curve(old), curve(new))
    mcnemar = stats.chi2.sf((gained - lost) ** 2 / (gained + lost), 1)
    assert paired["p_value"] == pytest.approx(mcnemar, rel=0.3, abs=0.01)
    assert [each["difference"] for each in paired["by_rate"]] == pytest.approx([(gained - lost) / len(old)] * 7)
    assert (paired["p_value"] < 0.05) == (paired["difference_interval"][0] > 0)


def test_three_nodules_prove_nothing():
    paired = paired_difference(curve([1, 1, 0]), curve([1, 1, 1]))
    assert paired["p_value"] > 0.2 and paired["difference_interval"][0] < 0


def test_the_command_compares_every_pair(tmp_path, cli):
    (tmp_path / "truth.csv").write_text(
        "seriesuid,coordX,coordY,coordZ,diameter_mm\n" + "".join(f"s{n},0,0,0,8\n" for n in range(40))
    )
    counts = {"new": 38, "$old_$": 20, "_peer": 36}
    for name, count in counts.items():
        (tmp_path / name).mkdir()
        rows = "".join(f"s{n},0,0,0,0.9\n" for n in range(count))
        (tmp_path / name / "marks.csv").write_text(f"seriesuid,coordX,coordY,coordZ,probability\n{rows}")
    first, second, third = (tmp_path / name / "marks.csv" for name in counts)
    status, printed, _ = cli(
        "evaluate", first, second, "--against", third, "--annotations", tmp_path / "truth.csv", "-o", tmp_path
    )
    summary = json.loads((tmp_path / "evaluation.json").read_text())
    assert status == 0 and printed.count("p = ") == 3 and summary["against"]["other_cpm"] == pytest.approx(0.5)
    assert [model["cpm"] for model in summary["models"]] == pytest.approx([count / 40 for count in counts.values()])
    assert [(each["model"], each["other"], each["p_value"] < 0.05) for each in summary["comparisons"]] == [
        ("new/marks.csv", "$old_$/marks.csv", True),
        ("new/marks.csv", "_peer/marks.csv", False),
        ("$old_$/marks.csv", "_peer/marks.csv", True),
    ]
