// `render` draws the whole page from the view, and keeps the focus where it belongs.
const narrow = matchMedia("(max-width: 900px)"); // As in page.css: there the pane covers the lists.
const closeDetail = () => change({ chosen: "", id: "", on: "" });
let shown = { isOpen: false };
let opener = "";

function renderDetail() {
  const [key, id] = [view.get("chosen"), view.get("id")];
  const draw = choices.get(key) || (id && linkedResult);
  const back = button("back", "← Back to the list", closeDetail, "link");
  const empty = [element("h2", {}, "Details"), note("Choose a row or a cell to see its failures, promise and reproducer.")];
  const listScroll = byId("failures")?.scrollTop;
  byId("detail").replaceChildren(element("div", {}, draw ? [back, draw().flat(2)] : empty));
  document.body.classList.toggle("chosen", Boolean(draw));
  if (shown.key === key) byId("failures")?.scrollTo(0, listScroll);
  if (shown.key !== key || shown.id !== id) byId("detail").scrollTop = 0;
  shown = { key, id, isOpen: Boolean(draw) };
}

function moveFocus(focused, wasOpen) {
  const covers = shown.isOpen && narrow.matches;
  for (const covered of [document.querySelector("header"), byId("lists")]) covered.inert = covers;
  const stayed = byId(focused);
  if (shown.isOpen && byId("lists").contains(stayed)) opener = focused;
  else if (shown.isOpen && !wasOpen) opener = `choose ${shown.key}`;
  if (covers) (byId("detail").contains(stayed) ? stayed : byId("back")).focus();
  else if (stayed) stayed.focus({ preventScroll: true });
  else if (focused || (wasOpen && !shown.isOpen)) (byId(opener) ?? byId("search")).focus();
}

function render() {
  const [focused, wasOpen] = [document.activeElement.id, shown.isOpen];
  const fitsAcross = acrossRuns();
  const changes = (...kinds) => kinds.map((kind) => changeSection(kind, fitsAcross));
  choices.clear();
  const sections = [
    showFilters(),
    data.notices.map((text) => element("p", { className: "notice" }, text)),
    changes("regression", "new-failure", "now-refused"),
    unexpectedSection(fitsAcross),
    findingsSection(),
    changes("accepted", "fix"),
    matrixSection(fitsAcross),
  ];
  byId("lists").replaceChildren(...sections.flat(2));
  renderDetail();
  moveFocus(focused, wasOpen);
}

fillChoices();
for (const name of Object.keys(CONTROLS)) {
  byId(name).oninput = () => change({ [name]: byId(name).value }, { replace: name === "search" && view.has("search") });
}
onkeydown = (event) => {
  if (event.key === "Escape" && shown.isOpen && event.target !== byId("search")) closeDetail();
};
onpopstate = () => {
  view = new URLSearchParams(location.hash.slice(1));
  render();
};
narrow.onchange = render;
render();
