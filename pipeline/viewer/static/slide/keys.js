// The keyboard.

import { el } from "../dom.js";

const HELP = [
  ["← →", "Previous and next slide"],
  ["+ − 0", "Zoom in, out and to fit"],
  ["Shift + arrows", "Move across the slide"],
  ["E A T G", "Evidence, attention, tissue and tiles"],
  ["Hold H", "Hide all layers"],
];

export const keyHelp = () =>
  el(
    "details.keys",
    {},
    el("summary", {}, "Keys"),
    el(
      "dl",
      {},
      HELP.map(([keys, what]) => [el("dt", {}, keys), el("dd", {}, what)]),
    ),
  );

/** Keys are named as in "n", "arrowleft" and "shift+arrowleft". */
export function onKeys(actions, signal) {
  const listener = (event) => {
    const typing =
      event.target.matches("input[type=text], select") ||
      (event.target.matches("input[type=range]") && event.key.startsWith("Arrow"));
    if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
    const action = actions[(event.shiftKey && event.key.startsWith("Arrow") ? "shift+" : "") + event.key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    action();
  };
  addEventListener("keydown", listener, { signal, capture: true });
}
