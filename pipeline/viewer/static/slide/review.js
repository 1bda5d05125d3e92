// Excluding the slide, or regions of it. Each change is saved at once.

import { ask, ofSlide } from "../api.js";
import { reviewCommands } from "../commands.js";
import { el, fill, notice } from "../dom.js";
import { shared } from "../shared.js";

const TYPING_MILLISECONDS = 400;
const SKETCH_STEP = 4; // screen pixels

let saving = Promise.resolve(); // Changes reach the server in the order in which they were made.

export function reviewPanel(id, signal) {
  const [problem, regions, commands] = [el("div"), el("div"), el("div")];
  const box = el("input", { type: "checkbox" });
  const note = el("input.note", {
    type: "text",
    maxLength: 2000,
    placeholder: "Why? For example: out of focus",
    ariaLabel: "Note",
  });

  /** Make a change, which returns the review as it then is. */
  function save(change) {
    const saved = (review) => {
      fill(problem);
      shared.set({ review });
    };
    const failed = (error) => {
      fill(problem, notice(`Not saved. ${error.message}`, "bad"));
      box.checked = shared.excluded.has(id);
    };
    return (saving = saving.then(change).then(saved, failed));
  }

  let typing;
  function saveExclusion() {
    typing = clearTimeout(typing);
    const request = box.checked ? { method: "PUT", body: { note: note.value } } : { method: "DELETE" };
    save(() => ask(ofSlide(id, "exclusion"), request));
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
  note.onblur = () => typing && saveExclusion();
  note.onkeydown = (event) => ["Enter", "Escape"].includes(event.key) && note.blur();

  shared.watch(["review"], signal, () => {
    box.disabled = !shared.review;
    if (!typing && document.activeElement !== note) {
      box.checked = shared.excluded.has(id);
      Object.assign(note, { value: shared.excluded.get(id) ?? "", hidden: !box.checked });
    }
    fill(commands, reviewCommands(shared.review));
  });
  const element = el(
    "section.review",
    {},
    el("h2", {}, "Review"),
    el("label", {}, box, "Exclude this slide"),
    note,
    regions,
    problem,
    commands,
  );
  return { element, enableRegions: (stage, overlay) => regionTools(regions, id, stage, overlay, save, signal) };
}

function regionTools(element, id, stage, overlay, save, signal) {
  const [list, draw] = [el("div.chips"), el("button", { onclick: () => setDrawing(!tools.drawing) })];
  const tools = { drawing: false, stop: () => setDrawing(false) };
  let sketch = null;

  function setDrawing(drawing) {
    tools.drawing = draw.ariaPressed = drawing;
    draw.textContent = drawing ? "Drag around the region (Esc cancels)" : "Draw a region to exclude";
    stage.viewer.element.classList.toggle("drawing", drawing);
    overlay.set({ sketch: (sketch = null) });
  }

  function show({ regions }) {
    if (signal.aborted) return;
    overlay.set({ regions });
    const remove = (number) => change(`regions/${number}`, { method: "DELETE" });
    fill(
      list,
      regions.map((_, number) => el("button.chip", { onclick: () => remove(number) }, `Remove region ${number + 1}`)),
    );
  }

  function change(path, request) {
    list.inert = true; // The regions' numbers may be about to change.
    save(() =>
      ask(ofSlide(id, path), request)
        .then(show)
        .then(() => ask("/api/review")),
    ).then(() => (list.inert = false));
  }

  stage.on("canvas-press", ({ position }) => tools.drawing && (sketch = [stage.onSlide(position)]));
  stage.on("canvas-drag", (event) => {
    if (!sketch) return;
    event.preventDefaultAction = true;
    const [point, last] = [stage.onSlide(event.position), sketch.at(-1)];
    if (Math.hypot(point[0] - last[0], point[1] - last[1]) * stage.sight.scale >= SKETCH_STEP) sketch.push(point);
    overlay.set({ sketch });
  });
  stage.on("canvas-release", () => {
    if (!(sketch?.length >= 3)) return overlay.set({ sketch: (sketch = null) });
    change("regions", { method: "POST", body: { outline: sketch.map((point) => point.map(Math.round)) } });
    setDrawing(false);
  });
  setDrawing(false);
  fill(element, draw, list);
  ask(ofSlide(id, "regions"), { signal }).then(
    show,
    (error) => signal.aborted || fill(list, notice(error.message, "bad")),
  );
  return tools;
}
