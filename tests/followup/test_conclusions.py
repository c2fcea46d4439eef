"""What is concluded of nodules of known shape and density, over series of scans."""

from dataclasses import replace
from datetime import date, timedelta
from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage
from support.paths import RELEASE_1

from nodulenet import Findings
from nodulenet.core.nodule import NODULE_TYPES, Nodule
from nodulenet.core.risk_factors import RiskFactors
from nodulenet.core.scan import Grid, Scan
from nodulenet.core.solid_core import with_type
from nodulenet.followup.growth import Measurement, Protocol, growth_between, growth_over
from nodulenet.followup.guidelines import graded
from nodulenet.followup.probes import Probe, Visibility
from nodulenet.followup.tracking import Person, follow
from nodulenet.followup.visit import Visit
from nodulenet.reporting.remarks import by_importance, by_need_to_show
from nodulenet.reporting.report_text import report_text

S, P, N = NODULE_TYPES
EMPTY = replace(Findings.load(RELEASE_1 / "results/chest")[:0], lungs_wholly_searched=True, warnings=())
UNMOVED = SimpleNamespace(
    forward=np.atleast_2d, backward=np.atleast_2d, is_doubted=False, agreement=1.0, lattice=np.zeros((1, 3))
)
GUIDELINES = pytest.mark.parametrize("guideline", ["lung-rads", "fleischner"])


@cache
def nodule(size, hu=30, inner=(), slice_mm=1.0):
    """An ellipsoid of `size` (z, y, x) in a blurred scan. Each of `inner` is a ball: diameter, HU, offset along x."""
    spacing = np.array([slice_mm, 0.7, 0.7])
    size = np.broadcast_to(size, 3)
    shape = ((size + 14) / spacing).astype(int) | 1
    places = (np.moveaxis(np.indices(shape), 0, -1) - shape // 2) * spacing
    mask = np.linalg.norm(places / (size / 2), axis=-1) <= 1
    values = np.where(mask, hu, -850.0)
    for diameter, inner_hu, offset in inner:
        values[np.linalg.norm(places - (0, 0, offset), axis=-1) <= diameter / 2] = inner_hu
    grid = Grid(tuple(shape), np.full(3, 40.0) - (shape // 2 * spacing)[::-1], np.diag(spacing)[:, ::-1])
    scan = Scan(ndimage.gaussian_filter(values, 0.4 / spacing).astype(np.int16), grid)
    return with_type(Nodule.from_mask(scan, mask, label=1), S, scan)


def typed(kind, *arguments, **options):
    return with_type(nodule(*arguments, **options), kind, None)


def placed(nodules):
    """Numbered, 40 mm apart and clear of the scan's edge."""
    return [
        replace(each, label=number, id=f"n{number}", center_mm=(40.0 * number, 0.0, 0.0), mask_start=(9, 9, 9))
        for number, each in enumerate(nodules, 1)
    ]


def followed(scans, guideline="lung-rads", rejected_in=()):
    """Each of `scans` lists its nodules, a year after the one before."""
    grid = Grid((400, 400, 2000), np.full(3, -100.0), np.eye(3)[::-1])
    visits = []
    for year, nodules in enumerate(map(placed, scans)):
        kept, rejected = ([], nodules) if year in rejected_in else (nodules, [])
        findings = replace(EMPTY.with_nodules(kept), scan_id=str(year), grid=grid)
        probe = lambda places: [Probe(Visibility.CLEAR)] * len(places)  # noqa: E731
        visits.append(Visit(findings, date(2020 + year, 1, 1), probe, guideline, rejected=tuple(rejected)))
    return follow(Person(visits, [UNMOVED] * (len(visits) - 1)))


def categories(series, guideline="lung-rads"):
    return [each.assessment["category"] for each in followed([[one] for one in series], guideline).findings]


@GUIDELINES
@pytest.mark.parametrize("size", [5, 7, 12, 25])
def test_no_sequence_of_types_changes_a_solid_nodules_categories(guideline, size):
    expected = categories([nodule(size)] * 3, guideline)
    for kinds in product(NODULE_TYPES, repeat=3):
        assert categories([typed(kind, size) for kind in kinds], guideline) == expected, kinds


@GUIDELINES
@pytest.mark.parametrize("voxels", [(5, -450), (9, -600), (14, -600, ((4, 30, 0),)), (20, -600, ((9, 30, 0),))])
def test_with_the_same_voxels_later_types_change_nothing(guideline, voxels):
    for first in NODULE_TYPES:
        expected = categories([typed(first, *voxels)] * 3, guideline)
        for later in product(NODULE_TYPES, repeat=2):
            assert categories([typed(kind, *voxels) for kind in (first, *later)], guideline) == expected, (first, later)


def test_a_solid_component_that_is_measured_to_come_is_new():
    series = [typed(N, 14, -600), typed(N, 14, -600), typed(P, 14, -600, ((5, 30, 0),))]
    assert categories(series) == ["2", "2", "4B"]
    assert categories(series, "fleischner")[-1] == "PET/CT, biopsy or resection"


def test_a_readers_type_stands_and_makes_no_change_over_time():
    assert categories([replace(typed(N, 25), has_chosen_type=True)]) == ["2"]
    voxels = 14, -600, ((4.5, 30, 0),)
    assert categories([typed(N, *voxels), replace(typed(P, *voxels), has_chosen_type=True)]) == ["2", "2"]


def test_a_stored_result_without_a_measured_core_is_judged_by_its_mean_density():
    assert categories([replace(typed(N, 25), measured_core_mm=None)]) == ["4B"]
    assert categories([replace(typed(N, 25, -600), measured_core_mm=None)]) == ["2"]


@pytest.mark.parametrize(
    ("rejected_in", "changes"),
    [
        (2, ["baseline", "stable", "rejected"]),
        (1, ["baseline", "rejected", "stable"]),
        (0, ["rejected", "not covered", "stable"]),
    ],
)
def test_a_rejected_finding_is_neither_resolved_nor_makes_the_next_new(rejected_in, changes):
    followup = followed([[nodule(9)]] * 3, rejected_in=[rejected_in])
    assert [entry.change for entry in followup.tracks[0].entries] == changes
    text = report_text(followup.findings[-1])
    assert "resolved" not in text and ("1 rejected by a reader" in text) == (rejected_in == 2)


@pytest.mark.parametrize(
    ("voxels", "pattern"),
    [
        ((9, 900), "complete"),
        ((4, 1200), "complete"),
        ((14, 30, ((6, 900, 0),)), "central"),
        ((14, 30, ((5, 900, 4),)), "indeterminate"),  # eccentric
        ((22, 30, ((3, 1200, 0),)), "indeterminate"),  # a fleck
        ((20, 30, ((4, 1200, -6), (4, 1200, 0), (4, 1200, 6))), "indeterminate"),  # stippled
        ((36, 30, ((16, 900, 0),)), "indeterminate"),  # a mass
        ((12, 280), None),  # enhancing
        ((12, 280, ((3, 900, 4),)), "indeterminate"),
        ((10, 600, ((5, 600, 6), (5, 600, 9))), "indeterminate"),  # a vessel with contrast runs into it
    ],
)
def test_the_pattern_of_calcium(voxels, pattern):
    assert nodule(*voxels).calcification == pattern


def test_a_granuloma_is_category_1_and_has_no_part_in_any_risk():
    def exam(nodules, guideline="lung-rads"):
        return graded(replace(EMPTY.with_nodules(placed(nodules)), risk_factors=RiskFactors(65, "female")), guideline)

    both = exam([nodule(14, 900), nodule(7)])
    assert [each.category for each in both] == ["1", "3"] and both[0].brock_risk is None
    assert both[1].brock_risk == exam([nodule(7)])[0].brock_risk > 0
    assert report_text(both).split("IMPRESSION:\n")[1].splitlines()[1].endswith("calcified nodule.")
    advice = [each.category for each in exam([nodule(14, 900), nodule(7)], "fleischner")]
    assert advice == ["no routine follow-up", exam([nodule(7)], "fleischner")[0].category]


def test_an_upright_nodule_is_measured_in_the_plane_that_shows_it():
    upright = nodule((12, 5, 5))
    assert upright.plane != "axial" and upright.mean_diameter_mm == pytest.approx(8.5, abs=0.4)
    assert categories([upright]) == ["4A"] and f"{upright.plane} plane" in report_text(EMPTY.with_nodules([upright]))
    assert nodule((12, 5, 5), slice_mm=4.0).plane == nodule(9).plane == "axial"


def test_sizes_are_compared_in_one_plane():
    def course(*series):
        entries = followed([[each] for each in series]).tracks[0].entries
        return [entry.nodule.plane == "axial" for entry in entries], [e.growth.diameter_change_mm for e in entries[1:]]

    is_axial, gains = course(nodule((10, 5, 5)), nodule((7, 5, 5)), nodule((7, 5, 5)))
    assert is_axial == [False] * 3 and gains == pytest.approx([-1.5, -1.5], abs=0.5)
    is_axial, gains = course(nodule((7.5, 5, 5)), nodule((9.5, 5, 5)))  # Its own planes would make that 2.3 mm.
    assert is_axial == [True, False] and gains == pytest.approx([1], abs=0.4)
    is_axial, gains = course(nodule((12, 6, 6), slice_mm=4.0), nodule((12, 6, 6)))
    assert is_axial == [True, True] and gains == pytest.approx([0], abs=0.7)


def measured(volume, days):
    sized = replace(nodule(5), volume_mm3=round(volume), diameter_mm=float(np.cbrt(6 * volume / np.pi)))
    return Measurement(sized, date(2020, 1, 1) + timedelta(days), Protocol(1.0))


@pytest.mark.parametrize("diameter", [7, 8, 12])
def test_another_kernel_does_not_hide_a_doubling(diameter):
    volume = np.pi / 6 * diameter**3
    later = replace(measured(2 * volume, 365), protocol=Protocol(1.0, kernel="B70f"))
    assert growth_between(measured(volume, 0), later).change == "growing"


@pytest.mark.parametrize(("diameter", "cv"), [(6, 0.29), (8, 0.19), (10, 0.14), (12, 0.11), (25, 0.11)])
def test_no_growth_is_called_inside_qibas_repeatability(diameter, cv):
    def change(ratio):
        volume = np.pi / 6 * diameter**3
        return growth_between(measured(volume, 0), measured(volume * ratio, 365)).change

    assert (change(1 + 2.77 * cv), change(1 + 5 * cv)) == ("stable", "growing")


def test_a_doubling_time_is_fitted_only_to_a_course_that_has_one():
    growth = growth_over([measured(volume, 365 * year) for year, volume in enumerate((1180, 279, 279, 572))])
    assert (growth.change, growth.doubling_scans) == ("growing", 2)
    assert growth.doubling_days == pytest.approx(365 * np.log(2) / np.log(572 / 279), abs=1)
    assert growth_over([measured(300 * 2**year, 365 * year) for year in range(3)]).doubling_scans == 3


@GUIDELINES
def test_what_has_changed_is_never_folded_away(guideline):
    stable = [nodule(7)] * 13
    findings = followed(
        [[*stable, nodule(3)], [*stable, nodule(3)], [*stable, nodule(5), nodule(3.2)]], guideline
    ).findings[-1]
    assert {14, 15} <= {each.label for each in by_need_to_show(by_importance(findings))[:3]}
    text = report_text(findings)
    assert by_importance(findings)[0].label == 14 and findings.assessment["row"].startswith("nodule 14 is ")
    assert "Nodule 15:" in text and "nodule, growing." in text and "nodule, new." in text


def test_doubt_and_marked_emphysema_are_said_plainly():
    doubtful = graded(EMPTY.with_nodules([replace(nodule(9), probability=0.05)]), "lung-rads")
    emphysema = {"percent": 24.0, "percentile_15_hu": -975.0, "notes": []}
    findings, impression = report_text(replace(doubtful, emphysema=emphysema)).split("IMPRESSION:")
    assert "FINDINGS:\nDoubtful finding 1: possible" in findings and "Marked emphysema" in impression
    assert "Marked" not in report_text(replace(doubtful, emphysema=emphysema | {"percent": 2.0}))
