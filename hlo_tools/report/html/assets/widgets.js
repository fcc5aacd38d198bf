// The parts that every tab is made of. Text enters the page only as text nodes and attribute values, never as markup.

const TABLE_PAGE = 100;

const byId = (id) => document.getElementById(id);

function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** Before an element's content goes: if the focus is in it, hand it to the box round it, for Tab to go on from. */
function keepFocus(element) {
  if (element.contains(document.activeElement)) element.closest("[tabindex]").focus({ preventScroll: true });
}

function fill(element, ...children) {
  if (element.isConnected) keepFocus(element);
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => furnish(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (text) => html("p", { class: "note" }, text);

const clip = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);
const grouped = (number) => number.toLocaleString("en-US");

function scaled(number, base, units) {
  let power = 0;
  for (; number >= base && power < units.length - 1; power++) number /= base;
  return `${power ? number.toFixed(number < 10 ? 2 : number < 100 ? 1 : 0) : Math.round(number)}${units[power]}`;
}

const bytesText = (number) => scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"]);
const countText = (number) => scaled(number, 1000, ["", " k", " M", " G", " T", " P", " E"]);

/** A path whose start is cut if there is no room, since its end says the most. */
function pathText(path) {
  const cut = Math.max(path.lastIndexOf("/"), path.lastIndexOf("\\")) + 1;
  const folder = html("span", { class: "folder" }, html("bdi", {}, path.slice(0, cut)));
  return html("span", { class: "path", title: path }, folder, html("span", {}, path.slice(cut)));
}

/** The first few of a list, and a button for the rest. */
function abridged(items, most, draw) {
  const rest = html("span");
  const click = () => fill(rest, items.slice(most).map(draw));
  if (items.length > most) fill(rest, html("button", { click }, `and ${grouped(items.length - most)} more`));
  return items.length > 0 && [items.slice(0, most).map(draw), rest];
}

/**
 * A table that sorts by the column whose heading is clicked, and grows by a page on request.
 * A column has a `title` and a `key`, and optionally `show`, to format a value. One of numbers has `whole`, to draw
 * shares of, and one of text may shrink to the width `least`. A narrow window leaves out a column that `isMinor`.
 */
function table(columns, records, sortKey) {
  const [body, foot] = [html("tbody"), html("div", { tabindex: -1 })];
  let limit = TABLE_PAGE;

  function cell({ key, show, whole, isMinor }, record) {
    const value = record[key];
    const content = show && value != null ? show(value, record) : value;
    if (whole === undefined) return html("td", { class: isMinor && "minor", "data-key": key, title: value }, content);
    const share = (100 * value) / (whole || 1);
    const title = `${grouped(value)} (${share.toFixed(1)}%)`;
    const kind = `number ${value ? "" : "zero"} ${isMinor ? "minor" : ""}`;
    return html("td", { class: kind, style: `--share: ${share}%`, title }, content);
  }

  function heading({ title, key, whole, isMinor }) {
    const click = () => ((sortKey = key), draw());
    const kind = `${whole === undefined ? "" : "number"} ${isMinor ? "minor" : ""}`;
    return html("th", { class: kind, "data-key": key }, html("button", { click }, title));
  }

  function draw() {
    columns.forEach(({ key, whole }, i) => {
      headings[i].ariaSort = key !== sortKey ? null : whole === undefined ? "ascending" : "descending";
    });
    const order = (a, b) => (typeof a === "number" ? b - a : !a - !b || (a < b ? -1 : +(a > b)));
    const sorted = [...records].sort((a, b) => order(a[sortKey], b[sortKey]));
    fill(body, sorted.slice(0, limit).map((record) => html("tr", {}, columns.map((x) => cell(x, record)))));
    const click = () => ((limit *= 4), draw());
    const more = html("button", { class: "more", click }, `Show more of ${grouped(records.length)}`);
    fill(foot, records.length > limit && more);
  }

  const headings = columns.map(heading);
  const widths = (shown) => shown.map(({ least = "max-content" }) => `minmax(${least}, max-content)`).join(" ");
  const style = `--all: ${widths(columns)}; --major: ${widths(columns.filter((x) => !x.isMinor))}`;
  const head = html("thead", {}, html("tr", {}, headings));
  draw();
  return [html("table", { style }, head, body), foot];
}

/** Figures with a label under each. */
const figures = (...pairs) =>
  pairs.map(([value, label]) => html("div", { class: "figure" }, html("b", {}, value), html("span", {}, label)));
