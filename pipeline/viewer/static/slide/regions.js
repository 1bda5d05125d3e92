// Drawing regions to exclude, listing them with the tiles that they remove, removing them, and undoing either.

import { address } from "../address.js";
import { ask, slidePath } from "../api.js";
import { count, el, fill, notice } from "../dom.js";
import { inTurn, save } from "../review.js";
import { shared } from "../shared.js";
import { Grid } from "./grid.js";
import { onKeys } from "./keys.js";

const SKETCH_STEP = 2; // screen pixels

export class RegionTools {
  isDrawing = false;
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
    this.drawButton = el("button", { onclick: () => this.setDrawing(!this.isDrawing) });
    this.undoButton = el("button.undo", { title: "Key: Ctrl+Z", hidden: true, onclick: () => this.#undo() });
    this.list = el("div");
    fill(element, el("div.chips", {}, this.drawButton, this.undoButton), this.list);
    this.setDrawing(false);
    this.#followPointer();
    onKeys({ "ctrl+z": () => this.#undo() }, signal);
    shared.watch(["review"], signal, () => this.#load());
  }

  setDrawing(isDrawing) {
    this.isDrawing = isDrawing;
    this.drawButton.ariaPressed = isDrawing;
    this.drawButton.textContent = isDrawing ? "Drag around the region (Esc cancels)" : "Draw a region to exclude";
    this.stage.viewer.element.classList.toggle("drawing", isDrawing);
    this.#setSketch(null);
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
        this.#add(this.#sketch.map((point) => point.map(Math.round)));
        this.setDrawing(false);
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

  #add(outline) {
    this.#save("a new region", async () => {
      const { id, number } = await this.#request("regions", { method: "POST", body: { outline } });
      this.#remember(`drawing region ${number}`, () => this.#request(`regions/${id}`, { method: "DELETE" }));
    });
  }

  #remove({ id, number }) {
    this.#save(`removing region ${number}`, async () => {
      const { feature } = await this.#request(`regions/${id}`, { method: "DELETE" });
      if (!feature) return; // It was gone already, as after a click in another tab.
      this.#remember(`removing region ${number}`, () => this.#request("regions", { method: "PUT", body: feature }));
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
      const answer = await inTurn(() => this.#request("regions", { signal }));
      if (!signal.aborted) this.#show(answer);
    } catch (error) {
      this.#listed = null;
      if (!signal.aborted) fill(this.list, notice(error.message, "bad"));
    }
  }

  /** `removed` has the tiles that the regions remove together, and is null until the slide has been tiled. */
  #show({ regions, removed, tiles }) {
    const listed = JSON.stringify([regions, tiles]);
    if (listed === this.#listed) return; // The buttons stay, so that a click that is under way is not lost.
    this.#listed = listed;
    const grid = removed && new Grid(removed);
    this.overlay.set({ regions, removed: grid });
    const lines = regions.map((region) => this.#line(region));
    fill(
      this.list,
      regions.length > 0 && [el("ul", {}, lines), el("p.removed.fine", {}, describeRemoved(grid, tiles))],
    );
  }

  #line(region) {
    const { stage } = this;
    const name = `Region ${region.number}`;
    const visit = () => stage.show(stage.around(region.extent, 2));
    return el(
      "li",
      {},
      el("button.plain", { title: "Go to it", onclick: visit }, name),
      el("span.quiet", {}, region.tiles !== null && count(region.tiles, "tile")),
      el("button.small", { onclick: () => this.#remove(region) }, `Remove region ${region.number}`),
    );
  }
}

function describeRemoved(removed, tiles) {
  if (!removed) return "This slide has no tiles yet. Those that the regions touch will be left out.";
  if (!removed.length) return "No tile will be left out.";
  return `${removed.length.toLocaleString("en")} of ${count(tiles, "tile")} will be left out: the crossed ones.`;
}
