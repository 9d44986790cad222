// The verdicts, and the lists of changes, failures, watched functions and fuzz findings.
const FIRST_ROWS = 8;
const SECTION_IDS = { regression: "regressions", fix: "fixes" };
const small = (text, className = "") => text && element("small", { className }, text);

// `drawRow` is called only for the items that are shown, since a section can have thousands.
function section(key, heading, items, drawRow, { alarm = false, unfolded = false }) {
  if (!items.length) return [];
  const shown = unfolded || view.getAll("all").includes(key) ? items : items.slice(0, FIRST_ROWS);
  const showAll = () => change({ all: [...view.getAll("all"), key] });
  return element(
    "section",
    { id: key, className: alarm ? "list alarm" : "list" },
    element("h2", {}, heading),
    element("table", {}, shown.map(drawRow)),
    shown.length < items.length && button(`all ${key}`, `Show all ${items.length}`, showAll, "link"),
  );
}

// A verdict is about a whole comparison, whatever the filters hide.
function verdictsSection() {
  const line = ({ state, headline, reason }, where) =>
    element("p", { className: `verdict ${state}` }, element("b", {}, headline), where && `, ${where}`, `: ${reason}`);
  const lines = [
    ...chosenComparisons().map(({ verdict, where }) => line(verdict, where)),
    ...chosenRuns().filter((run) => run.verdict).map((run) => line(run.verdict)),
  ];
  if (!lines.length && runs.length) {
    const reason = "this report has no pair of runs for the releases that you chose.";
    lines.push(line({ state: "unknown", headline: data.nothingCompared, reason }));
  }
  return lines.length ? element("section", { id: "verdicts" }, lines) : [];
}

function groupRow({ key, run, variants, where, name, reason, workaround, example }, unfolded) {
  const listed = byHarm(run, variants);
  const places = variants.length > 1 ? `${ids[listed[0]]} and ${variants.length - 1} more` : ids[listed[0]];
  // The example is the group's first variant, which the filters may have removed.
  const hasExample = variants.includes(groupsByKey.get(key).variants[0]) && (!reason || example.length > 1);
  const about = [
    chooser(key, name, () => ({ id: ids[listed[0]] }), "link"),
    small(reason),
    small(workaround && `Workaround: ${workaround}`),
    unfolded ? variantList(`in ${key}`, run, listed, { chosen: key }) : small(`in ${places}`),
    hasExample && example.map((line) => small(line, "example")),
  ];
  return row(cell(about), cell(where, "tight"), cell(countKinds(run, variants), "kinds"));
}

function totals(groups) {
  const variants = groups.reduce((sum, group) => sum + group.variants.length, 0);
  return `${counted(groups.length, "cause")}, ${counted(variants, "variant")}`;
}

function groupsSection(key, title, groups, options) {
  return section(key, `${title}: ${totals(groups)}`, groups, (group) => groupRow(group, options.unfolded), options);
}

// One section for a group of `diff`, such as its regressions.
function changeSection(kind, fits) {
  const onlyFailures = ["failing", "unexpected", "regressed"].includes(view.get("show"));
  const listed = (group) => group.section === kind && !(onlyFailures && group.isAboutOld);
  const groups = narrowed(chosenComparisons().flatMap((comparison) => comparison.groups.filter(listed)), fits);
  const alarm = groups.some((group) => group.isAlarming);
  return groupsSection(SECTION_IDS[kind] || kind, data.titles[kind], groups, { alarm });
}

// With one release and a kind or a fault chosen, this lists all that fails there, whether it is new or not.
function liveSection(fits) {
  const [kind, [run, ...others]] = [view.get("kind"), chosenRuns()];
  if (!run || others.length || !(kind || view.get("fault"))) return [];
  const what = kind === "wrong-value" ? "Wrong values" : kind ? `Failures of kind ${kind}` : "Failures";
  const [title, groups] = [`${what} on ${run.label}`, narrowed(run.failures, fits)];
  if (groups.length) return groupsSection("live", title, groups, { alarm: true, unfolded: true });
  const ran = [...run.letters].filter((letter) => passes(letter) || fails(letter)).length;
  const none = note(`Of the ${counted(ran, "variant")} that ran, none fits the filters.`);
  return element("section", { id: "live" }, element("h2", {}, `${title}: ${totals(groups)}`), none);
}

// The functions that `watch` found wrong or could not check, in the last chosen run.
function watchedFunctions(fits) {
  const run = chosenRuns().at(-1);
  const needsALook = (at) => field(run, at, "function") && !passes(run.letters[at]) && fits(run, at);
  return { run, variants: run ? byHarm(run, Object.keys(run.details).map(Number).filter(needsALook)) : [] };
}

function watchedSection({ run, variants }) {
  function drawRow(at) {
    const [name, culprit, fault, reason, workaround, message] =
      ["function", "culprit", "fault", "reason", "workaround", "message"].map((each) => field(run, at, each));
    const about = [
      resultLink(`watched ${at}`, element("b", {}, name), run, at),
      small(ids[at]),
      culprit && element("pre", {}, culprit),
      element("div", {}, fault ? `Known fault ${fault}: ${reason}` : message.split("\n")[0].slice(0, 300)),
      workaround && element("div", {}, `Workaround: ${workaround}`),
    ];
    const status = fails(run.letters[at]) ? statusOf(run, at) : "not checked";
    return row(cell(about), cell(run.label, "tight"), cell(status, "kinds"));
  }
  const failed = variants.filter((at) => fails(run.letters[at])).length;
  const heading = `Watched functions: ${counted(failed, "failure")}, ${variants.length - failed} not checked`;
  return section("watched", heading, variants, drawRow, { alarm: failed > 0, unfolded: true });
}

function unexpectedSection(fits, watched) {
  const groups = chosenRuns().flatMap((run) => {
    const unexpected = new Set(run.unexpected);
    if (run === watched.run) for (const at of watched.variants) unexpected.delete(at);
    return narrowed(run.failures, (_, at) => unexpected.has(at) && fits(run, at));
  });
  return groupsSection("unexpected", "Unexpected failures", groups, { alarm: true });
}

function findingsSection() {
  const listed = findings.filter(findingFits).sort((a, b) => a.known - b.known);
  function drawRow(finding) {
    const name = chooser(`finding ${findings.indexOf(finding)}`, finding.ops.join(", "), () => ({}), "link");
    const novelty = finding.known ? cell(finding.fault || "known", "tight known") : cell("new", "unexpected");
    const facts = [finding.kind, finding.release, counted(finding.hits, "hit")].map((text) => cell(text, "tight"));
    return row(cell(name), facts, novelty);
  }
  const options = { alarm: listed.some((finding) => !finding.known), unfolded: Boolean(view.get("kind")) };
  return section("findings", `Fuzz findings: ${listed.length}`, listed, drawRow, options);
}

// A long report starts with a link to each of its sections.
function fillContents() {
  const headings = [...byId("lists").querySelectorAll("h2")];
  if (headings.length < 4) return;
  for (const heading of headings) {
    function goThere() {
      heading.scrollIntoView();
      heading.parentElement.querySelector("button, a")?.focus({ preventScroll: true });
    }
    const title = heading.textContent.replace(/: \d.*/, "");
    byId("contents").append(button(`go ${heading.parentElement.id}`, title, goThere, "link"), " ");
  }
}

// All the lists, the most urgent first.
function lists(fits) {
  const alarming = ["regression", "new-failure", "now-refused"];
  const others = Object.keys(data.titles).filter((kind) => !alarming.includes(kind));
  const [live, watched, fuzzed] = [liveSection(fits), watchedFunctions(fits), findingsSection()];
  const hasLive = live instanceof Element;
  const hidden = filtersResults() && note("The lists and the table show only what fits the filters.");
  return [
    live,
    hasLive && fuzzed,
    watchedSection(watched),
    verdictsSection(),
    hidden,
    element("nav", { id: "contents", ariaLabel: "Sections of this report" }),
    alarming.map((kind) => changeSection(kind, fits)),
    unexpectedSection(fits, watched),
    !hasLive && fuzzed,
    others.map((kind) => changeSection(kind, fits)),
  ];
}
