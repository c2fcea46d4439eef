import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.browser import HOSTILE, opened
from support.dicom import save, slices_of

from nodulenet import read_scan
from nodulenet.reporting.html_report import render_report
from nodulenet.reporting.outputs import write_results
from nodulenet.reporting.views import PIXELS, nodule_views


@pytest.fixture(scope="module")
def findings(detector, crop):
    return detector(crop.scan)


def test_views_follow_the_radiological_convention(crop, findings):
    hu, nodule = np.full_like(crop.scan.hu, -1000), findings[0]
    marker = crop.scan.grid.to_voxels(np.add(nodule.center_mm, (8, -8, 4))).astype(int)  # left, anterior, superior
    hu[tuple(map(slice, marker - 1, marker + 2))] = 100
    quadrants = []
    for view in nodule_views(replace(crop.scan, hu=hu), nodule):
        strip = np.asarray(Image.open(io.BytesIO(base64.b64decode(view.images["lung"].split(",")[1]))))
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


def test_a_weakly_scored_mass_leads_the_page(crop, findings):
    mass = replace(findings[0], label=41, probability=0.08, mean_diameter_mm=49.0, is_graded=False)
    many = findings.with_nodules([*(replace(findings[0], label=label) for label in range(1, 41)), mass])
    assert re.search(r'id="nodule-(\d+)"', render_report(crop.scan, many))[1] == "41"


@pytest.mark.slow
def test_hundreds_of_findings_stay_under_5_mb(crop, findings):
    many = replace(findings, nodules=tuple(replace(findings[0], label=label) for label in range(1, 401)))
    page = render_report(crop.scan, many)
    assert len(page.encode()) < 5e6 and "nodules have pictures" in page


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1280])
def test_every_ring_opens_its_own_nodule_and_no_number_is_in_a_ring(tmp_path, chest, detector, width):
    rng, found = np.random.default_rng(0), detector(chest.scan)
    places = np.array([0, 10, -150]) + rng.uniform(-1, 1, (12, 3)) * (70, 45, 40)
    nodules = [
        replace(found[0], label=label, center_mm=tuple(place), diameter_mm=4.0 + label)
        for label, place in enumerate(places, 1)
    ]
    write_results(tmp_path, chest.scan, found.with_nodules(nodules), ["html"])
    with opened((tmp_path / "report.html").as_uri(), width) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        rings = page.locator(".projection").first.locator("circle.ring")
        for ring in rings.all():
            ring.scroll_into_view_if_needed()
            box = ring.bounding_box()
            page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            page.wait_for_url("**/*" + ring.evaluate("ring => ring.parentNode.getAttribute('href')"), timeout=5000)
        for _ in range(2):  # The same ring again.
            rings.last.scroll_into_view_if_needed()
            page.mouse.click(*middle_and_radius(rings.last)[0])
            assert page.locator(".overview").bounding_box()["y"] < -100
        circles = [middle_and_radius(ring) for ring in rings.all()]
        for number in page.locator(".overview figure").first.locator(".number").all():
            middle, radius = middle_and_radius(number)
            assert radius >= 9 and all(np.linalg.norm(middle - centre) > reach for centre, reach in circles)
        page.locator(".nodule").last.scroll_into_view_if_needed()
        assert 0 <= page.get_by_label("Outlines").bounding_box()["y"] < 50


def middle_and_radius(element):
    box = element.bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]), box["height"] / 2


@pytest.mark.slow
def test_scrolling_and_printing(tmp_path, crop, findings):
    write_results(
        tmp_path, replace(crop.scan, id=HOSTILE), replace(findings, warnings=(HOSTILE,)), ["html"], identify=True
    )
    with opened((tmp_path / "report.html").as_uri()) as page:
        view = page.locator(".view").first

        def shown():
            return int(view.locator("output").inner_text().split()[1].rstrip(",")) - findings[0].slice_number

        assert page.locator("h1").inner_text() == HOSTILE and shown() == 0
        view.locator("svg").click()
        page.keyboard.press("ArrowDown")
        view.locator("svg").dispatch_event("wheel", {"deltaY": 100})
        assert shown() == -2
        view.locator("svg").evaluate(
            "svg => { for (let i = 0; i < 40; i++) svg.dispatchEvent(new WheelEvent('wheel', {deltaY: -4})) }"
        )
        assert -2 <= shown() <= 0  # a trackpad's flick
        page.keyboard.press("Home")
        assert view.locator("svg").evaluate(
            "svg => svg.dispatchEvent(new WheelEvent('wheel', {deltaY: 100, cancelable: true}))"
        )
        page.get_by_role("button", name="Copy").click()
        assert page.evaluate("navigator.clipboard.readText()").startswith("COMPARISON:")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.emulate_media(media="print")
        assert shown() == 0 and "not a medical device" in page.locator(".nodule").first.inner_text()


def test_a_large_nodule_skips_no_slice(crop, findings):
    tall = replace(
        findings[0], box_mm=(tuple(np.subtract(findings[0].center_mm, 40)), tuple(np.add(findings[0].center_mm, 40)))
    )
    heights = [float(caption.split()[-2]) for caption in nodule_views(crop.scan, tall)[0].captions]
    assert np.diff(heights) == pytest.approx(2, abs=0.11) and np.ptp(heights) > 80
