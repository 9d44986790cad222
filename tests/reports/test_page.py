"""The report page in a real browser: the Chromium that CHROMIUM names, one on PATH, or else Playwright's own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import cli_here, load, results_file, run
from playwright.sync_api import Error, expect, sync_playwright

from shardcheck.support.switches import is_on

HOSTILE = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'><!-- {data}"
PICTURE = {"shape": [4], "held": [[0, [[0, 4]]], [1, [[0, 4]]]], "due": [[0, [[0, 2]]], [1, [[2, 4]]]], "wrong": [0, 1]}


@pytest.fixture(scope="module")
def browser():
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


def open_report(browser, tmp_path, *files):
    cli_here("report", *files, "--html", tmp_path / "r.html")
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    page.goto((tmp_path / "r.html").as_uri())
    return page, problems


def test_regressions_filters_details_and_hostile_text(browser, tmp_path):
    broken = {
        "status": "fail",
        "message": HOSTILE,
        "picture": PICTURE,
        "script": [0, 1],
        "reason": HOSTILE,
        "link": "javascript:1",
    }
    old = results_file(tmp_path / "a", "0.9.2", {"rank/x[2]": "pass", "vmap/y[2]": "pass"})
    extras = {"promises": {"rank/x": HOSTILE}, "script_paragraphs": ["import jax", HOSTILE]}
    new = results_file(tmp_path / "b", "0.10.2", {"rank/x[2]": broken, "vmap/y[2]": "pass"}, **extras)
    finding = {"kind": "crash", "known": False, "hits": 3, "ops": ["pad"], "reproducer": "f.py", "message": HOSTILE}
    (tmp_path / "f").write_text(
        json.dumps({"format": 1, "environment": load(old)["environment"], "findings": [finding]})
    )
    page, problems = open_report(browser, tmp_path, new, old, tmp_path / "f")

    expect(page.locator("#regressions")).to_contain_text("0.9.2 → 0.10.2")
    page.locator("#regressions button").click()
    assert page.locator(".message").text_content() == HOSTILE
    assert page.locator(".script").text_content() == f"import jax\n\n{HOSTILE}"
    assert [figure.locator(".block").count() for figure in page.locator("figure").all()] == [1, 2]
    page.locator("#findings button").click()
    expect(page.locator("#detail")).to_contain_text("f.py")
    page.select_option("#show", "failing")
    expect(page.locator("#matrix")).not_to_contain_text("vmap")
    page.fill("#search", "no such words")
    expect(page.locator("#matrix")).to_contain_text("No variant matches")
    assert not problems and page.evaluate("window.hacked") is None and page.locator("img, a").count() == 0


def test_ten_full_runs_draw_only_what_is_open(browser, tmp_path):
    rows = {f"reshard/pairs[{number}]": "pass" for number in range(25_000)}
    page, problems = open_report(
        browser, tmp_path, *(results_file(tmp_path / str(n), f"0.{n}.0", rows) for n in range(10))
    )
    page.get_by_text("▸ reshard").click()
    page.get_by_text("▸ pairs").click()
    assert not problems and 100 < page.locator("tr").count() < 110
    assert (tmp_path / "r.html").stat().st_size < 2**21


@pytest.fixture
def page(browser, tmp_path):
    cube = {
        "shape": [2, 2, 4],
        "held": [[0, [[0, 2], [0, 2], [0, 4]]]],
        "due": [[0, [[0, 2], [0, 2], [0, 2]]]],
        "wrong": [0],
    }
    wrong = {"status": "fail", "message": "holds 3", "error_type": "WrongValue", "script": [0], "picture": cube}
    after = {
        "ops/pad[2]": {"status": "crash", "message": "Check failed", "fault": "pad-abort", "reason": "It aborts."},
        "ops/pad[3]": {"status": "error", "message": "Bad HLO", "fault": "pad-abort", "reason": "It aborts."},
        "ops/pool[2]": {**wrong, "fault": "max-pool-gradient", "reason": "Windows cross an edge."},
        "rank/x[2]": "pass",
    }
    before = {**dict.fromkeys(after, "pass"), "rank/x[2]": wrong | {"script": []}}
    old = results_file(tmp_path / "a", "0.9.2", before)
    new = results_file(tmp_path / "b", "0.10.2", after, script_paragraphs=["import jax"], complete=False)
    page, problems = open_report(browser, tmp_path, old, new)
    yield page
    page.close()
    assert not problems


def test_the_top_counts_each_kind_and_a_row_opens_all_its_failures(page):
    expect(page.locator(".notice")).to_contain_text("cut short")
    expect(page.locator("#fixes")).to_contain_text("rank/x")
    rows = page.locator("#regressions tr")
    expect(rows.first).to_contain_text("max-pool-gradient")
    expect(rows.last).to_contain_text("1 × crash, 1 × error")
    rows.last.locator("button").click()
    page.locator("#failures button").last.click()
    expect(page.locator(".message")).to_have_text("Bad HLO")


def test_the_view_survives_reload_and_back(page):
    page.select_option("#kind", "wrong-value")
    page.select_option("#release", "0.10.2")
    page.reload()
    expect(page.locator("#regressions tr")).to_have_count(1)
    expect(page.locator("#matrix")).not_to_contain_text("rank")
    page.go_back()
    expect(page.locator("#matrix")).to_contain_text("rank")
    page.go_back()
    page.fill("#search", "aborts CRASH")
    expect(page.locator("#regressions tr")).to_have_text(["pad-abortIt aborts.0.9.2 → 0.10.21 × crash"])


def test_a_narrow_dark_window_copy_and_the_dims_that_differ(page):
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 420, "height": 700})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")  # As over plain http.
    chooser = page.locator("#regressions button").first
    chooser.click()
    expect(page.locator("figcaption").first).to_contain_text("dims 0 and 2")
    page.locator("#copy").click()
    expect(page.locator("#copied")).to_have_text("Copied")
    page.locator("#back").click()
    expect(chooser).to_be_focused()
