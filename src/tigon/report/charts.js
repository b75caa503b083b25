// The charts. A line is {name, colour, points}, and a point is {x, row, caption}.
"use strict";

// Plotly reads a few tags in any label, links among them.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const number = (value) => (value === null ? "" : value >= 100 || value === 0 ? WHOLE.format(value) : value.toPrecision(3));
const times = (value) => value?.toFixed(value < 10 ? 2 : 1) ?? "";

// `scale` turns GPU milliseconds into the measure, for those that have percentiles.
const MEASURES = {
  ratio: { title: "Time over the floor", of: (row) => row.ratio, text: times, scale: (row) => 1 / row.floor },
  gpu: { title: "GPU time, ms", of: (row) => row.ms, text: number, scale: () => 1 },
  host: { title: "Host time, ms", of: (row) => row.host, text: number },
  memory: { title: "Peak memory, MB", of: (row) => (row.status === "ok" ? row.megabytes : null), text: number },
};

function tooltip(name, { row, caption }) {
  if (!row) return "";
  const facts = [
    caption,
    row.ms && `${number(row.ms)} ms (${number(row.low)} to ${number(row.high)})`,
    row.ratio && `${times(row.ratio)} times the floor`,
    row.host && `${number(row.host)} ms on the host`,
    row.megabytes !== null && `${number(row.megabytes)} MB`,
  ];
  return [`<b>${plain(name)}</b>`, ...facts.filter(Boolean).map(plain)].join("<br>");
}

function trace({ name, colour, points }, measure) {
  return {
    x: points.map(({ x }) => x),
    y: points.map(({ row }) => (row ? measure.of(row) : null)),
    hovertext: points.map((point) => tooltip(name, point)),
    hoverinfo: "text",
    marker: { color: colour },
  };
}

function percentiles({ colour, points }, measure) {
  if (!measure.scale) return { visible: false };
  const reach = (end) => points.map(({ row }) => (row && measure.of(row) ? Math.abs(row[end] - row.ms) * measure.scale(row) : 0));
  return { array: reach("high"), arrayminus: reach("low"), color: colour, thickness: 1, width: 0 };
}

function plot(target, traces, measure, { xaxis, yaxis, ...layout }) {
  const theme = (name) => getComputedStyle(target).getPropertyValue(name);
  const axis = { gridcolor: theme("--line"), zeroline: false, automargin: true };
  Plotly.newPlot(
    target,
    traces,
    {
      title: { text: measure.title, x: 0, xref: "container", font: { size: 13 } },
      font: { family: theme("font-family"), size: 12, color: theme("--faint") },
      paper_bgcolor: theme("--card"),
      plot_bgcolor: theme("--card"),
      margin: { t: 36, r: 32, b: 24, l: 44 },
      height: 320,
      showlegend: false,
      hovermode: "closest",
      hoverlabel: { align: "left" },
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...layout,
    },
    { responsive: true, displayModeBar: false, typesetMath: false },
  );
}

// Logarithmic where the values are far apart, unless one is 0 and would vanish.
function valueAxis(traces) {
  const values = traces.flatMap(({ y }) => y).filter((value) => value !== null);
  const least = values.reduce((a, b) => Math.min(a, b), Infinity);
  const most = values.reduce((a, b) => Math.max(a, b), 0);
  if (least <= 0 || most < 5 * least) return { type: "linear", tickformat: ",~r" };
  return { type: "log", dtick: most < 1000 * least ? "D2" : 1, tickformat: ",~r" };
}

function againstSize(target, lines, measure, unit) {
  const traces = lines.map((line) => ({
    ...trace(line, measure),
    mode: "lines+markers",
    line: { width: line.ours ? 3 : 1.5 },
    zorder: line.ours ? 1 : 0,
    error_y: percentiles(line, measure),
  }));
  const sizes = [...new Set(traces.flatMap(({ x }) => x))];
  const xaxis = { type: sizes.includes(0) ? "linear" : "log", tickvals: sizes, tickformat: ",d", title: { text: plain(unit) } };
  plot(target, traces, measure, { xaxis, yaxis: valueAxis(traces) });
}

// Here and in `overCommits`, x counts along `labels`, so that Plotly takes no label for a number or a date.
function asBars(target, lines, measure, labels) {
  const traces = lines.map((line) => {
    const { x, y, ...rest } = trace(line, measure);
    return { ...rest, type: "bar", orientation: "h", x: y, y: x, text: y.map(measure.text), textposition: "outside", cliponaxis: false };
  });
  const ticktext = labels.map((label) => (label.match(/.{1,26}(\s|$)|.{1,26}/gs) ?? []).slice(0, 3).map(plain).join("<br>"));
  plot(target, traces, measure, {
    height: 60 + labels.length * Math.max(48, 17 * lines.length + 18),
    margin: { t: 36, r: 56, b: 8, l: 8 },
    uniformtext: { mode: "show", minsize: 11 },
    xaxis: { visible: false, rangemode: "tozero", fixedrange: true },
    yaxis: { tickvals: [...labels.keys()], ticktext, ticklabelstandoff: 8, showgrid: false, range: [labels.length - 0.5, -0.5], fixedrange: true },
  });
}

function overCommits(target, lines, measure, labels) {
  const dense = labels.length > 30;
  const traces = lines.map((line) => {
    const made = trace(line, measure);
    // Among many commits, only a point that no line reaches needs a marker.
    const alone = (at) => (made.y[at - 1] ?? null) === null && (made.y[at + 1] ?? null) === null;
    return {
      ...made,
      mode: "lines+markers",
      line: { width: 1.5, color: line.colour },
      marker: { ...made.marker, size: made.y.map((_, at) => (dense && !alone(at) ? 0 : 6)), opacity: 1, line: { width: 0 } },
      error_y: dense ? { visible: false } : percentiles(line, measure),
    };
  });
  const step = Math.ceil(labels.length / 6);
  const tickvals = [...labels.keys()].filter((at) => (labels.length - 1 - at) % step === 0);
  const ticktext = tickvals.map((at) => plain(labels[at]));
  const xaxis = { tickvals, ticktext, ticklabeloverflow: "allow", ticks: "outside", range: [-0.5, labels.length - 0.5], showgrid: false };
  plot(target, traces, measure, { height: 360, xaxis, yaxis: valueAxis(traces) });
}
