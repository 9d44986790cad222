"use strict";
// The data, the view that the URL holds, and the elements that everything is built from.
const data = JSON.parse(document.getElementById("data").textContent);
const { ids, runs, shared, promises, findings } = data;
const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes: nothing from the data is ever parsed as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}
// The id lets a button take the focus again after the page is drawn anew.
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
const statusOf = (run, at) => (run.letters[at] === "-" ? "not run" : field(run, at, "kind") || field(run, at, "status") || "pass");
const harm = (run, at) => (fails(run.letters[at]) ? data.kinds.indexOf(field(run, at, "kind")) : data.kinds.length);

function countKinds(run, variants) {
  const groups = groupBy(variants, (at) => field(run, at, "kind") || (field(run, at, "refusal") ? "refused" : "skipped"));
  const kinds = [...data.kinds, "refused", "skipped"].filter((kind) => groups.has(kind));
  return kinds.map((kind) => `${groups.get(kind).length} × ${kind}`).join(", ");
}

// Its address leads to the result whatever the filters are. A plain click keeps the view, and changes `values` in it.
function resultLink(id, text, run, at, values = { chosen: "", id: ids[at], on: run.label }) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    change(values);
  };
  return element("a", { id, href: `#${new URLSearchParams({ id: ids[at], on: run.label })}`, onclick }, text);
}

let view = new URLSearchParams(location.hash.slice(1));

// A list replaces all the values of its name. Typing replaces the entry in the history; all else adds one.
function change(values, { replace = false } = {}) {
  for (const [name, value] of Object.entries(values)) {
    view.delete(name);
    for (const item of [value].flat()) if (item !== "") view.append(name, item);
  }
  history[replace ? "replaceState" : "pushState"](null, "", `#${view}`);
  render();
}
