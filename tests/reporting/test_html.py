import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.dicom import save, slices_of

from nodulenet import read_scan
from nodulenet.reporting.html_report import render_report
from nodulenet.reporting.outputs import write_results
from nodulenet.reporting.views import PIXELS, nodule_views

HOSTILE = "<img src=x onerror=document.title='ran'>"
PROBE = """<script>
const slider = document.querySelector(".view input"), picture = document.querySelector(".view svg");
const state = () => [picture.viewBox.baseVal.y, document.querySelector(".view output").value];
const before = state();
picture.dispatchEvent(new Event("click"));
picture.dispatchEvent(new WheelEvent("wheel", {deltaY: 100}));
const fits = document.documentElement.scrollWidth <= innerWidth;
document.title = JSON.stringify({before, after: state(), heading: document.querySelector("h1").textContent, fits});
</script>"""


@pytest.fixture(scope="module")
def findings(detector, crop):
    return detector(crop.scan)


def test_views_follow_the_radiological_convention(crop, findings):
    hu, nodule = np.full_like(crop.scan.hu, -1000), findings[0]
    marker = crop.scan.grid.to_voxels(np.add(nodule.center_mm, (8, -8, 4))).astype(int)  # left, anterior, superior
    hu[tuple(map(slice, marker - 1, marker + 2))] = 100
    quadrants = []
    for view in nodule_views(replace(crop.scan, hu=hu), nodule):
        strip = np.asarray(Image.open(io.BytesIO(base64.b64decode(view.image.split(",")[1]))))
        row, column = np.argwhere(strip.reshape(-1, PIXELS, PIXELS).max(0) > 200).mean(0)
        quadrants.append(view.letters[0 if row < PIXELS / 2 else 2] + view.letters[1 if column > PIXELS / 2 else 3])
        outline = np.array(re.findall(r"[\d.]+", view.outlines[view.centre]), float).reshape(-1, 2)
        assert outline.mean(0) == pytest.approx([PIXELS / 2] * 2, abs=4)
        assert np.ptp(outline[:, 0]) * view.field_mm / PIXELS == pytest.approx(nodule.diameter_mm, abs=2)
    assert quadrants == ["AL", "SL", "SA"]


@pytest.mark.parametrize("name", ["Müller^Änne", "Li^Na", "王小明"])
def test_names_no_patient_unless_asked(tmp_path, crop, findings, name, capfd, recwarn):
    plain, tags = name.replace("^", "_"), {"PatientName": name, "SpecificCharacterSet": "ISO_IR 192"}
    slices = slices_of(crop.scan, SeriesDescription=f"Chest of {plain}", **tags)
    folder = save(slices + slices_of(crop.scan, Modality="PT")[:1], tmp_path / plain, plain + "{:03}")
    (folder / f"{plain}099").touch()
    scan = read_scan(folder)
    findings = replace(findings, warnings=scan.warnings, notes=scan.notes)
    assert plain in findings.warnings[0] and plain in findings.notes[0]
    write_results(tmp_path, scan, findings, "html,dicom")
    page = re.sub(r"base64,[^\"]*", "", (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert plain not in page and "P-4711" not in page and "slices may be missing" in page
    assert name not in capfd.readouterr().err + str([str(warning.message) for warning in recwarn])
    assert name.replace("^", " ") in render_report(scan, findings, identify=True)


def test_is_offline_and_says_when_nothing_was_found(crop, findings):
    assert not re.search(r"https?:|src=", re.sub(r"base64,[^\"]*", "", render_report(crop.scan, findings)))
    assert "No nodule found" in render_report(crop.scan, replace(findings, nodules=()))


@pytest.mark.slow
def test_hundreds_of_findings_stay_under_5_mb(crop, findings):
    many = replace(findings, nodules=tuple(replace(findings[0], label=label) for label in range(1, 401)))
    page = render_report(crop.scan, many)
    assert len(page.encode()) < 5e6 and "most probable nodules have pictures" in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser(tmp_path, crop, findings):
    page = render_report(replace(crop.scan, id=HOSTILE), replace(findings, warnings=(HOSTILE,)), identify=True)
    (tmp_path / "report.html").write_text(page.replace("</body>", PROBE + "</body>"), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    number = findings[0].slice_number
    assert seen["heading"] == HOSTILE and "<img" not in dom and seen["fits"]
    assert seen["after"][0] == seen["before"][0] + PIXELS
    assert seen["before"][1].startswith(f"slice {number},") and seen["after"][1].startswith(f"slice {number + 1},")
