// The filters: which comparisons, runs, results and findings the controls, or a link, leave in view.
const CONTROLS = {
  search: "search", show: "view", kind: "kind", release: "release", fault: "fault", from: "release", to: "release",
};
const SEARCHED = ["fault", "reason", "workaround", "message", "site", "function", "culprit"];
const wanted = (name, value) => !view.get(name) || view.get(name) === value;
const searchWords = () => (view.get("search") || "").toLowerCase().split(/\s+/).filter(Boolean);
const filtersResults = () => searchWords().length > 0 || ["show", "kind", "fault"].some((name) => view.get(name));

function chosenComparisons() {
  const [from, to] = [view.get("from"), view.get("to")];
  return comparisons.filter(({ old, now, successive }) => {
    // In a row of releases, a change belongs to the release that brought it, also when it is a fix.
    const hasRelease = wanted("release", now.label) || ((from || to) && wanted("release", old.label));
    return (to || successive) && wanted("from", old.label) && wanted("to", now.label) && hasRelease;
  });
}

function isChosenRelease(label) {
  const pair = [view.get("from"), view.get("to")];
  return wanted("release", label) && (!pair.every(Boolean) || pair.includes(label));
}

const chosenRuns = () => runs.filter((run) => isChosenRelease(run.label));

// Return a test of a variant for the filters that ask how it differs between runs.
function acrossRuns() {
  if (view.get("show") === "regressed") {
    const groups = chosenComparisons().flatMap((comparison) => comparison.groups);
    const regressed = new Set(groups.filter((group) => group.section === "regression").flatMap((g) => g.variants));
    return (at) => regressed.has(at);
  }
  if (view.get("show") !== "differing") return () => true;
  const state = (letter) => (passes(letter) ? "passes" : fails(letter) ? "fails" : "did not run");
  const compared = view.get("release") ? runs : chosenRuns();
  return (at) => new Set(compared.map((run) => state(run.letters[at]))).size > 1;
}

const searchedTexts = new Map();

function searchedText(run, at) {
  const key = run.details[at] ?? run.letters[at];
  if (!searchedTexts.has(key)) {
    const texts = [statusOf(run, at), ...["status", ...SEARCHED].map((name) => field(run, at, name))];
    searchedTexts.set(key, texts.join(" ").toLowerCase());
  }
  return searchedTexts.get(key);
}

// Return `fits(run, at)`, which tells whether a result fits every filter other than the release.
function resultFilter() {
  const [kind, fault, show] = ["kind", "fault", "show"].map((name) => view.get(name));
  const [words, fitsAcross] = [searchWords(), acrossRuns()];
  return (run, at) => {
    const letter = run.letters[at];
    if (letter === "-" || (show === "failing" && !fails(letter)) || (show === "unexpected" && letter !== "u")) {
      return false;
    }
    if ((kind && field(run, at, "kind") !== kind) || (fault && field(run, at, "fault") !== fault)) return false;
    const has = (word) => ids[at].toLowerCase().includes(word) || searchedText(run, at).includes(word);
    return words.every(has) && fitsAcross(at);
  };
}

// Return copies of the groups with only the variants that fit, and leave out those that have none.
function narrowed(groups, fits) {
  return groups
    .map((group) => ({ ...group, variants: group.variants.filter((at) => fits(group.run, at)) }))
    .filter((group) => group.variants.length);
}

function findingFits(finding) {
  const show = view.get("show");
  // A finding belongs to one release, so it is never a regression or a difference.
  if (show === "regressed" || show === "differing" || (show === "unexpected" && finding.known)) return false;
  if (!wanted("kind", finding.kind) || !wanted("fault", finding.fault)) return false;
  const names = ["kind", "ops", "transforms", "mode", "reproducer", ...SEARCHED];
  const text = names.flatMap((name) => finding[name]).join(" ").toLowerCase();
  return isChosenRelease(finding.release) && searchWords().every((word) => text.includes(word));
}

function fillChoices() {
  function fill(name, values) {
    byId(name).append(...[...new Set(values)].filter(Boolean).map((value) => element("option", { value }, value)));
  }
  const labels = runs.map((run) => run.label);
  const faults = runs.flatMap((run) => Object.keys(run.details).map((at) => field(run, at, "fault")));
  fill("kind", data.kinds);
  fill("release", [...labels, ...findings.map((finding) => finding.release)]);
  fill("fault", [...faults, ...findings.map((finding) => finding.fault)].sort());
  fill("from", labels);
  fill("to", labels);
  byId("compare").hidden = !comparisons.length;
}

// Set the controls from the view. Return a notice for each value that a link asks for and this report lacks,
// because the page would otherwise just look empty.
function showFilters() {
  const notices = [];
  function notice(text, names) {
    const cleared = Object.fromEntries(names.map((name) => [name, ""]));
    const clear = button(`clear ${names}`, "Clear", () => change(cleared), "link");
    notices.push(element("p", { className: "notice stale" }, `${text} `, clear));
  }
  for (const [name, noun] of Object.entries(CONTROLS)) {
    const [control, value] = [byId(name), view.get(name) || ""];
    control.querySelector(".stale")?.remove();
    if (control.options && ![...control.options].some((option) => option.value === value)) {
      control.append(element("option", { value, className: "stale" }, `${value} (not in this report)`));
      notice(`The link asks for the ${noun} “${value}”, which this report does not have.`, [name]);
    }
    if (control.value !== value) control.value = value;
  }
  const [from, to] = [view.get("from"), view.get("to")];
  const isCompared = comparisons.some(({ old, now }) => old.label === from && now.label === to);
  if (from && to && !isCompared && !notices.length) {
    notice("Only two different runs for one target can be compared.", ["from", "to"]);
  }
  return notices;
}
