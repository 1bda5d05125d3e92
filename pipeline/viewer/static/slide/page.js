// The slide page: the slide itself, and a side panel about it. The picture comes first, and waits for nothing else.

import { go, linked } from "../address.js";
import { ask, slidePath } from "../api.js";
import { inOrder, listedRows } from "../cohort/rows.js";
import { el, fill, notice } from "../dom.js";
import { shared } from "../shared.js";
import { showSimilar, strongestTiles } from "./galleries.js";
import { Grid } from "./grid.js";
import { keyHelp, onKeys } from "./keys.js";
import { loadMaps, tileLayer } from "./maps.js";
import { RegionTools } from "./regions.js";
import { reviewPanel } from "./review.js";
import { slideSummary } from "./summary.js";
import { SlideView } from "./view.js";

const NO_POSITIONS = "This slide's features have no tile positions, so there is no map.";
const NO_EVIDENCE = "This aggregator gives no answer for a tile by itself, so there is attention but no evidence.";

export function slidePage(id, signal) {
  const picture = el("div.view");
  const strongest = el("section.strongest");
  const similar = el("section.similar");
  const summary = slideSummary(id, signal);
  const review = reviewPanel(id, signal);
  const scrolling = el("div.scrolling", {}, summary.details, review.element, strongest, similar, keyHelp());
  showPaging(id, signal);

  let layers; // what the server knows of the slide
  let view;
  let maps;
  let listedEvidence;
  let search; // for the tiles like the chosen one

  function update() {
    view?.update();
    if (maps?.evidence && listedEvidence !== maps.evidence) {
      listedEvidence = maps.evidence;
      const visit = (tile) => view.visit(tile);
      fill(strongest, strongestTiles(id, layers, maps, visit));
    }
    if (view && layers.features && layers.tiles && search?.tile !== view.chosenTile) searchFor(view.chosenTile);
  }

  function searchFor(tile) {
    search?.stopping.abort();
    search = { tile, stopping: new AbortController() };
    if (tile === null) fill(similar, el("p.quiet", {}, "Click a tile on the slide to find others like it."));
    else showSimilar(similar, id, tile, AbortSignal.any([signal, search.stopping.signal]));
  }

  async function showPicture() {
    layers = await ask(slidePath(id, "layers"), { signal });
    layers.tiles = layers.tiles?.corners.length ? new Grid(layers.tiles) : null;
    layers.tileLayers = layers.tile_layers.map(tileLayer);
    if (!layers.size && !layers.preview && !layers.tiles) {
      showNothing(layers.features ? NO_POSITIONS : layers.problem);
      return;
    }
    view = await SlideView.open(picture, id, layers, signal);
    if (layers.features && !layers.tiles) view.notices.append(notice(NO_POSITIONS));
    if (layers.reviewable) view.regionTools = new RegionTools(review.regions, id, view, signal);
    update();
  }

  async function showMaps() {
    if (!layers?.predicted) return;
    fill(strongest, el("p.working", {}, "Computing the evidence…"));
    await view?.stage.drawn; // Loading a model would hold up the picture.
    maps = await loadMaps(id, signal);
    if (view) view.maps = maps;
    if (!maps.evidence) fill(strongest, notice(NO_EVIDENCE));
    update();
  }

  function showNothing(why) {
    review.element.hidden = !layers;
    if (!signal.aborted) fill(picture, el("div.message", {}, el("h2", {}, "Nothing to show"), el("p", {}, why)));
  }

  showPicture()
    .catch((error) => showNothing(error.message))
    .then(showMaps)
    .catch((error) => fill(strongest, notice(`No maps. ${error.message}`, "bad")));
  const element = el("div.slide", {}, picture, el("aside", {}, summary.headline, scrolling));
  return { element, update, recordView: () => view?.recordView() };
}

/** Fill the header with the way back to the table, and on to its previous or next slide. */
function showPaging(id, signal) {
  const bar = document.querySelector("#paging");
  const place = el("span.quiet");
  const previous = el("button", { title: "Key: ← or P", disabled: true }, "‹ Previous");
  const next = el("button", { title: "Key: → or N", disabled: true }, "Next ›");
  fill(bar, linked(el("a.button", {}, "All slides"), { slide: null }), previous, place, next);
  signal.addEventListener("abort", () => fill(bar));

  function leadTo(button, row) {
    button.disabled = !row;
    button.onclick = () => go({ slide: row.id });
  }

  shared.watch(["cohort", "review"], signal, () => {
    if (!shared.cohort) return;
    const listed = listedRows();
    const isListed = listed.some((row) => row.id === id);
    if (!isListed && place.textContent) return; // A review has just taken it off the list, and it keeps its place.
    const rows = isListed ? listed : inOrder(shared.cohort.slides);
    const at = rows.findIndex((row) => row.id === id);
    place.textContent = at < 0 ? "" : `${(at + 1).toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
    leadTo(previous, rows[at - 1]);
    leadTo(next, rows[at + 1]);
  });
  const goBack = () => previous.click();
  const goOn = () => next.click();
  onKeys({ arrowleft: goBack, p: goBack, arrowright: goOn, n: goOn }, signal);
}
