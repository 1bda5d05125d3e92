// Drawing regions to exclude and examples for `select`, listing them, removing them, and undoing either.

import { address } from "../address.js";
import { ask, slidePath } from "../api.js";
import { count, el, fill, notice } from "../dom.js";
import { inTurn, save } from "../review.js";
import { shared } from "../shared.js";
import { Grid } from "./grid.js";
import { onKeys } from "./keys.js";

const SKETCH_STEP = 2; // screen pixels
const NOUNS = { regions: "region", examples: "example" }; // by the kind's name in the server's addresses
const DRAGGING = "Drag around it (Esc cancels)";

let exampleClass = "tumour"; // It lasts from slide to slide.

export class RegionTools {
  /** The kind that is being drawn, or null. */
  #drawing = null;
  #sketch = null;
  /** For each change so far, {title, revert}. */
  #history = [];
  #listed;

  /** The tools go into `element`, and draw on the SlideView. */
  constructor(element, id, view, signal) {
    this.id = id;
    this.stage = view.stage;
    this.overlay = view.overlay;
    this.signal = signal;
    this.query = { run: address().run }; // A change may be sent when the address has moved on.
    this.drawButton = el("button", { onclick: () => this.#toggleDrawing("regions") });
    this.exampleButton = el("button.example", { onclick: () => this.#toggleDrawing("examples") });
    this.undoButton = el("button.undo", { title: "Key: Ctrl+Z", hidden: true, onclick: () => this.#undo() });
    this.list = el("div");
    this.exampleList = el("div.examples");
    fill(
      element,
      el("div.chips", {}, this.drawButton, this.undoButton),
      this.list,
      el("div.chips.example", {}, this.exampleButton, classField()),
      this.exampleList,
    );
    this.setDrawing(null);
    this.#followPointer();
    onKeys({ "ctrl+z": () => this.#undo() }, signal);
    shared.watch(["review"], signal, () => this.#load());
  }

  get isDrawing() {
    return Boolean(this.#drawing);
  }

  /** Start to draw "regions" or "examples", or with neither stop. */
  setDrawing(kind) {
    this.#drawing = kind;
    this.drawButton.ariaPressed = kind === "regions";
    this.drawButton.textContent = kind === "regions" ? DRAGGING : "Draw a region to exclude";
    this.exampleButton.ariaPressed = kind === "examples";
    this.exampleButton.textContent = kind === "examples" ? DRAGGING : "Draw an example of";
    this.stage.viewer.element.classList.toggle("drawing", this.isDrawing);
    this.#setSketch(null);
  }

  #toggleDrawing(kind) {
    this.setDrawing(this.#drawing === kind ? null : kind);
  }

  #setSketch(points) {
    this.#sketch = points;
    this.overlay.set({ sketch: points });
  }

  #followPointer() {
    const { stage } = this;
    stage.on("canvas-press", ({ position }) => {
      if (this.isDrawing) this.#setSketch([stage.onSlide(position)]);
    });
    stage.on("canvas-drag", (event) => {
      if (!this.#sketch) return;
      event.preventDefaultAction = true; // The slide stays still.
      const [x, y] = stage.onSlide(event.position);
      const [lastX, lastY] = this.#sketch.at(-1);
      if (Math.hypot(x - lastX, y - lastY) * stage.sight.scale >= SKETCH_STEP)
        this.#setSketch([...this.#sketch, [x, y]]);
    });
    stage.on("canvas-release", () => {
      if (this.#sketch?.length >= 3) {
        const outline = this.#sketch.map((point) => point.map(Math.round));
        this.#add(this.#drawing, outline);
        this.setDrawing(null);
      } else if (this.#sketch) {
        this.#setSketch(null);
      }
    });
  }

  #request(path, options) {
    return ask(slidePath(this.id, path), { ...options, query: this.query });
  }

  #save(description, send) {
    save({ subject: Symbol(description), description: `${description} on ${this.id}`, send });
  }

  #add(kind, outline) {
    const noun = NOUNS[kind];
    const body = kind === "examples" ? { outline, example_of: exampleClass } : { outline };
    this.#save(`a new ${noun}`, async () => {
      const { id, number } = await this.#request(kind, { method: "POST", body });
      this.#remember(`drawing ${noun} ${number}`, () => this.#request(`${kind}/${id}`, { method: "DELETE" }));
    });
  }

  #remove(kind, { id, number }) {
    const title = `removing ${NOUNS[kind]} ${number}`;
    this.#save(title, async () => {
      const { feature } = await this.#request(`${kind}/${id}`, { method: "DELETE" });
      if (!feature) return; // It was gone already, as after a click in another tab.
      this.#remember(title, () => this.#request(kind, { method: "PUT", body: feature }));
    });
  }

  #remember(title, revert) {
    this.#history.push({ title, revert });
    this.#showUndo();
  }

  #undo() {
    const last = this.#history.pop();
    if (last) this.#save(`undoing ${last.title}`, last.revert);
    this.#showUndo();
  }

  #showUndo() {
    const last = this.#history.at(-1);
    this.undoButton.hidden = !last;
    this.undoButton.textContent = last ? `Undo ${last.title}` : "";
  }

  async #load() {
    const { signal } = this;
    try {
      const read = (kind) => inTurn(() => this.#request(kind, { signal }));
      const [excluded, examples] = await Promise.all([read("regions"), read("examples")]);
      if (!signal.aborted) this.#show(excluded, examples.regions);
    } catch (error) {
      this.#listed = null;
      if (!signal.aborted) fill(this.list, notice(error.message, "bad"));
    }
  }

  /** `removed` has the tiles that the regions remove together, and is null until the slide has been tiled. */
  #show({ regions, removed, tiles }, examples) {
    const listed = JSON.stringify([regions, tiles, examples]);
    if (listed === this.#listed) return; // The buttons stay, so that a click that is under way is not lost.
    this.#listed = listed;
    const grid = removed && new Grid(removed);
    this.overlay.set({ regions, examples, removed: grid });
    const lines = regions.map((region) => this.#line("regions", region));
    fill(
      this.list,
      regions.length > 0 && [el("ul", {}, lines), el("p.removed.fine", {}, describeRemoved(grid, tiles))],
    );
    const exampleLines = examples.map((example) => this.#line("examples", example));
    const command = el("code", {}, "select --name CLASS");
    const advice = el("p.quiet.fine", {}, "To find the like in every slide, run ", command, ".");
    fill(this.exampleList, examples.length > 0 && [el("ul", {}, exampleLines), advice]);
  }

  #line(kind, region) {
    const { stage } = this;
    const name = `${kind === "examples" ? region.class : "Region"} ${region.number}`;
    const visit = () => stage.show(stage.around(region.extent, 2));
    return el(
      "li",
      {},
      el("button.plain", { title: "Go to it", onclick: visit }, name),
      el("span.quiet", {}, region.tiles !== null && count(region.tiles, "tile")),
      el("button.small", { onclick: () => this.#remove(kind, region) }, `Remove ${NOUNS[kind]} ${region.number}`),
    );
  }
}

/** Return the field that says what the next example is of. */
function classField() {
  const field = el("input", { type: "text", maxLength: 60, value: exampleClass, ariaLabel: "Class of the example" });
  field.oninput = () => {
    exampleClass = field.value;
  };
  field.onkeydown = (event) => {
    if (!event.isComposing && (event.key === "Enter" || event.key === "Escape")) field.blur();
  };
  return field;
}

function describeRemoved(removed, tiles) {
  if (!removed) return "This slide has no tiles yet. Those that the regions touch will be left out.";
  if (!removed.length) return "No tile will be left out.";
  return `${removed.length.toLocaleString("en")} of ${count(tiles, "tile")} will be left out: the crossed ones.`;
}
