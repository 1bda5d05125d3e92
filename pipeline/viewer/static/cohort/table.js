// The table of slides. Only the rows in sight exist, so its length costs nothing.

import { address, amend, go, linked } from "../address.js";
import { slidePath, url } from "../api.js";
import { brief, el, fill, percent } from "../dom.js";
import { activeSort, flagBadges, isExcluded, remarksOf, shownColumns } from "./rows.js";

const ROW_HEIGHT = 64; // as .slide-row in cohort.css
const SPARE_ROWS = 6;
const SETTLED_MILLISECONDS = 60;
const LONG_NAME = 30;
const LONGEST_NAME = 64; // characters that three lines hold

/** The cells that are more than their column's text. */
const CELLS = {
  id: (row) => linked(el("a", { title: row.id }, thumbnail(row), slideName(row.id)), { slide: row.id }),
  status: (row) => el("span", { title: row.progress, className: `status ${row.status}` }, row.status),
  prediction: (row) =>
    el("div", {}, el("b", {}, brief(row.prediction)), row.remark && el("span.quiet", {}, ` ${row.remark}`)),
  confidence: (row) => row.confidence != null && [el("meter", { value: row.confidence }), percent(row.confidence)],
  warnings: (row) => {
    const remarks = remarksOf(row);
    return el(
      "div",
      { title: remarks },
      flagBadges(row),
      el(row.warnings.length ? "span.warning" : "span.quiet", {}, remarks),
    );
  },
};

const fetchedThumbnails = new Set();
let scrolled = {}; // Coming back from a slide finds the table where it was.

/** Return the table's element, and `show`, which lists these rows in it. */
export function slideTable(signal) {
  const head = el("tr");
  const body = el("tbody");
  const table = el("table", {}, el("thead", {}, head), body);
  const element = el("div.scroller", { tabIndex: -1 }, table);
  const spaceAbove = el("tr.spacer");
  const spaceBelow = el("tr.spacer");
  let rows = [];
  let columns = [];
  let lines = new Map(); // the element of each row in sight

  function draw(top = element.scrollTop) {
    const first = Math.max(0, Math.min(Math.floor(top / ROW_HEIGHT), rows.length) - SPARE_ROWS);
    const inSight = rows.slice(first, first + Math.ceil(innerHeight / ROW_HEIGHT) + 2 * SPARE_ROWS);
    const wanted = new Map(inSight.map((row) => [row, lines.get(row) ?? tableLine(row, columns)]));
    for (const [row, line] of lines) {
      if (!wanted.has(row)) line.remove();
    }
    // Rows that stay are not touched, so that one keeps its focus.
    let previous = spaceAbove;
    for (const line of wanted.values()) {
      if (!line.parentNode) previous.after(line);
      previous = line;
    }
    lines = wanted;
    spaceAbove.style.height = `${first * ROW_HEIGHT}px`;
    spaceBelow.style.height = `${(rows.length - first - inSight.length) * ROW_HEIGHT}px`;
  }

  function show(listed) {
    const { run, find, only, sort } = address();
    const list = JSON.stringify([run, find, only, sort]);
    if (list !== scrolled.list) scrolled = { list, top: 0 };
    rows = listed;
    lines = new Map();
    columns = shownColumns();
    element.hidden = !rows.length;
    const longestName = rows.reduce((longest, row) => Math.max(longest, row.id.length), 0);
    table.style.setProperty("--longest-name", `${longestName}ch`);
    fill(head, columns.map(heading));
    fill(body, spaceAbove, spaceBelow);
    draw(scrolled.top);
    element.scrollTop = scrolled.top;
  }

  function onScroll() {
    scrolled.top = element.scrollTop;
    draw();
  }

  element.addEventListener("scroll", onScroll, { signal });
  addEventListener("resize", () => draw(), { signal });
  return { element, show };
}

function heading({ key, title }) {
  const { column, descending } = activeSort();
  const cell = el(`th.${key}`);
  if (column.key === key) cell.ariaSort = descending ? "descending" : "ascending";
  const sort = cell.ariaSort === "ascending" ? `-${key}` : key;
  return fill(cell, el("button", { onclick: () => amend({ sort }) }, title));
}

function tableLine(row, columns) {
  function onclick(event) {
    const isSelectingText = getSelection().toString() !== "";
    if (!event.target.closest("a") && !isSelectingText) go({ slide: row.id });
  }
  const cells = columns.map(({ key, text }) =>
    el(`td.${key}`, {}, key in CELLS ? CELLS[key](row) : el("div", { title: text(row) ?? "" }, text(row))),
  );
  return el(isExcluded(row) ? "tr.slide-row.left-out" : "tr.slide-row", { onclick }, cells);
}

/** A name wraps, and is not cut. What follows a long one's first dot, such as TCGA's file id, is in small print. */
export function slideName(id) {
  const dot = id.indexOf(".");
  if (id.length > LONG_NAME && id.length <= LONGEST_NAME && dot > 0) {
    return el("span.name", {}, id.slice(0, dot), el("small", {}, id.slice(dot)));
  }
  return el(id.length > LONGEST_NAME ? "span.name.very-long" : "span.name", {}, id);
}

/** It is fetched only if its row stays in sight, and not for each row that a fast scroll passes. */
function thumbnail({ id, version }) {
  if (!version) return el("span.thumbnail");
  const image = el("img.thumbnail", { alt: "" });
  const source = url(slidePath(id, "thumbnail.jpg"), { version });
  function load() {
    image.src = source;
    fetchedThumbnails.add(source);
  }
  if (fetchedThumbnails.has(source)) load();
  else setTimeout(() => image.isConnected && load(), SETTLED_MILLISECONDS);
  return image;
}
