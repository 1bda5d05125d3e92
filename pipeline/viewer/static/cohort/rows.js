// The table's columns and filters, and the rows that they leave. Next and Previous follow the same list.

import { address } from "../address.js";
import { brief, el, percent } from "../dom.js";
import { shared } from "../shared.js";

const alphabet = new Intl.Collator("en", { numeric: true });

/** `text` is all that a cell says, so it is what a search looks through. `order` is what the column sorts by. */
const COLUMNS = [
  { key: "id", title: "Slide", text: (row) => row.id },
  { key: "patient", title: "Patient", text: (row) => row.patient },
  { key: "status", title: "Status", text: (row) => row.status },
  { key: "area", title: "Tissue, mm²", text: (row) => brief(row.area) },
  { key: "tiles", title: "Tiles", text: (row) => row.tiles?.toLocaleString("en") },
  { key: "truth", title: "Truth", text: (row) => brief(row.truth), order: (row) => row.truth_order ?? row.truth },
  {
    key: "prediction",
    title: "Prediction",
    text: (row) => `${brief(row.prediction)} ${row.remark ?? ""}`,
    order: (row) => row.prediction_order ?? row.prediction,
  },
  { key: "confidence", title: "Confidence", text: (row) => (row.confidence == null ? "" : percent(row.confidence)) },
  {
    key: "warnings",
    title: "Warnings",
    text: (row) => [...flagsOf(row).map((flag) => flag.name), remarksOf(row)].join(" "),
    order: (row) => -(10 * row.warnings.length + flagsOf(row).length), // Warnings come before mere flags.
  },
];

/** A filter with a `flag` is about that field of a prediction, and is `lacking` in a run that does not measure it. */
const FILTERS = [
  {
    key: "mistakes",
    title: "Mistakes",
    flag: "mistake",
    get help() {
      return shared.cohort?.run?.mistake_rule;
    },
    lacking: "This run has no labels.",
    test: (row) => row.mistake,
  },
  {
    key: "doubtful",
    title: "Doubtful",
    flag: "doubtful",
    help: "The model cannot rule out another class.",
    lacking: "Only classes have a confidence.",
    test: (row) => row.doubtful,
  },
  {
    key: "unfamiliar",
    title: "Unfamiliar",
    flag: "unfamiliar",
    help: "The slide is unlike the training slides, so do not trust its prediction.",
    lacking: "This is measured only for new slides, by predict.",
    test: (row) => row.unfamiliar,
  },
  {
    key: "warnings",
    title: "Warnings",
    help: "The slide failed, has no tissue or has a warning.",
    test: (row) => row.warnings.length > 0,
  },
  {
    key: "reviewed",
    title: "Reviewed",
    help: "The review excludes the slide, or a region of it.",
    test: (row) => isExcluded(row) || shared.review?.withRegions.has(row.id),
  },
];

export function isExcluded(row) {
  return Boolean(shared.review?.excluded.has(row.id));
}

/** The columns in which some slide has a value. */
export function shownColumns() {
  return COLUMNS.filter(({ key }) => shared.cohort?.slides.some((row) => row[key] != null));
}

export function offeredFilters() {
  return FILTERS.filter((filter) => shared.cohort.run || !filter.flag);
}

export function isUsable({ flag }) {
  return !flag || shared.cohort.slides.some((row) => row[flag] != null);
}

/** The filter in the address, unless it is left over from another run and means nothing in this one. */
export function activeFilter() {
  const { only } = address();
  return FILTERS.find((filter) => filter.key === only && isUsable(filter));
}

/** The column that the address sorts by, if this run has it, and whether it descends. */
export function activeSort() {
  const { sort = "id" } = address();
  const column = shownColumns().find(({ key }) => sort === key || sort === `-${key}`);
  return column ? { column, descending: sort.startsWith("-") } : { column: COLUMNS[0], descending: false };
}

/** The slides that pass the filter and the search, in order. */
export function listedRows() {
  const filter = activeFilter();
  const terms = (address().find ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  let rows = shared.cohort.slides;
  if (filter) rows = rows.filter(filter.test);
  if (terms.length) rows = rows.filter((row) => hasAll(row, terms));
  return inOrder(rows);
}

function hasAll(row, terms) {
  const text = COLUMNS.map((column) => column.text(row)).join(" ");
  return terms.every((term) => text.toLowerCase().includes(term));
}

/** Rows with no value come last, whichever way the column is sorted. */
export function inOrder(rows) {
  const { column, descending } = activeSort();
  const valueOf = column.order ?? ((row) => row[column.key]);
  return rows.toSorted((first, second) => {
    const a = valueOf(first);
    const b = valueOf(second);
    if (a == null || b == null) return (a == null) - (b == null);
    const difference = typeof a === "number" ? a - b : alphabet.compare(a, b);
    return descending ? -difference : difference;
  });
}

/** What should catch the eye about a slide, each as {name, style, help}. */
function flagsOf(row) {
  const raised = FILTERS.filter((filter) => filter.flag && filter.test(row));
  const flags = raised.map(({ flag, help }) => ({ name: flag, style: flag, help }));
  if (row.seen) {
    flags.push({ name: "seen in training", style: "plain", help: "The model knows this patient, who is not scored." });
  }
  if (isExcluded(row)) {
    flags.push({ name: "excluded", style: "excluded", help: "The review excludes this slide." });
  }
  if (shared.review?.withRegions.has(row.id)) {
    flags.push({ name: "region excluded", style: "plain", help: "The review excludes a region of this slide." });
  }
  return flags;
}

export function flagBadges(row) {
  return flagsOf(row).map(({ name, style, help }) => el(`span.flag.${style}`, { title: help }, name));
}

/** The review's note, the slide's warnings and what is left to do, as one text. */
export function remarksOf(row) {
  return [shared.review?.excluded.get(row.id), ...row.warnings, row.progress].filter(Boolean).join(" · ");
}
