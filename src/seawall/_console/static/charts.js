// Line charts and bars, as SVG.

import { figure, h, span } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [310, 140, 42, 12, 120];

export const bar = (share, tone) =>
  h(`svg.bar.${tone}`, { "aria-hidden": "true" }, h("rect", { width: `${Math.min(1, share) * 100}%`, height: "100%" }));

/** The least round number that is at least `value`. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

/** `ages` are negative seconds. Each series is {name, tone, values, filled}; null is a gap. */
export function chart(title, ages, series, { format = figure, limit = null, least = 1 } = {}) {
  const most = Math.max(least, ...series.flatMap(({ values }) => values));
  const top = limit >= most ? limit : ceiling(most);
  const reach = [30, 60, 120, 240, 360, 600].find((seconds) => seconds >= -(ages[0] ?? 0)) ?? -ages[0];
  const x = (age) => (WIDTH - 2 + ((WIDTH - 2 - LEFT) * age) / reach).toFixed(1);
  const y = (value) => (BOTTOM - ((BOTTOM - TOP) * value) / top).toFixed(1);
  const level = (kind, value) => h(`line.${kind}`, { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) });
  const label = (words, at, height, anchor) => h("text", { x: at, y: height, "text-anchor": anchor }, words);
  const reading = (i) => series.map(({ name, values }) => `${name} ${values[i] == null ? "–" : format(values[i])}`).join(", ");

  const lines = series.map(({ tone, values, filled }) =>
    runs(values).map((run) => {
      const d = `M${run.map((i) => `${x(ages[i])},${y(values[i])}`).join("L")}h0`;
      const floor = `V${BOTTOM}H${x(ages[run[0]])}Z`;
      return [filled && h(`path.area.${tone}`, { d: d + floor }), h(`path.line.${tone}`, { d })];
    }),
  );
  const slices = ages.map((age, i) => {
    const from = i ? x(ages[i - 1]) : x(age);
    const box = { x: from, y: TOP, width: (x(age) - from).toFixed(1), height: BOTTOM - TOP };
    return h("rect.slice", box, h("title", `${span(-age)} ago: ${reading(i)}`));
  });
  return h(
    "figure",
    h("figcaption", h("span", title), series.map(({ name, tone }) => h(`span.key.${tone}`, name))),
    h(
      "svg.chart",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}, latest: ${reading(ages.length - 1)}` },
      [0, top / 2, top].map((value) => [level("grid", value), label(format(value), LEFT - 5, +y(value) + 3.5, "end")]),
      limit !== null && level("limit", limit),
      label(`${span(reach)} ago`, LEFT, HEIGHT - 5, "start"),
      label("now", WIDTH, HEIGHT - 5, "end"),
      lines,
      slices,
    ),
  );
}

/** The indices of each unbroken stretch of values. */
function runs(values) {
  const found = [[]];
  values.forEach((value, i) => (value === null ? found.push([]) : found.at(-1).push(i)));
  return found.filter((run) => run.length);
}
