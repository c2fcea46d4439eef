"""Every limit of both tables, from either side. Sizes are tenths of a millimetre."""

from dataclasses import replace

import pytest
from support.paths import RELEASE_1

from nodulenet import NOTICE, Findings
from nodulenet.assessment import fleischner, lung_rads
from nodulenet.assessment.guidelines import graded, graded_with_faint, regraded
from nodulenet.assessment.history import Sighting
from nodulenet.followup.growth import growth_between

S, P, N = "solid", "part-solid", "non-solid"
FINDINGS = replace(Findings.load(RELEASE_1 / "results/chest"), lungs_wholly_searched=True)


def category(*history):
    return lung_rads.grade_nodule([Sighting(*sighting) for sighting in history]).category


@pytest.mark.parametrize(
    ("kind", "is_new", "limit", "below", "at"),
    [
        *[(S, False, 60, "2", "3"), (S, False, 80, "3", "4A"), (S, False, 150, "4A", "4B")],
        *[(S, True, 40, "2", "3"), (S, True, 60, "3", "4A"), (S, True, 80, "4A", "4B")],
        *[(P, False, 60, "2", "3"), (P, True, 60, "3", "4A"), (N, False, 300, "2", "3"), (N, True, 300, "2", "3")],
    ],
)
def test_lung_rads_by_size(kind, is_new, limit, below, at):
    assert [category((kind, size, 20, 0, is_new)) for size in (limit - 1, limit)] == [below, at]


@pytest.mark.parametrize(
    ("is_new", "limit", "below", "at"), [(False, 60, "3", "4A"), (False, 80, "4A", "4B"), (True, 40, "4A", "4B")]
)
def test_lung_rads_by_solid_component(is_new, limit, below, at):
    assert [category((P, 140, core, 0, is_new)) for core in (limit - 1, limit)] == [below, at]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([(S, 40, 40, 0), (S, 55, 55, 365)], "2"),  # 1.5 mm is not growth
        ([(S, 40, 40, 0), (S, 56, 56, 365)], "4A"),
        ([(S, 40, 40, 0), (S, 56, 56, 730)], "2"),
        ([(S, 60, 60, 0), (S, 79, 79, 180)], "4A"),
        ([(S, 60, 60, 0), (S, 80, 80, 180)], "4B"),
        ([(S, 55, 55, 0), (S, 60, 60, 365)], "3"),  # into a higher band
        ([(S, 40, 40, 0), (S, 49, 49, 400), (S, 58, 58, 800)], "4B"),  # slow growth
        ([(S, 70, 70, 0), (S, 70, 70, 100)], "3"),
        ([(S, 70, 70, 0), (S, 70, 70, 182)], "2"),
        ([(S, 70, 70, 0), (S, 79, 79, 182, False, True)], "3"),  # its volume has grown
        ([(S, 100, 100, 0), (S, 100, 100, 30)], "4A"),
        ([(S, 100, 100, 0), (S, 95, 95, 91)], "3"),
        ([(S, 100, 100, 0), (S, 100, 100, 91), (S, 100, 100, 182)], "3"),
        ([(S, 100, 100, 0), (S, 100, 100, 91), (S, 100, 100, 273)], "2"),
        ([(S, 160, 160, 0), (S, 100, 100, 365)], "4B"),
        ([(P, 120, 20, 0), (P, 120, 39, 180)], "4A"),
        ([(P, 120, 20, 0), (P, 120, 40, 180)], "4B"),
        ([(N, 120, 0, 0), (P, 120, 30, 365)], "4A"),
        ([(N, 100, 0, 0), (P, 100, 44, 1100)], "4B"),  # A new core needs no rate of growth.
        ([(P, 70, 30, 0), (S, 70, 70, 183)], "4B"),
        ([(S, 50, 50, 0), (S, 68, 68, 365), (S, 68, 68, 456)], "3"),  # Growth counts once.
        ([(N, 200, 0, 0), (N, 299, 0, 365)], "2"),
        ([(N, 200, 0, 0), (N, 300, 0, 365)], "3"),
        ([(N, 350, 0, 0), (N, 355, 0, 365)], "2"),
    ],
)
def test_lung_rads_over_time(history, expected):
    assert category(*history) == expected


def test_sizes_round_half_up():
    assert Sighting.of(replace(FINDINGS[0], long_axis_mm=6.1, short_axis_mm=5.8)).size == 60


@pytest.mark.parametrize(
    ("kind", "other", "size", "row", "advice"),
    [
        (S, None, 54, "one solid, under 6", "low risk: no routine"),
        (S, None, 55, "one solid, 6 to 8", "CT at 6-12"),
        (S, N, 84, "one solid, 6 to 8", "CT at 6-12"),
        (S, None, 85, "one solid, over 8", "consider CT at 3"),
        (S, S, 54, "several solid, under 6", "low risk: no routine"),
        (S, S, 55, "several solid, 6 to 8", "CT at 3-6"),
        (S, S, 85, "several solid, over 8", "CT at 3-6"),
        (N, None, 54, "one non-solid, under 6", "no routine"),
        (N, S, 55, "one non-solid, 6 to 8", "CT at 6-12 months; then every 2"),
        (P, None, 54, "one part-solid, under 6", "no routine"),
        (P, None, 55, "one part-solid, 6 to 8", "CT at 3-6 months; then yearly"),
        (P, N, 54, "several sub-solid, under 6", "CT at 3-6 months; optionally"),
        (N, N, 55, "several sub-solid, 6 to 8", "CT at 3-6 months; then by the most"),
    ],
)
def test_fleischner(kind, other, size, row, advice):
    grade = fleischner.grade_nodule([Sighting(kind, size)], [Sighting(other, 40)] if other else [])
    assert grade.row.startswith(row) and grade.category.startswith(advice)


def test_fleischners_growth_is_2_mm():
    grown = [fleischner.grade_nodule([Sighting(S, 50), Sighting(S, size, day=200)]).category for size in (64, 65)]
    assert ["has grown" in advice for advice in grown] == [False, True]


@pytest.mark.parametrize(
    ("cores", "is_worked_up"), [((20, 34), False), ((20, 35), True), ((54, 54), False), ((55, 55), True)]
)
def test_fleischner_works_up_a_core_that_grows_or_persists(cores, is_worked_up):
    grade = fleischner.grade_nodule([Sighting(P, 120, cores[0]), Sighting(P, 120, cores[1], 180)])
    assert grade.category.startswith("CT at") != is_worked_up


def test_a_faint_nodule_counts_is_named_and_outlasts_an_edit():
    exam = graded_with_faint(FINDINGS[:0], [FINDINGS[0]], "lung-rads", {})
    edited = regraded(FINDINGS[:0], exam.assessment)
    assert edited.assessment["category"] == exam[0].category != "1" and len(edited) == 0
    assert "not among the findings" in edited.assessment["for_the_reader"][0]


def test_the_exam_takes_the_worst_and_the_models_word_lowers_nothing():
    exam = graded(FINDINGS.with_changed(FINDINGS[0].id, calcified=0.99, long_axis_mm=16, short_axis_mm=15), "lung-rads")
    assert [nodule.category for nodule in exam] == ["4B", "4A"] and exam.assessment["category"] == "4B"
    assert "calcified" in exam.assessment["for_the_reader"][0] and exam.assessment["notice"] == NOTICE
    assert graded(FINDINGS[:0], "lung-rads").assessment["category"] == "1" and exam[:1].assessment is None
    assert graded(replace(FINDINGS, lungs_wholly_searched=False), "lung-rads").assessment["category"] == "0"


def test_growth_is_said_only_beyond_noise():
    def growth(ratio, days=200, steps=(1, 1), same=True):
        earlier, later = (
            replace(FINDINGS[0], volume_mm3=round(volume), diameter_mm=5.5) for volume in (100, 100 * ratio)
        )
        return growth_between(earlier, later, days, steps, same)

    assert [growth(ratio).change for ratio in (0.5, 0.9, 1.2, 2)] == ["shrinking", "stable", "stable", "growing"]
    low, high = growth(2).doubling_interval
    assert low < growth(2).doubling_days == 200 < high and growth(4).doubling_days == 100
    assert growth(2, days=0).doubling_days is None and growth(1.2).doubling_days is None
    assert growth(1.45).change == "growing" and growth(1.45, steps=(1, 5), same=False).change == "stable"
