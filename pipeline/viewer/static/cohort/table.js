// The table of slides. Only the rows in sight exist, so its length costs nothing.

import { address, amend, go, linked } from "../address.js";
import { ofSlide, url } from "../api.js";
import { brief, el, fill, percent } from "../dom.js";
import { flags } from "../rows.js";
import { shared } from "../shared.js";

const ROW_HEIGHT = 64;
const SPARE_ROWS = 6;
const SETTLED_MILLISECONDS = 60;

const COLUMNS = [
  {
    key: "id",
    title: "Slide",
    cell: (row) => linked(el("a", { title: row.id }, thumbnail(row), el("span", {}, row.id)), { slide: row.id }),
  },
  { key: "patient", title: "Patient", cell: (row) => row.patient },
  {
    key: "status",
    title: "Status",
    cell: (row) => el("span", { title: row.progress, className: `status ${row.status}` }, row.status),
  },
  { key: "area", title: "Tissue, mm²", cell: (row) => brief(row.area) },
  { key: "tiles", title: "Tiles", cell: (row) => row.tiles?.toLocaleString("en") },
  { key: "truth", title: "Truth", cell: (row) => brief(row.truth) },
  {
    key: "prediction",
    title: "Prediction",
    cell: (row) => [el("b", {}, brief(row.prediction)), row.remark && el("span.quiet", {}, ` ${row.remark}`)],
  },
  {
    key: "confidence",
    title: "Confidence",
    cell: (row) => row.confidence != null && [el("meter", { value: row.confidence }), percent(row.confidence)],
  },
  { key: "warnings", title: "Warnings", cell: remarks },
];

const fetched = new Set();
let scrolled = {}; // Coming back from a slide finds the table where it was.

export function slideTable(signal) {
  const [head, body] = [el("tr"), el("tbody")];
  const element = el("div.scroller", { tabIndex: -1 }, el("table", {}, el("thead", {}, head), body));
  const [above, below] = [el("tr.spacer"), el("tr.spacer")];
  let [rows, columns, built] = [[], [], new Map()];

  function draw(top = element.scrollTop) {
    const first = Math.max(0, Math.min(Math.floor(top / ROW_HEIGHT), rows.length) - SPARE_ROWS);
    const inSight = rows.slice(first, first + Math.ceil(innerHeight / ROW_HEIGHT) + 2 * SPARE_ROWS);
    const wanted = new Map(inSight.map((row) => [row, built.get(row) ?? line(row, columns)]));
    for (const [row, old] of built) if (!wanted.has(row)) old.remove();
    // Rows that stay are not touched, so that one keeps its focus.
    let before = above;
    for (const each of wanted.values()) {
      if (!each.parentNode) before.after(each);
      before = each;
    }
    built = wanted;
    above.style.height = `${first * ROW_HEIGHT}px`;
    below.style.height = `${(rows.length - first - inSight.length) * ROW_HEIGHT}px`;
  }

  function show(listed) {
    const { run, find, only, sort } = address();
    const list = JSON.stringify([run, find, only, sort]);
    if (list !== scrolled.list) scrolled = { list, top: 0 };
    [rows, built] = [listed, new Map()];
    columns = COLUMNS.filter(({ key }) => shared.cohort?.slides.some((row) => row[key] != null));
    element.hidden = !rows.length;
    fill(head, columns.map(heading));
    fill(body, above, below);
    draw(scrolled.top);
    element.scrollTop = scrolled.top;
  }

  element.addEventListener("scroll", () => draw((scrolled.top = element.scrollTop)), { signal });
  addEventListener("resize", () => draw(), { signal });
  return { element, show };
}

function heading({ key, title }) {
  const { sort = "id" } = address();
  const ariaSort = { [key]: "ascending", [`-${key}`]: "descending" }[sort] ?? null;
  return el(
    `th.${key}`,
    { ariaSort },
    el("button", { onclick: () => amend({ sort: sort === key ? `-${key}` : key }) }, title),
  );
}

function line(row, columns) {
  const onclick = (event) => event.target.closest("a") || getSelection().toString() || go({ slide: row.id });
  const cells = columns.map(({ key, cell }) => el(`td.${key}`, {}, cell(row)));
  return el(shared.excluded.has(row.id) ? "tr.slide-row.left-out" : "tr.slide-row", { onclick }, cells);
}

function remarks(row) {
  const drawn = shared.review?.regions?.includes(row.id) && el("span.flag", {}, "region excluded");
  const text = [shared.excluded.get(row.id), ...row.warnings, row.progress].filter(Boolean).join(" · ");
  return el(
    "div",
    { title: text },
    flags(row),
    drawn,
    el(row.warnings.length ? "span.warning" : "span.quiet", {}, text),
  );
}

/** It is fetched only if its row stays in sight, and not for each row that a fast scroll passes. */
function thumbnail({ id, version }) {
  if (!version) return el("span.thumbnail");
  const [image, source] = [el("img.thumbnail", { alt: "" }), url(ofSlide(id, "thumbnail.jpg"), { version })];
  const load = () => fetched.add((image.src = source));
  if (fetched.has(source)) load();
  else setTimeout(() => image.isConnected && load(), SETTLED_MILLISECONDS);
  return image;
}
