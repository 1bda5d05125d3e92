// Tiles as pictures, each a click from its place: the strongest evidence, and a tile's nearest neighbours.

import { amend, linked } from "../address.js";
import { ask, ofSlide, url } from "../api.js";
import { brief, count, el, fill, notice, signed } from "../dom.js";
import { shared } from "../shared.js";

const TOP_TILES = 4;

function tilePicture(id, tile, pictured) {
  return pictured
    ? el("img", { alt: `Tile ${tile} of ${id}`, src: url(ofSlide(id, `tiles/${tile}.jpg`)) })
    : el("span.no-picture", {}, `tile ${tile}`);
}

/** `visit` moves the view to a tile. */
export function topTiles(id, layers, maps, visit) {
  const { name, values, order, heat } = maps.evidence;
  const list = (title, tiles, nothing) => {
    const cards = tiles.map((tile) => {
      const value = el("span.value", {}, signed(values[tile]));
      value.style.borderColor = heat.colourOf(tile);
      return el(
        "button",
        { disabled: !layers.tiles, onclick: () => visit(tile) },
        tilePicture(id, tile, layers.size && layers.tiles),
        value,
      );
    });
    return [el("h2", {}, title), cards.length ? el("div.gallery", {}, cards) : el("p.quiet", {}, nothing)];
  };
  const [inFavour, against] = [[...order.slice(0, TOP_TILES)], [...order.slice(-TOP_TILES)].reverse()];
  const [up, down] =
    maps.all.size > 1 ? [`for ${name}`, `against ${name}`] : [`for a higher ${name}`, `for a lower ${name}`];
  return [
    list(
      `Strongest ${up}`,
      inFavour.filter((tile) => values[tile] > 0),
      `No tile speaks ${up}.`,
    ),
    list(
      `Strongest ${down}`,
      against.filter((tile) => values[tile] < 0),
      `No tile speaks ${down}.`,
    ),
  ];
}

/** The best so far are shown while the search goes on through a large cohort. */
export async function showSimilar(element, id, tile, signal) {
  const [gallery, state] = [el("div.gallery.wide"), el("p.quiet.fine.working", {}, "Searching the cohort…")];
  const close = el("button.small", { title: "Key: Esc", onclick: () => amend({ tile: null }) }, "Close");
  fill(element, el("h2", {}, "Tiles like the chosen one", close), state, gallery);
  let [best, damaged, found] = [[], [], { searched: 0 }];
  try {
    do {
      const first = !found.searched;
      found = await ask(ofSlide(id, `tiles/${tile}/similar/${found.searched}`), { signal });
      best = [...best, ...found.tiles].sort((a, b) => b.similarity - a.similarity).slice(0, found.shown);
      damaged = [...damaged, ...found.damaged];
      fill(
        gallery,
        best.map((hit) => (hit.card ??= neighbour(hit))),
      );
      if (first && !document.activeElement.closest(".strongest")) element.scrollIntoView({ block: "nearest" });
      fill(state, `Searched ${found.searched.toLocaleString("en")} of ${count(found.total, "slide")}…`);
    } while (found.searched < found.total);
    const skipped = damaged.length > 0 && notice(`Not searched, as their features are damaged: ${damaged.join(", ")}`);
    state.replaceWith(
      el(
        "div",
        {},
        el("p.quiet.fine", {}, `The nearest in ${count(found.total, "slide")}, at most three from each.`),
        skipped,
      ),
    );
  } catch (error) {
    if (!signal.aborted) state.replaceWith(notice(error.message, "bad"));
  }
}

function neighbour({ slide, tile, similarity, pictured }) {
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
