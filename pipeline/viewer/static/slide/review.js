// The side panel's Review section: excluding the slide, with a note. Each change is saved at once.

import { address } from "../address.js";
import { ask, slidePath } from "../api.js";
import { el, fill } from "../dom.js";
import { howToApply, save, unsaved } from "../review.js";
import { shared } from "../shared.js";

const TYPING_MILLISECONDS = 400;

/** Return the section, and the element within it that takes the tools for regions. */
export function reviewPanel(id, signal) {
  const query = { run: address().run }; // A change may be sent when the address has moved on.
  const subject = `exclusion of ${id}`;
  const box = el("input", { type: "checkbox" });
  const note = el("input.note", {
    type: "text",
    maxLength: 2000,
    placeholder: "Why? For example: out of focus",
    ariaLabel: "Note",
  });
  const regions = el("div.regions");
  const advice = el("div.quiet.fine");
  let typing = null; // a timer, while there is text that has not been sent

  function saveExclusion() {
    clearTimeout(typing);
    typing = null;
    const text = box.checked ? note.value : undefined;
    const request = box.checked ? { method: "PUT", body: { note: text } } : { method: "DELETE" };
    const send = () => ask(slidePath(id, "exclusion"), { ...request, query, keepalive: true });
    save({ subject, description: describeChange(id, text), note: text, send });
  }

  function finishTyping() {
    if (typing) saveExclusion();
  }

  box.onchange = () => {
    saveExclusion();
    note.hidden = !box.checked;
    note.focus();
  };
  note.oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(saveExclusion, TYPING_MILLISECONDS);
  };
  note.onkeydown = (event) => {
    if (!event.isComposing && (event.key === "Enter" || event.key === "Escape")) note.blur();
  };
  note.onblur = finishTyping;
  signal.addEventListener("abort", finishTyping);
  addEventListener("beforeunload", finishTyping, { signal });

  shared.watch(["review", "cohort"], signal, () => {
    box.disabled = !shared.review;
    fill(advice, howToApply());
    if (typing || document.activeElement === note) return;
    const text = unsaved.has(subject) ? unsaved.get(subject).note : shared.review?.excluded.get(id);
    box.checked = text !== undefined;
    note.hidden = !box.checked;
    note.value = text ?? "";
  });
  const element = el(
    "section.review",
    {},
    el("h2", {}, "Review"),
    el("label", {}, box, "Exclude this slide"),
    note,
    regions,
    advice,
  );
  return { element, regions };
}

/** `note` is undefined if the slide is taken back in. */
function describeChange(id, note) {
  if (note === undefined) return `taking ${id} back in`;
  return note ? `excluding ${id}, with the note “${note}”` : `excluding ${id}`;
}
