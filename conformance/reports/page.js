// Draws the whole page from the view, and moves the keyboard focus between the lists and the details.
const narrow = matchMedia("(max-width: 900px)"); // The same width as in page.css.
let shown = { isOpen: false };
let opener = ""; // The id of the control outside the details that last had the focus.

// On a narrow window the details cover the page, unless a search opened them and the user may still be typing.
const detailsCoverPage = () => shown.isOpen && narrow.matches && view.get("by") !== "search";
const closeDetails = () => change(NO_DETAILS);
const focusDetails = () => byId("back")?.focus();
const focusLists = (key = shown.key) => (byId(opener) ?? byId(`choose ${key}`) ?? byId("search")).focus();

function renderDetails(fits) {
  const [key, id, details] = [view.get("chosen"), view.get("id"), chosenDetails(fits)];
  const back = button("back", "← Back to the list", () => (narrow.matches ? closeDetails() : focusLists()), "link");
  const keys = element("span", { className: "note keys" }, "Press d to jump here and back, or Esc to close.");
  const empty = [element("h2", {}, "Details"), note("Choose a row or a cell to see its message, picture and script.")];
  const listScroll = byId("failures")?.scrollTop;
  byId("detail").replaceChildren(element("div", {}, details ? [back, keys, details] : empty));
  if (shown.key === key) byId("failures")?.scrollTo(0, listScroll);
  if (shown.key !== key || shown.id !== id) byId("detail").scrollTop = 0;
  shown = { key, id, isOpen: Boolean(details) };
  byId("jump").hidden = !shown.isOpen;
  document.body.classList.toggle("chosen", shown.isOpen);
  document.body.classList.toggle("covered", detailsCoverPage());
  for (const part of [document.querySelector("header"), byId("lists")]) part.inert = detailsCoverPage();
}

// Redrawing replaces the focused element, so the focus goes to its successor, or else to the nearest useful place.
function restoreFocus(focusedId, wasInDetails, before) {
  const successor = byId(focusedId);
  if (successor && !successor.closest("[inert]")) successor.focus({ preventScroll: true });
  else if (detailsCoverPage() || (shown.isOpen && wasInDetails)) focusDetails();
  else if (focusedId || (before.isOpen && !shown.isOpen)) focusLists(before.key);
}

function render() {
  const [focused, before, fits] = [document.activeElement, shown, resultFilter()];
  const wasInDetails = byId("detail").contains(focused);
  const scrolls = [...byId("lists").querySelectorAll(".variants")].map((list) => [list.id, list.scrollTop]);
  const notices = [showFilters(), data.notices.map((text) => element("p", { className: "notice" }, text))];
  byId("lists").replaceChildren(element("div", {}, notices, lists(fits), matrixSection(fits)));
  fillContents();
  for (const [id, top] of scrolls) byId(id)?.scrollTo(0, top);
  renderDetails(fits);
  fitMatrix();
  restoreFocus(focused.id, wasInDetails, before);
}

function onKey(event) {
  if (!shown.isOpen || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === byId("search")) {
    if (event.key !== "Enter") return;
    event.preventDefault(); // Otherwise the same key would press the button that takes the focus.
    focusDetails();
  } else if (event.key === "Escape") closeDetails();
  else if (event.key === "d" && !event.target.matches("select") && !detailsCoverPage()) {
    if (byId("detail").contains(event.target)) focusLists();
    else focusDetails();
  }
}

// A page that opens with no details shows the one match of its link's search, or else the first watched failure.
function openFirstDetails() {
  if (shown.isOpen) return;
  openOnlyMatch();
  const { run, variants: [first] } = watchedFunctions(resultFilter());
  if (!location.hash && !narrow.matches && fails(run?.letters[first])) {
    change({ id: ids[first], on: run.label }, { replace: true });
  }
}

fillChoices();
for (const name of Object.keys(CONTROLS)) {
  byId(name).oninput = () => {
    change({ [name]: byId(name).value }, { replace: name === "search" && view.has("search") });
    if (name === "search") openOnlyMatch();
  };
}
byId("jump").onclick = focusDetails;
addEventListener("focusin", ({ target }) => {
  if (!byId("detail").contains(target) && target.id !== "jump") opener = target.id;
});
onkeydown = onKey;
onpopstate = () => {
  view = new URLSearchParams(location.hash.slice(1));
  render();
};
onresize = fitMatrix;
narrow.onchange = render;
render();
openFirstDetails();
