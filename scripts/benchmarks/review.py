"""`nodulenet review` in headless Chromium, on a large scan among 3,000 results. Linux only."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from node import resident_gb
from predict import on_the_benchmark_grid
from store import copy_case

from nodulenet import read_scan
from nodulenet.core.scan import Grid

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.browser import opened, pixel_of
from support.dicom import save, slices_of
from support.servers import started

STROKE_MM = 20
# From a turn of the wheel to the frame that shows the next slice.
SCROLL_STEP = """canvas => new Promise((done) => {
  const [before, start] = [canvas.dataset.shown, performance.now()];
  const wait = () => canvas.dataset.shown === before ? requestAnimationFrame(wait) : done(performance.now() - start);
  canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: 100 }));
  wait();
})"""
CHANGE = """(list, before) => new Promise((done, fail) => {
  const wait = () => list.innerText === before ? requestAnimationFrame(wait) : done();
  setTimeout(fail, 20000, "nothing changed");
  wait();
})"""


def command(*arguments: object) -> float:
    before = time.perf_counter()
    subprocess.run([sys.executable, "-m", "nodulenet", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - before


def seconds_until(page, address: str, selector: str) -> float:
    before = time.perf_counter()
    page.goto(address)
    page.wait_for_selector(selector)
    return time.perf_counter() - before


def stroke_seconds(page, grid: Grid, angle: float) -> float:
    """From lifting the brush, after a stroke out of the chosen finding, until its new size is shown."""
    axial = page.locator("canvas").first
    before = page.locator("#findings").inner_text()
    centre = np.array(re.findall(r"-?\d+\.\d", page.locator("#focus").inner_text()), float)
    outside = centre + STROKE_MM * np.array([np.cos(angle), np.sin(angle), 0])
    page.mouse.move(*pixel_of(axial, grid, centre))
    page.mouse.down()
    page.mouse.move(*pixel_of(axial, grid, outside), steps=4)
    started = time.perf_counter()
    page.mouse.up()
    page.locator("#findings").evaluate(CHANGE, before)
    return time.perf_counter() - started


def show(name: str, values: list[float], unit: str) -> None:
    print(f"{name}: {statistics.median(values):.3g} {unit}, and {max(values):.3g} at worst of {len(values)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", help="a chest CT with a nodule, which is resampled to 300 slices")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    chest = read_scan(args.scan) if args.tiny else on_the_benchmark_grid(read_scan(args.scan), slices=300)
    results, visited = (3, 2) if args.tiny else (3000, 20)
    with tempfile.TemporaryDirectory() as name:
        out = Path(name, "out")
        series = save(slices_of(chest), Path(name, "ct"))
        command("predict", series, "-o", out, "--write", "json", "--guideline", "lung-rads")
        copy_case(out / "ct", results - 1)
        print(f"collecting {results} results from their facts: {command('collect', out):.1f} s")
        with started(Path(name, "log"), "review", out, "--no-token") as app, opened("about:blank") as page:
            print("the worklist, twice:", [round(seconds_until(page, app.url, "tbody tr"), 1) for _ in range(2)], "s")
            addresses = [f"{app.url}/view?scan=ct{index}" for index in range(visited)]
            show("a scan's first picture", [seconds_until(page, each, "[data-shown]") for each in addresses], "s")
            page.keyboard.press("b")
            strokes = [stroke_seconds(page, chest.grid, angle) for angle in range(visited // 2)]
            show("a stroke, until its size is shown", strokes, "s")
            show(
                "a scroll step", [page.locator("canvas").first.evaluate(SCROLL_STEP) for _ in range(3 * visited)], "ms"
            )
            print(f"after {visited} scans: {resident_gb(app.process):.2f} GB")
