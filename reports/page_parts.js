// The parts that views are made of. All text from the run becomes text nodes, never markup.
const data = JSON.parse(document.getElementById("data").textContent);
const keyOf = (...parts) => JSON.stringify(parts);
const models = new Map(data.models.map((model) => [model.model, model]));
const defects = new Map(data.defects.map((defect) => [keyOf(defect.backend, defect.id), defect]));
const FAILURES = ["missing", "error", "wrong", "crash", "timeout"];
const ROWS = 50;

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
const modelLink = (name) => link("model", { name }, name, models.get(name)?.approximate && " (approximate)");
const defectLink = ({ backend, id, op }) => link("blocker", { backend, id }, code(op));
const someModels = (names, shown = 3) =>
  [joined(names.slice(0, shown).map(modelLink)), names.length > shown && ` and ${names.length - shown} more`];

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
  for (const found of text.matchAll(/\\([\\`*<[&])|(`+)(.+?)(?<!`)\2(?!`)|\*\*(\w+)\*\*/g)) {
    const [whole, escaped, , span, bold] = found;
    parts.push(text.slice(end, found.index), escaped ?? (bold ? make("b", {}, bold) : code(span.replace(/^ (.*) $/, "$1"))));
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

// A text matches if it has every word. An op's name in any namespace stands for it in all of them.
function matcher(query) {
  const plain = (text) => text.toLowerCase().replaceAll("::", ".").replace(/\b(linalg|fft|special)\./g, "$1_");
  const qualified = /^(?:(?:torch\.ops\.)?aten|(?:torch\.)?(?:nn\.functional|tensor)|torch(?!\.ops\.|\.nn\.)|f)(\.\w+)/;
  const words = plain(query).split(/\s+/).filter(Boolean).map((word) => qualified.exec(word)?.[1] ?? word.replace(/^torch\.ops\./, ""));
  return (text) => {
    const known = plain(text);
    return words.every((word) => known.includes(word) || known.includes(word.replaceAll("_", " ")));
  };
}

// A column is [title, a row's value to sort and search by, how to show that value, class].
const textOf = (columns, row) => `${columns.map(([, value]) => value(row) ?? "").join(" ")} ${row.keywords ?? ""}`;

// The filter, order and page are kept in the address, under the table's name.
function table(name, columns, rows) {
  const get = (key) => here().query.get(`${name}.${key}`) ?? "";
  function set(changes) {
    const { page, query } = here();
    for (const [key, value] of Object.entries(changes)) query[value ? "set" : "delete"](`${name}.${key}`, value);
    history.replaceState(null, "", address(page, query));
    draw();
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
    const [matches, order] = [matcher(get("filter")), Number(get("sort"))];
    const found = rows.filter((row) => !get("filter") || matches(textOf(columns, row)));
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
  return [(rows.length > 8 || get("filter")) && tools, make("table", { "aria-label": name }, make("thead", {}, make("tr", {}, headers)), body)];
}

function moveThroughRows(event) {
  const step = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  const target = step && event.target.closest("tr")[step]?.querySelector("a");
  if (target) {
    event.preventDefault();
    target.focus();
  }
}
