// From the address to what the page shows.
const PAGES = new Map([
  ["fixes", { draw: fixesPage, tab: "Fixes", perView: true }],
  ["models", { draw: modelsPage, tab: "Models", perView: true }],
  ["compare", { draw: comparePage, tab: "Compare" }],
  ["unchecked", { draw: uncheckedPage, tab: "Not checked", perView: true }],
  ["calls", { draw: callsPage, tab: "Calls", perView: true }],
  ["versions", { draw: versionsPage, tab: "Versions" }],
  ["blocker", { draw: blockerPage }],
  ["model", { draw: modelPage }],
  ["call", { draw: callPage }],
  ["search", { draw: searchPage }],
]);
const ABOUT = `This report says which operators stop these models from running correctly on a PyTorch backend.
  opcov ran each distinct call of each model on the backend and on the CPU, and compared the results.
  A model is ready if all was right, blocked if something was wrong, and incomplete if a part could not be checked.`;
const search = document.getElementById("search");
let view = data.views[0];

function viewChooser(page, query) {
  // The filter and the order are kept, and a table starts again from its first rows.
  const kept = Object.fromEntries([...query].filter(([key]) => !key.endsWith(".from")));
  const choice = (each) => {
    const rest = ["blocked", "incomplete", "untraced"].filter((status) => each.statuses[status]);
    return make(
      "a", { href: address(page, { ...kept, ...inView(each) }), "aria-current": each === view ? "true" : null },
      viewName(each),
      make("span", {}, make("b", {}, each.statuses.ready ?? 0), ` of ${models.size} ready`),
      make("small", {}, rest.map((status) => `${each.statuses[status]} ${status}`).join(", ")),
    );
  };
  return make("nav", { class: "views", "aria-label": "Backend and mode" }, data.views.map(choice));
}

function show() {
  const { page, query } = here();
  const entry = PAGES.get(page);
  const named = data.views.filter((each) => ["backend", "mode"].every((key) => !query.has(key) || query.get(key) === each[key]));
  // A page about no one backend and mode keeps the reader's last choice for the tabs.
  if (entry?.perView || query.has("mode") || !named.includes(view)) view = named[0] ?? view;
  const [title, ...content] = (named.length > 0 && entry?.draw(view, query)) ||
    ["Not in this run", make("p", {}, "This run has nothing at that address. ", link("fixes", {}, "Go to the first page."))];
  const heading = make("h1", { tabindex: -1 }, title);
  const about = page === "fixes" && make("p", { class: "about" }, ABOUT);
  document.querySelector("main").replaceChildren(make("div", {}, about, make("div", { id: "chooser" }), heading, content));
  showChooser();
  document.getElementById("sections").replaceChildren(...[...PAGES].filter(([, each]) => each.tab).map(([name, each]) =>
    make("a", { href: address(name, each.perView && view ? inView(view) : {}), "aria-current": name === page ? "page" : null }, each.tab)));
  document.title = `${heading.textContent} · opcov`;
  search.value = page === "search" ? query.get("q") ?? "" : "";
}

// A table calls this too, when it has put a new filter in the address.
function showChooser() {
  const { page, query } = here();
  document.getElementById("chooser").replaceChildren(...(view && PAGES.get(page)?.perView ? [viewChooser(page, query)] : []));
}

const focusContent = () => document.querySelector("h1").focus({ preventScroll: true });

// Typing makes one step of history, however many letters it takes.
search.oninput = () => {
  history[here().page === "search" ? "replaceState" : "pushState"](null, "", address("search", { q: search.value }));
  show();
};
search.form.onsubmit = (event) => {
  event.preventDefault();
  focusContent();
};
document.getElementById("skip").onclick = focusContent;
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.focus();
  }
});
// A link leads to the top of its page. On Back, the browser restores the place by itself.
addEventListener("click", (event) => {
  if (event.target.closest("a[href^='#']") && !(event.ctrlKey || event.metaKey || event.shiftKey)) setTimeout(() => scrollTo(0, 0));
});
addEventListener("hashchange", () => {
  show();
  focusContent();
});
show();
