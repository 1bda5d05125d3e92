// The slide with its layers, kept in step with the address.

import { address, amend, go } from "../address.js";
import { el, fill, notice, signed } from "../dom.js";
import { chosenLayers, layerControls, toggle, toggleMap } from "./controls.js";
import { onKeys } from "./keys.js";
import { Overlay } from "./overlay.js";
import { ruler } from "./ruler.js";
import { Stage } from "./stage.js";

const ROOM_AROUND_A_TILE = 1.6;
const RESTED_MILLISECONDS = 200;

export class Scene {
  maps = null;
  regionTools = null;
  #at;
  #hash;

  static async open(element, id, layers, signal) {
    const stage = new Stage(element.appendChild(el("div.stage")), id, layers);
    signal.addEventListener("abort", () => stage.viewer.destroy());
    await stage.opened;
    signal.throwIfAborted();
    return new Scene(element, stage, layers, signal);
  }

  constructor(element, stage, layers, signal) {
    Object.assign(this, { stage, layers, overlay: new Overlay(stage, layers.tiles), controls: layerControls(layers) });
    this.notices = el(
      "div.notices",
      {},
      layers.problem && notice(`${layers.preview ? "This is the stored preview. " : ""}${layers.problem}`),
    );
    this.update(true);
    element.append(this.controls.element, this.notices, ruler(stage, layers.mpp), this.#readout());
    this.#follow(signal);
    this.#keys(signal);
  }

  /** The chosen tile's number, if the address has one. */
  get chosen() {
    const { tile } = address();
    return /^\d+$/.test(tile) && tile < this.layers.tiles?.length ? Number(tile) : null;
  }

  update(immediately = false) {
    const { stage, layers, maps, chosen } = this;
    const { map, tissue, grid, opacity } = chosenLayers(layers);
    const heat = layers.tiles && { evidence: maps?.evidence?.heat, attention: maps?.attentionHeat }[map];
    this.#hash = location.hash;
    const at = address().at ?? `of ${chosen}`;
    if (at !== this.#at) {
      const given = at.split(",").map(Number);
      const usable = given.length === 3 && given.every(Number.isFinite) && given[2] > 0;
      stage.show(usable ? given : chosen === null ? stage.around(stage.home) : this.#viewOf(chosen), immediately);
      this.#at = at;
    }
    this.overlay.set({ heat, opacity, grid, chosen, tissue: tissue ? layers.tissue : null });
    this.controls.update(maps, heat);
  }

  /** Go to a tile, in a way that Back undoes. */
  visit(tile) {
    go({ at: this.#viewOf(tile).join(), tile });
  }

  #viewOf(tile) {
    return this.stage.around(this.layers.tiles.square(tile), ROOM_AROUND_A_TILE);
  }

  #noteView(more = {}) {
    amend({ at: (this.#at = this.stage.at.join()), ...more });
  }

  #follow(signal) {
    const { stage, layers } = this;
    let [resting, clicking] = [];
    // After Back or Next, the address changes before the page is told. The old view must not be written into it.
    const noteSoon = (more) =>
      setTimeout(() => signal.aborted || location.hash !== this.#hash || this.#noteView(more), RESTED_MILLISECONDS);
    stage.on("viewport-change", () => {
      clearTimeout(resting);
      resting = noteSoon();
    });
    stage.on("canvas-click", ({ quick, position }) => {
      if (!quick || this.regionTools?.drawing || !layers.tiles) return;
      const tile = layers.tiles.at(stage.onSlide(position)) ?? null;
      clearTimeout(clicking);
      clicking = noteSoon({ tile });
    });
    stage.on("canvas-double-click", () => clearTimeout(clicking));
    const damaged = notice(
      "Part of this slide cannot be read, and is shown blurred or blank. Reload to try again.",
      "bad",
    );
    stage.on("tile-load-failed", () => this.notices.append(damaged));
  }

  /** The values of the tile under the pointer. */
  #readout() {
    const [readout, { stage, layers }] = [el("div.readout.floating", { hidden: true }), this];
    stage.viewer.canvas.onpointerleave = () => (readout.hidden = true);
    stage.viewer.canvas.onpointermove = ({ clientX, clientY }) => {
      const { left, top } = stage.viewer.canvas.getBoundingClientRect();
      const tile = layers.tiles?.at(stage.onSlide({ x: clientX - left, y: clientY - top }));
      readout.hidden = tile === undefined || !this.maps;
      if (readout.hidden) return;
      const { evidence, attention } = this.maps;
      fill(
        readout,
        evidence && [el("b", {}, signed(evidence.values[tile])), ` for ${evidence.name} · `],
        `attention percentile ${Math.round(attention[tile])}`,
      );
    };
    return readout;
  }

  #keys(signal) {
    const { stage, layers, overlay } = this;
    const pan = (across, down) => () => {
      const [x, y, width] = stage.at;
      stage.show([x + (across * width) / 4, y + (down * width) / 6, width]);
    };
    const actions = {
      "+": () => stage.zoomBy(2),
      "=": () => stage.zoomBy(2),
      "-": () => stage.zoomBy(0.5),
      0: () => stage.show(stage.around(stage.home)),
      "shift+arrowleft": pan(-1, 0),
      "shift+arrowright": pan(1, 0),
      "shift+arrowup": pan(0, -1),
      "shift+arrowdown": pan(0, 1),
      e: () => toggleMap("evidence", layers),
      a: () => toggleMap("attention", layers),
      t: () => toggle("tissue", layers),
      g: () => toggle("grid", layers),
      h: () => (overlay.canvas.style.opacity = 0),
      escape: () => (this.regionTools?.drawing ? this.regionTools.stop() : this.#noteView({ tile: null })),
    };
    onKeys(actions, signal);
    for (const event of ["keyup", "blur"])
      addEventListener(event, () => (overlay.canvas.style.opacity = 1), { signal });
  }
}
