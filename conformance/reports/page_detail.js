// The detail pane: every failure of the chosen row or cell, and one of them in full.

// The two dims to draw: first those in which a block is not where it should be, then those that are cut.
function tellingDims({ shape, held, due, wrong_parts = [] }) {
  const dims = [...shape.keys()];
  const dueBlocks = new Map(due);
  const differs = (dim) => held.some(([device, block]) => dueBlocks.has(device) && String(block[dim]) !== String(dueBlocks.get(device)[dim]));
  const isCut = (blocks) => (dim) => blocks.some(([, block]) => block[dim] && block[dim][1] - block[dim][0] < shape[dim]);
  const ranked = [...dims.filter(differs), ...dims.filter(isCut([...held, ...due])), ...dims.filter(isCut(wrong_parts)), 0, 1];
  return [...new Set(ranked)].slice(0, 2).sort((a, b) => a - b);
}

function drawing(title, shape, [down, across], blocks, wrong, wrongParts) {
  const share = (block, dim) => (block[dim] ? block[dim].map((edge) => (100 * edge) / (shape[dim] || 1)) : [0, 100]);
  const describe = ([device, block]) => `device ${device}: [${block.map((edges) => edges.join(":")).join(", ")}]`;
  function box(block, properties, ...children) {
    const [[top, bottom], [left, right]] = [share(block, down), share(block, across)];
    const node = element("div", properties, ...children);
    Object.assign(node.style, { top: `${top}%`, left: `${left}%`, height: `${bottom - top}%`, width: `${right - left}%` });
    return node;
  }
  const tiles = [...groupBy(blocks, ([, block]) => String([share(block, down), share(block, across)])).values()].map((holders) => {
    const names = holders.map(([device]) => [element(wrong.includes(device) ? "b" : "span", {}, String(device)), " "]);
    const isWrong = !wrongParts.length && holders.some(([device]) => wrong.includes(device));
    const properties = { className: isWrong ? "block wrong" : "block", title: holders.map(describe).join("\n") };
    return box(holders[0][1], properties, element("span", {}, names));
  });
  const marks = wrongParts.map((part) => box(part[1], { className: "wrong-part", title: `wrong on ${describe(part)}` }));
  const dims = shape.length > 2 ? `, dims ${down} and ${across}` : "";
  const caption = element("figcaption", {}, `${title} [${shape.join(", ")}]${dims}`);
  return element("figure", {}, caption, element("div", { className: "array" }, tiles, marks));
}

function pictures(picture) {
  const { shape, held, due, wrong, wrong_parts = [] } = picture;
  const dims = tellingDims(picture);
  const heading = wrong_parts.length ? "Where values are wrong (hatched)" : "Blocks by device (red: wrong block or wrong values)";
  const figures = [drawing("Devices hold", shape, dims, held, wrong, wrong_parts)];
  if (!wrong_parts.length) figures.push(drawing("Should hold", shape, dims, due, [], []));
  return [element("h3", {}, heading), element("div", { className: "pictures" }, figures)];
}

// The clipboard API exists only on secure pages; selecting and copying works over plain http too.
async function copy(source, confirmation) {
  let copied = await navigator.clipboard?.writeText(source.textContent).then(() => true, () => false);
  if (!copied) {
    getSelection().selectAllChildren(source);
    copied = document.execCommand("copy");
  }
  confirmation.textContent = copied ? " Copied" : " Selected: press Ctrl+C";
}

function inFull(title, subtitle, promise, { message, refusal, site, fault, reason, workaround, link, command, picture, script }) {
  const part = (heading, ...content) => [element("h3", {}, heading), ...content];
  const report = /^https?:\/\//.test(link || "") && element("a", { href: link, rel: "noreferrer" }, "Report");
  const source = element("pre", { className: "script" }, script);
  const confirmation = element("span", { id: "copied", role: "status" });
  return [
    element("h2", {}, title),
    note(subtitle),
    promise && part("Promise", element("p", {}, promise)),
    (message || refusal) && part("Message", element("pre", { className: "message" }, message || refusal)),
    site && part("Raised at", element("pre", {}, site)),
    reason && part(fault ? `Known fault: ${fault}` : "Known fault", element("p", {}, `${reason} `, report)),
    workaround && part("Workaround", element("p", {}, workaround)),
    picture && pictures(picture),
    command && part("Run it again", element("pre", {}, command)),
    script && part("Reproducer", button("copy", "Copy", () => copy(source, confirmation), "link"), confirmation, source),
  ];
}

function variantInFull(run, at) {
  const { script = [], ...numbered } = shared[run.details[at]] || {};
  const details = Object.fromEntries(Object.entries(numbered).map(([name, number]) => [name, shared[number]]));
  const standing = { k: ", known", u: ", unexpected", f: ", though expected to fail" }[run.letters[at]] || "";
  details.script = script.map((number) => shared[number]).join("\n\n");
  const title = resultLink("own link", ids[at], run, at);
  const full = inFull(title, `${statusOf(run, at)} on jax ${run.label}${standing}`, promises[caseOf(at)], details);
  const others = runs.filter((other) => other !== run && other.letters[at] !== "-");
  const links = others.map((other) => [resultLink(`on ${other.label}`, other.label, other, at), ` ${statusOf(other, at)}. `]);
  return [...full.slice(0, 2), links.length > 0 && element("p", { className: "note" }, "On ", links), ...full.slice(2)];
}

// Where it matters most, unless a link says where: the last run in which it fails.
function telling(at) {
  return runs.findLast((run) => fails(run.letters[at])) ?? runs.findLast((run) => run.letters[at] !== "-");
}

function linkedResult() {
  const at = ids.indexOf(view.get("id"));
  if (at < 0) return [element("h2", {}, view.get("id")), note("This report has no result with that id.")];
  const run = runs.find((other) => other.label === view.get("on"));
  const missing = view.has("on") && !run && note(`This report has no run on ${view.get("on")}.`);
  return [missing, variantInFull(run ?? telling(at), at)];
}

function groupInFull(run, variants) {
  const listed = variants.toSorted((a, b) => harm(run, a) - harm(run, b));
  const chosen = listed.find((at) => ids[at] === view.get("id")) ?? listed[0];
  const entries = listed.map((at) => {
    const link = resultLink(`variant ${at}`, ids[at], run, at, { id: ids[at] });
    return element("li", { ariaCurrent: at === chosen ? "true" : null }, link, ` ${statusOf(run, at)}`);
  });
  const heading = element("h3", {}, `${counted(listed.length, "variant")}: ${countKinds(run, listed)}`);
  return [listed.length > 1 && [heading, element("ul", { id: "failures" }, entries)], variantInFull(run, chosen)];
}

function findingInFull(finding) {
  return inFull(finding.ops.join(", "), `${finding.kind} on jax ${finding.jax}: ${finding.reproducer}`, "", finding);
}
