// Matching what a reader types with the rows of tables.
const OP_NAME = /\b(?:aten|torch|torchvision)(?:(?:\.|::)\w+)+/g;
const TYPED_OP = /^(?:aten|torch|torchvision|nn|f|tensor)(?:(?:\.|::)\w+)+$/;
const squeezed = (text) => text.toLowerCase().replace(/[-_.]/g, "");

// One word for all of an op's names: aten.layer_norm.default, F.layer_norm and nn.LayerNorm.
function opKey(name) {
  const parts = name.toLowerCase().replace(/^torch\.ops\./, "").split(/\.|::/);
  const isPrefixed = ["linalg", "fft", "special"].includes(parts.at(-2));
  return squeezed(parts[0] === "aten" ? parts[1] ?? "" : parts.slice(isPrefixed ? -2 : -1).join(""));
}

// A text matches if it has every word. An op's name matches only op names, and not prose.
function matcher(query, isWhole) {
  const tests = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
    if (!TYPED_OP.test(word)) {
      return (text) => squeezed(text).includes(squeezed(word) || word) || text.toLowerCase().includes(word.replaceAll("_", " "));
    }
    const key = opKey(word);
    return (text) => (text.match(OP_NAME) ?? []).map(opKey).some((own) => (isWhole ? own === key : own.startsWith(key)));
  });
  return (text) => tests.every((test) => test(text));
}

// For each [columns, rows], the rows that match. An op's name is a prefix only if no op has just that name.
function matching(query, tables) {
  const attempt = (isWhole) => {
    const matches = matcher(query, isWhole);
    return tables.map(([columns, rows]) => rows.filter((row) => !query || matches(textOf(columns, row))));
  };
  const found = attempt(true);
  return found.some((rows) => rows.length) ? found : attempt(false);
}
