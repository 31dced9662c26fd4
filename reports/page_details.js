// The pages about one blocker, model or call. Each gives [title, ...content], or nothing if there is none.
const elsewhere = (verdicts) => Object.entries(verdicts).map(([name, seen]) => [`On ${name}`, joined(seen.map(badge))]);

// A run can have 100,000 cases, so each is an array, and names its models by their numbers.
const CASE = { call: 0, verdict: 1, margin: 2, rule: 3, detail: 4, blockers: 5, models: 6 };

function cases(backend, rows) {
  const blamed = (row) => row[CASE.blockers].map((id) => defectOf({ backend, id })).filter(Boolean);
  const callers = (row) => row[CASE.models].map((number) => data.models[number].model);
  const columns = [
    ["Call", (row) => row[CASE.call], code, "name"],
    ["Verdict", (row) => row[CASE.verdict], badge],
    ["Models", (row) => callers(row).join(" "), (_, row) => someModels(callers(row)), "name"],
    column.count("Margin", (row) => row[CASE.margin]),
    ["Compared by", (row) => row[CASE.rule]],
    ["Detail", (row) => row[CASE.detail], (text, row) => [text, make("small", {}, joined(blamed(row).map(defectLink)))]],
  ];
  return [table("cases", columns, rows), note("These are also in ", fileLink("cases.csv"), ".")];
}

function callPage(view, query) {
  const row = view.ops.find((each) => each.op === query.get("op"));
  return row && [
    code(row.op),
    facts([["Where", viewName(view)], ["Comes down to", joined(row.lowerings.map(code))]]),
    cases(view.backend, row.cases),
  ];
}

function blockerPage(view, query) {
  const defect = defects.get(keyOf(query.get("backend"), query.get("id")));
  if (!defect) return null;
  const example = defect.example ?? {};
  const isOwn = (each) => each.backend === defect.backend && each.id === defect.id;
  const ranks = data.views.flatMap((view) => view.ranking.filter(isOwn));
  const near = [...new Set(data.views.flatMap((view) => view.latent.filter(isOwn)).flatMap((row) => row.models))];
  const mode = defect.modes.includes(view.mode) ? view.mode : defect.modes[0];
  const blocked = defect.models.flatMap((model) => {
    const own = models.get(model).blockers.filter((each) => each.backend === defect.backend && each.modes.includes(mode));
    return own.some(isOwn) ? [{ ...own.find(isOwn), mode, model, others: own.filter((each) => !isOwn(each)) }] : [];
  });
  const failing = data.views.find((each) => each.backend === defect.backend && each.mode === mode).ops
    .flatMap((row) => row.cases).filter((row) => row[CASE.blockers].includes(defect.id));
  const columns = [
    column.model,
    ["Where", (row) => row.calls.join("; ") || row.source, inline],
    ["Also needs", (row) => row.others.map((each) => each.op).join(" "), (_, row) => joined(row.others.map(defectLink)), "name"],
  ];
  const aboutPatch = defect.hasFix
    ? "The draft below has not been through the gate. This command does that, and prints the fix only if it passes:"
    : "No ready-made fix is known, so the patch holds the failing test. This command prints it:";
  return [
    [code(defect.op), " ", badge(defect.severity)],
    facts([
      ["Backend", [`${defect.backend} · `, joined(defect.modes.map((each) => (each === mode ? make("b", {}, each) : link("blocker", { backend: defect.backend, id: defect.id, mode: each }, each))))]],
      ["Rank", joined(ranks.map((row) => link("fixes", inView(row), `${row.rank} in ${row.mode}`)))],
      ["Source", defect.source && code(defect.source)],
      ["What is wrong", defect.detail],
      ["Trigger", example.triggers?.length > 0 && bullets(example.triggers.map(inline))],
      ["Latent near", near.length > 0 && someModels(near, 8)],
      ...elsewhere(defect.elsewhere),
    ]),
    example.expected && make("div", { class: "pair" },
      listing("Expected of the repro, from the CPU", example.expected, "wrapped"),
      listing(`Observed on ${defect.backend}`, example.observed ?? defect.detail, "wrapped")),
    blocked.length > 0 && section(`Blocks ${counted(blocked.length, "model")} in ${mode}`, table("models", columns, blocked)),
    section("What to change", paragraphs(defect.edit), defect.pieces.map((piece) => listing(piece.source, piece.text))),
    defect.kind !== "program" && section("Repro", paragraphs([defect.aboutRepro]), example.repro && listing("repro.py", example.repro)),
    defect.patch && section("Patch", paragraphs([...defect.cures, aboutPatch]), listing("Command", defect.command, "wrapped"), listing("Patch, for git apply", defect.patch, "diff")),
    failing.length > 0 && section(`Failing cases in ${mode}`, cases(defect.backend, failing)),
  ];
}

function blockerCard(blocker) {
  const defect = defectOf(blocker);
  return make(
    "div", { class: "card" },
    make("h3", {}, defectLink(blocker), " ", badge(blocker.severity)),
    facts([
      ["Where", `${blocker.backend} · ${blocker.modes.join(", ")}`],
      ["What is wrong", blocker.detail],
      ["The model calls", joined(blocker.calls.map(inline), "; ")],
      ["Source", blocker.source && code(blocker.source)],
      ["What to change", blocker.advice && inline(blocker.advice)],
      ["It also blocks", defect.models.length > 1 && counted(defect.models.length - 1, "other model")],
      ...elsewhere(blocker.elsewhere),
      [defect.hasFix ? "Patch" : "Failing test", defect.command && code(defect.command)],
    ]),
  );
}

function modelPage(view, query) {
  const model = models.get(query.get("name"));
  if (!model) return null;
  const stops = (row) => model.blockers.filter((each) => each.backend === row.backend && each.modes.includes(row.mode));
  const statuses = [
    ["Where", viewName, (name, row) => link("model", { name: model.model, ...inView(row) }, name), "name"], column.status,
    ["Blockers", (row) => stops(row).map((each) => each.op).join(" "), (_, row) => joined(stops(row).map(defectLink)), "name"],
    ["Evidence", (row) => row.grounds, inline],
  ];
  const perView = (title, lines) => {
    const items = model.rows.flatMap((row) => lines(row).map((line) => [`${viewName(row)}: `, line]));
    return items.length > 0 && section(title, bullets(items));
  };
  const plotted = model.rows.filter((row) => row.layers);
  const blockers = model.blockers.filter((each) => each.backend === view.backend);
  const latent = model.latent.map(([backend, id]) => defectOf({ backend, id }));
  return [
    model.model,
    make("div", { class: "card" }, facts(model.openings[view.backend].map(([question, answer]) => [question.replace(/:$/, ""), inline(answer)]))),
    section("On each backend", table("statuses", statuses, model.rows)),
    blockers.length > 0 && section(`Blockers on ${view.backend}, in order`, blockers.map(blockerCard)),
    plotted.length > 0 && section("Error by layer", plotted.map((row) =>
      [make("h3", {}, viewName(row)), note(inline(row.layers.caption)), layerPlot(row.layers)])),
    perView("Right, but slow", (row) => row.slow.map(inline)),
    perView("Not checked", (row) => row.gaps.map((gap) => gap.join(": "))),
    latent.length > 0 && section("Latent faults", note("These cannot reach its results, or only calls like its own meet them."), table("latent", [column.op, ["Backend", (row) => row.backend], column.severity, column.problem], latent)),
    section("Trace", facts([
      ["Sizes", model.approximate && "Approximate: the original's config was not at hand."],
      ["Notes", model.notes.join("; ")],
      ["Way out", model.obstacle?.way_out],
      ["As Markdown", make("a", { href: model.guide }, decodeURIComponent(model.guide))],
    ])),
  ];
}
