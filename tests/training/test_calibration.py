"""What validation fits, against distributions whose answers are known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, logit

from nodulenet.core.nodule_outputs import Output
from nodulenet.evaluation.froc import RATES, Froc, ScanOutcome
from nodulenet.io.marks import Annotation, Prediction
from nodulenet.model.model_file import load_model
from nodulenet.training import calibration, fitting
from nodulenet.training.metrics import Measured
from nodulenet.training.search import Predicted


def froc(true_logits, false_logits, scans=100):
    return Froc(
        [
            ScanOutcome(expit(true), np.ones(len(true)), expit(false), len(true) + len(false), 0, 0)
            for true, false in zip(np.array_split(true_logits, scans), np.array_split(false_logits, scans))
        ]
    )


def test_platt_scaling_recovers_the_true_log_odds():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 20000)
    is_true = rng.random(len(logits)) < expit(1.7 * logits - 2)
    assert fitting.fit_scores(froc(logits[is_true], logits[~is_true])) == pytest.approx((1.7, -2), abs=0.1)


def test_each_threshold_gives_its_rate_of_false_positives():
    false = np.random.default_rng(0).normal(-3, 1, 1000)
    thresholds = fitting.fit_thresholds(froc(np.ones(80), false, scans=80), lowest=1e-6)
    assert [(expit(false) >= thresholds[rate]).sum() / 80 for rate in RATES] == list(RATES)


def test_the_grading_threshold_extends_the_tail_of_three_scans_false_marks():
    rng = np.random.default_rng(0)
    fits = [fitting.grading_logit(froc(np.ones(3), rng.exponential(0.5, 60), scans=3)) for _ in range(300)]
    assert 20 * np.exp(-np.mean(fits) / 0.5) == pytest.approx(fitting.GRADED_FALSE_POSITIVES, rel=0.2)
    assert fitting.grading_logit(froc(np.ones(3), np.zeros(9), scans=3)) is None


def sized(said_mm, true_mm):
    return [
        Measured(Annotation((0, 0, 0), true), SimpleNamespace(diameter_mm=said), 0.8)
        for said, true in zip(said_mm, true_mm)
    ]


def test_a_bias_in_size_is_undone_and_a_wrong_outline_does_not_count():
    true = np.geomspace(4, 25, 200)
    said = 10 * (true / 10) ** 0.9
    fit = fitting.fit_sizes(sized([*said, 30], [*true, 5]))
    ends = np.array(fit.diameters_mm)
    assert ends * fit.factors == pytest.approx(10 * (ends / 10) ** (1 / 0.9), rel=0.005)
    assert fitting.fit_sizes(sized(true, true)).factors == (1, 1)


def test_a_probability_that_was_learnt_from_balanced_classes_takes_the_real_prevalence():
    rng = np.random.default_rng(0)
    labels = np.arange(4000) % 2
    balanced = expit(2 * rng.normal(2 * labels - 1))  # the exact posterior of two unit normals at -1 and 1
    found = [
        Measured(Annotation((0, 0, 0), 8, values={"spiculated": label}), SimpleNamespace(spiculated=said), None)
        for label, said in zip(labels.tolist(), balanced)
    ]
    one_in_ten = [found[0].nodule] * 9 + [found[1].nodule]
    fit = fitting.fit_output(Output(name="spiculated", kind="probability"), found, one_in_ten)
    assert (fit.scale, *fit.biases) == pytest.approx((1, logit(0.1)), abs=0.1)


def case_with(*diameters_mm):
    return SimpleNamespace(
        nodules=[Annotation((100 * place, 0, 0), diameter) for place, diameter in enumerate(diameters_mm)],
        ignored=(),
        counts_false_marks=True,
        grid=SimpleNamespace(to_voxels=lambda centres: centres),
        is_unlabelled=lambda centres: np.zeros(len(centres), bool),
    )


@pytest.mark.parametrize(("validation_mm", "training_mm", "is_kept"), [(20, 20, False), (50, 20, True), (20, 50, True)])
def test_merging_is_kept_if_a_mass_is_found_in_parts_without_it(monkeypatch, validation_mm, training_mm, is_kept):
    def predict_cases(model, cases, ranks):
        def marks(nodule):
            is_in_parts = nodule.diameter_mm > 30 and not model.card.inference.merge_parts
            return [Prediction(nodule.center_mm, 0.9)] * (2 if is_in_parts else 1)

        return Predicted([[mark for nodule in case.nodules for mark in marks(nodule)] for case in cases], [], {}, 0.01)

    monkeypatch.setattr(calibration, "predict_cases", predict_cases)
    model = load_model()
    merging = model.card.inference.model_copy(update={"merge_parts": True})
    model = replace(model, card=model.card.model_copy(update={"inference": merging}))
    cases = [case_with(validation_mm, *[6] * 7)] * 3
    result = calibration.Validated(model, predict_cases(model, cases, None))
    result = calibration.with_useful_merging(result, cases, [case_with(), case_with(training_mm)], 1, None)
    assert result.model.card.inference.merge_parts == is_kept
