import json
import re
from dataclasses import replace
from datetime import date

import numpy as np
import pydicom
import pytest
from support.browser import HOSTILE, opened
from support.dicom import save, slices_of
from support.results import table
from support.scans import write_scan

from nodulenet import Detector, Findings, compare
from nodulenet.core.phantom import ellipsoid_share, make_followup, make_phantom
from nodulenet.core.scan import Grid
from nodulenet.followup.matching import chains_of
from nodulenet.followup.visit import Visit

DATES = ["2024-01-01", "2024-07-19"]  # 200 days
CHANGES = ["growing", "stable", "resolved", "new"]
EXTENT = (130.0, 150.0, 220.0)


@pytest.fixture(scope="module")
def pair():
    return make_followup(0, EXTENT)


def at(followup, centres):
    return [min(followup.tracks, key=lambda t: np.linalg.norm(t.entries[0].center_mm - centre)) for centre in centres]


@pytest.mark.slow
def test_printed_tracks_have_the_tables_numbers(cli, tmp_path, pair):
    for patient in ("first", "second"):
        for scan, day in zip(pair, ("20240101", "20240719")):
            slices = slices_of(scan, PatientID=patient, StudyDate=day, StudyInstanceUID=f"2.25.{len(patient)}{day}")
            save(slices, tmp_path / "cohort" / f"{patient}-{day}")
    _, printed, _ = cli("compare", tmp_path / "cohort", "-o", tmp_path / "out")
    shown = re.findall(rf"^\W*(\d+)\W+(?:\d+\W+)?(?:{'|'.join(CHANGES)})", printed, re.MULTILINE)
    assert len(shown) == 8 and set(shown) == {row["track"] for row in table(tmp_path / "out/followup.csv")}


def test_a_later_scan_gets_the_guideline_of_the_series(cli, tmp_path, crop):
    for year in ("2024", "2025", "2026"):
        save(slices_of(crop.scan, StudyDate=f"{year}0301", StudyInstanceUID=f"2.25.{year}"), tmp_path / year)
    out = tmp_path / "out"
    cli("predict", tmp_path / "2024", "-o", out, "--guideline", "fleischner", "--write", "json")
    cli("compare", tmp_path / "2025", "-o", out, "--write", "json")
    cli("compare", tmp_path / "2026", "-o", out, "--guideline", "none", "--write", "json")
    assert Findings.load(out / "2025").assessment["guideline"] == "fleischner"
    assert Findings.load(out / "2026").assessment is None


@pytest.mark.slow
def test_a_patients_dicom_in_any_order(cli, tmp_path, pair, monkeypatch):
    earlier, later, centres = pair
    for name, scan, day in (("b", earlier, "20240101"), ("a", later, "20240719")):
        save(slices_of(scan, StudyDate=day, StudyInstanceUID=f"2.25.{day}"), tmp_path / "cohort" / name)
    save(slices_of(later, PatientID="other", StudyDate="20240101")[:9], tmp_path / "cohort/c")
    out = tmp_path / "out"
    cli("predict", tmp_path / "cohort", "-o", out, "--guideline", "lung-rads", "--write", "json,html")
    monkeypatch.setattr(Detector, "__call__", None)  # Results are reused.
    status, _, errors = cli(
        "compare", tmp_path / "cohort", "-o", out, "--guideline", "lung-rads", "--write", "csv,json,dicom"
    )
    assert status == 0 and "c is its patient's only scan" in errors, errors

    moved = later.grid.to_world(earlier.grid.to_voxels(centres))
    rows = [row for row in table(out / "followup.csv") if row["seriesuid"] == "a"]
    rows = [
        min(rows, key=lambda row: np.linalg.norm([float(row[f"coord{a}"]) for a in "XYZ"] - place)) for place in moved
    ]
    assert [row["change"] for row in rows] == CHANGES and len(
        {row["track"] for row in table(out / "followup.csv")}
    ) == 4
    np.testing.assert_allclose([[float(row[f"coord{axis}"]) for axis in "XYZ"] for row in rows], moved, atol=1.5)
    assert float(rows[0]["doubling_days"]) == pytest.approx(200, rel=0.2) and rows[2]["diameter_mm"] == ""
    assert [row["category"] for row in rows[:3]] == ["4B", "3", ""] and "not a medical device" in rows[0]["notice"]
    assert (
        Findings.load(out / "a").assessment["category"] == "4B"
        and b"Lung-RADS v2022: 4B" in (out / "a/sr.dcm").read_bytes()
    )
    before, after = (
        {one.TrackingUID for one in pydicom.dcmread(out / name / "seg.dcm").SegmentSequence} for name in "ba"
    )
    assert (len(before), len(before & after), len(after)) == (3, 2, 3)
    assert "Change: growing" in (out / "a/report.html").read_text(encoding="utf-8")  # though it was not asked for again
    assert json.loads((out / "followup.json").read_text())["schema_version"] == 1


def test_a_nodule_under_the_threshold_is_the_same_nodule(pair, detector, monkeypatch):
    detect = Detector.__call__
    monkeypatch.setattr(
        Detector, "__call__", lambda self, scan: detect(self, scan)[: 0 if scan.id == "earlier" else None]
    )
    followup = compare(pair[:2], detector, DATES)
    tracks = at(followup, pair[2][[0, 1, 3]])
    assert [track.change for track in tracks] == ["growing", "stable", "new"] and not tracks[0].entries[0].is_detected


def test_what_a_scan_does_not_cover_is_neither_new_nor_resolved(pair, detector):
    earlier, later, centres = pair
    lowest = centres[:3, 2].argmin()
    first = int(earlier.grid.to_voxels(centres[lowest])[0]) + 5
    short = replace(later, hu=later.hu[first:], grid=later.grid.crop((first, 0, 0), later.hu[first:].shape))
    followup = compare([earlier, short, earlier], detector, [DATES[0], "2024-03-01", DATES[1]])
    assert [entry.change for entry in at(followup, centres)[lowest].entries] == ["baseline", "not covered", "stable"]
    late = compare([short, earlier], detector, DATES)
    track = min(late.tracks, key=lambda track: np.linalg.norm(track.entries[1].center_mm - centres[lowest]))
    assert [entry.change for entry in track.entries] == ["not covered"] * 2 and track.entries[0].nodule is None


def test_a_nodule_that_an_effusion_hides_is_not_resolved(pair, detector, monkeypatch):
    earlier, _, centres = pair
    region, share = ellipsoid_share(earlier.grid, centres[1], np.full(3, 22.0))
    hu = earlier.hu.copy()
    hu[region][share > 0.5] = 30
    hidden = replace(earlier, hu=hu, id="hidden")
    found = detector(earlier)
    monkeypatch.setattr(Detector, "__call__", lambda self, scan: found[:0] if scan.id == "hidden" else found)
    assert at(compare([earlier, hidden], detector, DATES), centres)[1].change in ("not covered", "growing")


def test_a_doubted_registration_calls_nothing_new_or_resolved(pair, detector, monkeypatch):
    monkeypatch.setattr("nodulenet.followup.alignment.DOUBTED_BELOW", 1.1)
    followup = compare(pair[:2], detector, DATES)
    assert [track.change for track in followup.tracks if not all(entry.nodule for entry in track.entries)] == [
        "not covered",
        "not covered",
    ]
    assert "register poorly" in followup.warnings[0]


def test_two_patients_are_refused(cli, tmp_path, pair):
    paths = [
        write_scan(tmp_path / f"{seed}.nii", scan)
        for seed, scan in enumerate([pair[0], make_phantom(7, (9,), EXTENT, (2, 1, 1)).scan])
    ]
    status, _, errors = cli("compare", *paths, "-o", tmp_path / "out", "--write", "json")
    assert status == 2 and "no study date" in errors and "--dates" in errors
    status, _, errors = cli("compare", *paths, "-o", tmp_path / "out", "--dates", ",".join(DATES), "--write", "json")
    assert status == 1 and "two patients" in errors and not (tmp_path / "out/followup.csv").exists()


def test_a_hundred_nodules_13_mm_apart_are_matched_one_to_one(detector, crop):
    class Shift:
        def forward(self, points):
            return np.reshape(points, (-1, 3)) + 40

        def backward(self, points):
            return np.reshape(points, (-1, 3)) - 40

    rng, findings = np.random.default_rng(0), detector(crop.scan)
    nodule = replace(findings[0], id="")
    places = np.indices((4, 5, 5)).reshape(3, -1).T * 13.0
    earlier = [replace(nodule, center_mm=tuple(place), label=label) for label, place in enumerate(places, 1)]
    later = [
        replace(one, center_mm=tuple(np.add(one.center_mm, 40) + rng.uniform(-2.5, 2.5, 3))) for one in earlier[:4:-1]
    ]
    wide = replace(findings, grid=Grid((200, 200, 200), np.full(3, -50.0), np.eye(3)))
    visits = [Visit(wide.with_nodules(nodules), date(2024, 1, 1), None) for nodules in (earlier, later)]
    chains = chains_of(visits, [Shift()])
    assert len(chains) == 100 and [len({one.label for one in chain.nodules.values()}) for chain in chains] == [1] * 100
    assert [len(chain.nodules) for chain in chains] == [1] * 5 + [2] * 95


def test_measuring_gives_a_row_for_each_point(cli, tmp_path, chest):
    near = chest.centers_mm + chest.diameters_mm[:, None] / 6 * np.array([1, -1, 1])
    points = [near[1], (0, 0, 900), (0, -20, -150), near[0], np.add(chest.centers_mm[0], (0, 0, 14))]
    (tmp_path / "points.csv").write_text(
        "seriesuid,coordX,coordY,coordZ\n" + "".join("ct,{},{},{}\n".format(*p) for p in points)
    )
    command = [
        "measure",
        write_scan(tmp_path / "ct.nii", chest.scan),
        "--points",
        tmp_path / "points.csv",
        "-o",
        tmp_path / "out",
    ]
    assert cli(*command, write_scan(tmp_path / "pointless.nii", chest.scan), "--threshold", "1")[0] == 0
    assert [row["status"] for row in table(tmp_path / "out/status.csv")] == ["done", "no points"]
    rows = table(tmp_path / "out/predictions.csv")
    assert [row["remark"] for row in rows] == ["", "it is outside the scan", "nothing is there", "", "nothing is there"]
    assert [float(rows[index]["diameter_mm"]) for index in (3, 0)] == pytest.approx(chest.diameters_mm, abs=0.7)
    assert set(np.unique(Findings.load(tmp_path / "out/ct").instance_mask())) == {0, 1, 4}
    (tmp_path / "points.csv").write_text("seriesuid,coordX,coordY,coordZ\nCT,1,2,3")
    assert "Correct the ids" in cli(*command)[2]


@pytest.mark.slow
def test_the_page_shows_what_changed_first(cli, tmp_path, pair):
    paths = [write_scan(tmp_path / f"{HOSTILE}{scan.id}.nii", scan) for scan in pair[:2]]
    cli("compare", *paths, "-o", tmp_path, "--dates", ",".join(DATES), "--guideline", "fleischner", "--identify")
    with opened((tmp_path / "followup.html").as_uri(), 390) as page:
        assert page.locator("h3 .change").all_inner_texts() == ["growing", "new", "resolved", "stable"]
        assert page.locator(".picture").count() == 16 and page.evaluate("document.documentElement.scrollWidth") <= 390
        assert "-0%" not in page.inner_text("body")
        page.get_by_role("button", name="Copy").click()
        assert "Compared with the study of 2024-01-01" in page.evaluate("navigator.clipboard.readText()")
        page.get_by_label("Mediastinal window").check()
        assert page.locator("image.mediastinal").first.is_visible()
