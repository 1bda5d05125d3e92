// Chooses the page for the address, and keeps what both pages share up to date.

import { address, amend, go, linked } from "./address.js";
import { ask } from "./api.js";
import { cohortPage } from "./cohort/page.js";
import { el, fill } from "./dom.js";
import { slidePage } from "./slide/page.js";
import { shared } from "./shared.js";

const POLL_MILLISECONDS = 2500;
const [main, trouble, runChoice] = ["main", "#trouble", "#run"].map((each) => document.querySelector(each));
let shown = {};

function route() {
  const { run, slide } = address();
  if (run === undefined) return amend({ run: shared.folder.first });
  if (run !== shown.run) loadCohort(true);
  if (run !== shown.run || slide !== shown.slide) open(run, slide);
  shown.page.update();
}

function open(run, slide) {
  shown.leaving?.abort();
  const leaving = new AbortController();
  const page = slide === undefined ? cohortPage(leaving.signal) : slidePage(slide, leaving.signal);
  shown = { run, slide, page, leaving };
  fill(main, page.element);
  runChoice.value = run;
  document.title = `${slide ?? shared.folder.name} – wsi-pipeline`;
}

async function loadCohort(anew) {
  const { run } = address();
  if (anew) shared.set({ cohort: null, review: null, problem: null });
  const review = ask("/api/review").catch((error) => ({ problem: error.message }));
  const found = await ask("/api/cohort").then(
    (cohort) => ({ cohort, problem: null }),
    (error) => ({ cohort: null, problem: error.message }),
  );
  found.review = await review;
  if (run !== address().run) return;
  const retrained = shared.cohort && shared.cohort.run?.key !== found.cohort?.run?.key;
  shared.set(found);
  if (retrained) {
    open(run, shown.slide);
    shown.page.update();
  }
}

function showFolder({ name, runs }) {
  const option = (run) => el("option", { value: run.name }, run.name + (run.kind === "predict" ? " (new slides)" : ""));
  const groups = [...new Set(runs.map((run) => run.comparison))].map((comparison) => {
    const options = runs.filter((run) => run.comparison === comparison).map(option);
    return comparison ? el("optgroup", { label: `Compared in ${comparison}` }, options) : options;
  });
  fill(runChoice, groups, el("option", { value: "" }, "None: the latest job's slides")).value = address().run;
  document.querySelector("#run-choice").hidden = !runs.length;
  document.querySelector("#folder").textContent = name;
}

async function poll() {
  try {
    const [before, folder] = [shared.folder, await ask("/api/folder")];
    trouble.hidden = true;
    shared.set({ folder });
    if (folder.mark !== before?.mark) showFolder(folder);
    if (!before) {
      addEventListener("hashchange", route);
      route();
    } else if (folder.mark !== before.mark || (before.jobs.length && !shown.run)) {
      await loadCohort(false);
    }
  } catch (error) {
    fill(trouble, error.message).hidden = false;
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

history.replaceState(null, "", `/${location.hash}`); // The token is in a cookie by now, and stays out of bookmarks.
linked(document.querySelector("#home"), { slide: null });
runChoice.onchange = () => {
  go({ run: runChoice.value, for: null, tile: null });
  runChoice.blur();
};
poll();
