// The page: an overview, and a view for each op. The choices are kept in the address, so a view can be linked to.
// Text from a result reaches the document only as text nodes, and Plotly only through `plain`.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const withDtype = (name, dtype) => (name.endsWith(dtype) ? name : `${name}, ${dtype}`);
const SUBJECTS = DATA.subjects.map(([op, workload, dtype, rival, pass, series, size, unit, coldStart]) => {
  const ours = rival.split(",")[0] === "Tigon";
  return { op, workload, dtype, rival, pass, series, size, unit, coldStart, ours, name: withDtype(workload, dtype) };
});
const PASSES = new Map([["both", "forward and backward"], ["forward", "forward"], ["backward", "backward"]]);
const COLOURS = new Map([["Tigon", "#e8590c"], ["eager", "#868e96"], ["compile", "#1c7ed6"], ["Liger", "#2f9e44"]]);
const SPARE_COLOURS = ["#9c36b5", "#0c9fad", "#d6336c", "#b08900", "#5f5fe0", "#74b816", "#a0643c", "#f783ac", "#4dabf7", "#38d9a9"];

const unique = (items, key) => [...new Set(items.map(key))];
const least = (rows, field) => rows.filter((row) => row.status === "ok" && row[field] !== null).sort((a, b) => a[field] - b[field])[0];
const outcome = (row) => row.status + (row.note ? ` (${row.note})` : "");
const dated = (result) => result.label + (result.date ? `, ${result.date}` : "");

function grouped(items, key) {
  const groups = new Map(unique(items, key).map((name) => [name, []]));
  for (const item of items) groups.get(key(item)).push(item);
  return groups;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function unpack([subject, ms, low, high, floor, host, megabytes, error, status = "ok", note = ""]) {
  return { ...SUBJECTS[subject], ms, low, high, floor, host, megabytes, error, status, note, ratio: ms && floor ? ms / floor : null };
}

for (const result of DATA.results) result.ops = grouped(result.figures, ([subject]) => SUBJECTS[subject].op);
const allRowsOf = (result, op) => (result.ops.get(op) ?? []).map(unpack);
// A cold start is seconds of compiling, so it has a table of its own and is never set beside a step.
const rowsOf = (result, op) => allRowsOf(result, op).filter((row) => !row.coldStart);

// An op that has no figure for the pass shows the one that it has.
const passOf = (rows, wanted) => [wanted, ...PASSES.keys()].find((pass) => rows.some((row) => row.pass === pass));

// ---- Choices

const choices = () => new URLSearchParams(location.hash.slice(1));

function address(changes) {
  const next = choices();
  for (const [name, value] of Object.entries(changes)) value ? next.set(name, value) : next.delete(name);
  return `#${next}`;
}

// Adds a menu of [value, text] to `parent`, and returns the value chosen.
function menu(parent, name, title, options) {
  const [chosen] = options.find(([value]) => value === choices().get(name)) ?? options[0];
  const select = element("select", { name }, ...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
  select.onchange = () => (location.hash = address({ [name]: select.value }));
  parent.append(element("label", {}, title, select));
  return chosen;
}

// ---- Tables and cards

// A cell is text, or [content, class].
function table(head, groups) {
  const cell = (tag) => (given) => {
    const [content, className = ""] = Array.isArray(given) ? given : [given];
    return element(tag, { className }, content);
  };
  const lines = groups.flatMap((rows) => rows.map((cells, at) => element("tr", { className: at ? "" : "first" }, ...cells.map(cell("td")))));
  const made = element("table", {}, element("thead", {}, element("tr", {}, ...head.map(cell("th")))), element("tbody", {}, ...lines));
  return element("section", { className: "scrolls" }, made);
}

// A chart of time and one of memory under one legend, and below them the rows that have no figure.
function card(view, title, lines, time, draw) {
  const rows = lines.flatMap(({ points }) => points.map(({ row }) => row)).filter(Boolean);
  const has = (measure) => rows.some((row) => measure.of(row) !== null);
  const usable = time === MEASURES.ratio ? rows.every((row) => row.ratio || !row.ms) : has(time);
  const measures = [usable ? time : MEASURES.gpu, MEASURES.memory].filter(has);
  const charts = measures.map(() => element("div", { className: "chart" }));
  const keys = lines.map(({ name, colour }, at) => {
    const key = element("button", { ariaPressed: "true", title: "Hide or show" }, element("i", { style: `background: ${colour}` }), name);
    key.onclick = () => {
      const visible = key.ariaPressed === "false";
      key.ariaPressed = String(visible);
      for (const chart of charts) Plotly.restyle(chart, { visible }, [at]);
    };
    return key;
  });
  const faults = lines.flatMap(({ name, points }) => {
    const byStatus = grouped(points.filter(({ row }) => row && row.status !== "ok"), ({ row }) => row.status);
    return [...byStatus].map(([status, where]) => {
      const more = where.length > 3 ? `, and ${where.length - 3} more` : "";
      return element("p", {}, `${name}: ${status} at ${where.slice(-3).map(({ caption }) => caption).join("; ")}${more}`);
    });
  });
  const pair = element("div", { className: "pair" }, ...charts);
  view.append(element("section", {}, element("h3", {}, title), element("div", { className: "legend" }, ...keys), pair, ...faults));
  charts.forEach((chart, at) => draw(chart, lines, measures[at]));
}

// ---- Views

function overview(view, results, pass) {
  const groups = [...results].map(([op, result]) => {
    const all = rowsOf(result, op);
    const shown = passOf(all, pass);
    return [...grouped(all.filter((row) => row.pass === shown), (row) => row.name)].map(([name, rows], at) => {
      const ours = rows.find((row) => row.rival === "Tigon") ?? rows.find((row) => row.ours);
      const peers = rows.filter((row) => !row.ours);
      const ok = ours?.status === "ok";
      const against = (field) => {
        const peer = least(peers, field);
        const factor = peer && ok && ours[field] ? peer[field] / ours[field] : null;
        return [[peer?.rival ?? "", "text"], [factor === null ? "" : `${times(factor)}×`, factor !== null && factor < 0.995 ? "fault" : ""]];
      };
      return [
        [at ? "" : element("a", { href: address({ op }) }, op), "text"],
        [name + (shown === pass ? "" : `, ${PASSES.get(shown)}`), "text wide"],
        ok ? number(ours.ms) : [ours?.status ?? "", "fault"],
        times(ours?.ratio),
        ...against("ms"),
        ok ? number(ours.megabytes) : "",
        ...against("megabytes"),
      ];
    });
  });
  const left = (text) => [text, "text"];
  const head = [left("Op"), left("Workload"), "Tigon, ms", "Over the floor", left("Fastest peer"), "Its time", "Tigon, MB", left("Leanest peer"), "Its memory"];
  const sources = [...new Set(results.values())];
  view.append(
    element("h1", {}, "Overview"),
    element("p", {}, sources.length === 1 ? describe(sources[0]) : `Each op's newest result, from ${sources.length} commits.`),
    element("p", {}, "A peer's time and memory are multiples of Tigon's. Below 1, in red, the peer wins."),
    table(head, groups),
  );
}

function describe(result) {
  return [`${dated(result)}, on ${result.device}`, result.versions.map((pair) => pair.join(" ")).join(", ")].filter(Boolean).join("; ");
}

function opView(view, op, result, history, wantedPass, time) {
  view.append(element("h1", {}, op), element("p", {}, describe(result)));
  if (rowsOf(result, op).length) appendTimes(view, op, result, history, wantedPass, time);
  appendColdStarts(view, allRowsOf(result, op).filter((row) => row.coldStart && row.pass === "both"));
}

function appendTimes(view, op, result, history, wantedPass, time) {
  const all = rowsOf(result, op);
  const pass = passOf(all, wantedPass);
  const rows = all.filter((row) => row.pass === pass);
  const rivals = unique(SUBJECTS.filter((subject) => subject.op === op && !subject.coldStart), ({ rival }) => rival);
  const others = rivals.filter((rival) => !COLOURS.has(rival));
  const linesOf = (some, point) =>
    [...grouped(some, (row) => row.rival)].map(([name, own]) => ({
      name,
      ours: own[0].ours,
      colour: COLOURS.get(name) ?? SPARE_COLOURS[others.indexOf(name) % SPARE_COLOURS.length],
      points: own.map(point).sort((a, b) => a.x - b.x),
    }));
  view.append(element("h2", {}, `Speed and memory, ${PASSES.get(pass)}`));
  view.append(element("p", {}, "Lower is better. Whiskers span the 20th to the 80th percentile. Click a name to hide it."));

  const inSeries = grouped(rows.filter((row) => row.series && row.size !== null), (row) => withDtype(row.series, row.dtype));
  const drawn = new Set();
  for (const [title, some] of inSeries) {
    if (unique(some, (row) => row.size).length < 2) continue;
    const lines = linesOf(some, (row) => ({ x: row.size, row, caption: row.workload }));
    card(view, title, lines, time, (...chart) => againstSize(...chart, some[0].unit));
    for (const row of some) drawn.add(row);
  }
  const rest = rows.filter((row) => !drawn.has(row));
  if (rest.length) {
    const names = unique(rest, (row) => row.name);
    const lines = linesOf(rest, (row) => ({ x: names.indexOf(row.name), row, caption: row.workload }));
    card(view, "At one size", lines, time, (...chart) => asBars(...chart, names));
  }
  appendHistory(view, op, history, pass, time, rivals);
  appendFigures(view, rows);
}

function appendHistory(view, op, history, pass, time, rivals) {
  const heading = element("p", {});
  view.append(element("h2", {}, "History"), heading);
  const oursFirst = [...rivals].sort((a, b) => (b === "Tigon") - (a === "Tigon"));
  const rival = menu(heading, "rival", "Implementation", oursFirst.map((name) => [name, name]));
  const byCommit = history.map((result) => {
    const rows = rowsOf(result, op).filter((row) => row.pass === pass && row.rival === rival);
    return new Map(rows.map((row) => [row.name, row]));
  });
  const lines = unique(byCommit.flatMap((rows) => [...rows.keys()]), (name) => name).map((name, at) => ({
    name,
    colour: SPARE_COLOURS[at] ?? `hsl(${Math.round(at * 137.5) % 360}, 55%, 50%)`,
    points: history.map((result, x) => ({ x, row: byCommit[x].get(name), caption: dated(result) })),
  }));
  const title = `${rival} over ${history.length} commit${history.length > 1 ? "s" : ""}`;
  card(view, title, lines, time, (...chart) => overCommits(...chart, history.map(({ label }) => label.replace(/^([0-9a-f]{7})[0-9a-f]*/, "$1"))));
}

function appendFigures(view, all) {
  const groups = [...grouped(all, (row) => row.name)].map(([name, rows]) => {
    const marked = (row, field) => [number(row[field]), rows.length > 1 && row[field] === least(rows, field)?.[field] ? "best" : ""];
    return rows.map((row, at) => [
      [at ? "" : name, "text wide"],
      [row.rival, "text"],
      marked(row, "ms"),
      row.ms ? `${number(row.low)} to ${number(row.high)}` : "",
      times(row.ratio),
      number(row.host),
      row.status === "ok" ? marked(row, "megabytes") : "",
      row.error ?? "",
      row.status === "ok" ? [row.note, "text"] : [outcome(row), row.note ? "text fault" : "fault"],
    ]);
  });
  const head = [["Workload", "text"], ["Implementation", "text"], "GPU ms", "20th to 80th", "Over the floor", "Host ms", "Peak MB", "Error", ""];
  view.append(element("h2", {}, "Figures"), element("p", {}, "The least time and memory are marked. The error is relative, against float64."), table(head, groups));
}

function appendColdStarts(view, rows) {
  if (!rows.length) return;
  const seconds = (row) => (row.status === "ok" ? number(row.ms / 1000) : [outcome(row), "fault"]);
  const lines = rows.map((row) => [[row.name, "text wide"], [row.rival, "text"], seconds(row)]);
  const head = [["Workload", "text"], ["Implementation", "text"], "Seconds"];
  view.append(element("h2", {}, "Time to the first step"), element("p", {}, "With empty compiler caches."), table(head, [lines]));
}

let shownOp;

function show() {
  const [form, view, nav] = ["choices", "view", "ops"].map((id) => document.getElementById(id));
  const [focused, scrolled] = [document.activeElement?.name, scrollY];
  for (const chart of view.querySelectorAll(".chart")) Plotly.purge(chart);
  for (const part of [form, view]) part.replaceChildren();

  const devices = unique([...DATA.results].reverse(), ({ device }) => device);
  const device = menu(form, "device", "Device", devices.map((name) => [name, name]));
  const onDevice = DATA.results.filter((result) => result.device === device);
  const ops = unique([...onDevice].reverse().flatMap((result) => [...result.ops.keys()]), (name) => name);
  const op = ops.find((name) => name === choices().get("op"));
  const history = onDevice.filter((result) => !op || result.ops.has(op));
  const commit = menu(form, "commit", "Commit", [["", "newest"], ...history.map((result) => [result.label, dated(result)]).reverse()]);
  const pass = menu(form, "pass", "Pass", [...PASSES]);
  const newest = (name) => history.findLast((result) => result.ops.has(name) && (!commit || result.label === commit));

  nav.replaceChildren(
    ...[undefined, ...ops].map((name) => element("a", { href: address({ op: name }), ariaCurrent: name === op ? "page" : null }, name ?? "Overview")),
  );
  if (op) {
    const time = menu(form, "time", "Time", [["ratio", "over the floor"], ["gpu", "on the GPU"], ["host", "on the host"]]);
    opView(view, op, newest(op), history, pass, MEASURES[time]);
  } else {
    overview(view, new Map(ops.map((name) => [name, newest(name)]).filter(([, result]) => result)), pass);
  }
  scrollTo(0, op === shownOp ? scrolled : 0);
  document.getElementsByName(focused)[0]?.focus({ preventScroll: true });
  shownOp = op;
}

addEventListener("hashchange", show);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
show();
