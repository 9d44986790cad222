// The details pane: every variant of the chosen row or cell, and one of them in full.
const OUTCOMES = { k: ", a known failure", u: ", an unexpected failure", f: ", although it was expected to fail" };

// The clipboard API exists only on secure pages. Selecting and copying works over plain http too.
async function copy(source, confirmation) {
  let copied = await navigator.clipboard?.writeText(source.textContent).then(() => true, () => false);
  if (!copied) {
    getSelection().selectAllChildren(source);
    copied = document.execCommand("copy");
  }
  confirmation.textContent = copied ? " Copied" : " Selected: press Ctrl+C";
}

// A button that copies the text of `source`, and the place where it says that it did.
function copyButton(name, text, source) {
  const confirmation = element("span", { id: name.replace("copy", "copied"), role: "status" });
  return element("p", {}, button(name, text, () => copy(source, confirmation), "link"), confirmation);
}

// The parts of a result or a fuzz finding. What you can act on comes before the message, which can be long.
function inFull(details, release) {
  const { promise, message, refusal, site, culprit, picture, command, script } = details;
  const { fault, reason, workaround, link } = details;
  const part = (heading, ...content) => [element("h3", {}, heading), content];
  const report = /^https?:\/\//.test(link || "") && element("a", { href: link, rel: "noreferrer" }, "Bug report");
  const scriptText = element("pre", { className: "script" }, script);
  const commandText = element("pre", { className: "command" }, command);
  return [
    details.function && part("Function", element("p", {}, element("code", {}, details.function))),
    culprit && part("First line that goes wrong", element("pre", { className: "culprit" }, culprit)),
    reason && part(fault ? `Known fault: ${fault}` : "Known fault", element("p", {}, `${reason} `, report)),
    workaround && part("Workaround", element("p", {}, workaround)),
    script && copyButton("copy", "Copy the script that reproduces this", scriptText),
    promise && part("What the case checks", element("p", {}, promise)),
    (message || refusal) && part("Message", element("pre", { className: "message" }, message || refusal)),
    site && part("Raised at", element("pre", {}, site)),
    picture && pictures(picture),
    command && part(`Run it again on jax ${release}`, commandText),
    command && copyButton("copy-command", "Copy the command", commandText),
    script && part("Script", copyButton("copy-script", "Copy the script", scriptText), scriptText),
  ];
}

// `other` is the run that this one was compared with, if there is one.
function variantInFull(run, at, other) {
  const { script = [], ...numbered } = shared[run.details[at]] || {};
  const details = Object.fromEntries(Object.entries(numbered).map(([name, number]) => [name, shared[number]]));
  details.script = script.map((number) => shared[number]).join("\n\n");
  details.promise = Object.hasOwn(promises, caseOf(at)) && promises[caseOf(at)];
  const elsewhere = runs
    .filter((each) => each !== run && each.letters[at] !== "-")
    .map((each) => [" ", resultLink(`on ${each.label}`, each.label, each, at), `: ${statusOf(each, at)}.`]);
  const otherMessage = other && (field(other, at, "message") || field(other, at, "refusal"));
  const differs = otherMessage && otherMessage !== (details.message || details.refusal);
  return [
    element("h2", {}, resultLink("own link", ids[at], run, at)),
    note(`${statusOf(run, at)} on jax ${run.label}${OUTCOMES[run.letters[at]] || ""}`),
    elsewhere.length > 0 && note(["Other runs:", elsewhere]),
    inFull(details, run.environment.jax),
    differs && [element("h3", {}, `Message on ${other.label}`), element("pre", { className: "other" }, otherMessage)],
  ];
}

// The run to show for a variant when a link names none: the last in which it fails, or else the last that has it.
function runToShow(at, among = runs) {
  return among.findLast((run) => fails(run.letters[at])) ?? among.findLast((run) => run.letters[at] !== "-");
}

function linkedResult() {
  const at = ids.indexOf(view.get("id"));
  if (at < 0) return [element("h2", {}, view.get("id")), note("This report has no result with that id.")];
  const run = runs.find((other) => other.label === view.get("on"));
  const missing = view.has("on") && !run && note(`This report has no run on ${view.get("on")}.`);
  return [missing, variantInFull(run ?? runToShow(at), at)];
}

function variantList(id, run, variants, values, current) {
  const entries = variants.map((at) => {
    const link = resultLink(`${id} ${at}`, ids[at], run, at, { ...values, id: ids[at] });
    return element("li", { ariaCurrent: at === current ? "true" : null }, link, ` ${statusOf(run, at)}`);
  });
  return element("ul", { id, className: "variants" }, entries);
}

// The filters shorten the list of variants, but they never take away the one that is open.
function groupInFull({ run, variants, other }, fits) {
  const open = variants.find((at) => ids[at] === view.get("id"));
  const fitting = variants.filter((at) => at === open || fits(run, at));
  const listed = byHarm(run, fitting.length ? fitting : variants);
  const current = open ?? listed[0];
  const heading = element("h3", {}, `${counted(listed.length, "variant")}: ${countKinds(run, listed)}`);
  const values = { chosen: view.get("chosen"), by: view.get("by") ?? "" };
  const list = listed.length > 1 && [heading, variantList("failures", run, listed, values, current)];
  return [list, variantInFull(run, current, other)];
}

function findingInFull(finding) {
  return [
    element("h2", {}, finding.ops.join(", ")),
    note(`${finding.kind} on jax ${finding.release}, saved as ${finding.reproducer}`),
    inFull(finding),
  ];
}

// Return the contents of the pane, or nothing if it is closed. No filter can close it.
function chosenDetails(fits) {
  const key = view.get("chosen") || "";
  const group = groupsByKey.get(key) ?? groupOfCell(key);
  if (group) return groupInFull(group, fits);
  const finding = findings[key.match(/^finding (\d+)$/)?.[1]];
  if (finding) return findingInFull(finding);
  return view.get("id") && linkedResult();
}
