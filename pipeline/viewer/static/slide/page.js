// The slide page. The picture comes first, and nothing else is waited for.

import { ask, ofSlide } from "../api.js";
import { el, fill, notice } from "../dom.js";
import { showSimilar, topTiles } from "./galleries.js";
import { Grid } from "./grid.js";
import { keyHelp, onKeys } from "./keys.js";
import { loadMaps } from "./maps.js";
import { paging } from "./paging.js";
import { reviewPanel } from "./review.js";
import { Scene } from "./scene.js";
import { summary } from "./summary.js";

const NO_POSITIONS = "This slide's features have no tile positions, so there is no map.";

export function slidePage(id, signal) {
  const [view, strongest, similar] = [el("div.view"), el("section.strongest"), el("section.similar")];
  const [review, { previous, next }] = [reviewPanel(id, signal), paging(id, signal)];
  const side = el("aside", {}, summary(id, signal), strongest, similar, review.element, keyHelp());
  onKeys({ arrowleft: previous, p: previous, arrowright: next, n: next }, signal);
  let [layers, scene, maps, listed, search] = [];

  function update() {
    scene?.update();
    if (maps?.evidence && listed !== maps.evidence) {
      listed = maps.evidence;
      fill(
        strongest,
        topTiles(id, layers, maps, (tile) => scene.visit(tile)),
      );
    }
    if (!scene || !layers.features || !layers.tiles || search?.tile === scene.chosen) return;
    search?.stopping.abort();
    search = { tile: scene.chosen, stopping: new AbortController() };
    if (search.tile === null) fill(similar, el("p.quiet", {}, "Click a tile on the slide to find others like it."));
    else showSimilar(similar, id, search.tile, AbortSignal.any([signal, search.stopping.signal]));
  }

  async function showPicture() {
    layers = await ask(ofSlide(id, "layers"), { signal });
    layers.tiles = layers.tiles?.corners.length ? new Grid(layers.tiles) : null;
    if (!layers.size && !layers.preview && !layers.tiles)
      return nothingToShow(layers.features ? NO_POSITIONS : layers.problem);
    scene = await Scene.open(view, id, layers, signal);
    if (layers.features && !layers.tiles) scene.notices.append(notice(NO_POSITIONS));
    if (layers.reviewable) scene.regionTools = review.enableRegions(scene.stage, scene.overlay);
    update();
  }

  async function showMaps() {
    if (!layers?.predicted) return;
    fill(strongest, el("p.working", {}, "Computing the evidence…"));
    await scene?.stage.drawn; // Loading a model would hold up the picture.
    maps = await loadMaps(id, signal);
    if (scene) scene.maps = maps;
    fill(
      strongest,
      notice("This aggregator gives no answer for a tile by itself, so there is attention but no evidence."),
    );
    update();
  }

  function nothingToShow(why) {
    review.element.hidden = !layers;
    if (!signal.aborted) fill(view, el("div.message", {}, el("h2", {}, "Nothing to show"), el("p", {}, why)));
  }

  showPicture()
    .catch((error) => nothingToShow(error.message))
    .then(showMaps)
    .catch((error) => fill(strongest, notice(`No maps. ${error.message}`, "bad")));
  return { element: el("div.slide", {}, view, side), update };
}
