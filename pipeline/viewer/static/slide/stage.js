// The microscope's stage: zooming and panning by OpenSeadragon, behind an interface in level-0 pixels.
// A view is [x, y, width]: the point at the centre of the screen, and how much of the slide shows across it.

import { slidePath, url } from "../api.js";
import { el } from "../dom.js";

const { Point, Rect } = OpenSeadragon;
const MOST_ENLARGEMENT = 4; // screen pixels for one of the slide's

// It warns of each tile that arrives after its slide was left, which is what Next is for.
OpenSeadragon.console = { ...console, warn() {} };

export class Stage {
  /** Shows the slide itself, or else its stored preview, or else a blank that is as large as its tiles. */
  constructor(element, id, layers) {
    const { source, extent } = picture(id, layers);
    this.home = layers.bounds ?? extent;
    this.unit = extent[2]; // OpenSeadragon measures in widths of the picture.
    this.viewer = OpenSeadragon({
      element,
      drawer: "canvas",
      showNavigationControl: false,
      showNavigator: Boolean(layers.size || layers.preview),
      navigatorPosition: "BOTTOM_RIGHT",
      navigatorSizeRatio: 0.17,
      navigatorAutoFade: false,
      navigatorOpacity: 1,
      navigatorBackground: "#fff",
      navigatorBorderColor: "#c5ccd6",
      navigatorDisplayRegionColor: "#1f5fd0",
      animationTime: matchMedia("(prefers-reduced-motion)").matches ? 0 : 0.45,
      zoomPerScroll: 1.35,
      minZoomImageRatio: 0.6,
      visibilityRatio: 0.3,
      maxImageCacheCount: 600,
      maxTilesPerFrame: 8,
      immediateRender: true, // The coarser levels on the way cost the server as much as the one that is wanted.
      imageLoaderLimit: 5, // leaves the browser a connection for everything else
      timeout: 120_000,
      maxZoomLevel: (MOST_ENLARGEMENT * this.unit) / element.clientWidth,
      gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
    });
    this.on("canvas-key", (event) => {
      event.preventDefaultAction = true; // The page has its own keys.
    });
    this.opened = new Promise((resolve, reject) => {
      const [x, y, width] = extent.map((pixels) => pixels / this.unit);
      const clip = layers.size && layers.bounds ? new Rect(...layers.bounds) : undefined;
      const error = () => reject(new Error("The slide's picture cannot be opened."));
      this.viewer.addTiledImage({ tileSource: source, x, y, width, clip, success: resolve, error });
    });
    this.drawn = new Promise((resolve) => {
      this.opened.then(({ item }) => item.addOnceHandler("fully-loaded-change", resolve), resolve);
      setTimeout(resolve, 1000);
    });
  }

  on(name, listener) {
    this.viewer.addHandler(name, listener);
  }

  onViewChange(listener) {
    this.on("viewport-change", listener);
    this.on("after-resize", listener);
  }

  /** What is on the screen just now. `scale` is screen pixels for one of the slide's. */
  get sight() {
    const { viewport } = this.viewer;
    const [x, y, width, height] = this.#pixels(viewport.getBounds(true));
    return { x, y, width, height, scale: viewport.getContainerSize().x / width };
  }

  /** The centre and the width of the view, once it has come to rest. */
  get at() {
    const [x, y, width, height] = this.#pixels(this.viewer.viewport.getBounds());
    return [x + width / 2, y + height / 2, width].map(Math.round);
  }

  show([x, y, width], immediately = false) {
    this.viewer.viewport.zoomTo(this.unit / width, null, immediately);
    this.viewer.viewport.panTo(new Point(x / this.unit, y / this.unit), immediately);
  }

  /** Return the view that holds a rectangle, with room around it. */
  around([x, y, width, height], room = 1.12) {
    const across = room * Math.max(width, height * this.viewer.viewport.getAspectRatio());
    return [x + width / 2, y + height / 2, across].map(Math.round);
  }

  fit() {
    this.show(this.around(this.home));
  }

  zoomBy(factor) {
    this.viewer.viewport.zoomBy(factor).applyConstraints();
  }

  /** Return the level-0 point at a position on the screen. */
  onSlide(position) {
    const { x, y, scale } = this.sight;
    return [x + position.x / scale, y + position.y / scale];
  }

  #pixels({ x, y, width, height }) {
    return [x, y, width, height].map((value) => value * this.unit);
  }
}

/** Return OpenSeadragon's source for the best picture that there is, and the level-0 rectangle that it covers. */
function picture(id, { size, preview, version, tiles }) {
  const query = version ? { version } : {};
  if (size) return { source: url(`/slides/${encodeURIComponent(id)}.dzi`, query), extent: [0, 0, ...size] };
  if (preview) return { source: { type: "image", url: url(slidePath(id, "preview.jpg"), query) }, extent: preview };
  const [, , width, height] = tiles.extent;
  const side = (pixels) => Math.ceil((256 * pixels) / Math.max(width, height));
  const blank = el("canvas", { width: side(width), height: side(height) }).toDataURL();
  return { source: { type: "image", url: blank }, extent: tiles.extent };
}
