"use strict";
// Everything from the run reaches the page as text nodes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const guides = new Map(data.traces.map((trace) => [trace.model, trace.guide]));
const PAGE = 200;
const MATRIX_COLUMNS = 40;
const FAILURES = ["missing", "error", "wrong", "crash", "timeout"];

function make(tag, attributes, ...children) {
  const isShape = ["svg", "path", "text", "circle", "title"].includes(tag);
  const node = isShape
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child != null));
  return node;
}

const code = (text) => make("code", {}, text);
const approximate = new Set(data.traces.filter((trace) => trace.approximate).map((trace) => trace.model));
const modelLink = (name) => make("a", { href: guides.get(name) }, name, approximate.has(name) ? " (approximate)" : null);
const section = (title, note, ...body) =>
  make("section", {}, make("h2", {}, title), note && make("p", {}, note), ...body);

// A symbol goes with each colour, so that the page reads without colour.
function badge(word) {
  if (["ok", "ready", "passed"].includes(word)) return make("span", { class: "good" }, `✓ ${word}`);
  const isBad = [...FAILURES, "blocked", "failed"].includes(word);
  return make("span", { class: isBad ? "bad" : "warn" }, `${isBad ? "✕" : "○"} ${word.replace("_", " ")}`);
}

// A column is [title, value of a row, how to show that value, class].
function table(columns, rows) {
  const body = make("tbody", {});
  const more = make("button", { class: "link", type: "button", onclick: () => draw(shown + PAGE) });
  const search = make("input", { type: "search", placeholder: "Search", "aria-label": "Search", oninput: () => draw(PAGE) });
  let ordered = rows;
  let shown = PAGE;

  function draw(count) {
    shown = count;
    const wanted = search.value.toLowerCase();
    const matches = (row) => columns.some(([, value]) => String(value(row) ?? "").toLowerCase().includes(wanted));
    const found = wanted ? ordered.filter(matches) : ordered;
    const cell = (row, [, value, show = String, kind = ""]) =>
      make("td", { class: kind }, value(row) == null ? null : show(value(row), row));
    body.replaceChildren(...found.slice(0, shown).map((row) => make("tr", {}, ...columns.map((c) => cell(row, c)))));
    more.hidden = found.length <= shown;
    more.textContent = `Show more of ${found.length}`;
  }

  function sort(header, value) {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headers.forEach((each) => each.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const compare = (a, b) => (a == null || b == null ? (b == null) - (a == null) : (a > b) - (a < b));
    ordered = [...rows].sort((a, b) => sign * compare(value(a), value(b)));
    draw(PAGE);
  }

  const headers = columns.map(([title, value, , kind = ""]) => {
    const header = make("th", { class: kind, scope: "col" });
    header.append(make("button", { type: "button", onclick: () => sort(header, value) }, title));
    return header;
  });
  draw(PAGE);
  const grid = make("table", {}, make("thead", {}, make("tr", {}, ...headers)), body);
  return make("div", {}, rows.length > 8 ? search : null, make("div", { class: "scroll" }, grid, more));
}

function curve(counts, total) {
  const [left, right, top, bottom] = [36, 330, 12, 180];
  const x = (fixes) => left + ((right - left) * fixes) / Math.max(counts.length - 1, 1);
  const y = (ready) => bottom - ((bottom - top) * ready) / total;
  const label = (at, height, anchor, text) => make("text", { x: at, y: height, "text-anchor": anchor }, String(text));
  const dot = (ready, fixes) =>
    make("circle", { cx: x(fixes), cy: y(ready), r: 3.5 }, make("title", {}, `${ready} ready after ${fixes}`));
  const steps = counts.map((ready, fixes) => `H${x(fixes)}V${y(ready)}`).join("");
  const summary = `${counts[0]} ready now, and ${counts.at(-1)} after ${counts.length - 1} fixes`;
  return make(
    "svg", { viewBox: "0 0 344 216", role: "img", "aria-label": summary },
    make("path", { class: "axis", d: `M${right},${top}H${left}V${bottom}H${right}` }),
    make("path", { class: "curve", d: `M${left},${y(counts[0])}${steps}` }),
    ...(counts.length <= 40 ? counts.map(dot) : []),
    ...[...new Set([0, counts[0], total])].map((ready) => label(left - 8, y(ready) + 4, "end", ready)),
    label(left, bottom + 16, "middle", 0),
    label(right, bottom + 16, "middle", counts.length - 1),
    label((left + right) / 2, bottom + 30, "middle", "fixes made"),
  );
}

function nextFixes(view) {
  const fixes = view.ranking.filter((row) => !row.advice);
  if (!fixes.length) return section("Next fixes", "No lowering blocks a model here.");
  const columns = [
    ["#", (row) => row.rank, String, "number"],
    ["Op", (row) => row.op, code],
    ["Verdict", (row) => row.verdict, badge],
    ["Unblocks", (row) => row.models_unblocked, String, "number"],
    ["Blocks", (row) => row.models_blocked, String, "number"],
    ["What is wrong", (row) => `${row.detail} ${row.source ?? ""}`,
      (_, row) => make("div", {}, row.detail, make("div", {}, row.source && make("small", {}, code(row.source)))), "long"],
  ];
  return make(
    "div", { class: "top" },
    section("Next fixes", "A fix unblocks the models that it completes, given those above it.", table(columns, fixes)),
    section("Ready models", "As the fixes land in this order.", curve(view.curve, view.models.length)),
  );
}

function modelChanges(view) {
  const rows = view.ranking.filter((row) => row.advice);
  const columns = [
    ["Op", (row) => row.op, code],
    ["Models", (row) => row.models.join(", "), String, "long"],
    ["What to change", (row) => row.advice, String, "long"],
  ];
  return rows.length ? section("No lowering can fix these", null, table(columns, rows)) : null;
}

function matrix(view) {
  const letter = (verdict) => make("span", { class: "bad", title: verdict }, verdict[0].toUpperCase());
  const blockers = view.ranking.slice(0, MATRIX_COLUMNS);
  const columns = [
    ["Model", (row) => row.model, modelLink],
    ["Status", (row) => row.status, badge],
    ["Whole model", (row) => row.whole_model, badge],
    ["Blockers", (row) => Object.keys(row.blockers).length, String, "number"],
    ...blockers.map((blocker) => [blocker.op, (row) => row.blockers[blocker.id], letter, "cell"]),
  ];
  const order = (row) => ["blocked", "incomplete", "ready", "untraced"].indexOf(row.status);
  const rows = [...view.models].sort((a, b) => order(a) - order(b));
  const cut = view.ranking.length > blockers.length ? ` The first ${MATRIX_COLUMNS} fixes have a column.` : "";
  const key = blockers.length ? ` M missing, E error, W wrong, C crash, T timeout.${cut}` : "";
  return section("Models by op", `Each name opens the model's guide.${key}`, make("div", { class: "matrix" }, table(columns, rows)));
}

function fallbacks(view) {
  const columns = [
    ["Op", (row) => row.op, code],
    ["Models", (row) => row.models.length, String, "number"],
    ["Calls", (row) => row.calls, String, "number"],
    ["In", (row) => row.models.join(", "), String, "long"],
  ];
  return view.fallbacks.length ? section("CPU fallbacks", "Right, but slow.", table(columns, view.fallbacks)) : null;
}

function latent(view) {
  const columns = [
    ["Op", (row) => row.op, code],
    ["Verdict", (row) => row.verdict, badge],
    ["With", (row) => [...new Set(row.probes.map((found) => found.probe))].join("; "), String, "long"],
    ["What is wrong", (row) => row.detail, String, "long"],
    ["Guide", (row) => row.models[0], modelLink],
  ];
  const note = "No model here meets these, but calls much like theirs do.";
  return view.latent.length ? section("Latent faults", note, table(columns, view.latent)) : null;
}

function ledger() {
  const columns = [
    ["Model", (row) => row.model, modelLink],
    ["Cause", (row) => row.obstacle.cause],
    ["Error", (row) => row.obstacle.error, String, "long"],
    ["Way out", (row) => row.obstacle.way_out, String, "long"],
  ];
  const rows = data.traces.filter((trace) => trace.obstacle);
  const totals = data.ledger.map((line) => make("p", {}, line));
  return totals.length ? section("Ledger", null, ...totals, rows.length ? table(columns, rows) : null) : null;
}

function ops(view) {
  const cases = make("div", { id: "cases" });
  const caseColumns = [
    ["Call", (row) => row[0], code, "long"],
    ["Verdict", (row) => row[1], badge],
    ["Margin", (row) => row[2], String, "number"],
    ["Rule", (row) => row[3]],
    ["Detail", (row) => row[4], String, "long"],
  ];
  function open(row) {
    const note = row.cases.length < row.total ? `The worst ${row.cases.length} of ${row.total}. cases.csv has all.` : null;
    cases.replaceChildren(section(`Cases of ${row.op}`, note, table(caseColumns, row.cases)));
    cases.scrollIntoView({ block: "nearest" });
  }
  const count = (...verdicts) => (row) => verdicts.reduce((sum, verdict) => sum + (row.counts[verdict] ?? 0), 0);
  const failing = count(...FAILURES);
  const columns = [
    ["Call", (row) => row.op, (op, row) => make("button", { class: "link", type: "button", onclick: () => open(row) }, code(op))],
    ["Models", (row) => row.models, String, "number"],
    ["Cases", (row) => row.total, String, "number"],
    ["Failing", failing, (n) => (n ? make("span", { class: "bad" }, `✕ ${n}`) : "0"), "number"],
    ...["Imprecise", "Fallback", "Unchecked"].map((name) => [name, count(name.toLowerCase()), String, "number"]),
    ["Worst margin", (row) => row.margin, String, "number"],
  ];
  const rows = [...view.ops].sort((a, b) => failing(b) - failing(a) || b.models - a.models);
  const note = "Choose one to see its cases. A margin is the largest error as a share of its tolerance.";
  return section("Calls", note, table(columns, rows), cases);
}

function notChecked(view) {
  const reasons = (model) => (model.status === "untraced" ? [model.reason] : model.unchecked);
  const rows = view.models.flatMap((model) => reasons(model).map((reason) => ({ ...model, reason })));
  const columns = [
    ["Model", (row) => row.model, modelLink],
    ["Status", (row) => row.status, badge],
    ["Reason", (row) => row.reason, String, "long"],
  ];
  return rows.length ? section("Not checked", null, table(columns, rows)) : section("Not checked", "Nothing.");
}

function versions() {
  const pairs = (object) => Object.entries(object).map((pair) => pair.join(" ")).join(", ");
  const backends = [
    ["Backend", (row) => `${row.name} ${row.version}`],
    ["Commit", (row) => row.commit ?? "none"],
    ["Folder", (row) => row.folder, code, "long"],
    ["With", (row) => `${row.platform}, ${pairs(row.libraries)}, ${pairs(row.settings)}`, String, "long"],
  ];
  const traces = [
    ["Model", (row) => row.model],
    ["Traced with", (row) => pairs(row.versions), String, "long"],
    ["Notes", (row) => row.notes.join("; "), String, "long"],
  ];
  return section("Versions", null, table(backends, data.backends), make("p", {}), table(traces, data.traces));
}

const tabs = [...document.querySelectorAll("nav button")];
function show(index) {
  tabs.forEach((tab, at) => tab.setAttribute("aria-pressed", at === index));
  const parts = [nextFixes, modelChanges, matrix, latent, fallbacks, ops, notChecked, ledger, versions];
  document.querySelector("main").replaceChildren(...parts.map((part) => part(data.views[index])).filter(Boolean));
}
tabs.forEach((tab, index) => (tab.onclick = () => show(index)));
show(0);
