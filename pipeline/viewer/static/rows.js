// Which of the cohort's slides are listed, and in what order. Next and Previous follow the same list.

import { address } from "./address.js";
import { el } from "./dom.js";
import { shared } from "./shared.js";

export const FILTERS = {
  mistakes: {
    title: "Mistakes",
    flag: "mistake",
    help: "The prediction is wrong",
    lacking: "This run has no labels",
    test: (row) => row.mistake,
  },
  doubtful: {
    title: "Doubtful",
    flag: "doubtful",
    help: "The model cannot rule out another class",
    lacking: "Only classes have a confidence",
    test: (row) => row.doubtful,
  },
  unfamiliar: {
    title: "Unfamiliar",
    flag: "unfamiliar",
    help: "Unlike the training slides",
    lacking: "This is measured only for new slides, by predict",
    test: (row) => row.unfamiliar,
  },
  warnings: {
    title: "Warnings",
    help: "It failed, has no tissue or has a warning",
    test: (row) => row.warnings.length,
  },
  reviewed: {
    title: "Reviewed",
    help: "You excluded it, or a region of it",
    test: (row) => shared.excluded.has(row.id) || shared.review?.regions?.includes(row.id),
  },
};

const words = new Intl.Collator("en", { numeric: true });

export function listedRows(filtered = true) {
  const { find = "", only, sort = "id" } = address();
  const terms = find.toLowerCase().split(/\s+/).filter(Boolean);
  const passes = FILTERS[only]?.test ?? (() => true);
  const matches = (row) => {
    const text = [
      row.id,
      row.patient,
      row.status,
      row.truth,
      row.prediction,
      shared.excluded.get(row.id),
      ...row.warnings,
    ];
    return terms.every((term) => text.join(" ").toLowerCase().includes(term));
  };
  const rows = shared.cohort.slides.filter((row) => !filtered || (passes(row) && matches(row)));
  const [key, direction] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  const value = (row) => (key === "warnings" ? -flagCount(row) : (row[key] ?? null));
  return rows.sort((first, second) => {
    const [a, b] = [value(first), value(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (typeof a === "number" ? a - b : words.compare(a, b));
  });
}

const flagCount = (row) => Object.values(FILTERS).filter(({ test }) => test(row)).length;

/** What should catch the eye about a prediction. */
export function flags(row) {
  const raised = Object.values(FILTERS).filter(({ flag, test }) => flag && test(row));
  return [
    raised.map(({ flag, help }) => el(`span.flag.${flag}`, { title: help }, flag)),
    row.seen &&
      el("span.flag", { title: "This patient was in the training cohort, and is not scored" }, "seen in training"),
    shared.excluded.has(row.id) && el("span.flag.excluded", { title: shared.excluded.get(row.id) }, "excluded"),
  ];
}
