"""`nodulenet review` in headless Chromium, and `collect`, on a large scan and on 10,000 results. Linux only."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from node import resident_gb
from predict import on_the_benchmark_grid

from nodulenet import read_scan

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.browser import opened
from support.dicom import save, slices_of
from support.servers import started

# From a turn of the wheel to the frame that shows the next slice.
SCROLL_STEP = """canvas => new Promise((done) => {
  const [before, start] = [canvas.dataset.shown, performance.now()];
  const wait = () => canvas.dataset.shown === before ? requestAnimationFrame(wait) : done(performance.now() - start);
  canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: 100 }));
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", help="a chest CT, which is resampled to 300 slices")
    chest = on_the_benchmark_grid(read_scan(parser.parse_args().scan), slices=300)
    with tempfile.TemporaryDirectory() as name:
        out = Path(name, "out")
        command("predict", save(slices_of(chest), Path(name, "ct")), "-o", out, "--write", "json")
        for index in range(9999):
            shutil.copytree(out / "ct", out / f"ct{index}", copy_function=os.link)
        print(f"collecting 10,000 results: {command('collect', out):.1f} s")
        with started(Path(name, "log"), "review", out) as app, opened("about:blank") as page:
            print("the worklist, twice:", [round(seconds_until(page, app.url, "tbody tr"), 1) for _ in range(2)], "s")
            firsts = [seconds_until(page, f"{app.url}/view?scan=ct{index}", "[data-shown]") for index in range(20)]
            print(f"a scan's first picture: {statistics.median(firsts):.2f} s, and {max(firsts):.2f} s at worst")
            steps = [page.locator("canvas").first.evaluate(SCROLL_STEP) for _ in range(60)]
            print(f"a scroll step: {statistics.median(steps):.0f} ms, and {max(steps):.0f} ms at worst")
            print(f"after 20 scans: {resident_gb(app.process):.2f} GB")
