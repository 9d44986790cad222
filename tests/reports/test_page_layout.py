"""The page must be usable with a keyboard and on a phone, and its pictures must be legible."""

import pytest
from helpers import results_file
from playwright.sync_api import expect

# Returns what is wrong with the device numbers: too small, too faint, outside their tile, or covered.
ILLEGIBLE = """() => {
  const luminance = (colour) => {
    const linear = colour.match(/[\\d.]+/g).map((c) => (c > 10 ? ((c / 255 + 0.055) / 1.055) ** 2.4 : c / 3294));
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const background = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? background(node.parentElement) : colour;
  };
  return [...document.querySelectorAll(".devices > *")].flatMap((number) => {
    number.scrollIntoView({ block: "center", inline: "center" });
    const [style, box] = [getComputedStyle(number), number.getBoundingClientRect()];
    const tile = number.closest(".block").getBoundingClientRect();
    const ratio = luminance(style.color) / luminance(background(number));
    const faults = {
      small: parseFloat(style.fontSize) < 13,
      faint: Math.max(ratio, 1 / ratio) < 4.5,
      outside: box.left < tile.left || box.right > tile.right || box.top < tile.top || box.bottom > tile.bottom,
      covered: document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) !== number,
    };
    return Object.keys(faults).filter((name) => faults[name]).map((name) => `${number.textContent} is ${name}`);
  });
}"""
SHARDS = {
    "rows": ([24], [[[2 * n, 2 * n + 2]] for n in range(12)]),
    "columns": ([2, 24], [[[0, 2], [2 * n, 2 * n + 2]] for n in range(12)]),
    "replicated": ([], [[] for _ in range(64)]),
    "uneven": ([1000, 1000], [[[0, 989], [0, 1000]], *([[n, n + 1], [0, 1]] for n in range(989, 1000))]),
    "overlapping": ([16], [[[n, n + 4]] for n in range(12)]),
    "grid": ([16, 16], [[[n // 16, n // 16 + 1], [n % 16, n % 16 + 1]] for n in range(256)]),
}


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (375, "dark")])
@pytest.mark.parametrize("hatched", [True, False])
def test_device_numbers_can_be_read(open_report, tmp_path, width, scheme, hatched):
    rows = {}
    for name, (shape, blocks) in SHARDS.items():
        held = list(enumerate(blocks))
        picture = {"shape": shape, "held": held, "due": held, "wrong": [1, 11], "wrong_parts": [held[1], held[11]]}
        rows[f"a/{name}"] = {"status": "fail", "picture": picture if hatched else picture | {"wrong_parts": []}}
    page = open_report(results_file(tmp_path / "a", "0.12.2", rows), width=width)
    page.emulate_media(color_scheme=scheme)
    address = page.url
    for name, (_, blocks) in SHARDS.items():
        page.goto(f"{address}#id=a/{name}")
        expect(page.locator("#detail h2")).to_have_text(f"a/{name}")
        numbers = page.locator("figure").first.locator(".devices > *").all_inner_texts()
        assert set(map(int, numbers)) == set(range(len(blocks))), name
        assert page.evaluate(ILLEGIBLE) == [], name


@pytest.mark.parametrize("width", [375, 1000])
@pytest.mark.parametrize("count", [2, 3, 8])
def test_no_release_is_cut_off(open_report, tmp_path, count, width):
    ids = [f"reshard/two_constraints[3x2p-jit-x,_-to-_,x+y-{n}]" for n in range(1200)]
    rows = lambda minor: {case_id: "crash" if n < minor else "pass" for n, case_id in enumerate(ids)}
    releases = [f"0.1{minor}.2" for minor in range(count - 1)] + ["0.20.3.dev20270101"]
    files = [results_file(tmp_path / release, release, rows(minor)) for minor, release in enumerate(releases)]
    page = open_report(*files, width=width, at="#open=reshard&open=reshard/two_constraints")
    cut_off = """() => [...document.querySelectorAll("#lists td, #lists th, .verdict, header > *")].filter((node) => {
      const edge = (node.closest("#lists") ?? document.documentElement).getBoundingClientRect().right;
      return node.getBoundingClientRect().right > edge + 1 || node.scrollWidth > node.clientWidth + 1;
    }).map((node) => node.textContent)"""
    assert page.evaluate(cut_off) == []
    newest = page.locator("#matrix tr:has(.depth0) .cell").last
    own_label = newest.evaluate("node => getComputedStyle(node, '::before').content")
    assert releases[-1] in own_label or page.locator("#matrix th", has_text=releases[-1]).is_visible()


def test_on_a_wide_window_the_keyboard_jumps_to_the_details_and_back(open_report, tmp_path):
    ids = [f"a/case{n}[2]" for n in range(5)]
    page = open_report(
        results_file(tmp_path / "a", "0.9.2", dict.fromkeys(ids, "pass")),
        results_file(tmp_path / "b", "0.10.2", dict.fromkeys(ids, "crash")),
    )
    row, back = page.locator("#regressions td button").nth(1), page.locator("#back")
    row.focus()
    for key, focused in [("Enter", back), ("Enter", row), ("d", back), ("Tab", None), ("d", row), ("d", back)]:
        page.keyboard.press(key)
        expect(focused or page.locator("#detail h2 a")).to_be_focused()
        expect(page.locator("#detail h2")).to_have_text(ids[1])
    page.keyboard.press("Escape")
    expect(row).to_be_focused()
    expect(page.locator("#detail h2")).to_have_text("Details")

    page.fill("#search", "case3")
    for keys, focused in [(["Enter"], back), (["Enter"], page.locator("#search")), (["Tab", "Enter"], back)]:
        for key in keys:
            page.keyboard.press(key)
        expect(focused).to_be_focused()
