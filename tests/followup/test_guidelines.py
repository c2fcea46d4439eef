"""Every limit of both tables, from either side. Sizes are tenths of a millimetre."""

from dataclasses import replace
from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.paths import RELEASE_1

from nodulenet import NOTICE, Findings
from nodulenet.followup.growth import Measurement, Protocol, growth_between, growth_over
from nodulenet.followup.guidelines import fleischner, graded, lung_rads
from nodulenet.followup.guidelines.history import Observation

S, P, N = "solid", "part-solid", "non-solid"
FINDINGS = replace(Findings.load(RELEASE_1 / "results/chest"), lungs_wholly_searched=True)


def category(*history):
    return lung_rads.grade_nodule([Observation(*observation) for observation in history]).category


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
        ([(P, 100, 30, 0), (P, 200, 30, 365)], "4A"),
        ([(P, 140, 30, 0), (P, 140, 39, 400), (P, 140, 48, 800)], "4B"),  # a slowly growing core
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
    assert Observation.of(replace(FINDINGS[0], long_axis_mm=6.1, short_axis_mm=5.8)).size == 60


@pytest.mark.parametrize(
    ("kind", "other", "size", "row", "advice"),
    [
        (S, None, 54, "a solid nodule of under 6", "low risk: no routine"),
        (S, None, 55, "a solid nodule of 6 to 8", "CT at 6-12"),
        (S, N, 84, "a solid nodule of 6 to 8", "CT at 6-12"),
        (S, None, 85, "a solid nodule of over 8", "consider CT at 3"),
        (S, S, 54, "one of several solid nodules, of under 6", "low risk: no routine"),
        (S, S, 55, "one of several solid nodules, of 6 to 8", "CT at 3-6"),
        (S, S, 85, "a solid nodule of over 8", "consider CT at 3"),
        (N, None, 54, "a non-solid nodule of under 6", "no routine"),
        (N, S, 55, "a non-solid nodule of 6 to 8", "CT at 6-12 months; then every 2"),
        (P, None, 54, "a part-solid nodule of under 6", "no routine"),
        (P, None, 55, "a part-solid nodule of 6 to 8", "CT at 3-6 months; then yearly"),
        (P, P, 55, "a part-solid nodule of 6 to 8", "CT at 3-6 months; then yearly"),
        (P, N, 54, "one of several sub-solid nodules, of under 6", "CT at 3-6 months; optionally"),
        (N, N, 55, "one of several sub-solid nodules, of 6 to 8", "CT at 3-6 months; then by the most"),
    ],
)
def test_fleischner(kind, other, size, row, advice):
    grade = fleischner.grade_nodule([Observation(kind, size)], [Observation(other, 40)] if other else [])
    assert grade.row.startswith(row) and grade.category.startswith(advice)


def test_fleischners_growth_is_2_mm():
    grown = [fleischner.grade_nodule([Observation(S, 50), Observation(S, size, day=200)]).category for size in (64, 65)]
    assert ["has grown" in advice for advice in grown] == [False, True]


@pytest.mark.parametrize(
    ("cores", "is_worked_up"), [((20, 34), False), ((20, 35), True), ((54, 54), False), ((55, 55), True)]
)
def test_fleischner_works_up_a_core_that_grows_or_persists(cores, is_worked_up):
    grade = fleischner.grade_nodule([Observation(P, 120, cores[0]), Observation(P, 120, cores[1], 180)])
    assert grade.category.startswith("CT at") != is_worked_up


def test_fleischner_subtracts_before_it_rounds():
    assert "has grown" not in fleischner.grade_nodule([Observation(S, 64), Observation(S, 75, day=200)]).category


@pytest.mark.parametrize(("longest", "is_sampled"), [(84, False), (85, True)])
def test_fleischner_samples_a_core_that_is_over_8_mm_at_its_longest(longest, is_sampled):
    grade = fleischner.grade_nodule([Observation(P, 200, 55, core_length=longest)])
    assert (grade.category == "PET/CT, biopsy or resection") == is_sampled


@pytest.mark.parametrize(("kind", "years"), [(S, 2), (N, 5), (P, 5)])
def test_fleischners_schedules_end(kind, years):
    def advice(days):
        return fleischner.grade_nodule([Observation(kind, 70), Observation(kind, 70, day=days)]).category

    assert advice(365 * years - 100).startswith("CT at") and advice(365 * years) == "no further follow-up"


def observation(kind, size, share, day=0, is_new=False):
    return Observation(kind, size, {S: size, P: max(round(size * share), 1), N: 0}[kind], day, is_new)


KINDS = st.sampled_from([N, P, S])
SIZES = st.integers(20, 350)
SHARES = st.floats(0.1, 0.9)
RULES = pytest.mark.parametrize("rules", [lung_rads, fleischner])


@RULES
@given(KINDS, SIZES, SHARES, st.booleans(), st.integers(0, 150))
def test_a_larger_nodule_never_gets_milder_advice(rules, kind, size, share, is_new, more):
    small, large = (rules.grade_nodule([observation(kind, each, share, 0, is_new)]) for each in (size, size + more))
    assert large.urgency >= small.urgency


@RULES
@given(SIZES, SHARES, SHARES, st.booleans())
def test_a_larger_core_never_gets_milder_advice(rules, size, first, second, is_new):
    cores = [(N, 0), (P, min(first, second)), (P, max(first, second))]
    urgencies = [rules.grade_nodule([observation(kind, size, share, 0, is_new)]).urgency for kind, share in cores]
    assert urgencies == sorted(urgencies)


@RULES
@given(KINDS, SHARES, st.lists(st.tuples(SIZES, st.integers(30, 800)), min_size=2, max_size=4), st.integers(0, 60))
def test_faster_growth_never_gets_milder_advice(rules, kind, share, steps, more):
    days = [sum(gap for _, gap in steps[:index]) for index in range(len(steps))]
    history = [observation(kind, size, share, day) for (size, _), day in zip(steps, days)]
    faster = [*history[:-1], observation(kind, steps[-1][0] + more, share, days[-1])]
    assert rules.grade_nodule(faster).urgency >= rules.grade_nodule(history).urgency


@RULES
@given(st.lists(st.tuples(KINDS, SIZES, SHARES), min_size=1, max_size=4), st.booleans())
def test_one_more_nodule_never_gives_milder_advice(rules, drawn, is_whole):
    def urgency(sightings):
        others = [[*sightings[:index], *sightings[index + 1 :]] for index in range(len(sightings))]
        return rules.grade_exam(
            [rules.grade_nodule([one], rest) for one, rest in zip(sightings, others)], is_whole
        ).urgency

    sightings = [observation(*each) for each in drawn]
    assert urgency(sightings) >= urgency(sightings[1:])


def test_a_type_that_flips_on_thick_slices_makes_no_4b():
    def exam(is_type_unsure):
        now = Observation(P, 100, 50, 365, is_type_unsure=is_type_unsure)
        return graded(FINDINGS[:1], "lung-rads", {FINDINGS[0].id: [Observation(N, 100), now]}).assessment["category"]

    assert (exam(True), exam(False)) == ("2", "4B")


def test_a_faint_nodule_counts_and_is_named():
    exam = graded(FINDINGS[:0], "lung-rads", faint=[FINDINGS[0]])
    assert exam.assessment["category"] == "4A" and len(exam) == 0
    assert "not among the findings" in exam.assessment["for_the_reader"][0]


def test_the_exam_takes_the_worst_and_the_models_word_lowers_nothing():
    exam = graded(FINDINGS.with_changed(FINDINGS[0].id, calcified=0.99, long_axis_mm=16, short_axis_mm=15), "lung-rads")
    assert [nodule.category for nodule in exam] == ["4B", "4A"] and exam.assessment["category"] == "4B"
    assert "calcium" in exam.assessment["for_the_reader"][0] and exam.assessment["notice"] == NOTICE
    assert graded(FINDINGS[:0], "lung-rads").assessment["category"] == "1" and exam[:1].assessment is None


@pytest.mark.parametrize(("size_mm", "expected"), [(5, "0"), (7, "0"), (9, "4A"), (40, "4B")])
def test_a_suspicious_finding_outranks_an_incomplete_scan(size_mm, expected):
    one = FINDINGS[:1].with_changed(FINDINGS[0].id, long_axis_mm=size_mm, short_axis_mm=size_mm)
    exam = graded(replace(one, lungs_wholly_searched=False), "lung-rads").assessment
    assert exam["category"] == expected and "incomplete" in exam["for_the_reader"][0]


def test_a_doubtful_mark_is_shown_and_sets_no_category_until_it_is_accepted():
    doubtful = FINDINGS[:1].with_changed(FINDINGS[0].id, probability=0.14)
    exam = graded(doubtful, "lung-rads")
    assert (len(exam), exam[0].category, exam.assessment["category"]) == (1, None, "1")
    assert "would raise the category to 4A" in exam.assessment["for_the_reader"][0]
    for gradable in (
        replace(doubtful, grading_threshold=0.1),
        doubtful.with_changed(doubtful[0].id, is_confirmed=True),
    ):
        assert graded(gradable, "lung-rads").assessment["category"] == "4A"


def measured(volume, days=0, protocol=Protocol(1.0)):  # noqa: B008
    nodule = replace(FINDINGS[0], volume_mm3=round(volume), diameter_mm=12)
    return Measurement(nodule, date(2020, 1, 1) + timedelta(days), protocol)


def test_growth_is_said_only_beyond_noise():
    def growth(ratio, *protocol):
        return growth_between(measured(100), measured(100 * ratio, 200, *protocol))

    assert [growth(ratio).change for ratio in (0.5, 0.9, 1.2, 2)] == ["shrinking", "stable", "stable", "growing"]
    low, high = growth(2).doubling_interval
    assert low < growth(2).doubling_days == 200 < high and growth(4).doubling_days == 100
    assert growth(1.2).doubling_days is None
    assert growth(1.45).change == "growing" and growth(1.45, Protocol(5.0)).change == "stable"
    assert growth(2, Protocol(1.0, kernel="B70f")).volume_change_interval[0] < growth(2).volume_change_interval[0]


def test_slow_growth_shows_over_the_whole_series():
    series = [measured(563 * 2 ** (days / 1370), days) for days in (0, 365, 730, 1095)]
    growth = growth_over(series)
    assert (growth.change, growth.last_step.change, growth.since) == ("growing", "stable", date(2020, 1, 1))
    assert growth.doubling_days == pytest.approx(1370, rel=0.01)
