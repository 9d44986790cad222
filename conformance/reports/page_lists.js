// The lists of changes, failures and findings, and the matrix of families.
const CLASSES = { p: "pass", k: "known", u: "unexpected", f: "fixed", s: "none", "-": "none" };
const PAGE = 100;
const FIRST_ROWS = 8;

// By the key of a row or cell, what draws its details. Filled while the page is drawn.
const choices = new Map();

function chooser(key, text, draw, className = "") {
  choices.set(key, draw);
  const node = button(`choose ${key}`, text, () => change({ chosen: key, id: "", on: "" }), className);
  node.ariaCurrent = view.get("chosen") === key ? "true" : null;
  return node;
}

function section(key, heading, rows, className) {
  if (!rows.length) return [];
  const shown = view.getAll("all").includes(key) ? rows : rows.slice(0, FIRST_ROWS);
  const showAll = () => change({ all: [...view.getAll("all"), key] });
  const more = shown.length < rows.length && button(`all ${key}`, `Show all ${rows.length}`, showAll, "link");
  return element("section", { id: key, className }, element("h2", {}, heading), element("table", {}, shown), more);
}

// Each group is some variants of one run that have one cause.
function groupsSection(key, title, groups, className) {
  const rows = groups.map(({ run, variants, where, name, reason, workaround }) => {
    const choose = chooser(`${key} ${where} ${ids[variants[0]]}`, name, () => groupInFull(run, variants), "link");
    const advice = [reason && element("small", {}, reason), workaround && element("small", {}, `Workaround: ${workaround}`)];
    return row(cell([choose, advice]), cell(where, "tight"), cell(countKinds(run, variants), "kinds"));
  });
  const total = groups.reduce((sum, group) => sum + group.variants.length, 0);
  return section(key, `${title}: ${counted(groups.length, "cause")}, ${counted(total, "variant")}`, rows, className);
}

function changeSection(kind, fitsAcross) {
  const isFix = kind === "fix";
  if (isFix && ["failing", "unexpected", "regressed"].includes(view.get("show"))) return [];
  const groups = chosenComparisons().flatMap((comparison) => {
    const run = runs[isFix ? comparison.old : comparison.new];
    const where = `${runs[comparison.old].label} → ${runs[comparison.new].label}`;
    return comparison.changes
      .map((number) => shared[number])
      .filter((entry) => entry.section === kind)
      .map((entry) => ({ ...entry, run, where, workaround: isFix ? "" : entry.workaround, variants: entry.variants.filter((at) => fitsAcross(at) && fitsIn(run, at)) }))
      .filter((group) => group.variants.length);
  });
  const key = { regression: "regressions", fix: "fixes" }[kind] || kind;
  return groupsSection(key, data.titles[kind], groups, isFix || kind === "accepted" ? "" : "alarm");
}

function unexpectedSection(fitsAcross) {
  const groups = chosenRuns().flatMap((run) => {
    const variants = data.unexpected[runs.indexOf(run)].filter((at) => fitsAcross(at) && fitsIn(run, at));
    return [...groupBy(variants, (at) => field(run, at, "site") || caseOf(at))].map(([name, own]) => ({ run, name, variants: own, where: run.label }));
  });
  return groupsSection("unexpected", "Unexpected failures", groups, "alarm");
}

function findingsSection() {
  const fits = (finding) => {
    const filters = wanted("kind", finding.kind) && wanted("release", finding.jax) && wanted("fault", finding.fault);
    const texts = () => [finding.kind, ...finding.ops, finding.message, finding.fault, finding.reason, finding.workaround];
    return filters && hasWords(texts) && (view.get("show") !== "unexpected" || !finding.known);
  };
  const rows = [...findings.entries()]
    .filter(([, finding]) => fits(finding))
    .sort(([, a], [, b]) => a.known - b.known)
    .map(([number, finding]) => {
      const name = chooser(`finding ${number}`, finding.ops.join(", "), () => findingInFull(finding), "link");
      const standing = cell(finding.known ? finding.fault || "known" : "new", finding.known ? "cell known" : "cell unexpected");
      return row(cell(name), cell(finding.kind), cell(finding.jax), cell(counted(finding.hits, "hit")), standing);
    });
  return section("findings", `Fuzz findings: ${rows.length}`, rows, findings.some((finding) => !finding.known) ? "alarm" : "");
}

function scoreCell(key, variants, run, single) {
  const counts = { p: 0, k: 0, u: 0, f: 0, s: 0, "-": 0 };
  for (const at of variants) counts[run.letters[at]]++;
  const worst = [..."ukfps-"].find((letter) => counts[letter]);
  if (worst === "-") return cell("–", "cell none");
  const ran = counts.p + counts.f + counts.k + counts.u;
  const example = variants.find((at) => run.letters[at] === worst);
  const text = single || !ran ? statusOf(run, example) : `${counts.p + counts.f} of ${ran} pass`;
  const draw = () => groupInFull(run, fails(worst) ? variants.filter((at) => fails(run.letters[at])) : [example]);
  return cell(chooser(`cell ${run.label} ${key}`, text, draw), `cell ${CLASSES[worst]}`);
}

function matrixRows(columns, key, name, variants, depth) {
  const opened = view.getAll("open");
  const isOpen = opened.includes(key);
  const toggle = () => change({ open: isOpen ? opened.filter((other) => other !== key) : [...opened, key] });
  const label = depth < 2 ? button(`open ${key}`, `${isOpen ? "▾" : "▸"} ${name}`, toggle) : resultLink(`id ${key}`, name, telling(variants[0]), variants[0]);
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

function matrixSection(fitsAcross) {
  if (!runs.length) return [];
  const columns = chosenRuns();
  const variants = [...ids.keys()].filter((at) => fitsAcross(at) && columns.some((run) => fitsIn(run, at)));
  const heading = ({ label, environment, complete }) => {
    const title = `jaxlib ${environment.jaxlib}, Python ${environment.python}, ${environment.devices} devices`;
    return element("th", { className: "cell", title }, label, element("small", {}, environment.partitioner, !complete && ", cut short"));
  };
  const rows = [...groupBy(variants, familyOf)].flatMap(([family, own]) => matrixRows(columns, family, family, own, 0));
  const legend = { pass: "all pass", known: "known fault", unexpected: "unexpected failure", fixed: "passes, though expected to fail", none: "not run" };
  return element(
    "section",
    { id: "matrix" },
    element("h2", {}, "Families by release"),
    note("A cell counts the variants that pass, of those that ran and fit the filters."),
    element("p", { className: "legend" }, Object.entries(legend).map(([className, text]) => [element("span", { className }, text), " "])),
    rows.length ? element("table", {}, row(element("th", {}, "family"), columns.map(heading)), rows) : note("No variant matches."),
  );
}
