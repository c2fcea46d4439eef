import os
import shutil
from contextlib import contextmanager

import pytest

HOSTILE = "<img src=x onerror=document.title='ran'>"


@contextmanager
def opened(address, width=1280, height=900):
    """A page in headless Chromium. A script's error fails the test."""
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page(viewport={"width": width, "height": height})
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        yield page
        assert errors == [] and page.title() != "ran"
