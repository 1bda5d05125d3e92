// Back to the cohort, and on to the previous or next slide of its table.

import { go, linked } from "../address.js";
import { el, fill } from "../dom.js";
import { listedRows } from "../rows.js";
import { shared } from "../shared.js";

export function paging(id, signal) {
  const [bar, place] = [document.querySelector("#paging"), el("span.quiet")];
  const [previous, next] = [
    el("button", { title: "Key: ← or P" }, "‹ Previous"),
    el("button", { title: "Key: → or N" }, "Next ›"),
  ];
  previous.disabled = next.disabled = true;
  fill(bar, linked(el("a.button", {}, "All slides"), { slide: null }), previous, place, next);
  signal.addEventListener("abort", () => fill(bar));
  shared.watch(["cohort"], signal, () => {
    if (!shared.cohort) return;
    const listed = listedRows();
    const rows = listed.some((row) => row.id === id) ? listed : listedRows(false);
    const at = rows.findIndex((row) => row.id === id);
    place.textContent = at < 0 ? "" : `${(at + 1).toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
    for (const [button, row] of [
      [previous, rows[at - 1]],
      [next, rows[at + 1]],
    ]) {
      Object.assign(button, { disabled: !row, onclick: () => go({ slide: row.id }) });
    }
  });
  return { previous: () => previous.click(), next: () => next.click() };
}
