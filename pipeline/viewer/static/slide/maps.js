// A slide's attention and evidence, which the server computes when they are first asked for.

import { address } from "../address.js";
import { ask, ofSlide } from "../api.js";
import { attentionHeat, evidenceHeat } from "./colours.js";

export async function loadMaps(id, signal) {
  let found;
  do found = await ask(ofSlide(id, "maps"), { signal });
  while (found.busy); // The server has waited a while before it says so.
  return new Maps(found);
}

class Maps {
  #made = new Map();

  constructor({ attention, evidence, shown, strong, unit }) {
    Object.assign(this, {
      attention,
      unit,
      first: shown,
      all: new Map(evidence),
      attentionHeat: attentionHeat(attention),
    });
    this.strong = strong ?? (evidence[0]?.[1].reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1);
  }

  /** The evidence that the address asks for, with its tiles from the most in favour to the most against. */
  get evidence() {
    const name = this.all.has(address().for) ? address().for : this.first;
    const values = this.all.get(name);
    if (values && !this.#made.has(name)) {
      const order = Uint32Array.from(values.keys()).sort((a, b) => values[b] - values[a]);
      this.#made.set(name, { name, values, order, heat: evidenceHeat(values, this.strong) });
    }
    return this.#made.get(name);
  }
}
