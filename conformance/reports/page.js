// The lists and the matrix. `render` draws the whole page from the view.
const CLASSES = { p: "pass", k: "known", u: "unexpected", f: "fixed", s: "none", "-": "none" };
const PAGE = 100;
const FIRST_ROWS = 8;
const CONTROLS = ["search", "show", "kind", "release", "fault"];
const regressed = new Set(data.changes.filter((entry) => entry.section === "regression").flatMap((entry) => entry.variants));
const wanted = (name, value) => !view.get(name) || view.get(name) === value;
const searchWords = () => (view.get("search") || "").toLowerCase().split(/\s+/).filter(Boolean);

// By the key of a row or cell, what draws its details. Filled while the page is drawn.
let choices = new Map();

function chooser(key, text, draw, className = "") {
  choices.set(key, draw);
  const node = button(`choose ${key}`, text, () => change({ chosen: key, variant: "" }), className);
  node.ariaCurrent = view.get("chosen") === key ? "true" : null;
  return node;
}

function fitsIn(run, at, words) {
  if (!wanted("release", run.label) || !wanted("kind", field(run, at, "kind")) || !wanted("fault", field(run, at, "fault"))) return false;
  const show = view.get("show");
  if ((show === "failing" && !fails(run.letters[at])) || (show === "unexpected" && run.letters[at] !== "u")) return false;
  if (!words.length) return true;
  const texts = ["status", "kind", "fault", "reason", "message"].map((name) => field(run, at, name));
  const text = [ids[at], run.letters[at] === "p" ? "pass" : "", ...texts].join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

function selected(words) {
  const state = (letter) => (passes(letter) ? 1 : fails(letter) ? 2 : 0);
  const across = {
    regressed: (at) => regressed.has(at),
    differing: (at) => new Set(runs.map((run) => state(run.letters[at]))).size > 1,
  };
  const fitsAcross = across[view.get("show")] || (() => true);
  return [...ids.keys()].filter((at) => fitsAcross(at) && runs.some((run) => fitsIn(run, at, words)));
}

function section(key, title, rows, className) {
  if (!rows.length) return [];
  const shown = view.getAll("all").includes(key) ? rows : rows.slice(0, FIRST_ROWS);
  const showAll = () => change({ all: [...view.getAll("all"), key] });
  const more = shown.length < rows.length && button(`all ${key}`, `Show all ${rows.length}`, showAll, "link");
  return element("section", { id: key, className }, element("h2", {}, `${title}: ${rows.length}`), element("table", {}, shown), more);
}

function groupRow(key, run, variants, where, { fault, reason, workaround }) {
  const name = chooser(key, fault || caseOf(variants[0]), () => groupInFull(run, variants), "link");
  const advice = [fault && element("small", {}, reason), workaround && element("small", {}, `Workaround: ${workaround}`)];
  return row(cell([name, advice]), cell(where, "tight"), cell(countKinds(run, variants)));
}

function changeSection(kind, words, visible) {
  const rows = data.changes.flatMap((entry, number) => {
    const run = runs[kind === "fix" ? entry.old : entry.new];
    const variants = entry.variants.filter((at) => entry.section === kind && visible.has(at) && fitsIn(run, at, words));
    if (!variants.length) return [];
    const advice = kind === "fix" ? { ...entry, workaround: "" } : entry;
    return groupRow(`change ${number}`, run, variants, `${runs[entry.old].label} → ${runs[entry.new].label}`, advice);
  });
  const key = { regression: "regressions", fix: "fixes" }[kind] || kind;
  return section(key, data.titles[kind], rows, kind === "fix" || kind === "accepted" ? "" : "alarm");
}

function unexpectedSection(words, visible) {
  const rows = runs.flatMap((run, number) => {
    const variants = data.unexpected[number].filter((at) => visible.has(at) && fitsIn(run, at, words));
    return [...groupBy(variants, caseOf)].map(([name, own]) => groupRow(`unexpected ${number} ${name}`, run, own, run.label, {}));
  });
  return section("unexpected", "Unexpected failures", rows, "alarm");
}

function findingsSection(words) {
  const fits = (finding) => {
    const text = [finding.kind, ...finding.ops, finding.message, finding.fault, finding.reason].join(" ").toLowerCase();
    const filters = wanted("kind", finding.kind) && wanted("release", finding.jax) && wanted("fault", finding.fault);
    return filters && words.every((word) => text.includes(word)) && (view.get("show") !== "unexpected" || !finding.known);
  };
  const rows = [...findings.entries()]
    .filter(([, finding]) => fits(finding))
    .sort(([, a], [, b]) => a.known - b.known)
    .map(([number, finding]) => {
      const name = chooser(`finding ${number}`, finding.ops.join(", "), () => findingInFull(finding), "link");
      const standing = cell(finding.known ? finding.fault || "known" : "new", finding.known ? "cell known" : "cell unexpected");
      return row(cell(name), cell(finding.kind), cell(finding.jax), cell(`${finding.hits} hits`), standing);
    });
  return section("findings", "Fuzz findings", rows, findings.some((finding) => !finding.known) ? "alarm" : "");
}

function scoreCell(key, variants, run, single) {
  const counts = { p: 0, k: 0, u: 0, f: 0, s: 0, "-": 0 };
  for (const at of variants) counts[run.letters[at]]++;
  const worst = [..."ukfps-"].find((letter) => counts[letter]);
  if (worst === "-") return cell("–", "cell none");
  const ran = counts.p + counts.f + counts.k + counts.u;
  const example = variants.find((at) => run.letters[at] === worst);
  const text = single || !ran ? field(run, example, "kind") || field(run, example, "status") || "pass" : `${counts.p + counts.f} / ${ran}`;
  const draw = () => groupInFull(run, fails(worst) ? variants : [example]);
  return cell(chooser(`cell ${runs.indexOf(run)} ${key}`, text, draw), `cell ${CLASSES[worst]}`);
}

function matrixRows(columns, key, name, variants, depth) {
  const opened = view.getAll("open");
  const isOpen = opened.includes(key);
  const toggle = () => change({ open: isOpen ? opened.filter((other) => other !== key) : [...opened, key] });
  const label = depth < 2 ? button(`open ${key}`, `${isOpen ? "▾" : "▸"} ${name}`, toggle) : name;
  const rows = [row(cell(label, `depth${depth}`), columns.map((run) => scoreCell(`${depth} ${key}`, variants, run, depth === 2)))];
  if (depth === 2 || !isOpen) return rows;
  if (depth === 0) {
    return rows.concat([...groupBy(variants, caseOf)].flatMap(([id, own]) => matrixRows(columns, id, id.slice(key.length + 1), own, 1)));
  }
  const pages = view.getAll("more");
  const limit = PAGE + 5 * PAGE * pages.filter((other) => other === key).length;
  const failing = (at) => columns.some((run) => fails(run.letters[at]));
  const ordered = [...variants.filter(failing), ...variants.filter((at) => !failing(at))];
  rows.push(...ordered.slice(0, limit).flatMap((at) => matrixRows(columns, ids[at], ids[at].slice(key.length) || name, [at], 2)));
  const more = button(`more ${key}`, `${variants.length - limit} more`, () => change({ more: [...pages, key] }), "link");
  return variants.length > limit ? [...rows, row(cell(more, "depth2"))] : rows;
}

function matrixSection(variants) {
  if (!runs.length) return [];
  const columns = runs.filter((run) => wanted("release", run.label));
  const heading = ({ label, environment, complete }) => {
    const title = `jaxlib ${environment.jaxlib}, Python ${environment.python}, ${environment.devices} devices`;
    return element("th", { className: "cell", title }, label, element("small", {}, environment.partitioner, !complete && ", cut short"));
  };
  const rows = [...groupBy(variants, familyOf)].flatMap(([family, own]) => matrixRows(columns, family, family, own, 0));
  const legend = Object.entries({ pass: "all pass", known: "known", unexpected: "unexpected", fixed: "fixed", none: "not run" });
  return element(
    "section",
    { id: "matrix" },
    element("h2", {}, "Families by release"),
    element("p", { className: "legend" }, legend.map(([className, text]) => element("span", { className }, text))),
    rows.length ? element("table", {}, row(element("th", {}, "family"), columns.map(heading)), rows) : note("No variant matches."),
  );
}

let shownDetail = null;

function renderDetail() {
  const key = view.get("chosen");
  const draw = choices.get(key);
  const back = button("back", "← Back to the list", () => change({ chosen: "", variant: "" }), "link");
  const empty = [element("h2", {}, "Details"), note("Choose a row or a cell to see its failures, promise and reproducer.")];
  const listScroll = byId("failures")?.scrollTop;
  byId("detail").replaceChildren(element("div", {}, draw ? [back, draw().flat(2)] : empty));
  document.body.classList.toggle("chosen", Boolean(draw));
  if (shownDetail?.key === key) byId("failures")?.scrollTo(0, listScroll);
  if (shownDetail?.key !== key || shownDetail?.variant !== view.get("variant")) byId("detail").scrollTop = 0;
  const previous = shownDetail?.key;
  shownDetail = { key, variant: view.get("variant") };
  return draw ? "back" : `choose ${previous}`;
}

function render() {
  const focused = document.activeElement.id;
  const words = searchWords();
  const variants = selected(words);
  const visible = new Set(variants);
  choices = new Map();
  for (const name of CONTROLS) if (byId(name).value !== (view.get(name) || "")) byId(name).value = view.get(name) || "";
  const changes = (...kinds) => kinds.map((kind) => changeSection(kind, words, visible));
  const sections = [
    data.notices.map((text) => element("p", { className: "notice" }, text)),
    changes("regression", "new-failure", "now-refused"),
    unexpectedSection(words, visible),
    findingsSection(words),
    changes("accepted", "fix"),
    matrixSection(variants),
  ];
  byId("lists").replaceChildren(...sections.flat(2));
  const fallback = renderDetail();
  // In a narrow window the pane covers the lists, so the focus moves between the two.
  const covered = document.body.classList.contains("chosen") && byId("back").checkVisibility() && !byId("detail").contains(byId(focused));
  if (focused && !CONTROLS.includes(focused)) byId(covered || !byId(focused) ? fallback : focused)?.focus();
}

function fillChoices(name, values) {
  byId(name).append(...[...new Set(values)].filter(Boolean).map((value) => element("option", { value }, value)));
}

const ofFailures = (name) => runs.flatMap((run) => Object.keys(run.details).map((at) => field(run, at, name)));
fillChoices("kind", data.kinds);
fillChoices("release", [...runs.map((run) => run.label), ...findings.map((finding) => finding.jax)]);
fillChoices("fault", [...ofFailures("fault"), ...findings.map((finding) => finding.fault)].sort());
for (const name of CONTROLS) {
  byId(name).oninput = () => change({ [name]: byId(name).value }, { replace: name === "search" && view.has("search") });
}
onpopstate = () => {
  view = new URLSearchParams(location.hash.slice(1));
  render();
};
render();
