// The controls that float over the slide: the choice of layers, their legend, the scale bar and the magnifications.

import { address, amend } from "../address.js";
import { brief, el, fill, signed } from "../dom.js";

const LONGEST_SCALE_BAR = 130; // screen pixels
const OBJECTIVES = [2.5, 5, 10, 20, 40];
const MICRONS_AT_X1 = 10; // for one pixel, so ×20 is 0.5

/** Return the layers that the address asks for. With no model, the tissue outline is what there is to check. */
export function chosenLayers({ predicted }) {
  const { map = "evidence", tissue = predicted ? "0" : "1", grid = "0", opacity = "50" } = address();
  return { map, tissue: tissue === "1", grid: grid === "1", opacity: Number(opacity) / 100 };
}

/** Turn a layer on or off. All but "tissue" and "grid" colour the tiles, and only one of those shows at a time. */
export function toggleLayer(name, layers) {
  const wasOn = isOn(name, layers);
  if (name === "tissue" || name === "grid") amend({ [name]: wasOn ? "0" : "1" });
  else amend({ map: wasOn ? "none" : name });
}

function isOn(name, layers) {
  const chosen = chosenLayers(layers);
  return chosen[name] ?? chosen.map === name;
}

export function layerControls(layers) {
  const buttons = new Map();
  function addButton(name, title, key) {
    buttons.set(name, el("button", { title: key && `Key: ${key}`, onclick: () => toggleLayer(name, layers) }, title));
  }
  if (layers.predicted && layers.tiles) {
    addButton("evidence", "Evidence", "E");
    addButton("attention", "Attention", "A");
  }
  for (const { name, title, key } of layers.tileLayers) addButton(name, title, key.toUpperCase());
  if (layers.tissue) addButton("tissue", "Tissue", "T");
  if (layers.tiles) addButton("grid", "Tiles", "G");
  const bar = el("div.buttons.floating", { hidden: !buttons.size }, [...buttons.values()]);

  const opacity = el("input", { type: "range", min: 0, max: 100, step: 5 });
  opacity.oninput = () => amend({ opacity: opacity.value });
  const scale = el("div");
  const legend = el("div.legend.floating", { hidden: true }, scale, el("label.quiet", {}, "Opacity", opacity));
  let heatInLegend;

  /** `heat` is what colours the tiles just now, if anything does. */
  function update(maps, heat) {
    for (const [name, button] of buttons) button.ariaPressed = isOn(name, layers);
    opacity.value = 100 * chosenLayers(layers).opacity;
    legend.hidden = !heat;
    if (heat && heat !== heatInLegend) fill(scale, legendOf(heat, maps));
    heatInLegend = heat;
  }

  function legendOf(heat, maps) {
    const stored = layers.tileLayers.find((layer) => layer.heat === heat);
    if (stored) return tileLayerLegend(stored);
    return heat === maps.attentionHeat ? attentionLegend(heat) : evidenceLegend(maps);
  }

  return { element: el("div.layers", {}, bar, legend), update };
}

function colourBar({ gradient }, labels) {
  const bar = el("div.colour-bar");
  bar.style.backgroundImage = gradient;
  const ticks = labels.map((label) => el("span", {}, label));
  return [bar, el("div.ticks", {}, ticks)];
}

function tileLayerLegend({ title, heat, scale, categories }) {
  const entries = categories.map(([label, colour]) => {
    const swatch = el("i");
    swatch.style.background = colour;
    return el("span", {}, swatch, label);
  });
  return [el("b", {}, title), scale ? colourBar(heat, scale.labels) : el("div.categories", {}, entries)];
}

function attentionLegend(heat) {
  return [el("b", {}, "Where the model looked"), colourBar(heat, ["least", "rank in this bag", "most"])];
}

function evidenceLegend({ evidenceByName, isOfClasses, evidence, strong, unit }) {
  const options = [...evidenceByName.keys()].map((name) =>
    el("option", { value: name, selected: name === evidence.name }, name),
  );
  const choice = el("select", { onchange: () => amend({ for: choice.value }) }, options);
  const labels = [
    `${signed(-strong)} ${isOfClasses ? "against" : "lower"}`,
    "0",
    `${isOfClasses ? "for" : "higher"} ${signed(strong)}`,
  ];
  return [
    el("label", {}, el("b", {}, "Evidence for "), isOfClasses ? choice : el("b", {}, evidence.name)),
    el("div", { title: `In ${unit}, on one scale for all of this run's slides` }, colourBar(evidence.heat, labels)),
  ];
}

/** The scale bar, and a button for each of a microscope's objectives. `mpp` is null if the resolution is unknown. */
export function ruler(stage, mpp) {
  function zoomTo(objective) {
    const [x, y] = stage.at;
    stage.show([x, y, (stage.viewer.container.clientWidth * MICRONS_AT_X1) / objective / mpp]);
  }
  const offered = OBJECTIVES.filter((objective) => mpp && objective < (1.3 * MICRONS_AT_X1) / mpp);
  const buttons = el(
    "div.buttons.floating",
    {},
    el("button", { title: "Key: 0", onclick: () => stage.fit() }, "Fit"),
    offered.map((objective) => el("button", { onclick: () => zoomTo(objective) }, `×${objective}`)),
  );
  const bar = el("div.scale-bar");
  const power = el("span.power");

  function update() {
    const perPixel = (mpp ?? 1) / stage.sight.scale;
    const length = roundLength(LONGEST_SCALE_BAR * perPixel);
    bar.style.width = `${length / perPixel}px`;
    bar.textContent = mpp ? metric(length) : `${brief(length)} px`;
    power.textContent = mpp ? `×${Number((MICRONS_AT_X1 / perPixel).toPrecision(2))}` : "";
  }

  stage.onViewChange(update);
  update();
  return el("div.ruler", {}, el("div.scale.floating", {}, bar, power), buttons);
}

/** The longest of 1, 2, 5, 10, 20 and so on that is within the limit. */
function roundLength(limit) {
  const decade = 10 ** Math.floor(Math.log10(limit));
  return decade * [5, 2, 1].find((step) => step * decade <= limit * 1.001);
}

function metric(microns) {
  return microns < 1000 ? `${brief(microns)} µm` : `${microns / 1000} mm`;
}
