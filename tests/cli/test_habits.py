"""Ensembles, views and the user's own columns."""

import pytest
import torch
from support.results import table
from support.scans import write_scan

from nodulenet import Detector
from nodulenet.inference.ensemble import Ensemble
from nodulenet.io.model_header import BUNDLED
from nodulenet.model.model_file import load_model, save_model


@pytest.fixture(scope="module")
def doubter(tmp_path_factory):
    """The bundled model, less sure of everything."""
    model, path = load_model(), tmp_path_factory.mktemp("model") / "doubter.safetensors"
    calibration = model.card.calibration.model_copy(update={"intercept": model.card.calibration.intercept - 7})
    save_model(path, model.network, model.lungs, model.card.model_copy(update={"calibration": calibration}))
    return path


def test_two_models_are_an_ensemble_in_either_order(cli, detector, doubter, chest, tmp_path):
    scan = write_scan(tmp_path / "a.nii", chest.scan)
    alone = [sorted(each(scan, 0.01)[:2], key=lambda n: n.diameter_mm) for each in (detector, Detector.load(doubter))]
    means = sorted((first.probability + second.probability) / 2 for first, second in zip(*alone))
    assert alone[0][0].probability > alone[1][0].probability + 0.01
    for first, second in ((BUNDLED, doubter), (doubter, BUNDLED)):
        assert cli("predict", scan, "-o", tmp_path / "out", "--model", first, "--model", second)[0] == 0
        rows = table(tmp_path / "out/predictions.csv")[:2]
        assert sorted(float(row["probability"]) for row in rows) == pytest.approx(means, abs=1e-3)


def test_an_ensemble_of_one_model_twice_is_that_model(detector, chest):
    twice, once = Ensemble([detector, detector])(chest.scan), detector(chest.scan)
    assert [(n.center_mm, n.diameter_mm, n.lobe) for n in twice] == [(n.center_mm, n.diameter_mm, n.lobe) for n in once]


def test_other_views_give_a_new_result(cli, chest, tmp_path):
    scan = write_scan(tmp_path / "a.nii", chest.scan)
    scores = []
    for views in (1, 8):
        assert cli("predict", scan, "-o", tmp_path / "out", "--views", views)[0] == 0
        scores.append(torch.tensor([float(row["probability"]) for row in table(tmp_path / "out/predictions.csv")[:2]]))
    assert not torch.equal(*scores) and torch.allclose(*scores, atol=0.2)


def test_measure_keeps_the_users_columns(cli, chest, tmp_path):
    scan = write_scan(tmp_path / "a.nii", chest.scan)
    rows = [f"a,{x},{y},{z},{text},007" for (x, y, z), text in zip(chest.centers_mm, ("Иванов", "Müller"))]
    (tmp_path / "points.csv").write_text("\n".join(["seriesuid,coordX,coordY,coordZ,Reader,type", *rows]))
    assert cli("measure", scan, "--points", tmp_path / "points.csv", "-o", tmp_path / "out")[0] == 0
    written = table(tmp_path / "out/predictions.csv")
    assert [(row["Reader"], row["given_type"], row["type"]) for row in written] == [
        ("Иванов", "007", "solid"),
        ("Müller", "007", "solid"),
    ]
