"use strict";
// Building blocks for the other scripts: DOM elements, number formats, and a table with search,
// sorting and pages. writer.py joins all scripts into one, with this one first and main.js last.

const DATA = JSON.parse(document.getElementById("data").textContent);
const NOUN = DATA.overview.values ? "cell" : "sample";

// Adds attributes, styles, listeners and children to a node, and returns it. A child that is a
// string becomes a text node, and a falsy one is skipped. Styles are set through the CSSOM, since
// the page's Content-Security-Policy forbids style attributes.
function populate(node, { style = {}, on = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  for (const [name, listener] of Object.entries(on)) node.addEventListener(name, listener);
  node.append(...children.flat(Infinity).filter((child) => child));
  return node;
}

const el = (tag, attributes = {}, ...children) =>
  populate(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const div = (className, ...children) => el("div", { class: className }, children);
const span = (className, ...children) => el("span", { class: className }, children);
const muted = (...children) => el("p", { class: "muted" }, children);

const range = (length) => Array.from({ length }, (_, i) => i);
const sum = (values) => values.reduce((a, b) => a + b, 0);
// Not Math.max(...values), which has a limit on its arguments.
const largestOf = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallestOf = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);

const formatter = (options) => new Intl.NumberFormat("en-US", options).format;
const whole = formatter({ maximumFractionDigits: 0 });
const rounded = formatter({ maximumSignificantDigits: 3 });
const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const number = (value) => (Math.abs(value) >= 100 ? whole(value) : rounded(value));
const percent = (share) => (share > 0.999 && share < 1 ? ">99.9%" : `${rounded(100 * share)}%`);
const times = (value) => `${number(value)}×`;
const counted = (count, noun) =>
  `${whole(count)} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
const cssPercent = (fraction) => `${(100 * fraction).toFixed(3)}%`;

// A user's text, cut to a few lines, with all of it in the tooltip.
const userText = (text, aside) =>
  el("span", { class: "name", title: aside ? `${text}\n${aside}` : text },
    el("bdi", {}, text), aside && [" ", el("small", {}, aside)]);

const button = (text, click, attributes = {}) =>
  el("button", { type: "button", on: { click }, ...attributes }, text);

const definitions = (pairs) =>
  el("dl", { class: "definitions" },
    pairs.map(([title, value]) => el("div", {}, el("dt", {}, title), el("dd", {}, value))));

const legend = (items) =>
  div("legend", items.map(([text, colour]) =>
    el("span", { class: "key", style: { "--colour": colour } }, text)));

// On each keystroke, calls `changed` with a function that tests whether a text holds every word
// typed, or with null if the box is empty.
function searchBox(noun, changed) {
  const input = (event) => {
    const words = event.target.value.toLowerCase().split(/\s+/).filter((word) => word);
    changed(words.length ? (text) => words.every((word) => text.toLowerCase().includes(word)) : null);
  };
  const prompt = `Find ${/^[aeiou]/.test(noun) ? "an" : "a"} ${noun}`;
  return el("input", { type: "search", placeholder: prompt, "aria-label": prompt, on: { input } });
}

// Shows `draw(item)` for one item at a time, with a button for each item if there are several.
function tabs(items, title, draw) {
  const view = div("", draw(items[0]));
  if (items.length === 1) return view;
  const buttons = items.map((item, i) => button(userText(title(item)), () => {
    buttons.forEach((other, j) => other.setAttribute("aria-pressed", i === j));
    view.replaceChildren(div("", draw(item)));
  }, { "aria-pressed": String(i === 0) }));
  return [div("tools", buttons), view];
}

// A table that keeps only one page of `size` rows in the document. Searches look at `text(row)`.
// A column has a `title` and a `cell(row)`. It may have a `key(row)` to sort by, and a `kind`:
// name, prose, plot (which takes the remaining width) or number.
function table({ rows, columns, noun = "row", text, size = 25 }) {
  const collator = new Intl.Collator("en", { numeric: true });
  const body = el("tbody");
  const status = el("span", { class: "muted", role: "status" });
  const turn = (step) => () => { page += step; node.redraw(); };
  const [previous, next] = [button("Previous", turn(-1)), button("Next", turn(1))];
  let [ordered, shown, matches, page] = [rows, rows, null, 0];

  function select() {
    shown = matches ? ordered.filter((row) => matches(text(row))) : ordered;
    page = 0;
    node.redraw();
  }

  function sortBy({ key, kind }, head) {
    const before = head.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : kind === "name";
    const compare = kind === "name" ? collator.compare : (a, b) => a - b;
    const keyed = rows.map((row) => [key(row), row]);
    ordered = keyed.sort(([a], [b]) => (ascending ? compare(a, b) : compare(b, a))).map(([, r]) => r);
    heads.forEach((other) => other.removeAttribute("aria-sort"));
    head.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    select();
  }

  const heads = columns.map((column, i) =>
    el("th", { class: column.kind ?? "number", scope: "col" },
      column.key ? button(column.title, () => sortBy(column, heads[i])) : column.title));
  const search = (test) => { matches = test; select(); };
  const node = div("table",
    rows.length > size && div("tools", searchBox(noun, search), status, div("pager", previous, next)),
    el("table", {}, el("thead", {}, el("tr", {}, heads)), body));
  node.redraw = () => {
    const [first, stop] = [page * size, Math.min((page + 1) * size, shown.length)];
    body.replaceChildren(...shown.slice(first, stop).map((row) =>
      el("tr", {}, columns.map(({ kind = "number", cell }) => el("td", { class: kind }, cell(row))))));
    status.textContent = shown.length
      ? `${whole(first + 1)}–${whole(stop)} of ${counted(shown.length, noun)}`
      : `No ${noun} matches`;
    [previous.disabled, next.disabled] = [page === 0, stop === shown.length];
  };
  node.redraw();
  return node;
}

const numberColumn = (title, key, format = whole) => ({
  title,
  key: (row) => key(row) ?? -Number.MAX_VALUE,
  cell: (row) => (key(row) == null ? "–" : span(key(row) ? "" : "zero", format(key(row)))),
});
