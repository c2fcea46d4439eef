import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.browser import HOSTILE, opened, pixel_of
from support.results import decided, table
from support.scans import AXIAL_STEPS, BALL_MM, ball_volume, write_scan
from support.servers import eventually, started

from nodulenet import Findings
from nodulenet.core.phantom import make_followup, make_phantom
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


def drag(page, axial, grid, *points):
    page.mouse.move(*pixel_of(axial, grid, points[0]))
    page.mouse.down()
    for point in points[1:]:
        page.mouse.move(*pixel_of(axial, grid, point), steps=4)
    page.mouse.up()
    expect(page.locator("#status")).to_have_text("Saved")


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
    with started(tmp_path / "log", "review", tmp_path / "out") as app, opened(app.page("/view?scan=ball")) as page:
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
    with started(tmp_path / "log", "review", results) as app, opened(app.page()) as page:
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

        start, slice = int(axial.get_attribute("data-shown")), findings.grid.to_voxels(missed.center_mm)[0]
        axial.hover()
        page.mouse.wheel(0, -100)
        expect(axial).to_have_attribute("data-shown", str(start + 1))
        for _ in range(abs(int(slice) - start - 1)):
            page.keyboard.press("ArrowUp" if slice > start + 1 else "ArrowDown")
        expect(axial).to_have_attribute("data-shown", str(int(slice)))
        page.keyboard.press("n")
        page.mouse.click(*pixel_of(axial, findings.grid, missed.center_mm))
        expect(items.last).to_contain_text("added")
        press(page, "]")
        press(page, "f")
        app.process.kill()
        page.keyboard.press("r")
        expect(page.locator("#status")).to_contain_text("Not saved")

    review = Review.load(results / "ct")
    kept, added = review.items
    assert (kept.verdict, kept.nodule.type, kept.comment) == ("accepted", "part-solid", HOSTILE)
    assert added.nodule.diameter_mm - missed.diameter_mm == pytest.approx(0.5, abs=0.2) and added.verdict == "added"
    with started(tmp_path / "log", "review", results) as app, opened(app.page(), 390) as page:
        expect(page.locator("tbody tr")).to_contain_text("fully read")
        app.process.terminate()
        assert app.process.wait() == 0 and len(Findings.load(results / "reviewed/ct")) == 2


def test_the_earlier_scan_opens_linked(tmp_path, cli):
    earlier, later, centres = make_followup(0, (130.0, 150.0, 220.0))
    paths = [write_scan(tmp_path / f"{scan.id}.nii", scan) for scan in (earlier, later)]
    assert cli("compare", *paths, "-o", tmp_path / "out", "--dates", "2024-01-01,2024-07-19")[0] == 0
    with started(tmp_path / "log", "review", tmp_path / "out") as app, opened(app.page("/view?scan=later")) as page:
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

        def changes():
            return sorted(row["change"] for row in table(tmp_path / "out/followup.csv") if row["seriesuid"] == "later")

        page.locator("#findings button", has_text="growing").click()
        page.get_by_role("button", name="Break the match").click()
        eventually(lambda: changes() == ["new", "new", "resolved", "resolved", "stable"])
        page.keyboard.press("p")
        page.mouse.click(*pixel_of(prior, earlier.grid, centres[0]))
        eventually(lambda: changes() == ["growing", "new", "resolved", "stable"])


@pytest.fixture
def viewer(results, tmp_path):
    """The page, with the larger nodule chosen."""
    with started(tmp_path / "log", "review", results) as app, opened(app.page("/view?scan=ct")) as page:
        canvas(page, "Axial").wait_for()
        yield page


def stored(results):
    return Review.load(results / "ct").items


def test_a_key_acts_on_the_finding_that_the_reader_sees(viewer, results):
    page, items = viewer, viewer.locator("#findings button")
    page.keyboard.press("c")
    page.keyboard.type("a remark")
    items.nth(1).click(delay=400)
    press(page, "R")  # as with Caps Lock
    assert [(item.comment, item.verdict) for item in stored(results)] == [("a remark", "undecided"), ("", "rejected")]
    press(page, "u")

    items.first.click()
    page.get_by_role("button", name="Reject R").dblclick()
    expect(items.first).to_contain_text("rejected")
    page.locator("#type").focus()
    page.locator("#type").select_option("non-solid")
    press(page, "a")
    assert [(item.nodule.type, item.verdict) for item in stored(results)] == [
        ("solid", "rejected"),
        ("non-solid", "accepted"),
    ]

    axial = canvas(page, "Axial")
    expect(axial).to_have_attribute("data-caption", re.compile(f"Slice {stored(results)[1].nodule.slice_number} "))
    page.keyboard.press("ArrowRight")
    expect(axial).to_have_attribute("data-caption", re.compile(f"Slice {stored(results)[1].nodule.slice_number + 1} "))


@contextmanager
def held_answers(page):
    """No decision reaches the server until the block is left."""
    held = []
    page.route("**/decisions", lambda route: held.append(route))
    yield
    page.wait_for_timeout(100)
    held[0].continue_()
    page.unroute("**/decisions")
    expect(page.locator("#status")).to_have_text("Saved")


def go_to_slice_of(page, grid, point):
    axial = canvas(page, "Axial")
    index = int(grid.to_voxels(point)[0])
    axial.hover()
    page.wait_for_load_state("networkidle")
    steps = index - int(axial.get_attribute("data-shown"))
    for _ in range(abs(steps)):
        page.keyboard.press("ArrowUp" if steps > 0 else "ArrowDown")
    expect(axial).to_have_attribute("data-shown", str(index))
    return axial


def test_undo_and_a_held_key_land_on_the_finding_that_was_meant(viewer, results):
    with held_answers(viewer):
        for key in "rua":
            viewer.keyboard.press(key)
    assert [item.verdict for item in stored(results)] == ["accepted", "undecided"]
    viewer.reload()
    canvas(viewer, "Axial").wait_for()
    press(viewer, "u")
    viewer.get_by_role("button", name="Accept A").focus()
    for _ in range(4):
        viewer.keyboard.down("Enter")
    viewer.keyboard.up("Enter")
    expect(viewer.locator("#status")).to_have_text("Saved")
    assert [item.verdict for item in stored(results)] == ["accepted", "undecided"]


def test_keys_go_to_the_nodule_that_is_being_added(results, tmp_path):
    findings = Findings.load(results / "ct")
    findings[:1].save(results / "ct")
    with started(tmp_path / "log", "review", results) as app, opened(app.page("/view?scan=ct")) as page:
        axial = go_to_slice_of(page, findings.grid, findings[1].center_mm)
        with held_answers(page):
            page.keyboard.press("n")
            page.mouse.click(*pixel_of(axial, findings.grid, findings[1].center_mm))
            page.keyboard.press("c")
            page.keyboard.type("rather faint")
            page.keyboard.press("Enter")
            page.keyboard.press("k")
        assert [(item.verdict, item.comment) for item in stored(results)] == [
            ("undecided", ""),
            ("added", "rather faint"),
        ]
        expect(page.locator("#findings button").first).to_have_attribute("aria-current", "true")


def test_a_click_in_a_long_outline_selects_it_and_a_stray_piece_needs_a_yes(viewer, results):
    grid, (large, small) = Findings.load(results / "ct").grid, Findings.load(results / "ct")
    end = np.add(small.center_mm, (0, 22, 0))
    decided(results, "ct", "paint", id=small.id, points=[small.center_mm, tuple(end)], diameter_mm=4)
    items = viewer.locator("#findings button")
    expect(items.nth(1)).to_contain_text("4B")
    axial = go_to_slice_of(viewer, grid, end)
    viewer.mouse.click(*pixel_of(axial, grid, end))
    expect(items.nth(1)).to_have_attribute("aria-current", "true")

    viewer.keyboard.press("b")
    viewer.mouse.click(*pixel_of(axial, grid, (large.center_mm[0], end[1] + 15, end[2])))
    expect(viewer.locator("#question")).to_contain_text("does not touch")
    viewer.get_by_role("button", name="Cancel").click()
    expect(viewer.locator("#status")).to_have_text("Nothing was changed.")
    assert len(stored(results)[1].former) == 1


def test_a_full_round_of_types_ends_where_it_began(viewer, results):
    findings = Findings.load(results / "ct")
    findings.with_changed(findings[0].id, type="part-solid", solid_diameter_mm=4.0, measured_core_mm=4.0).save(
        results / "ct"
    )
    first = viewer.locator(f'#findings button[data-id="{findings[0].id}"]')
    expect(first).to_contain_text("3 (research only)")
    for _ in range(3):
        viewer.keyboard.press("t")
    eventually(lambda: len(stored(results)[0].former) == 3)
    expect(first).to_contain_text("3 (research only)")
    assert (stored(results)[0].nodule.type, stored(results)[0].nodule.solid_diameter_mm) == ("part-solid", 4.0)


def test_brush_eraser_cut_and_outline(viewer, results):
    page, findings = viewer, Findings.load(results / "ct")
    axial, centre, whole = canvas(page, "Axial"), np.array(findings[0].center_mm), findings[0].volume_mm3

    def volume():
        return stored(results)[0].nodule.volume_mm3

    page.keyboard.press("b")
    drag(page, axial, findings.grid, centre, centre + np.array([20, 0, 0]))
    assert volume() - whole == pytest.approx((13 * 5 + np.pi / 2 * 2.5**2) * 2, rel=0.25)
    expect(page.locator("#findings button").first).to_contain_text(f"{volume()} mm³")
    painted = volume()
    for key, expected in (("u", whole), ("y", painted), ("Control+z", whole)):
        press(page, key)
        assert volume() == expected

    page.keyboard.press("x")
    drag(page, axial, findings.grid, centre + np.array([3.5, -12, 0]), centre + np.array([3.5, 12, 0]))
    assert volume() / whole == pytest.approx(1 - 5 / 32, abs=0.05)  # less a cap of half the radius
    page.keyboard.press("d")
    drag(page, axial, findings.grid, centre, centre + np.array([9, 0, 0]))
    assert volume() == pytest.approx(whole, rel=0.1)

    page.keyboard.press("e")
    page.get_by_label("Spherical brush").check()
    for plane in ("Coronal", "Sagittal"):
        before = volume()
        page.get_by_label("Size").fill({"Coronal": "6", "Sagittal": "8"}[plane])
        box, at = canvas(page, plane).bounding_box(), findings.grid.to_voxels(centre) / findings.grid.shape - 0.5
        extent = (findings.grid.spacing * findings.grid.shape)[[2 if plane == "Coronal" else 1, 0]]
        size = np.array([box["width"], box["height"]])
        x, y = size / 2 + at[[2 if plane == "Coronal" else 1, 0]] * (1, -1) * extent * (size / extent).min()
        canvas(page, plane).click(position={"x": x, "y": y})
        eventually(lambda: volume() < before - 60)  # noqa: B023
    assert whole - volume() == pytest.approx(np.pi / 6 * 8**3, rel=0.3)


def test_a_failed_save_stays_on_screen_and_leaving_loses_nothing(viewer, results):
    page = viewer
    page.route("**/decisions", lambda route: route.abort())
    page.keyboard.press("r")
    page.keyboard.press("n")
    page.keyboard.press("Escape")
    expect(page.locator("#unsaved")).to_contain_text("reject on finding 1")
    page.unroute("**/decisions")
    expect(page.locator("#unsaved")).to_be_hidden()
    assert stored(results)[0].verdict == "rejected"

    asked = []
    page.route("**/decisions", lambda route: None)  # It hangs.
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
    page.keyboard.press("a")
    page.keyboard.press("c")
    page.keyboard.type("not even sent")
    page.goto("about:blank")
    eventually(lambda: (stored(results)[1].verdict, stored(results)[1].comment) == ("accepted", "not even sent"))
    assert asked == ["beforeunload"]


def test_two_tabs_see_each_other_and_overwrite_nothing(viewer, results):
    first, second = viewer, viewer.context.new_page()
    second.goto(first.url)
    canvas(second, "Axial").wait_for()
    for page, text in ((first, "first"), (second, "second")):
        page.keyboard.press("c")
        page.keyboard.type(text)
    press(first, "Enter")
    expect(second.locator("#findings button").first).to_contain_text("first")
    second.keyboard.press("Enter")
    expect(second.locator("#refusals")).to_contain_text("Not saved: comment on finding 1: second")
    expect(second.get_by_role("button", name="Undo")).to_be_disabled()
    assert stored(results)[0].comment == "first"
    second.get_by_role("button", name="Save mine over it").click()
    expect(first.locator("#comment")).to_have_value("second")


def test_a_click_on_a_mip_goes_to_the_bright_voxel(viewer, results, chest):
    page, axial = viewer, canvas(viewer, "Axial")
    grid, centre = chest.scan.grid, chest.centers_mm[0]
    for _ in range(5):  # 10 mm above its centre, and 3 above its top
        page.keyboard.press("ArrowUp")
    page.keyboard.press("s")
    page.wait_for_timeout(700)
    page.mouse.move(*pixel_of(axial, grid, centre))
    hu, place = int(page.locator("#pointer").inner_text().split()[0]), position(page, "pointer")
    assert hu == chest.scan.hu[tuple(grid.to_voxels(place).astype(int))] > -300 and place[2] < centre[2] + 7.5
    page.mouse.click(*pixel_of(axial, grid, centre))
    np.testing.assert_allclose(position(page), place, atol=0.3)


def test_an_implausible_outline_is_shown_before_it_is_added(tmp_path, cli):
    phantom = make_phantom(4, (90,), (220, 240, 360), (2.5, 1.5, 1.5))
    scan = write_scan(tmp_path / "mass.nii", phantom.scan)
    cli("predict", scan, "-o", tmp_path / "out", "--write", "json", "--threshold", "1")
    findings = Findings.load(tmp_path / "out/mass")
    (point,) = phantom.centers_mm
    with (
        started(tmp_path / "log", "review", tmp_path / "out") as app,
        opened(app.page("/view?scan=mass")) as page,
    ):
        axial = canvas(page, "Axial")
        steps = int(findings.grid.axial().to_voxels(point)[0]) - int(axial.get_attribute("data-shown"))
        for _ in range(abs(steps)):
            page.keyboard.press("ArrowUp" if steps > 0 else "ArrowDown")
        page.wait_for_timeout(700)
        for answer, count in (("Cancel", 0), ("Keep it", 1)):
            page.keyboard.press("n")
            page.mouse.click(*pixel_of(axial, findings.grid.axial(), point))
            expect(page.locator("#question")).to_contain_text("mm wide")
            assert Review.load(tmp_path / "out/mass").items == ()
            page.get_by_role("button", name=answer).click()
            expect(page.locator("#findings button")).to_have_count(count)


def test_a_reader_signs_in_gives_a_name_once_and_signs_off_on_purpose(results, tmp_path):
    token = "sixteen+letters+or+more"
    with started(tmp_path / "log", "review", results, "--token", token) as app, opened(app.url, reader=None) as page:
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="ct").click()
        canvas(page, "Axial").wait_for()
        page.keyboard.press("a")
        page.get_by_label("Your name").fill("Dr Ada")
        press(page, "Enter")
        for answer, progress in (("Cancel", "begun"), ("Sign off", "fully read")):
            page.keyboard.press("f")
            expect(page.locator("#question")).to_contain_text("1 finding is undecided")
            page.get_by_role("button", name=answer).click()
            eventually(lambda: Review.load(results / "ct").progress == progress)  # noqa: B023
        expect(page.locator("#status")).to_have_text("Saved")
        page.get_by_role("button", name="Copy").click()
        assert "Reviewed by Dr Ada: 1 accepted" in page.evaluate("navigator.clipboard.readText()")
        second = page.context.new_page()
        second.goto(app.url)
        second.get_by_role("link", name="ct").wait_for()
        page.get_by_role("button", name="Sign out").click()
        for tab in (page, second):
            expect(tab.get_by_label("Token")).to_be_visible()


def test_the_worklist_keeps_its_choices_refreshes_and_leads_to_the_next_unread(results, tmp_path):
    for name in ("a", "b"):
        shutil.copytree(results / "ct", results / name)
    with started(tmp_path / "log", "review", results) as app, opened(app.page()) as page:
        names = page.locator("tbody tr td:first-child")
        page.get_by_label("Unread").check()
        for _ in range(2):
            page.locator("thead button").first.click()
        decided(results, "ct", "fully read")
        expect(names).to_have_text(["b", "a"])
        page.keyboard.press("w")
        for name in ("b", "a"):
            expect(page.locator("#name")).to_have_text(f"{name}, 2024-01-01")
            page.keyboard.press("w") if name == "b" else page.get_by_role("link", name="Worklist").click()
        expect(names).to_have_text(["b", "a"])


def test_a_page_of_another_site_can_neither_read_nor_write(results, tmp_path):
    attempt = """async url => {
      const body = JSON.stringify({ action: "fully read" });
      await fetch(`${url}/api/scans/ct/decisions`, { method: "POST", mode: "no-cors", body }).catch(() => {});
      return fetch(`${url}/api/scans`).then((answer) => answer.text(), () => "refused");
    }"""
    with (
        started(tmp_path / "log", "review", results, "--no-token") as app,
        opened((results / "ct/report.html").as_uri()) as page,
    ):
        assert page.evaluate(attempt, app.url) == "refused" and not (results / "ct/review.json").exists()
