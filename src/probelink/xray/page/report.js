"use strict";

const ROW_HEIGHT = 20; // in pixels; must equal --row-height in report.css
// Widths are fractions of the flame graph's width.
const MIN_FRAME_WIDTH = 0.0005;
const MIN_LABELED_FRAME_WIDTH = 0.02;
const INITIAL_ROW_LIMIT = 200;
const ROW_LIMIT_GROWTH_FACTOR = 5;
const TIME_UNITS = [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]];

const getElement = (id) => document.getElementById(id);
const report = JSON.parse(getElement("data").textContent);
const functions = report.functions.map(([name, selfTime, totalTime, callCount, min, median, p90, p99, max]) => (
  { name, selfTime, totalTime, callCount, min, median, p90, p99, max }));
const root = buildCallTree();
const state = { zoomedNode: root, query: "", sortKey: "selfTime", isDescending: true, rowLimit: INITIAL_ROW_LIMIT };

// Return the root node. In `report.frames`, a parent precedes its children.
function buildCallTree() {
  const nodes = [{ name: "all", seconds: 0, children: [] }];
  for (const [parentIndex, functionIndex, seconds, callCount] of report.frames) {
    const node = { name: functions[functionIndex].name, parent: nodes[parentIndex], seconds, callCount, children: [] };
    node.parent.children.push(node);
    nodes.push(node);
  }
  for (const node of nodes) node.children.sort((left, right) => right.seconds - left.seconds);
  nodes[0].seconds = sumProperty(nodes[0].children, "seconds");
  return nodes[0];
}

function sumProperty(items, key) {
  return items.reduce((total, item) => total + item[key], 0);
}

function createElement(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function formatDuration(seconds) {
  const [unitSeconds, unit] = TIME_UNITS.find(([threshold]) => seconds >= threshold) ?? TIME_UNITS.at(-1);
  const value = seconds / unitSeconds;
  const decimalCount = unit === "ns" || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return `${value.toFixed(decimalCount)} ${unit}`;
}

const formatInteger = (integer) => integer.toLocaleString("en");
const formatQuantity = (quantity, noun) => `${formatInteger(quantity)} ${noun}${quantity === 1 ? "" : "s"}`;
const formatPercentage = (seconds) => `${(100 * seconds / (root.seconds || 1)).toFixed(1)}%`;
const formatDurationAndPercentage = (seconds) => `${formatDuration(seconds)} · ${formatPercentage(seconds)}`;
const matchesQuery = (name) => name.toLowerCase().includes(state.query);

// The flame graph

// Hash `name` to a hue from red to yellow, so that a function has the same color in every frame.
function computeHue(name) {
  let hash = 0;
  for (const character of name) hash = (hash * 31 + character.codePointAt(0)) % 9973;
  return 8 + hash % 44;
}

function describeNode(node) {
  const callCountText = node === root ? "" : `, ${formatQuantity(node.callCount, "call")}`;
  return `${formatDuration(node.seconds)} (${formatPercentage(node.seconds)})${callCountText}: ${node.name}`;
}

function createFrame(node, depth, left, width) {
  const label = width < MIN_LABELED_FRAME_WIDTH ? "" : node.name;
  const frame = createElement("div", label, { className: "frame", title: describeNode(node), node });
  const hue = computeHue(node.name);
  frame.style.cssText = `top:${depth * ROW_HEIGHT}px;left:${100 * left}%;width:${100 * width}%;--hue:${hue}`;
  frame.classList.toggle("match", state.query !== "" && node !== root && matchesQuery(node.name));
  return frame;
}

function renderFlameGraph() {
  const frames = document.createDocumentFragment();
  const ancestors = [];
  for (let node = state.zoomedNode.parent; node; node = node.parent) ancestors.push(node);
  for (const [depth, node] of ancestors.reverse().entries()) {
    frames.appendChild(createFrame(node, depth, 0, 1)).classList.add("ancestor");
  }
  let maxDepth = 0;
  const worklist = [[state.zoomedNode, ancestors.length, 0, 1]];
  while (worklist.length) {
    const [node, depth, left, width] = worklist.pop();
    frames.append(createFrame(node, depth, left, width));
    maxDepth = Math.max(maxDepth, depth);
    let childLeft = left;
    for (const child of node.children) {
      const childWidth = child.seconds / state.zoomedNode.seconds;
      if (!(childWidth >= MIN_FRAME_WIDTH)) break; // the negation also rejects NaN, which a zero duration produces
      worklist.push([child, depth + 1, childLeft, childWidth]);
      childLeft += childWidth;
    }
  }
  getElement("flame-graph").replaceChildren(frames);
  getElement("flame-graph").style.height = `${(maxDepth + 1) * ROW_HEIGHT + 2}px`;
  getElement("reset-zoom").disabled = state.zoomedNode === root;
  getElement("details").textContent = describeNode(state.zoomedNode);
}

function zoomToNode(node) {
  state.zoomedNode = node;
  renderFlameGraph();
}

// The function table

const COLUMNS = [
  { key: "name", title: "Function", formatValue: String },
  { key: "callCount", title: "Calls", formatValue: formatInteger },
  { key: "selfTime", title: "Self", formatValue: formatDurationAndPercentage },
  { key: "totalTime", title: "Total", formatValue: formatDurationAndPercentage },
  { key: "min", title: "Min", formatValue: formatDuration },
  { key: "median", title: "Median", formatValue: formatDuration },
  { key: "p90", title: "90%", formatValue: formatDuration },
  { key: "p99", title: "99%", formatValue: formatDuration },
  { key: "max", title: "Max", formatValue: formatDuration },
];

function sortTable(key) {
  state.isDescending = key === state.sortKey ? !state.isDescending : key !== "name";
  state.sortKey = key;
  renderTable();
}

function createHeaderCell({ key, title }) {
  const cell = createElement("th", "", { scope: "col" });
  cell.append(createElement("button", title, { type: "button", onclick: () => sortTable(key) }));
  return cell;
}

function createTableRow(record) {
  const toggleQuery = () => setQuery(getElement("search").value === record.name ? "" : record.name);
  const row = createElement("tr", "", { onclick: toggleQuery });
  row.append(...COLUMNS.map(({ key, formatValue }) => createElement("td", formatValue(record[key]))));
  return row;
}

function renderTable() {
  const { sortKey, isDescending, rowLimit } = state;
  const matches = functions.filter((record) => matchesQuery(record.name));
  const compareRecords = sortKey === "name"
    ? (left, right) => left.name.localeCompare(right.name)
    : (left, right) => left[sortKey] - right[sortKey];
  matches.sort(isDescending ? (left, right) => compareRecords(right, left) : compareRecords);
  document.querySelectorAll("th").forEach((cell, index) => {
    cell.ariaSort = COLUMNS[index].key !== sortKey ? null : isDescending ? "descending" : "ascending";
  });
  document.querySelector("tbody").replaceChildren(...matches.slice(0, rowLimit).map(createTableRow));
  getElement("show-more").hidden = matches.length <= rowLimit;
  getElement("matches").textContent = state.query
    ? `${formatInteger(matches.length)} of ${formatInteger(functions.length)} match, `
      + `with ${formatPercentage(sumProperty(matches, "selfTime"))} of self time.`
    : "Click a heading to sort, or a row to find it in the graph.";
}

function setQuery(text) {
  getElement("search").value = text;
  state.query = text.trim().toLowerCase();
  renderFlameGraph();
  renderTable();
}

getElement("summary").textContent = [
  `${formatDuration(root.seconds)} traced`,
  formatQuantity(sumProperty(functions, "callCount"), "call"),
  formatQuantity(functions.length, "function"),
  formatQuantity(report.threads, "thread"),
].join(" · ");
getElement("warnings").append(...report.warnings.map((warning) => createElement("li", warning)));
document.querySelector("thead tr").append(...COLUMNS.map(createHeaderCell));
getElement("flame-graph").onclick = ({ target }) => target.node && zoomToNode(target.node);
getElement("flame-graph").onmouseover = ({ target }) => {
  getElement("details").textContent = describeNode(target.node ?? state.zoomedNode);
};
getElement("reset-zoom").onclick = () => zoomToNode(root);
getElement("search").oninput = ({ target }) => setQuery(target.value);
getElement("show-more").onclick = () => {
  state.rowLimit *= ROW_LIMIT_GROWTH_FACTOR;
  renderTable();
};
document.onkeydown = ({ key }) => key === "Escape" && zoomToNode(root);
setQuery("");
