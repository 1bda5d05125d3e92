// The cohort page: what the run predicts and how well, the latest jobs, the review so far, and the table.

import { address, amend } from "../address.js";
import { count, el, fill, notice } from "../dom.js";
import { howToApply } from "../review.js";
import { shared } from "../shared.js";
import { activeFilter, isUsable, listedRows, offeredFilters } from "./rows.js";
import { slideTable } from "./table.js";

export function cohortPage(signal) {
  const summary = el("div.summary");
  const jobs = el("div.jobs");
  const review = el("div.review");
  const chips = el("div.chips");
  const filterHelp = el("p.filter-help.quiet.fine");
  const message = el("div.message");
  const table = slideTable(signal);
  const search = el("input", { type: "search", placeholder: "Search the table", ariaLabel: "Search" });
  search.oninput = () => amend({ find: search.value || null });

  function update() {
    const { cohort, problem } = shared;
    const rows = cohort ? listedRows() : [];
    const { find = "" } = address();
    if (search.value !== find) search.value = find;
    fill(chips, cohort && filterChips(cohort.slides));
    fill(filterHelp, cohort && activeFilter()?.help);
    fill(review, reviewSoFar());
    table.show(rows);
    message.hidden = rows.length > 0;
    fill(message, problem ? notice(problem, "bad") : whyNothingIsListed(cohort));
  }

  shared.watch(["cohort"], signal, () => fill(summary, shared.cohort && describeCohort(shared.cohort)));
  shared.watch(["cohort", "review"], signal, update);
  shared.watch(["folder", "cohort"], signal, () => fill(jobs, shared.folder.jobs.map(describeJob)));
  const tools = el("div.tools", {}, search, chips, filterHelp);
  return { element: el("div.cohort", {}, summary, jobs, review, tools, message, table.element), update };
}

function describeCohort({ run, slides }) {
  const heading = el("h1", {}, cohortSize(slides));
  if (!run) return heading;
  const warnings = run.warnings.map((text) => notice(text));
  return [
    heading,
    el("p.target", {}, `${run.aggregator} predicts `, el("b", {}, run.target)),
    run.score?.mean != null && describeScore(run.score, run.unseen),
    warnings.length > 0 &&
      el("details", {}, el("summary", {}, `${count(warnings.length, "warning")} about this run`), warnings),
  ];
}

/** Patients are counted only when every slide's is known. */
function cohortSize(slides) {
  const size = count(slides.length, "slide");
  if (!slides.length || slides.some((row) => !row.patient)) return size;
  return `${size} of ${count(new Set(slides.map((row) => row.patient)).size, "patient")}`;
}

function describeScore({ title, mean, interval }, unseen) {
  const range = interval?.[0] == null ? "" : ` (95% CI ${interval[0].toFixed(3)} to ${interval[1].toFixed(3)})`;
  return el("p", {}, el("b", {}, `${title} ${mean.toFixed(3)}`), `${range} on ${unseen}`);
}

function filterChips(slides) {
  const active = activeFilter();
  const tally = (rows) => el("b", {}, ` ${rows.length.toLocaleString("en")}`);
  const all = el("button.chip", { ariaPressed: !active, onclick: () => amend({ only: null }) }, "All", tally(slides));
  const chips = offeredFilters().map((filter) => {
    if (!isUsable(filter)) return el("button.chip", { disabled: true, title: filter.lacking }, filter.title);
    const properties = {
      ariaPressed: filter === active,
      title: filter.help,
      onclick: () => amend({ only: filter.key }),
    };
    return el("button.chip", properties, filter.title, tally(slides.filter(filter.test)));
  });
  return [all, chips];
}

function whyNothingIsListed(cohort) {
  if (!cohort) return el("p.working", {}, "Reading the results…");
  if (!cohort.slides.length) {
    const example = el("code", {}, "wsi-pipeline segment SLIDES");
    return [
      el("h2", {}, "No slides yet"),
      el("p", {}, "They appear here once a job has begun on them, such as ", example, "."),
    ];
  }
  const showAll = el("button", { onclick: () => amend({ find: null, only: null }) }, "Show all slides");
  return [el("h2", {}, "No slide matches"), showAll];
}

function describeJob(job) {
  const name = el("b", {}, job.command);
  const counts = job.progress.map(describeProgress).join(" · ");
  if (job.state === "running") {
    const current = job.progress.at(-1);
    const hasOtherSlides = shared.cohort?.run && current?.title === "Slides";
    return el(
      "p.notice.info",
      {},
      el("span.working", {}, name, ` has been running on ${job.host} since ${timeOf(job.started)}.`),
      current && el("progress", { max: current.total || 1, value: current.done }),
      counts,
      hasOtherSlides && el("button.small", { onclick: () => amend({ run: "" }) }, "Follow its slides"),
    );
  }
  const endings = {
    finished: `finished at ${timeOf(job.ended)}.`,
    stopped: `was stopped at ${timeOf(job.ended)}: ${job.reason}`,
    killed: `was stopped before its end, with no time to say why. It began at ${timeOf(job.started)}.`,
  };
  const isWell = job.state === "finished" && !job.progress.some(({ failed }) => failed);
  return el(isWell ? "p.quiet.fine" : "p.notice.warn", {}, el("span", {}, name, ` ${endings[job.state]} ${counts}`));
}

function describeProgress({ title, total, done, failed }) {
  const finished = `${title}: ${done.toLocaleString("en")} of ${total.toLocaleString("en")}`;
  return failed ? `${finished}, ${failed} failed` : finished;
}

/** The time of day, with the date unless it is today's. */
function timeOf(moment) {
  const date = new Date(moment);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

function reviewSoFar() {
  const { review } = shared;
  if (review?.problem) return howToApply();
  const parts = [];
  if (review?.excluded.size) parts.push(`${count(review.excluded.size, "slide")} excluded`);
  if (review?.withRegions.size) parts.push(`regions drawn on ${count(review.withRegions.size, "slide")}`);
  return parts.length > 0 && el("p", {}, el("b", {}, `Review: ${parts.join(", ")}. `), howToApply());
}
