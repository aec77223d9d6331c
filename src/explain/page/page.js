"use strict";
// Draws the page from its JSON. Text from the model goes through `append`, which never parses markup.

const data = JSON.parse(document.getElementById("data").textContent);
const { report } = data;
const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const list = (items) => html("ul", {}, items.map((item) => html("li", {}, item)));

// The milliseconds of each step: from a profile, or else the cost model's, which has none for control flow.
const times = data.measured_ms ?? report.kernels.map((kernel) => kernel.estimated_ms);
const timeKind = data.measured_ms ? "measured" : "estimated";
const totalTime = times.reduce((sum, time) => sum + time, 0);
const timeOf = (row) => row.copies.reduce((sum, copy) => sum + times[copy.step], 0);
const percent = (time) => (100 * time) / (totalTime || 1);
function duration(ms) {
  const [amount, unit] = ms >= 1000 ? [ms / 1000, "s"] : ms >= 1 ? [ms, "ms"] : [ms * 1000, "µs"];
  return `${data.measured_ms ? "" : "≈ "}${Number(amount.toPrecision(3))} ${unit}`;
}

// A value keeps a lane from its row to its last reader, as a branch does in a commit graph.
function assignLanes(rows) {
  const lastReader = rows.map((_, at) => at);
  rows.forEach((row, at) => row.reads.forEach((read) => (lastReader[read] = at)));
  const busyUntil = [];
  return rows.map((_, at) => {
    const free = busyUntil.findIndex((until) => until <= at);
    const lane = free < 0 ? busyUntil.length : free;
    busyUntil[lane] = lastReader[at];
    return lane;
  });
}

function drawGraph(container, { rows, frames, omitted }, height, content, stepOf) {
  const lanes = assignLanes(rows);
  const laneCount = Math.max(0, ...lanes) + 1;
  const pitch = Math.min(12, 96 / laneCount);
  const width = laneCount * pitch + 14;
  const point = (at) => [10 + lanes[at] * pitch, (at + 0.5) * height];
  const edge = (from, to) => {
    const [[x0, y0], [x1, y1]] = [point(from), point(to)];
    return svg("path", { d: `M${x0} ${y0}V${y1 - height * 0.8}C${x0} ${y1 - 4} ${x1} ${y1 - height * 0.6} ${x1} ${y1}` });
  };
  const edges = rows.flatMap((row, at) => row.reads.map((read) => edge(read, at)));
  const dots = rows.map((_, at) => svg("circle", { cx: point(at)[0], cy: point(at)[1], r: 3 }));
  const buttons = rows.map((row) => {
    const style = `height: ${height}px; padding-left: ${width}px`;
    const button = html("button", { class: "row", style, title: row.label }, content(row));
    button.onclick = () => choose(stepOf(row));
    return button;
  });
  const boxes = frames.map(({ start, rows, count }) =>
    html("div", { class: "frame", style: `top: ${start * height}px; height: ${rows * height}px` }, html("b", {}, `× ${count}`)));
  const rest = omitted ? [html("p", {}, `${omitted} more are not drawn.`)] : [];
  fill(container, {}, [buttons, boxes, svg("svg", { width, height: rows.length * height }, edges, dots), rest]);
  return buttons;
}

const stepOfNode = new Map(report.kernels.flatMap((kernel, step) => kernel.nodes.map((node) => [node, step])));

const beforeButtons = drawGraph(byId("before"), data.before, 22, (row) => {
  const [op, ...type] = row.label.split(" ");
  return [html("b", {}, op), " ", row.copies[0].nodes[0] ?? "", " ", html("small", {}, type.join(" "))];
}, (row) => stepOfNode.get(row.copies[0].nodes[0]));

const afterButtons = drawGraph(byId("after"), data.after, 48, (row) => {
  const { kind, ops } = report.kernels[row.copies[0].step];
  const shape = row.label.slice(kind.length).split(": ")[0];
  const chips = (ops.length ? ops : ["copy"]).map((op) => html("span", { class: "chip" }, op));
  // A repeated row shows the mean time of its steps, and its bar their share of the whole.
  const isTimed = times[row.copies[0].step] !== null;
  const time = html("small", { class: "time" }, isTimed ? duration(timeOf(row) / row.copies.length) : "");
  const style = `--share: ${percent(timeOf(row))}%`;
  return html("span", { class: `group ${kind}`, style }, time, html("b", {}, kind), html("small", {}, shape), html("br", {}), chips);
}, (row) => row.copies[0].step);

const buffers = data.arenas.flatMap((arena) => {
  const rects = arena.buffers.map((buffer) => {
    const [first, last] = buffer.life;
    const box = { x: first, width: last - first + 1, y: (buffer.offset / arena.bytes) * 100, height: (buffer.bytes / arena.bytes) * 100 };
    const rect = svg("rect", box, svg("title", {}, `${buffer.name}, steps ${first} to ${last}`));
    rect.onclick = () => choose(first);
    return { rect, first };
  });
  const frame = { class: "arena", viewBox: `0 0 ${report.kernels.length} 100`, preserveAspectRatio: "none" };
  const title = html("p", {}, `${arena.title}. Steps run left to right, and addresses downward.`);
  byId("memory").append(title, svg("svg", frame, rects.map(({ rect }) => rect)));
  return rects;
});

// Marks the buttons whose rows pass `test`, and scrolls their column to the first.
function mark(buttons, rows, test) {
  const chosen = buttons.filter((button, at) => button.classList.toggle("chosen", rows[at].copies.some(test)));
  if (!chosen.length) return;
  const [column, top] = [chosen[0].parentNode, chosen[0].offsetTop];
  const isInView = top >= column.scrollTop && top + chosen[0].offsetHeight <= column.scrollTop + column.clientHeight;
  if (!isInView) column.scrollTop = top - column.clientHeight / 2;
}

function choose(step) {
  const kernel = report.kernels[step];
  if (!kernel) return;
  const nodes = new Set(kernel.nodes);
  mark(afterButtons, data.after.rows, (copy) => copy.step === step);
  mark(beforeButtons, data.before.rows, (copy) => copy.nodes.some((node) => nodes.has(node)));
  buffers.forEach(({ rect, first }) => rect.classList.toggle("chosen", first === step));
  const kernels = data.after.rows.flatMap((row) => row.copies).find((copy) => copy.step === step)?.code ?? [];
  const code = kernels.map((number) => data.code[number]).join("\n\n");
  const time = times[step] === null
    ? "It depends on the data."
    : `${duration(times[step])}, ${percent(times[step]).toFixed(1)}% of a run`;
  byId("chosen").textContent = `Step ${step}: ${kernel.kind} on ${kernel.device}`;
  byId("details").replaceChildren(
    html("code", {}, kernel.description),
    html("h3", {}, `Time, ${timeKind}`), html("p", {}, time),
    html("h3", {}, "Source nodes"), list(kernel.nodes),
    html("h3", {}, "Rules"), list(kernel.rules.length ? kernel.rules : ["none"]),
    html("h3", {}, "Code"), code ? html("pre", {}, code) : html("p", {}, "This step has no generated code, or only stores its sums."));
}

// One line for each distinct `key`, with the number of items and the first one's cells.
function table(id, items, titles, key, cells) {
  if (!items.length) return byId(id).remove();
  const line = (tag, values) => html("tr", {}, values.map((value) => html(tag, {}, String(value))));
  const groups = [...Map.groupBy(items, key).values()];
  byId(id).append(html("table", {}, line("th", titles), groups.map((same) => line("td", cells(same[0], same.length)))));
}

table("fired", data.firings, ["Rule", "Times", "Outcome", "First at"], (cells) => cells, (cells) => cells);
table("refused", report.refused, ["Rule", "Times", "Guard", "Reason at the first", "First at"],
  (x) => x.rule + x.guard, (x, count) => [x.rule, count, x.guard, x.reason, x.node]);
const unmatched = report.unmatched.map((rule) => ({ rule, node: "", reason: "nothing matches the root of its pattern" }));
table("missed", [...unmatched, ...report.near_misses], ["Rule", "Node", "Reason"], (x) => x.rule, (x) => [x.rule, x.node, x.reason]);
if (report.notes.length) byId("notes").append(list(report.notes));
else byId("notes").remove();

const dims = Object.entries(report.dims).map(([name, size]) => `${name} = ${size}`).join(", ");
byId("memory").firstChild.after(list(data.memory.map((line) => (dims ? `${line} at ${dims}` : line))));
const kept = Object.values(report.kept).reduce((sum, count) => sum + count, 0);
byId("summary").textContent =
  `Nodes: ${data.nodes[0]} given, ${data.nodes[1]} after rewriting. Rewrites kept: ${kept}. ` +
  `Launches in a run: ${report.kernels.length}, ${timeKind} at ${duration(totalTime)}` +
  `${data.measured_ms ? "" : " on a device of fixed, round rates"}. Click a kernel for its source nodes, rules and code.`;

// The page opens on the generated kernel whose steps take longest.
const generated = data.after.rows.filter((row) => row.copies[0].code.length);
choose(generated.sort((a, b) => timeOf(b) - timeOf(a))[0]?.copies[0].step ?? 0);
