"""The browser for the page's tests: the Chromium that CHROMIUM names, one on PATH, or else Playwright's own."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
from helpers import cli_here, run

from shardcheck.support.switches import is_on


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import Error, sync_playwright  # The other tests of this folder do not need it.

    installed = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = os.environ.get("CHROMIUM") or next(installed, None)
    if not path:
        with contextlib.suppress(subprocess.TimeoutExpired):
            run([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"], timeout=120)
    with sync_playwright() as playwright:
        try:
            chromium = playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        except Error:
            if path or is_on("CI"):
                raise
            pytest.skip("the page's tests need Chromium, and none could be fetched: install it, or set CHROMIUM")
        yield chromium


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that reports on some files and opens the page. An error or a request there fails the test."""
    pages, problems = [], []

    def open_report(*arguments, width=1280, height=720, at=""):
        path = tmp_path / f"report{len(pages)}.html"
        cli_here("report", *arguments, "--html", path)
        page = browser.new_page(viewport={"width": width, "height": height})
        pages.append(page)
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
        page.goto(path.as_uri() + at)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert not problems
