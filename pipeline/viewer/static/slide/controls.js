// The choice of layers, with their legend and opacity.

import { address, amend } from "../address.js";
import { el, fill, signed } from "../dom.js";

/** Return what the address asks for. With no model, the tissue outline is what there is to check. */
export function chosenLayers({ predicted }) {
  const { map = "evidence", tissue = predicted ? "0" : "1", grid = "0", opacity = "50" } = address();
  return { map, tissue: tissue === "1", grid: grid === "1", opacity: Number(opacity) / 100 };
}

export const toggle = (name, layers) => amend({ [name]: chosenLayers(layers)[name] ? "0" : "1" });
export const toggleMap = (map, layers) => amend({ map: chosenLayers(layers).map === map ? "none" : map });

export function layerControls(layers) {
  const button = (title, key, onclick) => el("button", { title: `Key: ${key}`, onclick }, title);
  const buttons = {
    evidence: layers.predicted && layers.tiles && button("Evidence", "E", () => toggleMap("evidence", layers)),
    attention: layers.predicted && layers.tiles && button("Attention", "A", () => toggleMap("attention", layers)),
    tissue: layers.tissue && button("Tissue", "T", () => toggle("tissue", layers)),
    grid: layers.tiles && button("Tiles", "G", () => toggle("grid", layers)),
  };
  const opacity = el("input", {
    type: "range",
    min: 0,
    max: 100,
    step: 5,
    oninput: () => amend({ opacity: opacity.value }),
  });
  const [scale, bar] = [el("div"), el("div.buttons.floating", {}, Object.values(buttons))];
  const legend = el("div.legend.floating", { hidden: true }, scale, el("label.quiet", {}, "Opacity", opacity));
  bar.hidden = !bar.children.length;
  let drawn;

  /** `heat` is what colours the tiles just now, if anything does. */
  function update(maps, heat) {
    const chosen = chosenLayers(layers);
    for (const [name, each] of Object.entries(buttons))
      if (each) each.ariaPressed = chosen[name] ?? chosen.map === name;
    opacity.value = 100 * chosen.opacity;
    legend.hidden = !heat;
    if (heat && heat !== drawn) fill(scale, heat === maps.attentionHeat ? attentionLegend(heat) : evidenceLegend(maps));
    drawn = heat;
  }

  return { element: el("div.layers", {}, bar, legend), update };
}

function colourBar({ gradient }, ...ticks) {
  const bar = el("div.colour-bar");
  bar.style.backgroundImage = gradient;
  return [
    bar,
    el(
      "div.ticks",
      {},
      ticks.map((tick) => el("span", {}, tick)),
    ),
  ];
}

function attentionLegend(heat) {
  return [el("b", {}, "Where the model looked"), colourBar(heat, "least", "rank in this bag", "most")];
}

function evidenceLegend({ all, evidence, strong, unit }) {
  const options = [...all.keys()].map((name) => el("option", { value: name, selected: name === evidence.name }, name));
  const choice = el("select", { onchange: () => amend({ for: choice.value }) }, options);
  const [low, high] = all.size > 1 ? ["against", "for"] : ["lower", "higher"];
  return [
    el("label", {}, el("b", {}, "Evidence for "), all.size > 1 ? choice : el("b", {}, evidence.name)),
    el(
      "div",
      { title: `In ${unit}, on one scale for all slides` },
      colourBar(evidence.heat, `${signed(-strong)} ${low}`, "0", `${high} ${signed(strong)}`),
    ),
  ];
}
