import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

HOSTILE = "<img src=x onerror=document.title='ran'>"


@contextmanager
def opened(address, width=1280, height=900, reader="Ada"):
    """A page in headless Chromium. A script's error fails the test. `reader` has given their name before."""
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0
        )
        context = browser.new_context(viewport={"width": width, "height": height}, permissions=["clipboard-read"])
        context.on("weberror", lambda event: errors.append(event.error))
        if reader:
            context.add_init_script(f"if (location.host && origin !== 'null') localStorage.reviewer ??= {reader!r}")
        page = context.new_page()
        page.goto(address)
        yield page
        assert errors == [] and page.title() != "ran"


def pixel_of(axial, grid, point):
    """On the page, while the axial plane is not zoomed."""
    box, extent = axial.bounding_box(), (grid.spacing * grid.shape)[:0:-1]
    size = np.array([box["width"], box["height"]])
    within = (grid.to_voxels(point) * grid.spacing)[:0:-1]
    return (box["x"], box["y"]) + size / 2 + (within - extent / 2) * (size / extent).min()
