// The pages that list things. Each gives [title, ...content].
const viewName = (view) => `${view.backend} · ${view.mode}`;
const rowIn = (model, view) => model.rows.find((row) => row.backend === view.backend && row.mode === view.mode);
const defectOf = (row) => defects.get(keyOf(row.backend, row.id));
const withNames = (row) => ({ ...row, keywords: [...defectOf(row).names, ...row.models].join(" ") });
const withSource = (detail, row) => [detail, row.source && make("small", {}, code(row.source))];

const countedModels = (names) => [
  names.length,
  names.slice(0, 3).map((name) => make("small", {}, modelLink(name))),
  names.length > 3 && make("small", {}, `and ${names.length - 3} more`),
];

const column = {
  op: ["Op", (row) => row.op, (_, row) => defectLink(row), "name"],
  severity: ["Severity", (row) => row.severity, badge],
  models: (title) => [title, (row) => row.models.length || null, (_, row) => countedModels(row.models), "name"],
  problem: ["What is wrong", (row) => `${row.detail} ${row.source ?? ""}`, (_, row) => withSource(row.detail, row)],
  model: ["Model", (row) => row.model, modelLink, "name"],
  view: ["Where", viewName],
  status: ["Status", (row) => row.status, badge],
  count: (title, value) => [title, value, String, "number"],
};

function curve(counts, total) {
  const [left, right, top, bottom] = [40, 330, 30, 150];
  const x = (fixes) => left + ((right - left) * fixes) / Math.max(counts.length - 1, 1);
  const y = (ready) => bottom - ((bottom - top) * ready) / total;
  const label = (at, height, anchor, text) => make("text", { x: at, y: height, "text-anchor": anchor }, String(text));
  const steps = counts.map((ready, fixes) => `H${x(fixes)}V${y(ready)}`).join("");
  const summary = `${counts[0]} models have no blocker now, and ${counts.at(-1)} after ${counts.length - 1} fixes`;
  return make(
    "svg", { viewBox: "0 0 344 186", role: "img", "aria-label": summary },
    make("path", { class: "axis", d: `M${right},${top}H${left}V${bottom}H${right}` }),
    make("path", { class: "curve", d: `M${left},${y(counts[0])}${steps}` }),
    [...new Set([0, counts[0], total])].map((ready) => label(left - 8, y(ready) + 4, "end", ready)),
    label(left, bottom + 16, "middle", 0),
    label(right, bottom + 16, "middle", counts.length - 1),
    label(0, 12, "start", "↑ Models with no blocker"),
    label((left + right) / 2, bottom + 30, "middle", "Fixes made, in order →"),
  );
}

function topFix(row) {
  const defect = defectOf(row);
  return make(
    "div", { class: "card" },
    make("h2", {}, "Start with ", defectLink(row), " ", badge(row.severity)),
    facts([
      ["Blocks", someModels(row.models, 5)],
      ["What is wrong", row.detail],
      ["Source", row.source && code(row.source)],
      [defect.hasFix ? "Patch" : "Failing test", defect.command && code(defect.command)],
    ]),
    make("p", {}, link("blocker", { backend: row.backend, id: row.id }, "See its trigger, source and repro")),
  );
}

function fixesPage(view) {
  const ranking = view.ranking.map(withNames);
  const [fixes, changes] = [true, false].map((wanted) => ranking.filter((row) => defectOf(row).patchable === wanted));
  const unknown = (view.statuses.incomplete ?? 0) + (view.statuses.untraced ?? 0);
  const ranked = [
    column.count("#", (row) => row.rank), column.op, column.severity,
    ["Unblocks", (row) => row.unblocks.length, (_, row) => countedModels(row.unblocks), "name"], column.models("Blocks"),
    ...(ranking.some((row) => row.families_blocked < row.models_blocked && row.families_blocked) ? [column.count("Families", (row) => row.families_blocked)] : []),
    column.problem,
  ];
  const advised = [column.op, column.severity, column.models("Blocks"), ["What to change", (row) => row.advice ?? row.detail, (text, row) => withSource(inline(text), row)]];
  const latent = [column.op, column.severity, column.models("Near"), ["With", (row) => [...new Set(row.probes.map((found) => found.probe))].join("; ")], column.problem];
  return [
    "What to fix first",
    fixes.length
      ? [
          make("div", { class: "lead" }, topFix(fixes[0]), curve(view.curve, models.size)),
          section("Fixes, in order", table("fixes", ranked, fixes)),
        ]
      : make("p", {}, "No lowering blocks a model here."),
    unknown > 0 && note(link("unchecked", inView(view), `${counted(unknown, "model")} could not be checked in full`), ", and may hide more."),
    changes.length > 0 && section("Changes to models", note("No lowering can fix these."), table("changes", advised, changes)),
    view.latent.length > 0 && section("Latent faults", note("These block no model here: they cannot reach its results, or only calls much like its own meet them."), table("latent", latent, view.latent.map(withNames))),
    slowSections(view),
    section("Files beside this page", make("p", {}, joined(data.files.map(fileLink)))),
  ];
}

const fallbackColumns = [["Op", (row) => row.op, code, "name"], column.count("Calls", (row) => row.calls), column.models("Models")];

const hazardRows = (view) => data.models.flatMap((model) => rowIn(model, view).hazards.map((hazard) => ({ ...hazard, ...inView(view), model: model.model })));
const hazardColumns = [column.model, ["Hazard", (row) => row.kind, code], column.count("Count", (row) => row.count), ["Site", (row) => row.site, code], ["What to change", (row) => row.advice, inline]];

function slowSections(view) {
  const hazards = hazardRows(view);
  return [
    view.fallbacks.length > 0 && section("CPU fallbacks", note("Right, but slow."), table("fallbacks", fallbackColumns, view.fallbacks)),
    hazards.length > 0 && section("Speed hazards", note("These block nothing."), table("hazards", hazardColumns, hazards)),
  ];
}

function modelRows(view) {
  const order = (row) => ["blocked", "incomplete", "untraced", "ready"].indexOf(row.status);
  const rows = data.models.map((model) => {
    const blockers = model.blockers.filter((each) => each.backend === view.backend && each.modes.includes(view.mode));
    const row = rowIn(model, view);
    return { ...row, model: model.model, blockers, keywords: [row.gaps, blockers.map((each) => defectOf(each).names)].flat(2).join(" ") };
  });
  return rows.sort((a, b) => order(a) - order(b));
}

function whyNotReady(row) {
  if (row.blockers.length) return joined(row.blockers.map((each) => [defectLink(each), " ", badge(each.severity)]));
  return row.status === "untraced" ? `It could not be traced: ${row.gaps[0][1]}` : `Not checked: ${row.gaps[0][1]}`;
}

const modelColumns = [
  column.model, column.status,
  ["What stops it", (row) => (row.status === "ready" ? null : row.blockers.map((each) => `${each.op} ${each.severity}`).join(" ") || " "), (_, row) => whyNotReady(row)],
  ["Rests on", (row) => row.basis],
];
const modelsPage = (view) => ["What stops each model", table("models", modelColumns, modelRows(view))];

function comparePage() {
  const differs = (model) => model.rows.some((a) => model.rows.some((b) => a.mode === b.mode && a.status !== b.status));
  const rows = [...data.models].sort((a, b) => differs(b) - differs(a));
  const status = (view) => [viewName(view), (model) => rowIn(model, view).status, (word, model) => [badge(word), word !== "untraced" && make("small", {}, rowIn(model, view).basis)]];
  const summary = data.backends.length > 1
    ? `The backends differ on ${counted(rows.filter(differs).length, "model")}, which come first.`
    : "This run has one backend. Repeat --backend to compare several.";
  return ["How backends and modes differ", note(summary), table("statuses", [column.model, ...data.views.map(status)], rows)];
}

const gapRows = (view) => modelRows(view).flatMap((row) => row.gaps.map(([what, why]) => ({ ...row, what, why, keywords: "not checked" })));
const gapColumns = [column.model, column.status, ["Gap", (row) => row.what, String, "name"], ["Why", (row) => row.why]];

function uncheckedPage(view) {
  const [rows, untraced] = [gapRows(view), data.models.filter((model) => model.obstacle)];
  const ledger = [column.model, ["Cause", (row) => row.obstacle.cause], ["Error", (row) => row.obstacle.error], ["Way out", (row) => row.obstacle.way_out]];
  return [
    "What was not checked",
    rows.length ? table("gaps", gapColumns, rows) : make("p", {}, "Nothing: every call ran at its own size, and every model ran whole."),
    data.ledger.length > 0 && section("Ledger", bullets(data.ledger), untraced.length > 0 && table("ledger", ledger, untraced)),
  ];
}

const casesThat = (...verdicts) => (row) => verdicts.reduce((sum, verdict) => sum + (row.counts[verdict] ?? 0), 0);
const failing = casesThat(...FAILURES);
const callColumns = [
  ["Call", (row) => row.op, (op, row) => [link("call", { ...inView(row), op }, code(op)), make("small", {}, row.lowerings.slice(0, 4).join(", "))], "name"],
  column.count("Models", (row) => row.models),
  column.count("Cases", (row) => row.total),
  ["Failing", failing, (count) => (count ? make("span", { class: "bad" }, `✕ ${count}`) : "0"), "number"],
  ...["Imprecise", "Fallback", "Unchecked"].map((name) => column.count(name, casesThat(name.toLowerCase()))),
  column.count("Closest pass", (row) => row.margin),
];

function callRows(view) {
  const blamed = (row) => row.cases.flatMap((each) => each[CASE.blockers]).map((id) => defectOf({ ...view, id })?.op);
  const rows = view.ops.map((row) => ({ ...row, ...inView(view), keywords: [...row.lowerings, ...new Set(blamed(row))].join(" ") }));
  return rows.sort((a, b) => failing(b) - failing(a) || b.models - a.models);
}

const callsPage = (view) => ["Calls", note("Each row is one PyTorch function that the models call."), table("calls", callColumns, callRows(view))];

function versionsPage() {
  const pairs = (object) => Object.entries(object).map((pair) => pair.join(" ")).join(", ");
  const backend = (info) => section(`${info.name} ${info.version}`, facts([
    ["Commit", info.commit], ["Folder", code(info.folder)], ["Platform", info.platform], ["Libraries", pairs(info.libraries)], ["Settings", pairs(info.settings)],
  ]));
  const traces = [column.model, ["Traced with", (row) => pairs(row.versions)], ["Notes", (row) => row.notes.join("; ")]];
  return ["Versions", data.backends.map(backend), section("Traces", table("traces", traces, data.models))];
}

function searchPage(_, query) {
  const wanted = (query.get("q") ?? "").trim();
  const everywhere = (rows) => data.views.flatMap(rows);
  const tables = [
    ["Defects", [column.op, ["Where", (row) => `${row.backend} · ${row.modes.join(", ")}`], column.severity, column.models("Blocks"), column.problem], data.defects.map(withNames)],
    ["Models", [...modelColumns, column.view], everywhere(modelRows)],
    ["Calls", [...callColumns.slice(0, 4), column.view], everywhere(callRows)],
    ["CPU fallbacks", [...fallbackColumns, column.view], everywhere((view) => view.fallbacks)],
    ["Speed hazards", [...hazardColumns, column.view], everywhere(hazardRows)],
    ["Not checked", [...gapColumns, column.view], everywhere(gapRows)],
  ];
  const kept = matching(wanted, tables.map(([, ...rest]) => rest));
  const found = tables.flatMap(([title, columns], at) => (kept[at].length ? [section(title, table(title.toLowerCase(), columns, kept[at]))] : []));
  return [`Search: ${wanted}`, found.length ? found : make("p", { role: "status" }, "Nothing matches. Try a part of an op's or a model's name.")];
}
