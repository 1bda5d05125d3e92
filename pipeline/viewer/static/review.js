// The review, for both pages: loading it, saving changes to it, and saying how to apply it.
// A change that fails stays in a banner, whichever slide is shown by then, until it is saved or discarded.

import { ask } from "./api.js";
import { el, fill, notice } from "./dom.js";
import { shared } from "./shared.js";

/** Changes that the server has not confirmed, by their `subject`. One that failed has a `failure`. */
export const unsaved = new Map();

let queue = Promise.resolve();

/** Requests about the review go one at a time, so that an older answer never replaces a newer one. */
export function inTurn(request) {
  const answer = queue.then(request);
  queue = answer.catch(() => {});
  return answer;
}

export function loadReview() {
  return inTurn(async () => {
    const { excluded, regions, problem } = await ask("/api/review").catch((error) => ({ problem: error.message }));
    shared.set({ review: { excluded: new Map(excluded), withRegions: new Set(regions), problem } });
  });
}

/**
 * Save a change, which is {subject, description, send}. `send` makes the request.
 * A later change with the same subject takes the place of an earlier one that failed.
 */
export async function save(change) {
  unsaved.set(change.subject, change);
  try {
    await inTurn(change.send);
    change.failure = null;
    await loadReview();
    if (unsaved.get(change.subject) === change) unsaved.delete(change.subject);
  } catch (error) {
    change.failure = error.message;
  }
  showFailures();
}

function showFailures() {
  const failed = [...unsaved.values()].filter((change) => change.failure);
  fill(document.querySelector("#unsaved"), failed.map(failureBanner));
  shared.set({ review: shared.review }); // Panels show unsaved changes too.
}

function failureBanner(change) {
  function discard() {
    unsaved.delete(change.subject);
    showFailures();
  }
  return el(
    "p.notice.bad",
    {},
    el("span", {}, el("b", {}, `Not saved: ${change.description}. `), change.failure),
    el("button.small", { onclick: () => save(change) }, "Try again"),
    el("button.small", { onclick: discard }, "Discard"),
  );
}

export function howToApply() {
  const { review, cohort } = shared;
  if (review?.problem) return notice(review.problem, "bad");
  const code = (text) => el("code", {}, text);
  const commands = cohort?.run?.kind === "predict" ? code("predict") : [code("run"), " or ", code("train")];
  return el("span.apply", {}, "To apply the review, add ", code("--review"), " to your ", commands, " command.");
}
