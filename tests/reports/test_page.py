"""The report page in a real browser: the Chromium that CHROMIUM names, one on PATH, or else Playwright's own."""

import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import urlencode

import pytest
from helpers import cli, cli_here, load, results_file, run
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
    finding = {"kind": "crash", "known": False, "hits": 1, "ops": ["pad"], "reproducer": "f.py", "message": HOSTILE}
    (tmp_path / "f").write_text(
        json.dumps({"format": 1, "environment": load(old)["environment"], "findings": [finding]})
    )
    page, problems = open_report(browser, tmp_path, new, old, tmp_path / "f")

    expect(page.locator("#regressions")).to_contain_text("0.9.2 → 0.10.2")
    page.locator("#regressions button").click()
    assert page.locator(".message").text_content() == HOSTILE
    assert page.locator(".script").text_content() == f"import jax\n\n{HOSTILE}"
    assert [figure.locator(".block").count() for figure in page.locator("figure").all()] == [1, 2]
    expect(page.locator("#findings td").nth(3)).to_have_text("1 hit")
    page.locator("#findings button").click()
    expect(page.locator("#detail")).to_contain_text("f.py")
    page.select_option("#show", "failing")
    expect(page.locator("#matrix")).not_to_contain_text("vmap")
    page.fill("#search", "no such words")
    expect(page.locator("#matrix")).to_contain_text("No variant matches")
    assert (
        not problems and page.evaluate("window.hacked") is None and page.locator("img, a:not([href^='#'])").count() == 0
    )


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
    page.locator("#failures a").last.click()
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


def test_on_a_narrow_window_the_focus_goes_into_the_pane_and_escape_brings_it_back(page):
    page.set_viewport_size({"width": 420, "height": 700})
    chooser = page.locator("#regressions button").last
    chooser.press("Enter")
    expect(page.locator("#back")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    assert not page.evaluate("document.activeElement.closest('#lists, header')")
    page.locator("#failures a").last.press("Enter")
    expect(page.locator("#failures a").last).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#detail")).to_be_hidden()
    expect(chooser).to_be_focused()


def test_a_cell_says_what_it_counts(page):
    expect(page.locator("#matrix tr", has_text="ops").locator(".cell")).to_have_text(["3 of 3 pass", "0 of 3 pass"])


def test_a_fix_belongs_to_the_release_that_brought_it(page):
    page.select_option("#release", "0.10.2")
    expect(page.locator("#fixes")).to_contain_text("rank/x")
    page.select_option("#kind", "wrong-value")
    expect(page.locator("#fixes")).to_contain_text("rank/x")
    page.select_option("#release", "0.9.2")
    expect(page.locator("#fixes, #regressions")).to_have_count(0)


def test_search_finds_a_workaround(page):
    page.fill("#search", "operands and result to be replicated")
    expect(page.locator("#regressions button")).to_have_text(["max-pool-gradient"])


def test_an_id_is_a_link_to_its_result_in_a_fresh_tab(page, browser):
    page.locator("#regressions button").last.click()
    address = page.locator("#failures a").last.evaluate("link => link.href")
    with browser.new_page() as fresh:
        fresh.goto(address)
        expect(fresh.locator("#detail h2")).to_have_text("ops/pad[3]")
        expect(fresh.locator(".message")).to_have_text("Bad HLO")
        fresh.locator("#detail").get_by_role("link", name="0.9.2").click()
        expect(fresh.locator("#detail")).to_contain_text("pass on jax 0.9.2")
        fresh.goto(f"{address.partition('#')[0]}#id=gone/x")
        expect(fresh.locator("#detail")).to_contain_text("no result with that id")
    page.get_by_text("▸ rank").click()
    page.get_by_text("▸ x").click()
    page.locator("#matrix a").click()
    expect(page.locator(".message")).to_have_text("holds 3")


@pytest.mark.parametrize("name", ["show", "kind", "release", "fault", "from", "to"])
def test_a_filter_that_no_longer_applies_is_shown_and_can_be_cleared(page, name):
    page.goto(f"{page.url}#{urlencode({name: '<b>gone'})}")
    expect(page.locator(f"#{name}")).to_have_value("<b>gone")
    expect(page.locator("p.stale")).to_contain_text("“<b>gone”, which this report does not have")
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".stale")).to_have_count(0)
    expect(page.locator("#regressions tr")).to_have_count(2)


def test_any_two_releases_have_the_counts_and_groups_of_diff(browser, tmp_path):
    outcomes = [
        {"status": "pass", "answer": "works"},
        {"status": "pass", "answer": "refused", "refusals": ["TypeError: no"]},
        {"status": "skip"},
        {"status": "skip", "library": "flax", "message": "flax cannot be imported"},
        {"status": "crash", "fault": "pad-abort"},
        {"status": "fail", "error_type": "WrongValue", "expected": False},
        {"status": "error", "site": "jax/a.py:1 in f", "expected": False},
        None,
    ]
    histories = list(itertools.product(outcomes, repeat=3))
    files = {}
    for at, release in enumerate(["0.9.0", "0.10.0", "0.11.0"]):
        rows = {f"a/case{n % 3}[{n}]": history[at] for n, history in enumerate(histories) if history[at]}
        files[release] = results_file(tmp_path / release, release, rows)
    page, problems = open_report(browser, tmp_path, *files.values())
    sections = {"regressions": "Regressions", "fixes": "Fixes", "now-refused": "Worked, and now refused"}
    for old, new in itertools.permutations(files, 2):
        page.select_option("#from", old)
        page.select_option("#to", new)
        text = cli_here("diff", files[old], files[new]).stdout
        for key, title in sections.items():
            causes, variants, body = re.search(rf"(?s){title}: (\d+) \S+ (\d+) \S+\n(.*?)(?:\n\n|$)", text).groups()
            expect(page.locator(f"#{key} h2")).to_have_text(f"{title}: {causes} causes, {variants} variants")
            names = re.findall(r"(?m)^  (?:at (.*)|([\w/-]+))", body)
            assert sorted(page.locator(f"#{key} td button").all_inner_texts()) == sorted(map("".join, names))
    page.select_option("#to", old)
    expect(page.locator("p.stale")).to_contain_text("two different runs")
    assert not problems


@pytest.mark.slow
def test_a_script_copied_from_the_page_tells_the_two_releases_apart(browser, tmp_path):
    options = "--out", tmp_path, "--", "-k", "ops/strided_slice[2-jit-1-1-3]"
    assert cli("releases", "0.9.2", "0.10.2", *options, SHARDCHECK_CACHE=tmp_path / "cache").returncode == 1
    page, _ = open_report(browser, tmp_path, tmp_path / "0.9.2.json", tmp_path / "0.10.2.json")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#regressions button").click()
    page.locator("#copy").click()
    expect(page.locator("#copied")).to_have_text("Copied")
    (tmp_path / "copied.py").write_text(page.evaluate("navigator.clipboard.readText()"))
    pythons = tmp_path.glob("cache/environments/*/bin/python")
    before, after = sorted((run([python, tmp_path / "copied.py"]) for python in pythons), key=lambda d: d.returncode)
    assert (before.returncode, before.stdout) == (0, "This fault does not show on jax 0.9.2\n")
    assert after.returncode == 1 and "but should hold" in after.stderr
