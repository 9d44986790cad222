"""The report page in a real browser: its filters, details and links."""

import json
import shlex
import sys
from urllib.parse import urlencode

import pytest
from helpers import ROOT, cli, load, results_file, run
from playwright.sync_api import expect

from shardcheck.faults.known import known_faults

HOSTILE = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'><!-- {data}"
PICTURE = {"shape": [4], "held": [[0, [[0, 4]]], [1, [[0, 4]]]], "due": [[0, [[0, 2]]], [1, [[2, 4]]]], "wrong": [0, 1]}


def test_regressions_filters_details_and_hostile_text(open_report, tmp_path):
    broken = {
        "status": "fail",
        "message": HOSTILE,
        "picture": PICTURE,
        "script": [0, 1],
        "reason": HOSTILE,
        "link": "javascript:1",
        **dict.fromkeys(["function", "culprit", "workaround", "command"], HOSTILE),
    }
    old = results_file(tmp_path / "a", "0.9.2", {"rank/x[2]": "pass", "vmap/y[2]": "pass"})
    extras = {"promises": {"rank/x": HOSTILE}, "script_paragraphs": ["import jax", HOSTILE]}
    new = results_file(tmp_path / "b", "0.10.2", {"rank/x[2]": broken, "vmap/y[2]": "pass"}, **extras)
    finding = {"kind": "crash", "known": False, "hits": 1, "ops": ["pad"], "reproducer": "f.py", "message": HOSTILE}
    (tmp_path / "f").write_text(
        json.dumps({"format": 1, "environment": load(old)["environment"], "findings": [finding]})
    )
    page = open_report(new, old, tmp_path / "f")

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
    assert page.evaluate("window.hacked") is None and page.locator("img, a:not([href^='#'])").count() == 0


def test_ten_full_runs_draw_only_what_is_open(open_report, tmp_path):
    rows = {f"reshard/pairs[{number}]": "pass" for number in range(25_000)}
    page = open_report(*(results_file(tmp_path / str(n), f"0.{n}.0", rows) for n in range(10)))
    page.get_by_text("▸ reshard").click()
    page.get_by_text("▸ pairs").click()
    assert 100 < page.locator("tr").count() < 110
    assert (tmp_path / "report0.html").stat().st_size < 2**21


@pytest.fixture
def page(open_report, tmp_path):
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
    return open_report(old, new)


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
    expect(page.locator("#regressions tr")).to_have_text(["pad-abortIt aborts.in ops/pad[2]0.9.2 → 0.10.21 × crash"])


def test_a_narrow_dark_window_copy_and_the_dims_that_differ(page):
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 420, "height": 700})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")  # As over plain http.
    chooser = page.locator("#regressions button").first
    chooser.click()
    expect(page.locator("figcaption").first).to_contain_text("dimensions 0 and 2")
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


WRONG = {"status": "fail", "error_type": "WrongValue", "message": "holds 3"}


def findings_file(path, jax, *findings):
    environment = load(results_file(path, jax, {}))["environment"]
    rows = [{"known": False, "hits": 1, "reproducer": "f.py", **finding} for finding in findings]
    path.write_text(json.dumps({"format": 1, "environment": environment, "findings": rows}))
    return path


def test_the_wrong_values_of_one_release_come_first_unfolded_and_with_a_total(open_report, tmp_path):
    lasting = {f"a/case{n}[{mesh}]": WRONG for n in range(12) for mesh in (2, 3)}
    before = {**lasting, "b/fixed[2]": WRONG, "b/new[2]": "pass", "b/crash[2]": "pass"}
    after = {**lasting, "b/fixed[2]": "pass", "b/new[2]": WRONG, "b/crash[2]": "crash"}
    page = open_report(results_file(tmp_path / "a", "0.9.2", before), results_file(tmp_path / "b", "0.10.2", after))
    page.select_option("#kind", "wrong-value")
    for release, rows in (("0.10.2", after), ("0.9.2", before)):
        page.select_option("#release", release)
        expect(page.locator("#lists h2").first).to_have_text(f"Wrong values on {release}: 13 causes, 25 variants")
        assert sorted(page.locator("#live a:visible").all_inner_texts()) == sorted(k for k in rows if rows[k] == WRONG)
    page.locator("#live a").last.click()
    expect(page.locator("#detail h2")).to_have_text("b/fixed[2]")
    page.select_option("#kind", "timeout")
    expect(page.locator("#live h2")).to_contain_text("0 variants")


@pytest.mark.parametrize("width", [375, 1280])
def test_a_search_with_one_match_opens_it_and_leaves_the_focus_in_the_box(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.locator("#search").press_sequentially("ops/pad[3] bad")
    expect(page.locator("#search")).to_have_value("ops/pad[3] bad")
    expect(page.locator("#detail h2")).to_be_in_viewport()
    expect(page.locator(".message")).to_have_text("Bad HLO")
    expect(page.locator("#matrix a")).to_have_text("[3]")
    page.fill("#search", "pad-abort")
    expect(page.locator("#detail h2")).to_have_text("ops/pad[3]")
    page.fill("#search", "holds 3 rank")
    expect(page.locator("#detail")).to_contain_text("wrong-value on jax 0.9.2")
    page.fill("#search", "pad-abort")
    expect(page.locator("#failures a")).to_have_count(2)


@pytest.mark.parametrize(
    "opener", ["#regressions tr:last-child button", "#matrix tr:nth-child(2) td:last-child button"]
)
def test_no_search_or_filter_closes_what_is_open(page, opener):
    page.get_by_text("▸ rank").click()
    page.locator(opener).click()
    page.locator("#failures a", has_text="pad[3]").click()
    for words in ("ops", "holds", "no such words", ""):
        page.fill("#search", words)
        expect(page.locator("#detail h2")).to_have_text("ops/pad[3]")
    expect(page.get_by_text("▾ rank")).to_be_visible()
    page.select_option("#kind", "crash")
    expect(page.locator("#failures a")).to_have_text(["ops/pad[2]", "ops/pad[3]"])
    for name, value in (("kind", "timeout"), ("fault", "max-pool-gradient"), ("release", "0.9.2")):
        page.select_option(f"#{name}", value)
        expect(page.locator("#detail h2")).to_have_text("ops/pad[3]")


@pytest.mark.parametrize(
    ("filters", "cells"),
    [
        ({"kind": "wrong-value"}, ["no match", "1 failing", "1 failing", "no match"]),
        ({"fault": "pad-abort"}, ["no match", "2 failing"]),
        ({"search": "check failed"}, ["no match", "1 failing"]),
        ({"search": "pad["}, ["2 of 2 pass", "2 failing"]),
        ({"release": "0.9.2"}, ["3 of 3 pass", "0 of 1 pass"]),
        ({"show": "failing"}, ["no match", "3 failing", "1 failing", "no match"]),
    ],
)
def test_filters_apply_to_each_cell(page, filters, cells):
    page.goto(f"{page.url}#{urlencode(filters)}")
    expect(page.locator("#matrix tr:has(.depth0) .cell")).to_have_text(cells)


def test_filters_apply_to_fuzz_findings(open_report, tmp_path):
    unnamed = {"known": True, "reason": known_faults()["max-pool-gradient"].reason}  # As the first release stored it.
    page = open_report(
        findings_file(tmp_path / "f", "0.9.2", {"kind": "crash", "ops": ["pad"], "site": "jax/a.py:1"}),
        findings_file(tmp_path / "g", "0.10.2", {"kind": "wrong-value", "ops": ["pool"], **unnamed}),
        findings_file(tmp_path / "h", "0.11.0", {"kind": "error", "ops": ["sort"], "transforms": ["vmap"]}),
        *(results_file(tmp_path / release, release, {"a/b[2]": "pass"}) for release in ("0.9.2", "0.10.2")),
    )
    address = page.url
    for filters, ops in {
        "kind=crash": ["pad"],
        "release=0.11.0": ["sort"],
        "fault=max-pool-gradient": ["pool"],
        "search=jax/a.py": ["pad"],
        "show=unexpected": ["pad", "sort"],
        "show=regressed": [],
        "from=0.9.2&to=0.10.2": ["pad", "pool"],
    }.items():
        page.goto(f"{address}#{filters}")
        expect(page.locator("#findings td button")).to_have_text(ops)
    page.goto(f"{address}#")
    page.fill("#search", "vmap")
    expect(page.locator("#detail h2")).to_have_text("sort")


def copied(page, button):
    page.locator(f"#{button}").click()
    expect(page.locator(f"#{button.replace('copy', 'copied')}")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_run_it_again_names_the_release_that_is_shown(open_report, tmp_path):
    rows = {"a/b[2]": {**WRONG, "command": "shardcheck run -k 'a/b[2]'"}}
    page = open_report(*(results_file(tmp_path / release, release, rows) for release in ("0.9.2", "0.10.2")))
    page.locator("#still-failing button").click()
    assert copied(page, "copy-command").startswith("shardcheck releases 0.10.2 ")
    page.locator("#detail").get_by_role("link", name="0.9.2").click()
    expect(page.locator("#detail")).to_contain_text("Run it again on jax 0.9.2")
    assert copied(page, "copy-command").startswith("shardcheck releases 0.9.2 ")


CULPRIT = "train.py:17: x = lax.conv(x, kernel)"


@pytest.mark.parametrize("width", [375, 1280])
@pytest.mark.parametrize(
    "fields",
    [
        {"function": "loss", "culprit": CULPRIT, "message": "It is wrong.\n" * 60},
        {"message": "loss is wrong:\n" * 60 + f"The first op that goes wrong:\n  {CULPRIT}\n  op: conv"},
    ],
    ids=["new", "stored-by-an-earlier-release"],
)
def test_the_first_screen_of_watch_has_the_function_the_line_and_the_workaround(open_report, tmp_path, width, fields):
    wrong = {**WRONG, "expected": False, "fault": "padded-conv-gradient", "reason": "It is wrong.", **fields}
    rows = {"watch/train.py::loss": wrong, "watch/train.py::init": "skip", "watch/program": "pass"}
    page = open_report(results_file(tmp_path / "w", "0.12.2", rows), width=width, height=667)
    expect(page.locator("#watched h2")).to_have_text("Watched functions: 1 failure, 1 not checked")
    for text in ("loss", CULPRIT, f"Workaround: {known_faults()['padded-conv-gradient'].workaround}"):
        expect(page.locator("#watched").get_by_text(text, exact=True)).to_be_in_viewport(ratio=1)


@pytest.mark.slow
@pytest.mark.needs_fault("padded-conv-gradient")
def test_the_script_of_a_watched_fault_can_be_copied_from_the_first_screen_and_shows_it(open_report, tmp_path):
    done = cli("watch", "--devices", "2", "--json", "w.json", ROOT / "examples" / "causal_conv.py", cwd=tmp_path)
    assert done.returncode == 1, done.output
    page = open_report(tmp_path / "w.json")
    expect(page.locator("#watched pre")).to_contain_text("causal_conv.py:17: x = lax.conv_general_dilated(")
    expect(page.locator("#copy")).to_be_in_viewport()
    (tmp_path / "copied.py").write_text(copied(page, "copy"))
    shown = run([sys.executable, tmp_path / "copied.py"])
    assert shown.returncode == 1 and "but should hold" in shown.stderr, shown.output


@pytest.mark.slow
def test_a_wrong_value_regression_has_a_picture_and_a_script_that_tells_the_releases_apart(open_report, tmp_path):
    where = {"cwd": tmp_path, "SHARDCHECK_CACHE": tmp_path / "cache"}
    done = cli("releases", "0.9.2", "0.10.2", "--out", tmp_path, "--", "-k", "ops/strided_slice[2-jit-1-1-3]", **where)
    assert done.returncode == 1, done.output
    page = open_report(tmp_path / "0.9.2.json", tmp_path / "0.10.2.json")
    expect(page.locator("#regressions tr")).to_contain_text("1 × wrong-value")
    page.locator("#regressions").get_by_role("button", name="strided-slice-wrong-value").click()
    expect(page.locator("figure .wrong-part").first).to_be_visible()
    expect(page.locator("figure .devices b")).to_have_text(["0", "1"])

    (tmp_path / "copied.py").write_text(copied(page, "copy"))
    pythons = [next(tmp_path.glob(f"cache/environments/{release}-*/bin/python")) for release in ("0.9.2", "0.10.2")]
    before, after = (run([python, tmp_path / "copied.py"]) for python in pythons)
    assert (before.returncode, before.stdout) == (0, "This fault does not show on jax 0.9.2\n")
    assert after.returncode == 1 and "but should hold" in after.stderr

    # The command that a plain `shardcheck run` stores names no release, so the page has to add it.
    plain = load(tmp_path / "0.10.2.json")
    plain["results"][0]["command"] = "shardcheck run -k 'ops/strided_slice[2-jit-1-1-3]'"
    (tmp_path / "plain.json").write_text(json.dumps(plain))
    page = open_report(tmp_path / "plain.json", at="#search=strided")
    cli(*shlex.split(copied(page, "copy-command"))[1:], **where)
    again = load(tmp_path / "shardcheck-results" / "again" / "0.10.2.json")
    assert (again["environment"]["jax"], [result["status"] for result in again["results"]]) == ("0.10.2", ["fail"])
