// The slide with its layers, kept in step with the address in both directions.

import { address, amend, go } from "../address.js";
import { el, fill, notice, signed } from "../dom.js";
import { chosenLayers, layerControls, ruler, toggleLayer } from "./controls.js";
import { onKeys } from "./keys.js";
import { Overlay } from "./overlay.js";
import { Stage } from "./stage.js";

const ROOM_AROUND_A_TILE = 1.6;
const RESTED_MILLISECONDS = 200;
const DAMAGED = "Part of this slide cannot be read, and is shown blurred or blank. Reload to try again.";

export class SlideView {
  maps = null;
  regionTools = null;
  /** The address, and the view in it, that were last acted on. */
  #hash;
  #at;

  static async open(element, id, layers, signal) {
    const stage = new Stage(element.appendChild(el("div.stage")), id, layers);
    signal.addEventListener("abort", () => stage.viewer.destroy());
    await stage.opened;
    signal.throwIfAborted();
    return new SlideView(element, stage, layers, signal);
  }

  constructor(element, stage, layers, signal) {
    this.stage = stage;
    this.layers = layers;
    this.overlay = new Overlay(stage, layers.tiles);
    this.controls = layerControls(layers);
    this.notices = el("div.notices");
    if (layers.problem) {
      this.notices.append(notice(layers.preview ? `This is the stored preview. ${layers.problem}` : layers.problem));
    }
    const damaged = notice(DAMAGED, "bad");
    stage.on("tile-load-failed", () => this.notices.append(damaged));
    this.update(true);
    element.append(this.controls.element, this.notices, ruler(stage, layers.mpp), this.#readout());
    this.#recordMoves(signal);
    this.#bindKeys(signal);
  }

  /** The chosen tile's number, if the address has one. */
  get chosenTile() {
    const { tile } = address();
    return /^\d+$/.test(tile) && tile < this.layers.tiles?.length ? Number(tile) : null;
  }

  /** The layer that needs no model, if the address asks for one. */
  get #tileLayer() {
    const { map } = chosenLayers(this.layers);
    return this.layers.tileLayers.find((layer) => layer.name === map);
  }

  /** Show what the address asks for. */
  update(immediately = false) {
    const { layers, maps, chosenTile } = this;
    const { map, tissue, grid, opacity } = chosenLayers(layers);
    const heats = { evidence: maps?.evidence?.heat, attention: maps?.attentionHeat };
    const heat = layers.tiles && (this.#tileLayer?.heat ?? heats[map]);
    this.#hash = location.hash;
    const at = address().at ?? `tile ${chosenTile}`;
    if (at !== this.#at) {
      this.stage.show(parseView(at) ?? this.#viewOf(chosenTile), immediately);
      this.#at = at;
    }
    this.overlay.set({ heat, opacity, grid, chosen: chosenTile, tissue: tissue ? layers.tissue : null });
    this.controls.update(maps, heat);
  }

  /** Go to a tile, in a way that Back undoes. */
  visit(tile) {
    go({ at: this.#viewOf(tile).join(), tile });
  }

  /** Write the present view into the address, with any other changes. */
  recordView(changes = {}) {
    this.#at = this.stage.at.join();
    amend({ at: this.#at, ...changes });
  }

  /** Return the view of a tile, or for null of the whole slide. */
  #viewOf(tile) {
    const { stage, layers } = this;
    return tile === null ? stage.around(stage.home) : stage.around(layers.tiles.square(tile), ROOM_AROUND_A_TILE);
  }

  #recordMoves(signal) {
    const { stage, layers } = this;
    const recordSoon = (changes) =>
      setTimeout(() => {
        // After Back or Next, the address changes before the page is told. The old view must not be written into it.
        if (!signal.aborted && location.hash === this.#hash) this.recordView(changes);
      }, RESTED_MILLISECONDS);
    let resting;
    stage.on("viewport-change", () => {
      clearTimeout(resting);
      resting = recordSoon();
    });
    let clicking;
    stage.on("canvas-click", ({ quick, position }) => {
      if (!quick || this.regionTools?.isDrawing || !layers.tiles) return;
      clearTimeout(clicking);
      clicking = recordSoon({ tile: layers.tiles.at(stage.onSlide(position)) ?? null });
    });
    stage.on("canvas-double-click", () => clearTimeout(clicking));
  }

  /** Return the element that shows the values of the tile under the pointer. */
  #readout() {
    const { stage, layers } = this;
    const readout = el("div.readout.floating", { hidden: true });
    stage.viewer.canvas.onpointerleave = () => {
      readout.hidden = true;
    };
    stage.viewer.canvas.onpointermove = ({ clientX, clientY }) => {
      const { left, top } = stage.viewer.canvas.getBoundingClientRect();
      const tile = layers.tiles?.at(stage.onSlide({ x: clientX - left, y: clientY - top }));
      readout.hidden = tile === undefined || !(this.#tileLayer || this.maps);
      if (readout.hidden) return;
      if (this.#tileLayer) {
        fill(readout, this.#tileLayer.describe(tile));
        return;
      }
      const { evidence, attention } = this.maps;
      fill(
        readout,
        evidence && [el("b", {}, signed(evidence.values[tile])), ` for ${evidence.name} · `],
        `attention percentile ${Math.round(attention[tile])}`,
      );
    };
    return readout;
  }

  #bindKeys(signal) {
    const { stage, layers, overlay } = this;
    function pan(across, down) {
      const [x, y, width] = stage.at;
      stage.show([x + (across * width) / 4, y + (down * width) / 6, width]);
    }
    const actions = {
      "+": () => stage.zoomBy(2),
      "=": () => stage.zoomBy(2),
      "-": () => stage.zoomBy(0.5),
      0: () => stage.fit(),
      "shift+arrowleft": () => pan(-1, 0),
      "shift+arrowright": () => pan(1, 0),
      "shift+arrowup": () => pan(0, -1),
      "shift+arrowdown": () => pan(0, 1),
      e: () => toggleLayer("evidence", layers),
      a: () => toggleLayer("attention", layers),
      t: () => toggleLayer("tissue", layers),
      g: () => toggleLayer("grid", layers),
      h: () => overlay.canvas.classList.add("peeking"),
      escape: () =>
        this.regionTools?.isDrawing ? this.regionTools.setDrawing(false) : this.recordView({ tile: null }),
    };
    for (const { name, key } of layers.tileLayers) actions[key] = () => toggleLayer(name, layers);
    onKeys(actions, signal);
    for (const event of ["keyup", "blur"]) {
      addEventListener(event, () => overlay.canvas.classList.remove("peeking"), { signal });
    }
  }
}

/** Return "x,y,width" as numbers, or null if the text is no view. */
function parseView(text) {
  const view = text.split(",").map(Number);
  return view.length === 3 && view.every(Number.isFinite) && view[2] > 0 ? view : null;
}
