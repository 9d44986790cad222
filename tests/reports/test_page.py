"""The report page in a real browser: Chromium on PATH, or the one that CHROMIUM names."""

import json
import os
import shutil

import pytest
from helpers import cli, load, results_file
from playwright.sync_api import expect, sync_playwright

HOSTILE = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'><!-- {data}"
PICTURE = {"shape": [4], "held": [[0, [[0, 4]]], [1, [[0, 4]]]], "due": [[0, [[0, 2]]], [1, [[2, 4]]]], "wrong": [0, 1]}


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    assert path, "these tests need Chromium: install it, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def open_report(browser, tmp_path, *files):
    cli("report", *files, "--html", tmp_path / "r.html")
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
