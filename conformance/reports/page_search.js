// Opens what a search finds, if it finds only one thing.

// Return the view that shows the only finding, variant or cause among the matches, or nothing if there are several.
function onlyMatch(columns, variants, fits) {
  const found = findings.filter(findingFits);
  if (found.length === 1 && !variants.length) return { chosen: `finding ${findings.indexOf(found[0])}` };
  if (found.length) return null;
  if (variants.length === 1) {
    const [at] = variants;
    return { id: ids[at], on: runToShow(at, columns.filter((run) => fits(run, at))).label };
  }
  const groups = narrowed(columns.flatMap((run) => run.failures), fits);
  const failing = new Set(groups.flatMap((group) => group.variants));
  if (failing.size < variants.length || new Set(groups.map((group) => group.name)).size !== 1) return null;
  const newest = groups.at(-1);
  const isOpen = view.has("id") && newest.variants.some((at) => ids[at] === view.get("id"));
  return !isOpen && { chosen: newest.key, id: ids[byHarm(newest.run, newest.variants)[0]] };
}

// This only ever adds to what is unfolded, and it leaves the details alone unless it has one match to show.
function openOnlyMatch() {
  if (!searchWords().length) return;
  const [columns, fits] = [chosenRuns(), resultFilter()];
  const variants = matchingVariants(columns, fits);
  const soleRows = [familyOf, caseOf].map((key) => [...new Set(variants.map(key))]).filter((all) => all.length === 1);
  const match = onlyMatch(columns, variants, fits);
  if (!match && !soleRows.length) return;
  const open = [...new Set([...view.getAll("open"), ...soleRows.flat()])];
  change({ open, ...(match && { ...NO_DETAILS, ...match, by: "search" }) }, { replace: true });
}
