// Draws the report from its data (page.py). Times are in microseconds, and curves in KiB.
// Only what fits the pixels in view is handed to plotly, so the length of a step matters little.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const { operators, memory } = data;
const COLUMNS = 600;
const KIND_COLOURS = ["#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7"];
const PHASE_COLOURS = { forward: "#e69f00", backward: "#009e73", optimizer: "#56b4e9", other: "#9aa5b1" };
const LANES = [
  { name: "write", events: data.events.swap_out, colour: "#0072b2" },
  { name: "load", events: data.events.swap_in, colour: "#0072b2" },
  { name: "replay", events: data.events.replay, colour: "#a05fb0" },
  { name: "stall", events: data.events.stall, colour: "#d1342f" },
];
const REASONS = {
  plan: "planned",
  ahead: "unplanned, ahead of need",
  rescue: "rescue",
  demand: "on demand",
  order: "ordered by hand",
};
const CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "toImage"]],
  doubleClick: false,
};
const FONT = { family: "system-ui, sans-serif", size: 12 };

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(Math.abs(bytes), 1)) / 10), 4);
  const scaled = bytes / 1024 ** power;
  return `${scaled.toFixed(power === 0 || scaled >= 100 ? 0 : 2)} ${units[power]}`;
}

function duration(seconds) {
  if (seconds === 0 || seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toPrecision(3)} ms` : `${Math.round(seconds * 1e6)} µs`;
}

function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  element.className = className;
  return element;
}

// plotly reads tags in its labels.
function label(...lines) {
  const plain = (line) => line.replace(/[&<>]/g, (mark) => `&#${mark.charCodeAt(0)};`);
  return lines.filter(Boolean).map(plain).join("<br>");
}

const shortPath = (source) => source.split("/").slice(-2).join("/");

function siteOf(operator) {
  const [module, source] = data.sites[operators.site[operator]] ?? ["", ""];
  return [module, shortPath(source)];
}

function describeOperator(at) {
  const [chunk, batch] = [operators.chunk[at], operators.microBatch[at]];
  const where = chunk === null ? "" : `, chunk ${chunk}, micro-batch ${batch}`;
  return [`${operators.names[operators.name[at]]} (${operators.phase[at]}${where})`, ...siteOf(at)];
}

// The first index whose value is at least `value`.
function search(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// For each column in view, the operator with the highest value, so that no peak is lost.
function highest(value, from, to) {
  const width = (to - from) / COLUMNS;
  const last = Math.min(search(operators.end, to), operators.end.length - 1);
  const chosen = [];
  let column = NaN;
  for (let at = Math.max(search(operators.end, from) - 1, 0); at <= last; at++) {
    const here = Math.floor((operators.end[at] - from) / width);
    if (here !== column) chosen.push(at);
    else if (value(at) > value(chosen.at(-1))) chosen[chosen.length - 1] = at;
    column = here;
  }
  return chosen;
}

function memoryTraces(from, to) {
  const bands = [
    ["unmanaged", memory.unmanaged, "#b8c1ca"],
    ...data.kinds.map((kind, i) => [kind, memory.byKind[i], KIND_COLOURS[i]]),
  ];
  const total = (at) => bands.reduce((sum, band) => sum + band[1][at], 0);
  const points = (chosen, values) => ({
    x: chosen.map((at) => operators.end[at] / 1e6),
    y: chosen.map((at) => values[at] / 1024),
    mode: "lines",
  });
  const stacked = highest(total, from, to);
  const traces = bands.map(([name, values, colour]) => ({
    ...points(stacked, values),
    name,
    stackgroup: "memory",
    line: { width: 0, shape: "vh", color: colour },
    fillcolor: colour,
    hoverinfo: "text",
    text: stacked.map((at) => label(`${name}: ${size(values[at] * 1024)}`, ...describeOperator(at))),
  }));
  const curves = [
    ["with no budget", memory.demand, { color: "#1f2933", width: 1.2, dash: "dot" }],
    ["reserved", memory.reserved, { color: "#52606d", width: 1 }],
  ];
  for (const [name, values, line] of curves.filter((curve) => curve[1])) {
    const chosen = highest((at) => values[at], from, to);
    const text = chosen.map((at) => label(`${name}: ${size(values[at] * 1024)}`, ...describeOperator(at)));
    traces.push({ ...points(chosen, values), name, line: { ...line, shape: "vh" }, hoverinfo: "text", text });
  }
  traces.push({
    x: [from / 1e6, to / 1e6],
    y: [data.budget / 2 ** 20, data.budget / 2 ** 20],
    name: "budget",
    mode: "lines",
    line: { color: "#d1342f", width: 2 },
    hoverinfo: "skip",
    // Far above the step, it would flatten all the rest.
    visible: data.budget > 2 * data.roomyPeak ? "legendonly" : true,
  });
  return traces;
}

// Items that are narrower than a column share a bar with their neighbours.
function bars({ start, end }, from, to) {
  const width = (to - from) / COLUMNS;
  const found = [];
  for (let at = 0; at < start.length && start[at] <= to; at++) {
    if (end[at] < from) continue;
    const last = found.at(-1);
    const busy = end[at] - start[at];
    if (last && (end[at] - last.start <= 2 * width || start[at] === start[last.first])) {
      last.busy += Math.max(end[at] - Math.max(last.end, start[at]), 0);
      last.end = Math.max(last.end, end[at]);
      last.last = at;
    } else {
      found.push({ first: at, last: at, start: start[at], end: end[at], busy });
    }
  }
  return found;
}

function laneTrace(name, found, from, to, colour, describe) {
  const least = (to - from) / COLUMNS / 3;
  return {
    type: "bar",
    orientation: "h",
    name,
    yaxis: "y2",
    y: found.map(() => name),
    base: found.map((bar) => bar.start / 1e6),
    x: found.map((bar) => Math.max(bar.end - bar.start, least) / 1e6),
    width: 0.75,
    marker: { color: found.map(colour), line: { width: 0 } },
    hovertext: found.map((bar) => label(...describe(bar), duration(bar.busy / 1e6))),
    hoverinfo: "text",
    showlegend: false,
  };
}

function describeEvents({ name, events }, { first, last }) {
  const bytes = events.size.slice(first, last + 1).reduce((sum, each) => sum + each, 0);
  if (first !== last) return [`${last - first + 1} ${name}s`, bytes && size(bytes)];
  if (name === "replay") return ["replay for", ...describeOperator(Math.min(search(operators.end, events.end[first]), operators.end.length - 1))];
  if (!bytes) return ["waiting for a plan"];
  const kind = data.kinds[events.kind[first]] ?? "a temporary";
  const what = `${name === "stall" ? "waiting for" : name} ${size(bytes)} of ${kind}`;
  return [`${what}: ${REASONS[events.reason[first]]}`, ...siteOf(events.owner[first])];
}

function laneTraces(from, to) {
  const compute = laneTrace(
    "compute",
    bars(operators, from, to),
    from,
    to,
    (bar) => PHASE_COLOURS[operators.phase[bar.first]],
    ({ first, last }) => [first !== last && `${last - first + 1} operators, from`, ...describeOperator(first)],
  );
  const others = LANES.map((lane) =>
    laneTrace(lane.name, bars(lane.events, from, to), from, to, () => lane.colour, (bar) => describeEvents(lane, bar)),
  );
  return [compute, ...others];
}

async function drawTimeline() {
  const element = document.getElementById("timeline");
  const whole = [0, Math.max(operators.end.at(-1) ?? 0, 1) / 1e6];
  const lanes = ["compute", ...LANES.map((lane) => lane.name)];
  const draw = (range) => {
    const [from, to] = range.map((seconds) => seconds * 1e6);
    const traces = [...memoryTraces(from, to), ...laneTraces(from, to)];
    const layout = {
      font: FONT,
      margin: { l: 70, r: 10, t: 30, b: 40 },
      legend: { orientation: "h", y: 1.07, traceorder: "normal", uirevision: "kept" },
      barmode: "overlay",
      hovermode: "closest",
      hoverlabel: { align: "left", bgcolor: "#fff", font: { color: "#1f2933" } },
      xaxis: { title: { text: "seconds" }, anchor: "y2", range: [...range], zeroline: false },
      yaxis: { title: { text: "MiB", standoff: 12 }, domain: [0.28, 1], rangemode: "tozero", fixedrange: true },
      yaxis2: {
        domain: [0, 0.25],
        type: "category",
        categoryarray: lanes,
        categoryorder: "array",
        range: [lanes.length - 0.5, -0.5],
        fixedrange: true,
      },
    };
    // An empty lane keeps its place.
    traces.push({ x: lanes.map(() => null), y: lanes, yaxis: "y2", showlegend: false, hoverinfo: "skip" });
    return Plotly.react(element, traces, layout, CONFIG);
  };
  await draw(whole);
  element.on("plotly_relayout", () => draw(element.layout.xaxis.range));
  element.on("plotly_doubleclick", () => draw(whole));
}

function drawCurve() {
  const predicted = {
    x: data.curve.map((point) => point.budget_bytes / 2 ** 20),
    y: data.curve.map((point) => point.seconds),
    text: data.curve.map((point) =>
      label(
        `${size(point.budget_bytes)}: ${duration(point.seconds)}, ${point.slowdown.toFixed(2)}x`,
        `swaps ${size(point.swapped_bytes)}, and waits ${duration(point.stall_seconds)}`,
        `recomputes ${size(point.recomputed_bytes)} in ${duration(point.replay_seconds)}`,
        `never makes ${size(point.sliced_bytes)} whole`,
      ),
    ),
    name: "predicted",
    mode: "lines+markers",
    line: { color: "#0072b2" },
    hoverinfo: "text",
  };
  const traces = [predicted];
  if (data.run && data.budget <= 2 * data.roomyPeak) {
    const marker = { color: "#d1342f", size: 11, symbol: "diamond" };
    traces.push({ x: [data.budget / 2 ** 20], y: [data.run.seconds], name: "this step, measured", mode: "markers", marker });
  }
  const layout = {
    font: FONT,
    margin: { l: 70, r: 10, t: 30, b: 40 },
    legend: { orientation: "h", y: 1.12 },
    xaxis: { title: { text: "budget, MiB" } },
    yaxis: { title: { text: "seconds a step" }, rangemode: "tozero" },
  };
  return Plotly.newPlot("curve", traces, layout, { ...CONFIG, doubleClick: "reset" });
}

function fillSummary() {
  const step = data.run ? `step ${data.run.step} on ` : "";
  const count = operators.name.length.toLocaleString("en");
  document.getElementById("subject").textContent = `${step}${data.device}, ${count} operators`;
  const figures = [
    ["budget", size(data.budget)],
    ["with no budget", size(data.roomyPeak)],
  ];
  if (data.run) {
    figures.push(
      ["peak", size(data.run.peak)],
      ["step", duration(data.run.seconds)],
      ["swapped out", size(data.sizes.swap_out ?? 0)],
      ["recomputed", size(data.sizes.rebuild ?? 0)],
      ["sliced", size(data.run.sliced)],
      ["replays", duration(data.seconds.replay)],
      ["stalls", duration(data.seconds.stall)],
    );
  }
  for (const [name, value] of figures) {
    const tile = add(document.getElementById("figures"), "div");
    add(tile, "dt", name);
    add(tile, "dd", value);
  }
  for (const line of data.advice) add(document.getElementById("advice"), "li", line);
}

function fillHolders() {
  if (data.peak === null) return;
  document.getElementById("peak").textContent =
    `With no budget, the step needs most after ${duration(operators.end[data.peak] / 1e6)}, at ` +
    `${describeOperator(data.peak).filter(Boolean).join(", ")}. These storages are alive there.`;
  for (const holder of data.holders) {
    const row = add(document.getElementById("holders"), "tr");
    const name = add(row, "td");
    for (const part of (holder.module || "(none)").split(/(?=\.)/)) {
      name.append(part, document.createElement("wbr"));
    }
    add(row, "td", shortPath(holder.source), "source").title = holder.source;
    add(row, "td", holder.kind);
    add(row, "td", size(holder.size), "number");
    const cell = add(row, "td");
    for (const [fate, bytes, why] of holder.outcomes) {
      const line = add(cell, "div", "", "outcome");
      add(line, "span", `${fate} ${size(bytes)}`, `fate ${fate}`);
      add(line, "span", why, "why");
    }
  }
  const unmanaged = Object.entries(data.unmanaged).map(([reason, bytes]) => `${size(bytes)} (${reason})`);
  if (unmanaged.length) document.getElementById("unmanaged").textContent = `Unmanaged: ${unmanaged.join("; ")}.`;
}

fillSummary();
fillHolders();
Promise.all([drawTimeline(), drawCurve()]).then(() => document.body.classList.add("drawn"));
