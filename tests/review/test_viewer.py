import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.browser import HOSTILE, opened
from support.scans import AXIAL_STEPS, BALL_MM, ball_volume, write_scan
from support.servers import started

from nodulenet import Findings
from nodulenet.core.phantom import make_followup
from nodulenet.core.scan import Grid, Scan
from nodulenet.review.decisions import Review

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)

# The middle of what is bright on a canvas, clear of the letters at its edges.
BRIGHT_SPOT = """canvas => {
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let [count, left, top] = [0, 0, 0];
  for (let y = 40; y < height - 25; y++) for (let x = 25; x < width - 25; x++)
    if (data[4 * (y * width + x)] > 170) [count, left, top] = [count + 1, left + x + 0.5, top + y + 0.5];
  return { x: left / count, y: top / count };
}"""


def canvas(page, plane, role="current"):
    return page.locator(f'canvas[data-plane="{role} {plane}"][data-shown]')


def position(page, id="focus"):
    return np.array(re.findall(r"-?\d+\.\d", page.locator(f"#{id}").inner_text()), float)


def press(page, key):
    """Returns once the decision is shown as saved."""
    page.keyboard.press(key)
    expect(page.locator("#status")).to_have_text("Saved")


@pytest.mark.parametrize(
    "steps",
    [-AXIAL_STEPS, AXIAL_STEPS[[2, 0, 1]] @ Rotation.from_euler("xz", [12, -20], degrees=True).as_matrix()],
    ids=["flipped", "oblique"],
)
def test_a_click_in_each_plane_has_its_true_position(tmp_path, cli, steps):
    hu, origin = ball_volume(steps, (44, 56, 50))
    path = write_scan(tmp_path / "ball.nii", Scan(hu, Grid(hu.shape, origin, steps), "ball"))
    (tmp_path / "point.csv").write_text("seriesuid,coordX,coordY,coordZ\nball,{},{},{}".format(*BALL_MM))
    assert cli("measure", path, "--points", tmp_path / "point.csv", "-o", tmp_path / "out")[0] == 0
    with started(tmp_path / "log", "review", tmp_path / "out") as app, opened(f"{app.url}/view?scan=ball") as page:
        page.get_by_label("Outlines").uncheck()
        # Towards the right and the bottom of the picture, in LPS.
        for plane, ways in (("Axial", (0, 1, 1, 1)), ("Coronal", (0, 1, 2, -1)), ("Sagittal", (1, 1, 2, -1))):
            page.locator("#findings button").first.click()
            page.wait_for_load_state("networkidle")
            view = canvas(page, plane)
            view.hover()
            page.keyboard.down("Control")
            page.mouse.wheel(0, -30)  # The position must hold when zoomed, too.
            page.keyboard.up("Control")
            page.wait_for_timeout(500)
            spot = view.evaluate(BRIGHT_SPOT)
            view.click(position=spot)
            np.testing.assert_allclose(position(page), BALL_MM, atol=1.1)  # half a slice
            assert page.locator("#pointer").inner_text().startswith("0 HU")
            for (axis, sign), (right, down) in zip(np.reshape(ways, (2, 2)), ((30, 0), (0, 30))):
                view.hover(position={"x": spot["x"] + right, "y": spot["y"] + down})
                move = position(page, "pointer") - position(page)
                assert sign * move[axis] > 0.85 * np.linalg.norm(move) > 0


def test_a_reading_by_keyboard_survives_a_kill(results, tmp_path):
    findings = Findings.load(results / "ct")
    first, missed = findings
    findings[:1].save(results / "ct")
    with started(tmp_path / "log", "review", results) as app, opened(app.url) as page:
        page.get_by_role("link", name="ct").click()
        axial, items = canvas(page, "Axial"), page.locator("#findings button")
        expect(axial).to_have_attribute("data-shown", str(int(findings.grid.to_voxels(first.center_mm)[0])))
        press(page, "r")
        expect(items.first).to_contain_text("rejected")
        press(page, "u")
        press(page, "a")
        press(page, "t")
        page.keyboard.press("c")
        page.keyboard.type(HOSTILE)
        press(page, "Enter")
        expect(items.first).to_contain_text(HOSTILE)

        start, (slice, row, column) = int(axial.get_attribute("data-shown")), findings.grid.to_voxels(missed.center_mm)
        axial.hover()
        page.mouse.wheel(0, -100)
        expect(axial).to_have_attribute("data-shown", str(start + 1))
        for _ in range(abs(int(slice) - start - 1)):
            page.keyboard.press("ArrowUp" if slice > start + 1 else "ArrowDown")
        expect(axial).to_have_attribute("data-shown", str(int(slice)))
        box, extent = axial.bounding_box(), (findings.grid.spacing * findings.grid.shape)[1:]
        size = np.array([box["height"], box["width"]])
        y, x = size / 2 + ((row, column) * findings.grid.spacing[1:] - extent / 2) * (size / extent).min()
        page.keyboard.press("n")
        axial.click(position={"x": x, "y": y})
        expect(items.last).to_contain_text("added")
        press(page, "]")
        press(page, "f")
        app.process.kill()
        page.keyboard.press("r")
        expect(page.locator("#status")).to_contain_text("Not saved")

    review = Review.load(results / "ct")
    kept, added = review.items
    assert (kept.verdict, kept.nodule.type, kept.comment) == ("accepted", "part-solid", HOSTILE)
    assert added.nodule.volume_mm3 / missed.volume_mm3 == pytest.approx(1.2, abs=0.06) and added.verdict == "added"
    with started(tmp_path / "log", "review", results) as app, opened(app.url, 390) as page:
        expect(page.locator("tbody tr")).to_contain_text("fully read")
        app.process.terminate()
        assert app.process.wait() == 0 and len(Findings.load(results / "reviewed/ct")) == 2


def test_the_earlier_scan_opens_linked(tmp_path, cli):
    earlier, later, centres = make_followup(0, (130.0, 150.0, 220.0))
    paths = [write_scan(tmp_path / f"{scan.id}.nii", scan) for scan in (earlier, later)]
    assert cli("compare", *paths, "-o", tmp_path / "out", "--dates", "2024-01-01,2024-07-19")[0] == 0
    with started(tmp_path / "log", "review", tmp_path / "out") as app, opened(f"{app.url}/view?scan=later") as page:
        prior = canvas(page, "Axial", "earlier")
        prior.wait_for()
        for item in page.locator("#findings button").all():
            item.click()
            centre = min(
                centres, key=lambda c: np.linalg.norm(later.grid.to_world(earlier.grid.to_voxels(c)) - position(page))
            )
            page.wait_for_timeout(1000)
            assert int(prior.get_attribute("data-shown")) == pytest.approx(
                earlier.grid.to_voxels(centre)[0] - 0.5, abs=1.2
            )


def test_a_page_of_another_site_can_neither_read_nor_write(results, tmp_path):
    attempt = """async url => {
      const body = JSON.stringify({ action: "fully read" });
      await fetch(`${url}/api/scans/ct/decisions`, { method: "POST", mode: "no-cors", body }).catch(() => {});
      return fetch(`${url}/api/scans`).then((answer) => answer.text(), () => "refused");
    }"""
    with started(tmp_path / "log", "review", results) as app, opened((results / "ct/report.html").as_uri()) as page:
        assert page.evaluate(attempt, app.url) == "refused" and not (results / "ct/review.json").exists()
