"""The page, `diff` and the Markdown summary must say the same about any two runs."""

import html
import itertools
import re

import pytest
from helpers import cli_here, results_file
from playwright.sync_api import expect

from shardcheck.faults.results import read_results
from shardcheck.reports.changes import TITLES
from shardcheck.reports.review import Review

RELEASES = ["0.9.0", "0.10.0", "0.11.0"]
OUTCOMES = [
    {"status": "pass", "answer": "works"},
    {"status": "pass", "answer": "refused", "refusals": ["TypeError: no"]},
    {"status": "pass", "answer": "refused", "refusals": ["TypeError: never"]},
    {"status": "skip"},
    {"status": "skip", "library": "flax", "message": "flax cannot be imported"},
    {"status": "crash", "fault": "pad-abort"},
    {"status": "fail", "error_type": "WrongValue", "expected": False},
    {"status": "error", "site": "jax/a.py:1 in f", "message": "KeyError: a", "expected": False},
    {"status": "error", "site": "jax/a.py:1 in f", "message": "KeyError: b", "expected": False},
    None,
]
# Opens each row, and returns for each section its heading, and for each row its name, its runs and its variants.
READ_SECTIONS = """() => {
  for (const more of [...document.querySelectorAll("[id^='all ']")]) document.getElementById(more.id).click();
  const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
  const sections = [...document.querySelectorAll("section.list:not(#unexpected)")];
  return sections.map((section) => [
    section.querySelector("h2").textContent,
    [...section.querySelectorAll("tr")].map((row) => {
      row.querySelector("button").click();
      const variants = texts("#failures a").length ? texts("#failures a") : texts("#detail h2");
      return [row.querySelector("button").textContent, variants.sort()];
    }),
  ]);
}"""


@pytest.fixture
def files(tmp_path):
    """Three runs, in which some variant goes through each sequence of outcomes."""
    histories = list(itertools.product(OUTCOMES, repeat=3))
    files = {}
    for at, release in enumerate(RELEASES):
        rows = {f"a/case{n % 3}[{n}]": history[at] for n, history in enumerate(histories) if history[at]}
        rows |= {"pytest/t.py": "error"} if at == 1 else {"pytest/t.py::test_a": "pass"}
        files[release] = results_file(tmp_path / release, release, rows)
    return files


def groups_printed(text):
    """Return for each heading of `diff` the name and the size of each group under it."""
    groups = {}
    for title, causes, variants, body in re.findall(r"(?m)^(.+): (\d+) cause\S+ (\d+) variant\S+\n((?:  .*\n)+)", text):
        heading = f"{title}: {causes} cause{'s' * (causes != '1')}, {variants} variant{'s' * (variants != '1')}"
        groups[heading] = []
        for group in re.findall(r"(?m)^  \S.*\n(?:      .*\n)*", body):
            name = "".join(re.match(r"  (?:at (.*)|([\w/.:-]+))", group).groups(""))
            places = re.findall(r"(?m)^(?:      in |  )(?:a|pytest)/\S+(?: and (\d+) more)?", group)
            groups[heading].append((name, sum(1 + int(more or 0) for more in places)))
    return groups


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(RELEASES, 2)))
def test_every_pair_has_the_groups_of_diff(open_report, files, old, new):
    accept = "a/case2[*1]"
    page = open_report(*files.values(), "--accept", accept, at=f"#from={old}&to={new}")
    text = cli_here("diff", files[old], files[new], "--accept", accept).stdout
    printed, sections = groups_printed(text), dict(page.evaluate(READ_SECTIONS))
    assert [heading.partition(":")[0] for heading in sections] == [*TITLES.values(), "Accepted"]
    assert {heading: [(name, len(ids)) for name, ids in rows] for heading, rows in sections.items()} == printed

    # `diff` names only the first variant of each case, so the others are checked against the groups that it prints.
    (pair,) = Review([read_results(files[old]), read_results(files[new])], accept=[accept]).comparisons
    members = [sorted(change.ids) for change in (*pair.changes, *pair.accepted)]
    assert [ids for rows in sections.values() for _, ids in rows] == members
    assert page.locator(".verdict").inner_text().replace(f", {old} → {new}", "") in text


def test_each_release_with_one_compares_every_other_release_with_it(open_report, files):
    page = open_report(*files.values())
    pairs = lambda: sorted(re.findall(r"\S+ → [\d.]+", page.locator("#verdicts").inner_text()))
    assert pairs() == ["0.10.0 → 0.11.0", "0.9.0 → 0.10.0"]
    for new in RELEASES:
        page.select_option("#to", new)
        assert pairs() == sorted(f"{old} → {new}" for old in RELEASES if old != new)
        printed = "".join(cli_here("diff", files[old], files[new]).stdout for old in RELEASES if old != new)
        regressed = sum(map(int, re.findall(r"Regressions: \d+ \S+ (\d+)", printed)))
        expect(page.locator("#regressions h2")).to_contain_text(f" {regressed} variants")
    page.select_option("#from", new)
    expect(page.locator("p.stale")).to_contain_text("two different runs")
    expect(page.locator(".verdict.unknown")).to_contain_text("Nothing was compared")
    page.select_option("#to", "")
    expect(page.locator(".verdict.unknown")).to_contain_text("Nothing was compared")


PASSING, NOTHING = {"a/b[2]": "pass"}, ("Nothing was compared", "unknown", 3)


@pytest.mark.parametrize(
    ("before", "after", "complete", "verdict"),
    [
        (PASSING, PASSING, True, ("No regressions", "good", 0)),
        ({"a/b[2]": "fail"}, {"a/b[2]": "fail"}, True, ("No regressions", "good", 0)),
        ({"pytest/t.py": "error"}, {"pytest/t.py::test_a": "pass"}, True, ("No regressions", "good", 0)),
        (PASSING, {"a/b[2]": "fail"}, True, ("Something broke", "bad", 1)),
        (PASSING, {"a/b[2]": {"status": "skip", "library": "flax"}}, True, ("Something broke", "bad", 1)),
        (PASSING, PASSING, False, ("Inconclusive", "unknown", 1)),
        (PASSING, {"c/d[2]": "pass"}, True, NOTHING),
        (PASSING, {"a/b[2]": "skip"}, True, NOTHING),
        ({"a/b[2]": "skip"}, {"a/b[2]": "skip"}, True, NOTHING),
        ({}, {}, True, NOTHING),
        ({"watch/program": "pass", "watch/a.py::f": "pass"}, {"watch/program": "pass"}, True, NOTHING),
    ],
)
def test_the_page_diff_and_markdown_give_one_verdict(open_report, tmp_path, before, after, complete, verdict):
    headline, state, status = verdict
    files = (
        results_file(tmp_path / "a", "0.9.2", before),
        results_file(tmp_path / "b", "0.10.2", after, complete=complete),
    )
    page, done = open_report(*files, "--markdown", tmp_path / "r.md"), cli_here("diff", *files)
    expect(page.locator(f".verdict.{state} b")).to_have_text(headline)
    assert done.returncode == status
    for text in (page.locator("#lists").inner_text(), done.stdout, html.unescape((tmp_path / "r.md").read_text())):
        assert re.findall("No regressions|Something broke|Inconclusive|Nothing was compared", text) == [headline]


def test_a_single_run_is_not_compared_and_does_not_look_like_a_pass(open_report, tmp_path):
    files = [results_file(tmp_path / release, release, PASSING) for release in RELEASES]
    alone, together = open_report(files[0], "--markdown", tmp_path / "r.md"), open_report(*files)
    expect(alone.locator(".verdict")).to_contain_text("Nothing was compared")
    assert "Nothing was compared" in (tmp_path / "r.md").read_text()
    assert "Nothing was compared" in cli_here("report", files[0]).stdout
    look = "node => [getComputedStyle(node).backgroundColor, getComputedStyle(node, '::before').content]"
    unknown, good = (page.locator(".verdict").first.evaluate(look) for page in (alone, together))
    assert unknown[0] != good[0] and unknown[1] != good[1]


def test_markdown_has_every_group(files, tmp_path):
    cli_here("report", *files.values(), "--markdown", tmp_path / "r.md")
    assert all(f"### {title}, 0.9.0 to 0.10.0" in (tmp_path / "r.md").read_text() for title in TITLES.values())
