// The parts that views are made of. All text from the run becomes text nodes, never markup.
const data = JSON.parse(document.getElementById("data").textContent);
const keyOf = (...parts) => JSON.stringify(parts);
const models = new Map(data.models.map((model) => [model.model, model]));
const defects = new Map(data.defects.map((defect) => [keyOf(defect.backend, defect.id), defect]));
const FAILURES = ["missing", "error", "wrong", "crash", "timeout"];
const ROWS = 50;
// By the title of a column. Each table explains those that it has.
const TERMS = new Map(Object.entries({
  Unblocks: "the models that have no blocker left once this and the fixes above it are made.",
  Blocks: "all the models that meet this fault, whatever else they need.",
  Families: "the same, with variants of one architecture counted once.",
  "Also needs": "the model's other blockers in this mode.",
  "Rests on": "whether the model itself ran on the backend, or only each of its calls.",
  Cases: "the distinct sets of arguments with which the models call the function. Each ran on the backend and on the CPU.",
  Imprecise: "right but for rounding, which is worse than the CPU's.",
  Fallback: "right, but computed on the CPU.",
  Unchecked: "shown neither right nor wrong.",
  Margin: "the largest error as a share of what is allowed, so that up to 1 passes.",
  "Closest pass": "the largest error among the cases that pass, as a share of what is allowed.",
  "Compared by": "the rule that suits the op. An op that only moves values must be exact, and a sum may round.",
  Near: "the models that make this call, or one much like it.",
  Gap: "reduced means that a large call ran on shorter axes. Left out means that the trace kept a few of many calls that differ only in length.",
}));

function make(tag, attributes, ...children) {
  const node = ["svg", "path", "text"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

// An address is "#page?key=value".
function here() {
  const [page, ...query] = location.hash.slice(1).split("?");
  return { page: page || "fixes", query: new URLSearchParams(query.join("?")) };
}
const address = (page, query = {}) => `#${page}?${new URLSearchParams(query)}`.replace(/\?$/, "");
const link = (page, query, ...children) => make("a", { href: address(page, query) }, children);
const inView = ({ backend, mode }) => ({ backend, mode });

const code = (text) => make("code", {}, text);
const note = (...text) => make("p", { class: "note" }, text);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const joined = (items, by = ", ") => items.flatMap((item, at) => (at ? [by, item] : [item]));
const section = (title, ...body) => make("section", {}, make("h2", {}, title), body);
const bullets = (items) => make("ul", {}, items.map((item) => make("li", {}, item)));
const facts = (pairs) =>
  make("dl", {}, pairs.filter(([, value]) => value && value.length !== 0).map(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]));
// A link keeps the reader's backend and mode, unless its row has its own.
const modelLink = (name, row) =>
  link("model", { name, ...inView(row?.mode ? row : view) }, name, models.get(name)?.approximate && " (approximate)");
function defectLink({ backend, id, op, mode = view.mode }) {
  const { modes } = defects.get(keyOf(backend, id));
  return link("blocker", { backend, id, mode: modes.includes(mode) ? mode : modes[0] }, code(op));
}
const fileLink = (name) => (data.files.includes(name) ? make("a", { href: name }, code(name)) : code(name));
const someModels = (names, shown = 3) =>
  [joined(names.slice(0, shown).map((name) => modelLink(name))), names.length > shown && ` and ${names.length - shown} more`];

// A symbol goes with each colour, so that the page reads without colour.
function badge(word) {
  if (word === "silently wrong") return make("span", { class: "silent" }, word);
  if (["ok", "ready"].includes(word)) return make("span", { class: "good" }, `✓ ${word}`);
  const isBad = [...FAILURES, "blocked"].includes(word);
  return make("span", { class: isBad ? "bad" : "warn" }, `${isBad ? "✕" : "○"} ${word}`);
}

// The Markdown that opcov writes: escapes, code spans and bold, then lists and fenced code.
function inline(text) {
  const parts = [];
  let end = 0;
  for (const found of text.matchAll(/\\([\\`*<[&])|(`+)(.+?)(?<!`)\2(?!`)|\*\*([\w ]+)\*\*/g)) {
    const [whole, escaped, , span, bold] = found;
    parts.push(text.slice(end, found.index), escaped ?? (bold ? make("b", {}, bold) : fileLink(span.replace(/^ (.*) $/, "$1"))));
    end = found.index + whole.length;
  }
  return [...parts, text.slice(end)];
}

const paragraphs = (texts) =>
  texts.flatMap((text) => text.split("\n\n")).map((text) => {
    const lines = text.split("\n");
    if (lines.length > 2 && text.startsWith("```")) return listing("Code", lines.slice(1, -1).join("\n"));
    return text.startsWith("- ") ? bullets(lines.map((line) => inline(line.slice(2)))) : make("p", {}, inline(text));
  });

function listing(title, text, kind) {
  const colour = (line) => make("span", { class: { "+": "added", "-": "removed" }[line[0]] }, line);
  const body = make("pre", { tabindex: 0, class: kind }, code(kind === "diff" ? text.split(/(?<=\n)/).map(colour) : text));
  async function copy({ target }) {
    try {
      await navigator.clipboard.writeText(text);
      target.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(body);
      target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  }
  const button = make("button", { class: "button", type: "button", "aria-label": `Copy: ${title}`, onclick: copy }, "Copy");
  return make("div", { class: "listing" }, make("div", {}, make("small", {}, title), button), body);
}

// A column is [title, a row's value to sort and search by, how to show that value, class].
const textOf = (columns, row) => `${columns.map(([, value]) => value(row) ?? "").join(" ")} ${row.keywords ?? ""}`;

// The filter, order and page are kept in the address, under the table's name.
function table(name, columns, rows) {
  const get = (key) => here().query.get(`${name}.${key}`) ?? "";
  function set(changes) {
    const { page, query } = here();
    for (const [key, value] of Object.entries(changes)) {
      if (value) query.set(`${name}.${key}`, value);
      else query.delete(`${name}.${key}`);
    }
    history.replaceState(null, "", address(page, query));
    draw();
    showChooser();
  }
  const body = make("tbody", { onkeydown: moveThroughRows });
  const count = make("span", { class: "note", role: "status" });
  const filter = make("input", {
    type: "search", placeholder: "Filter", "aria-label": `Filter ${name}`, value: get("filter"),
    oninput: () => set({ filter: filter.value, from: 0 }),
  });
  let [from, total] = [0, 0];
  const canTurn = (by) => from + by >= 0 && from + by < total;
  const turners = [["Previous", -ROWS], ["Next", ROWS]].map(([title, by]) =>
    [make("button", { class: "button", type: "button", onclick: () => canTurn(by) && set({ from: from + by }) }, title), by]);
  const headers = columns.map(([title, , , kind], at) => {
    const sort = () => set({ sort: get("sort") === `${at + 1}` ? -at - 1 : at + 1, from: 0 });
    return make("th", { class: kind, scope: "col" }, make("button", { type: "button", onclick: sort }, title));
  });

  function draw() {
    const order = Number(get("sort"));
    const [found] = matching(get("filter"), [[columns, rows]]);
    const by = columns[Math.abs(order) - 1]?.[1];
    const compare = (a, b) => (a == null || b == null ? (b == null) - (a == null) : (a > b) - (a < b));
    if (by) found.sort((a, b) => Math.sign(order) * compare(by(a), by(b)));
    headers.forEach((header, at) => (header.ariaSort = at + 1 !== Math.abs(order) ? null : order > 0 ? "ascending" : "descending"));
    total = found.length;
    from = Number(get("from")) > 0 && Number(get("from")) < total ? Number(get("from")) : 0;
    const cell = (row, [title, value, show = String, kind]) =>
      make("td", { class: kind, "data-label": title }, (value(row) ?? "") !== "" && make("div", {}, show(value(row), row)));
    body.replaceChildren(...found.slice(from, from + ROWS).map((row) => make("tr", {}, columns.map((column) => cell(row, column)))));
    count.textContent = total ? `${from + 1}–${Math.min(from + ROWS, total)} of ${total}` : "Nothing matches.";
    for (const [button, step] of turners) button.ariaDisabled = String(!canTurn(step));
  }

  draw();
  const tools = make("div", { class: "tools" }, filter, rows.length > ROWS && turners.map(([button]) => button), count);
  const terms = columns.filter(([title]) => TERMS.has(title)).map(([title]) => [make("b", {}, `${title}: `), TERMS.get(title)]);
  return [
    terms.length > 0 && make("p", { class: "note terms" }, joined(terms, " ")),
    (rows.length > 8 || get("filter")) && tools,
    make("table", { "aria-label": name }, make("thead", {}, make("tr", {}, headers)), body),
  ];
}

function moveThroughRows(event) {
  const step = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  const target = step && event.target.closest("tr")[step]?.querySelector("a");
  if (target) {
    event.preventDefault();
    target.focus();
  }
}
