// What the controls, or a link, leave in view.
const CONTROLS = { search: "search", show: "view", kind: "kind", release: "release", fault: "fault", from: "release", to: "release" };
const wanted = (name, value) => !view.get(name) || view.get(name) === value;
const hasWords = (texts) => {
  const words = (view.get("search") || "").toLowerCase().split(/\s+/).filter(Boolean);
  const text = words.length ? texts().join(" ").toLowerCase() : "";
  return words.every((word) => text.includes(word));
};

// Whether a result fits all the filters but the release.
function fitsIn(run, at) {
  if (!wanted("kind", field(run, at, "kind")) || !wanted("fault", field(run, at, "fault"))) return false;
  const show = view.get("show");
  if ((show === "failing" && !fails(run.letters[at])) || (show === "unexpected" && run.letters[at] !== "u")) return false;
  const searched = ["status", "kind", "fault", "reason", "workaround", "message", "site"];
  return hasWords(() => [ids[at], statusOf(run, at), ...searched.map((name) => field(run, at, name))]);
}

// A change belongs to the release that brought it, also when it is a fix.
function chosenComparisons() {
  const isPair = view.get("from") && view.get("to");
  return data.comparisons.filter((comparison) => {
    const [before, after] = [runs[comparison.old].label, runs[comparison.new].label];
    return (isPair || comparison.successive) && wanted("from", before) && wanted("to", after) && wanted("release", after);
  });
}

function chosenRuns() {
  const isPair = view.get("from") && view.get("to");
  return runs.filter((run) => wanted("release", run.label) && (!isPair || [view.get("from"), view.get("to")].includes(run.label)));
}

// The filters that ask how a variant differs between runs.
function acrossRuns() {
  if (view.get("show") === "regressed") {
    const changes = chosenComparisons().flatMap((comparison) => comparison.changes.map((number) => shared[number]));
    const regressed = new Set(changes.filter((entry) => entry.section === "regression").flatMap((entry) => entry.variants));
    return (at) => regressed.has(at);
  }
  const state = (letter) => (passes(letter) ? 1 : fails(letter) ? 2 : 0);
  const compared = view.get("release") ? runs : chosenRuns();
  return view.get("show") === "differing" ? (at) => new Set(compared.map((run) => state(run.letters[at]))).size > 1 : () => true;
}

function fillChoices() {
  const fill = (name, values) => byId(name).append(...[...new Set(values)].filter(Boolean).map((value) => element("option", { value }, value)));
  const labels = runs.map((run) => run.label);
  const faults = runs.flatMap((run) => Object.keys(run.details).map((at) => field(run, at, "fault")));
  fill("kind", data.kinds);
  fill("release", [...labels, ...findings.map((finding) => finding.jax)]);
  fill("fault", [...faults, ...findings.map((finding) => finding.fault)].sort());
  fill("from", labels);
  fill("to", labels);
  byId("compare").hidden = !data.comparisons.length;
}

// A link made for another report may name what this one lacks. That is said, or the page would just look empty.
function showFilters() {
  const notices = [];
  const notice = (key, text, names) => {
    const clear = button(`clear ${key}`, "Clear", () => change(Object.fromEntries(names.map((name) => [name, ""]))), "link");
    notices.push(element("p", { className: "notice stale" }, `${text} `, clear));
  };
  for (const [name, noun] of Object.entries(CONTROLS)) {
    const [control, value] = [byId(name), view.get(name) || ""];
    control.querySelector(".stale")?.remove();
    if (control.options && ![...control.options].some((option) => option.value === value)) {
      control.append(element("option", { value, className: "stale" }, `${value} (not in this report)`));
      notice(name, `The link asks for the ${noun} “${value}”, which this report does not have.`, [name]);
    }
    if (control.value !== value) control.value = value;
  }
  const pair = [view.get("from"), view.get("to")];
  const isCompared = data.comparisons.some((comparison) => runs[comparison.old].label === pair[0] && runs[comparison.new].label === pair[1]);
  if (pair.every(Boolean) && !isCompared && !notices.length) notice("pair", "Only two different runs for one target can be compared.", ["from", "to"]);
  return notices;
}
