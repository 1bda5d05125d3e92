// The colours of tiles. The server computes a slide's attention and evidence when they are first asked for.

import { address } from "../address.js";
import { ask, slidePath } from "../api.js";
import { clamp } from "../dom.js";

const COLOUR_STEPS = 129;

const VIRIDIS = colourScale([
  { at: 0, rgba: [68, 1, 84, 1] },
  { at: 0.25, rgba: [59, 82, 139, 1] },
  { at: 0.5, rgba: [33, 145, 140, 1] },
  { at: 0.75, rgba: [94, 201, 98, 1] },
  { at: 1, rgba: [253, 231, 37, 1] },
]);

// A tile that says nothing stays clear. Orange-red stands out on eosin, where a plain red would not.
const COLD_TO_HOT = colourScale([
  { at: 0, rgba: [8, 70, 200, 1] },
  { at: 0.3, rgba: [40, 130, 235, 0.7] },
  { at: 0.499, rgba: [150, 190, 240, 0] },
  { at: 0.501, rgba: [255, 190, 110, 0] },
  { at: 0.7, rgba: [255, 110, 0, 0.75] },
  { at: 1, rgba: [220, 20, 0, 1] },
]);

export async function loadMaps(id, signal) {
  for (;;) {
    const answer = await ask(slidePath(id, "maps"), { signal });
    if (!answer.busy) return new Maps(answer); // The server waits a while before it says that it is busy.
  }
}

class Maps {
  #evidence = new Map();

  /** `strong` is the evidence that gets the deepest colour, on every slide of the run. */
  constructor({ attention, evidence, shown, strong, unit }) {
    this.attention = attention;
    this.attentionHeat = heat(VIRIDIS, attention, 0, 100);
    this.evidenceByName = new Map(evidence);
    this.defaultName = shown;
    this.strong = strong;
    this.unit = unit;
  }

  /** The evidence that the address asks for. `order` has its tiles from the most in favour to the most against. */
  get evidence() {
    const name = this.evidenceByName.has(address().for) ? address().for : this.defaultName;
    const values = this.evidenceByName.get(name);
    if (values && !this.#evidence.has(name)) {
      const order = Uint32Array.from(values.keys()).sort((a, b) => values[b] - values[a]);
      this.#evidence.set(name, { name, values, order, heat: heat(COLD_TO_HOT, values, -this.strong, this.strong) });
    }
    return this.#evidence.get(name);
  }

  /** Whether the evidence is for one class among several, and not for a risk or a value. */
  get isOfClasses() {
    return this.evidenceByName.size > 1;
  }
}

/** Return one of the layers that need no model, with its `heat`, and `describe` for a tile's value in words. */
export function tileLayer(layer) {
  const { title, values, scale, categories } = layer;
  if (!scale) {
    const colourOf = (tile) => categories[values[tile]][1];
    return { ...layer, heat: { colourOf }, describe: (tile) => categories[values[tile]][0] };
  }
  const colours = colourScale(scale.stops.map(([at, rgba]) => ({ at, rgba })));
  const describe = (tile) => `${title} ${values[tile].toFixed(2)}`;
  return { ...layer, heat: heat(colours, values, scale.low, scale.high), describe };
}

/** Return a colour for each tile, and the gradient for their legend. A tile's step is its place among the colours. */
function heat(colours, values, low, high) {
  const steps = Uint8Array.from(values, (value) =>
    Math.round((COLOUR_STEPS - 1) * clamp((value - low) / (high - low), 0, 1)),
  );
  return { colours, steps, colourOf: (tile) => colours[steps[tile]], gradient: `linear-gradient(to right, ${colours})` };
}

/** Return evenly spaced CSS colours that run through these stops. */
function colourScale(stops) {
  return Array.from({ length: COLOUR_STEPS }, (_, step) => {
    const share = step / (COLOUR_STEPS - 1);
    const next = stops.findIndex((stop, index) => index > 0 && stop.at >= share);
    const from = stops[next - 1];
    const to = stops[next];
    const along = (share - from.at) / (to.at - from.at);
    const [red, green, blue, alpha] = from.rgba.map((start, channel) => start + along * (to.rgba[channel] - start));
    return `rgb(${Math.round(red)} ${Math.round(green)} ${Math.round(blue)} / ${alpha.toFixed(3)})`;
  });
}
