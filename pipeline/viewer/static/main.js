// The entry point: chooses the page for the address, runs the header, and polls the server for changes.

import { address, addressToShare, amend, go, linked } from "./address.js";
import { ask } from "./api.js";
import { cohortPage } from "./cohort/page.js";
import { el, fill } from "./dom.js";
import { loadReview } from "./review.js";
import { shared } from "./shared.js";
import { slidePage } from "./slide/page.js";

const POLL_MILLISECONDS = 2500;
const trouble = document.querySelector("#trouble");
const runChoice = document.querySelector("#run");

/** The open page, with its run, its slide, and the controller that tells it when it is left. */
let shown = {};

function route() {
  const { run, slide } = address();
  if (run === undefined) {
    amend({ run: shared.folder.first });
    return;
  }
  if (run !== shown.run) {
    shown.leaving?.abort();
    shared.set({ cohort: null, problem: null });
    loadCohort();
  }
  if (run !== shown.run || slide !== shown.slide) open(run, slide);
  shown.page.update();
}

function open(run, slide) {
  shown.leaving?.abort();
  const leaving = new AbortController();
  const page = slide === undefined ? cohortPage(leaving.signal) : slidePage(slide, leaving.signal);
  shown = { run, slide, page, leaving };
  fill(document.querySelector("main"), page.element);
  runChoice.value = run;
  document.title = `${slide ?? shared.folder.name} – wsi-pipeline`;
}

async function loadCohort() {
  const { run } = address();
  const answer = await ask("/api/cohort").then(
    (cohort) => ({ cohort, problem: null }),
    (error) => ({ cohort: null, problem: error.message }),
  );
  if (run !== address().run) return;
  const retrained = shared.cohort && shared.cohort.run?.key !== answer.cohort?.run?.key;
  shared.set(answer);
  if (retrained) {
    open(run, shown.slide);
    shown.page.update();
  }
}

function showFolder({ name, runs }) {
  const comparisons = new Set(runs.map((run) => run.comparison));
  const groups = [...comparisons].map((comparison) => {
    const options = runs.filter((run) => run.comparison === comparison).map(runOption);
    return comparison ? el("optgroup", { label: `Compared in ${comparison}` }, options) : options;
  });
  fill(runChoice, groups, el("option", { value: "" }, "None: the slides alone"));
  runChoice.value = address().run;
  document.querySelector("#run-choice").hidden = !runs.length;
  document.querySelector("#folder").textContent = name;
}

function runOption({ name, kind }) {
  return el("option", { value: name }, kind === "predict" ? `${name} (new slides)` : name);
}

async function poll() {
  try {
    const before = shared.folder;
    const folder = await ask("/api/folder");
    trouble.hidden = true;
    shared.set({ folder });
    const resultsChanged = folder.results_version !== before?.results_version;
    if (resultsChanged) showFolder(folder);
    if (folder.review_version !== before?.review_version || shared.review?.problem) loadReview();
    if (!before) {
      addEventListener("hashchange", route);
      route();
    } else if (resultsChanged || (!shown.run && before.jobs.some((job) => job.state === "running"))) {
      await loadCohort();
    }
  } catch (error) {
    fill(trouble, error.message);
    trouble.hidden = false;
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

/** The link is shown as well, since a browser may keep a page from the clipboard. */
async function copyLink() {
  shown.page?.recordView?.();
  const panel = document.querySelector("#link");
  const field = panel.querySelector("input");
  field.value = addressToShare(shared.folder?.token);
  const copied = await navigator.clipboard.writeText(field.value).then(
    () => true,
    () => false,
  );
  panel.querySelector("b").textContent = copied ? "Copied." : "Copy this address.";
  panel.showPopover();
  if (!copied) field.select();
}

history.replaceState(null, "", `/${location.hash}`); // The token is in a cookie by now, and stays out of bookmarks.
linked(document.querySelector("#home"), { slide: null });
document.querySelector("#copy-link").onclick = copyLink;
runChoice.onchange = () => {
  go({ run: runChoice.value, for: null, tile: null });
  runChoice.blur();
};
poll();
