// A model's error by layer: a row for each layer, on a logarithmic axis.
function layerPlot({ points, decades: [low, high] }) {
  const [rowHeight, top, plotWidth, charWidth] = [20, 44, 440, 7.3];
  const left = 16 + charWidth * Math.max(...points.map((point) => point.module.length));
  const [right, bottom] = [left + plotWidth, top + rowHeight * points.length];
  const x = (size) => left + plotWidth * Math.min(Math.max(size > 0 ? (Math.log10(size) - low) / (high - low) : 0, 0), 1);
  const y = (row) => top + rowHeight * (row + 0.5);
  const text = (at, height, anchor, words, kind) => make("text", { x: at, y: height, "text-anchor": anchor, class: kind }, words);
  const line = (kind, size) => make("path", { class: kind, d: points.map((point, row) => `${row ? "L" : "M"}${x(size(point))},${y(row)}`).join("") });
  const dots = (kind, size) => make("path", { class: `${kind} dots`, d: points.map((point, row) => `M${x(size(point))},${y(row)}h0`).join("") });
  const powers = Array.from({ length: high - low + 1 }, (_, at) => low + at);
  const series = [["rounding", (point) => point.rounding, "rounding on the CPU", 170], ["error", (point) => point.error, "the backend's error", 0]];
  const summary = points.map((point) => `${point.module}: error ${point.error}, rounding ${point.rounding}`).join("; ");
  const [width, height] = [right + 112, bottom + 24];
  return make("div", { class: "plot", tabindex: 0, role: "img", "aria-label": summary }, make(
    "svg", { viewBox: `0 0 ${width} ${height}`, width, height },
    powers.map((power) => [
      make("path", { class: "axis", d: `M${x(10 ** power)},${top}V${bottom}` }),
      text(x(10 ** power), top - 6, "middle", `1e${power}`),
    ]),
    series.map(([kind, size, title, offset]) => [
      line(kind, size), dots(kind, size),
      make("path", { class: kind, d: `M${left + offset},10h22` }), text(left + offset + 28, 14, "start", title),
    ]),
    points.map((point, row) => [
      text(left - 12, y(row) + 4, "end", point.module, point.is_onset ? "path onset" : "path"),
      point.is_onset && text(right + 12, y(row) + 4, "start", "← starts here", "onset"),
    ]),
    text((left + right) / 2, bottom + 18, "middle", "relative error"),
  ));
}
