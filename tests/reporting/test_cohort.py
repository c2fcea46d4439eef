import csv
from dataclasses import replace

import pytest
from support.browser import HOSTILE, opened
from support.paths import RELEASE_1
from support.scans import write_scan

from nodulenet import Findings
from nodulenet.core.output_manifests import case_manifest
from nodulenet.reporting.cohort import collect
from nodulenet.reporting.tables import index_text


def column(path, name):
    return [row[name] for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines())]


def test_collects_every_commands_results_and_hides_no_failure(cli, tmp_path, crop, detector):
    out = tmp_path / "out"
    cli("predict", write_scan(tmp_path / "first.nii", crop.scan), "-o", out, "--write", "csv")
    cli("predict", write_scan(tmp_path / "second.nii", crop.scan), tmp_path / "lost.nii", "-o", out, "--write", "json")
    detector(crop.scan)[:0].save(out / "saved")
    assert cli("collect", out)[0] == 0
    (out / "torn").mkdir()
    (out / "torn/nodules.json").write_text('{"schema_version": 1}')
    status, _, errors = cli("collect", out)
    assert status == 1 and "torn: its result is damaged" in errors
    statuses = dict(zip(column(out / "status.csv", "seriesuid"), column(out / "status.csv", "status")))
    assert statuses == {"first": "done", "second": "done", "lost": "failed", "saved": "no nodule", "torn": "failed"}
    assert set(column(out / "predictions.csv", "seriesuid")) == {"first", "second"}


def test_a_folder_with_no_results(cli, tmp_path):
    assert "holds no results" in cli("collect", tmp_path)[2] and cli("collect", tmp_path / "none")[0] == 2


@pytest.mark.slow
def test_the_index_sorts_and_filters(tmp_path):
    findings = Findings.load(RELEASE_1 / "results/chest")
    for number in range(250):
        sized = findings.with_changed(findings[0].id, mean_diameter_mm=20 + number * 7 % 250)
        sized[: number % 3].save(tmp_path / f"scan {number}")
    replace(findings, warnings=("</script>" + HOSTILE,)).save(tmp_path / (HOSTILE + "#?"))
    case_manifest(tmp_path / (HOSTILE + "#?")).write_text("report.html", "<title>its report</title>")
    collect(tmp_path)
    with opened((tmp_path / "index.html").as_uri()) as page:
        names = page.locator("tbody td:first-child")
        assert names.count() == 200
        page.get_by_role("button", name="Show more").click()
        assert names.count() == 251
        page.get_by_role("button", name="Largest, mm").click()
        assert names.first.inner_text() == "scan 107"  # 107 * 7 % 250 is 249
        page.get_by_label("Status").select_option("no nodule")
        assert names.count() == 84
        page.get_by_label("Status").select_option("")
        page.get_by_label("With warnings").check()
        assert names.all_inner_texts() == [HOSTILE + "#?"]
        names.get_by_role("link").click()
        page.wait_for_load_state()
        assert page.title() == "its report"
        page.go_back()
        assert names.all_inner_texts() == [HOSTILE + "#?"] and page.get_by_label("With warnings").is_checked()
        assert "mean of the long and the short axis" in page.locator("body").inner_text()


@pytest.mark.slow
def test_the_fullest_index_fits_a_laptop_and_finds_a_full_name(tmp_path):
    row = {"id": "study-0123456789abcdef0123", "patient": "P-4711 Müller Anna", "accession": "ACC2024000123"}
    row |= {
        "date": "2024-01-01",
        "status": "refused",
        "retry": "/retry",
        "nodules": 12,
        "graded": 10.4,
        "largest": 10.4,
    }
    row |= {"best": 0.99, "category": "consider CT at 3 months, PET/CT or tissue sampling", "change": "2 not covered"}
    row |= {
        "review": "changed since it was read",
        "maker": "GE MEDICAL SYSTEMS",
        "step": 1.25,
        "warnings": "A warning. " * 9,
    }
    (tmp_path / "index.html").write_text(index_text([row, row | {"patient": "Anna Meier"}], None), encoding="utf-8")
    with opened((tmp_path / "index.html").as_uri()) as page:
        assert page.locator(".scrolls").evaluate("box => box.scrollWidth - box.clientWidth") == 0
        page.get_by_label("Search").fill("Müller Anna")
        assert page.locator("tbody tr").count() == 1
