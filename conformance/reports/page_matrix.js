// The table of families by release. A family (depth 0) unfolds into cases (1), and a case into variants (2).
const CELL_CLASSES = { u: "unexpected", k: "known", f: "fixed", p: "pass", s: "none" }; // The worst first.
const LEGEND = {
  pass: "all pass",
  known: "known fault",
  unexpected: "unexpected failure",
  fixed: "passes, but was expected to fail",
  none: "not run",
};
const FIRST_VARIANTS = 100;
const MORE_VARIANTS = 500;
const ROW_KEYS = [familyOf, caseOf, (at) => ids[at]];

// Return what a cell opens: its failures, and also the variant that is open, which may be one that passes.
function groupOfCell(key) {
  const run = runs.findLast((each) => key.startsWith(`cell ${each.label} `));
  const [, depth, name] = key.slice(`cell ${run?.label} `.length).match(/^([012]) (.*)$/s) ?? [];
  if (!run || !name) return null;
  const isListed = (at) => fails(run.letters[at]) || (ids[at] === view.get("id") && run.letters[at] !== "-");
  const variants = [...ids.keys()].filter((at) => ROW_KEYS[depth](at) === name && isListed(at));
  return variants.length ? { run, variants } : null;
}

function scoreCell(run, key, depth, variants, fits) {
  const titled = (content, className) => element("td", { className: `cell ${className}`, title: run.label }, content);
  const fitting = variants.filter((at) => fits(run, at));
  if (!fitting.length) return titled(variants.some((at) => run.letters[at] !== "-") ? "no match" : "–", "none");
  const byLetter = groupBy(fitting, (at) => run.letters[at]);
  const worst = Object.keys(CELL_CLASSES).find((letter) => byLetter.has(letter));
  const [passed, failed] = [passes, fails].map((test) => fitting.filter((at) => test(run.letters[at])).length);
  let text = `${passed} of ${passed + failed} pass`;
  if (depth === 2 || !(passed + failed)) text = statusOf(run, fitting[0]);
  else if (!passed && filtersResults()) text = `${failed} failing`; // The filters may have removed those that pass.
  const first = () => ({ id: ids[byHarm(run, byLetter.get(worst))[0]] });
  return titled(chooser(`cell ${run.label} ${depth} ${key}`, text, first), CELL_CLASSES[worst]);
}

function matrixRows(columns, fits) {
  const [opened, extended] = [view.getAll("open"), view.getAll("more")];
  const scoreRow = (label, key, depth, variants) =>
    row(cell(label, `depth${depth}`), columns.map((run) => scoreCell(run, key, depth, variants, fits)));

  function variantRows(caseId, variants) {
    const limit = FIRST_VARIANTS + MORE_VARIANTS * extended.filter((key) => key === caseId).length;
    const isFailing = (at) => columns.some((run) => fails(run.letters[at]));
    const ordered = [...variants.filter(isFailing), ...variants.filter((at) => !isFailing(at))];
    const rows = ordered.slice(0, limit).map((at) => {
      const link = resultLink(`id ${ids[at]}`, ids[at].slice(caseId.length) || ids[at], runToShow(at, columns), at);
      return scoreRow(link, ids[at], 2, [at]);
    });
    const showMore = () => change({ more: [...extended, caseId] });
    const more = button(`more ${caseId}`, `${variants.length - limit} more`, showMore, "link");
    return [rows, variants.length > limit && row(cell(more, "depth2"))];
  }

  function foldingRows(variants, depth, prefix) {
    return [...groupBy(variants, ROW_KEYS[depth])].map(([key, own]) => {
      const isOpen = opened.includes(key);
      const toggle = () => change({ open: isOpen ? opened.filter((other) => other !== key) : [...opened, key] });
      const label = button(`open ${key}`, `${isOpen ? "▾" : "▸"} ${key.slice(prefix.length)}`, toggle);
      label.ariaExpanded = String(isOpen);
      const inner = isOpen && (depth === 0 ? foldingRows(own, 1, `${key}/`) : variantRows(key, own));
      return [scoreRow(label, key, depth, own), inner];
    });
  }

  return foldingRows(matchingVariants(columns, fits), 0, "");
}

const matchingVariants = (columns, fits) => [...ids.keys()].filter((at) => columns.some((run) => fits(run, at)));

function columnHeading({ label, environment, complete }) {
  const title = `jaxlib ${environment.jaxlib}, Python ${environment.python}, ${environment.devices} devices`;
  const about = element("small", {}, environment.partitioner, !complete && ", cut short");
  return element("th", { className: "cell", title }, label, about);
}

function matrixSection(fits) {
  if (!runs.length) return [];
  const columns = chosenRuns();
  const rows = matrixRows(columns, fits);
  const legend = Object.entries(LEGEND).map(([className, text]) => element("span", { className }, text));
  return element(
    "section",
    { id: "matrix" },
    element("h2", {}, "Families by release"),
    note("Each cell counts the variants that ran on its release and fit the filters there."),
    element("p", { className: "legend" }, legend),
    rows.length
      ? element("table", {}, row(element("th", {}, "family"), columns.map(columnHeading)), rows)
      : note("No variant matches the filters."),
  );
}

// Wrap the cells if the last column, which is the newest release, would otherwise be out of sight.
function fitMatrix() {
  const matrix = byId("matrix");
  matrix?.classList.remove("stacked");
  matrix?.classList.toggle("stacked", matrix.scrollWidth > matrix.clientWidth);
}
