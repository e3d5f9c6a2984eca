"""A page in headless Chromium."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def opened(path):
    """`page.events` lists each request, dialog, error and console message."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(offline=True)
        page.events = []
        page.on("request", lambda request: page.events.append(request.url))
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda _, event=event: page.events.append(event))
        page.goto(path.as_uri())
        yield page
        browser.close()
