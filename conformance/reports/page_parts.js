"use strict";
// The data from page_data.py, the view that the URL holds, and the elements that everything is built from.
// Throughout, `at` is a variant's position in `ids`.
const data = JSON.parse(document.getElementById("data").textContent);
const { ids, runs, shared, promises, findings } = data;
const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes: nothing from the data is ever parsed as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}
// The id lets a button take the focus again after the page is redrawn.
const button = (id, text, onclick, className = "") => element("button", { id, onclick, className }, text);
const row = (...cells) => element("tr", {}, ...cells);
const cell = (content, className = "") => element("td", { className }, content);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const note = (text) => element("p", { className: "note" }, text);

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

const passes = (letter) => letter === "p" || letter === "f";
const fails = (letter) => letter === "k" || letter === "u";
const caseOf = (at) => ids[at].split("[")[0];
const familyOf = (at) => ids[at].split("/")[0];
const field = (run, at, name) => shared[shared[run.details[at]]?.[name]] ?? "";
const harm = (run, at) => (fails(run.letters[at]) ? data.kinds.indexOf(field(run, at, "kind")) : data.kinds.length);
const byHarm = (run, variants) => variants.toSorted((a, b) => harm(run, a) - harm(run, b));

function statusOf(run, at) {
  if (run.letters[at] === "-") return "not run";
  return field(run, at, "kind") || field(run, at, "answer") || field(run, at, "status") || "pass";
}

function countKinds(run, variants) {
  const groups = groupBy(byHarm(run, variants), (at) => statusOf(run, at));
  return [...groups].map(([kind, own]) => `${own.length} × ${kind}`).join(", ");
}

// A group is some variants of one run that share a cause. `other` is the run that they were compared with.
const groupsByKey = new Map();

function readGroup(number, where, old, now) {
  const stored = shared[number];
  const [run, other] = stored.isAboutOld ? [old, now] : [now, old];
  const [variants, reason, workaround] = [stored.variants, stored.reason, stored.workaround].map((n) => shared[n]);
  const key = `${stored.section} ${where} ${ids[variants[0]]}`;
  const example = stored.example.map((n) => shared[n]);
  const group = { ...stored, key, where, run, other, variants, reason, workaround, example };
  groupsByKey.set(key, group);
  return group;
}

for (const run of runs) run.failures = run.failures.map((number) => readGroup(number, run.label, null, run));

const comparisons = data.comparisons.map(({ successive, verdict, ...stored }) => {
  const [old, now] = [runs[stored.old], runs[stored.new]];
  const where = `${old.label} → ${now.label}`;
  const groups = stored.groups.map((number) => readGroup(number, where, old, now));
  return { old, now, where, successive, verdict, groups };
});

let view = new URLSearchParams(location.hash.slice(1));

// Change the view and redraw. A list replaces all the values of its name. `replace` adds no entry to the history.
function change(values, { replace = false } = {}) {
  for (const [name, value] of Object.entries(values)) {
    view.delete(name);
    for (const item of [value].flat()) if (item !== "") view.append(name, item);
  }
  history[replace ? "replaceState" : "pushState"](null, "", `#${view}`);
  render();
}

// What the details show: a group, cell or finding (`chosen`), a variant (`id`), its run (`on`), and who opened it.
const NO_DETAILS = { chosen: "", id: "", on: "", by: "" };

function openDetails(values, event) {
  change({ ...NO_DETAILS, ...values });
  const byKeyboard = event.detail === 0;
  if (byKeyboard && !byId("detail").contains(document.activeElement)) focusDetails();
}

// A button that opens the details. `values` is called on a click, and gives the rest of the view.
function chooser(key, text, values, className = "") {
  const node = button(`choose ${key}`, text, (event) => openDetails({ chosen: key, ...values() }, event), className);
  node.ariaCurrent = view.get("chosen") === key ? "true" : null;
  return node;
}

// A link whose address leads to the result whatever the filters are. A plain click keeps the filters.
function resultLink(id, text, run, at, values = { id: ids[at], on: run.label }) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    openDetails(values, event);
  };
  return element("a", { id, href: `#${new URLSearchParams({ id: ids[at], on: run.label })}`, onclick }, text);
}
