// The slide page's keyboard shortcuts.

import { el } from "../dom.js";

const HELP = [
  ["← →", "Previous and next slide"],
  ["+ − 0", "Zoom in, out and to fit"],
  ["Shift + arrows", "Move across the slide"],
  ["E A T G", "Evidence, attention, tissue and tiles"],
  ["F C S", "Focus, patterns and selection"],
  ["Hold H", "Hide all layers"],
  ["Ctrl + Z", "Undo a change to the regions"],
];

export function keyHelp() {
  const entries = HELP.map(([keys, action]) => [el("dt", {}, keys), el("dd", {}, action)]);
  return el("details.keys", {}, el("summary", {}, "Keys"), el("dl", {}, entries));
}

/** Bind actions to keys until the page is left. Keys are named as in "n", "shift+arrowleft" and "ctrl+z". */
export function onKeys(actions, signal) {
  function listener(event) {
    const action = actions[nameOf(event)];
    if (!action || event.altKey || isForAField(event)) return;
    event.preventDefault();
    action();
  }
  addEventListener("keydown", listener, { signal, capture: true });
}

function nameOf({ key, ctrlKey, metaKey, shiftKey }) {
  const name = key.toLowerCase();
  if (ctrlKey || metaKey) return shiftKey ? `ctrl+shift+${name}` : `ctrl+${name}`;
  return shiftKey && key.startsWith("Arrow") ? `shift+${name}` : name;
}

function isForAField({ target, key }) {
  return target.matches("input[type=text], select") || (target.matches("input[type=range]") && key.startsWith("Arrow"));
}
