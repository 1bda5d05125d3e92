// The cohort page: a summary, any running job, the review so far, and the table.

import { address, amend } from "../address.js";
import { reviewCommands } from "../commands.js";
import { count, el, fill, notice } from "../dom.js";
import { FILTERS, listedRows } from "../rows.js";
import { shared } from "../shared.js";
import { slideTable } from "./table.js";

const SLIDE_JOBS = ["run", "segment", "tile", "extract", "predict"];

export function cohortPage(signal) {
  const [summary, jobs, review, chips] = ["div.summary", "div.jobs", "details.review", "div.chips"].map((each) =>
    el(each),
  );
  const search = el("input", {
    type: "search",
    placeholder: "Search slides, patients and labels",
    ariaLabel: "Search",
  });
  search.oninput = () => amend({ find: search.value || null });
  const [table, message] = [slideTable(signal), el("div.message")];

  function update() {
    const { cohort, problem } = shared;
    const rows = cohort ? listedRows() : [];
    if (search.value !== (address().find ?? "")) search.value = address().find ?? "";
    fill(summary, cohort && describe(cohort));
    fill(chips, cohort && filterChips(cohort.slides));
    table.show(rows);
    message.hidden = rows.length > 0;
    fill(message, problem ? notice(problem, "bad") : nothingListed(cohort));
    showReview(review);
  }

  shared.watch(["cohort", "review"], signal, update);
  shared.watch(["folder", "cohort"], signal, () => fill(jobs, shared.folder.jobs.map(progress)));
  const tools = el("div.tools", {}, search, chips);
  return { element: el("div.cohort", {}, summary, jobs, review, tools, message, table.element), update };
}

function describe({ run, slides }) {
  const patients = new Set(slides.map((row) => row.patient).filter(Boolean)).size;
  const size = count(slides.length, "slide") + (patients ? ` of ${count(patients, "patient")}` : "");
  const { title, mean, interval } = run?.score ?? {};
  const range = interval?.[0] == null ? "" : ` (95% CI ${interval.map((end) => end.toFixed(3)).join(" to ")})`;
  const warnings = run?.warnings.map((text) => notice(text)) ?? [];
  return [
    el("h1", {}, size),
    mean != null && el("p", {}, el("b", {}, `${title} ${mean.toFixed(3)}`), `${range} on ${run.unseen}`),
    warnings.length > 0 &&
      el("details", {}, el("summary", {}, `${count(warnings.length, "warning")} about this run`), warnings),
  ];
}

function filterChips(slides) {
  const { only = null } = address();
  const chip = (key, { title, test, flag, help = "", lacking }) => {
    const measured = !flag || slides.some((row) => row[flag] != null);
    const properties = {
      ariaPressed: key === only,
      disabled: !measured,
      title: measured ? help : lacking,
      onclick: () => amend({ only: key }),
    };
    return el(
      "button.chip",
      properties,
      title,
      measured && el("b", {}, ` ${slides.filter(test).length.toLocaleString("en")}`),
    );
  };
  const predicted = slides.some((row) => "prediction" in row);
  const offered = Object.entries(FILTERS).filter(([, { flag }]) => predicted || !flag);
  return [chip(null, { title: "All", test: () => true }), offered.map(([key, filter]) => chip(key, filter))];
}

function nothingListed(cohort) {
  if (!cohort) return el("p.working", {}, "Reading the results…");
  if (!cohort.slides.length)
    return [
      el("h2", {}, "No slides yet"),
      el(
        "p",
        {},
        "They appear here once a job has begun on them, such as ",
        el("code", {}, "wsi-pipeline segment SLIDES"),
        ".",
      ),
    ];
  return [
    el("h2", {}, "No slide matches"),
    el("button", { onclick: () => amend({ find: null, only: null }) }, "Show all slides"),
  ];
}

function progress({ job, host, started }) {
  const since = new Date(started).toLocaleTimeString([], { timeStyle: "short" });
  const text = el("span.working", {}, el("b", {}, job), ` has been running on ${host} since ${since}.`);
  if (!SLIDE_JOBS.includes(job) || !shared.cohort) return el("p.notice.info", {}, text);
  if (shared.cohort.run)
    return el(
      "p.notice.info",
      {},
      text,
      el("button.small", { onclick: () => amend({ run: "" }) }, "Follow its slides"),
    );
  const { slides } = shared.cohort;
  const done = slides.filter((row) => !["pending", "partial"].includes(row.status)).length;
  return el(
    "p.notice.info",
    {},
    text,
    el("progress", { max: slides.length || 1, value: done }),
    `${done} of ${count(slides.length, "slide")} finished`,
  );
}

function showReview(details) {
  const { review, excluded } = shared;
  details.hidden = !shared.cohort || !(review?.problem || review?.commands.length);
  if (details.hidden) return;
  const made = [
    excluded.size && `${count(excluded.size, "slide")} excluded`,
    review.regions?.length && `regions drawn on ${count(review.regions.length, "slide")}`,
  ];
  const title = review.problem
    ? "The review cannot be read"
    : `Your review: ${made.filter(Boolean).join(", ")}. How to apply it`;
  fill(details, el("summary", {}, title), reviewCommands(review));
}
