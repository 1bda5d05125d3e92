// Tiles as pictures, each a click from its place: the strongest evidence, and a tile's nearest neighbours.

import { amend, linked } from "../address.js";
import { ask, slidePath, url } from "../api.js";
import { brief, count, el, fill, notice, signed } from "../dom.js";
import { shared } from "../shared.js";

const TOP_TILES = 4;

function tilePicture(id, tile, hasPicture) {
  if (!hasPicture) return el("span.no-picture", {}, `tile ${tile}`);
  return el("img", { alt: `Tile ${tile} of ${id}`, src: url(slidePath(id, `tiles/${tile}.jpg`)) });
}

/** The tiles with the most evidence for and against. `visit` moves the view to a tile. */
export function strongestTiles(id, layers, maps, visit) {
  const { name, values, order, heat } = maps.evidence;

  function card(tile) {
    const value = el("span.value", {}, signed(values[tile]));
    value.style.borderColor = heat.colourOf(tile);
    const picture = tilePicture(id, tile, layers.size && layers.tiles);
    return el("button", { disabled: !layers.tiles, onclick: () => visit(tile) }, picture, value);
  }

  function gallery(direction, tiles) {
    const content = tiles.length
      ? el("div.gallery", {}, tiles.map(card))
      : el("p.quiet", {}, `No tile speaks ${direction}.`);
    return [el("h2", {}, `Strongest ${direction}`), content];
  }

  const inFavour = [...order.slice(0, TOP_TILES)].filter((tile) => values[tile] > 0);
  const against = [...order.slice(-TOP_TILES)].filter((tile) => values[tile] < 0).reverse();
  return [
    gallery(maps.isOfClasses ? `for ${name}` : `for a higher ${name}`, inFavour),
    gallery(maps.isOfClasses ? `against ${name}` : `for a lower ${name}`, against),
  ];
}

/** Fill `element` with the tiles that are most like one. The best so far show while a large cohort is searched. */
export async function showSimilar(element, id, tile, signal) {
  const gallery = el("div.gallery.wide");
  const state = el("p.quiet.fine.working", {}, "Searching the cohort…");
  const close = el("button.small", { title: "Key: Esc", onclick: () => amend({ tile: null }) }, "Close");
  fill(element, el("h2", {}, "Tiles like the chosen one", close), state, gallery);
  const damaged = [];
  let best = [];
  let answer = { searched: 0 };
  try {
    do {
      const isFirst = answer.searched === 0;
      answer = await ask(slidePath(id, `tiles/${tile}/similar/${answer.searched}`), { signal });
      damaged.push(...answer.damaged);
      best = [...best, ...answer.tiles].sort((a, b) => b.similarity - a.similarity).slice(0, answer.shown);
      for (const hit of best) hit.card ??= neighbourCard(hit);
      gallery.replaceChildren(...best.map((hit) => hit.card));
      if (isFirst && !document.activeElement.closest(".strongest")) element.scrollIntoView({ block: "nearest" });
      fill(state, `Searched ${answer.searched.toLocaleString("en")} of ${count(answer.total, "slide")}…`);
    } while (answer.searched < answer.total);
    state.classList.remove("working");
    fill(state, `The nearest in ${count(answer.total, "slide")}, at most three from each.`);
    if (damaged.length) state.after(notice(`Not searched, as their features are damaged: ${damaged.join(", ")}`));
  } catch (error) {
    if (!signal.aborted) state.replaceWith(notice(error.message, "bad"));
  }
}

function neighbourCard({ slide, tile, similarity, pictured }) {
  const truth = brief(shared.cohort?.slides.find((row) => row.id === slide)?.truth);
  const title = `${slide}, cosine similarity ${similarity.toFixed(3)}`;
  const card = el(
    "a",
    { title },
    tilePicture(slide, tile, pictured),
    el("span", {}, slide),
    truth && el("span.quiet", {}, truth),
  );
  return linked(card, { slide, tile });
}
