"""Opening a report in headless Chromium."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def open_page(path):
    """Yield the playwright page of a local file. Fails on a console error or any other request."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    address, faults = path.resolve().as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda asked: asked.url != address and faults.append(asked.url))
        page.goto(address)
        yield page
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        browser.close()
    assert not faults
