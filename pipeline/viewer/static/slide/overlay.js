// Draws the layers over the slide, in the same frame as the slide itself.

import { clamp, el } from "../dom.js";

const MOST_SQUARES = 4000; // in sight; beyond that, one picture of them all stands in
const PICTURE_SIDE = 2048;
const BLENDED_TILE = 16; // pixels, at most, in the picture of overlapping tiles
const FADED_TO = 0.3; // of the opacity, for blended colours, which have no frames to turn into
// Between these widths on the screen, a coloured tile turns into a frame, so that its cells show.
const FILLED_UP_TO = 180;
const FRAMED_FROM = 420;
const FRAME_WIDTH = 6;
const BADGE_RADIUS = 11;
const INK = "#15191f";
const GREY_TILES = { colourOf: () => "rgb(21 25 31 / 0.25)" };

export class Overlay {
  layers = {
    heat: null, // colours the tiles
    opacity: 1,
    tissue: null, // polygons
    grid: false,
    chosen: null, // a tile's number
    regions: [], // those of the review
    examples: [], // those that were drawn for `select`
    removed: null, // a Grid of the tiles that the regions remove
    sketch: null, // the points of a region that is being drawn
  };
  #pictures = new WeakMap();
  #paths = new WeakMap();

  constructor(stage, grid) {
    this.stage = stage;
    this.grid = grid;
    this.canvas = el("canvas.overlay");
    this.context = this.canvas.getContext("2d");
    stage.viewer.canvas.append(this.canvas);
    stage.onViewChange(() => this.draw());
  }

  /** Change some of the layers. */
  set(layers) {
    Object.assign(this.layers, layers);
    this.draw();
  }

  draw() {
    const { canvas, context, layers } = this;
    const width = Math.round(canvas.clientWidth * devicePixelRatio);
    const height = Math.round(canvas.clientHeight * devicePixelRatio);
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    context.reset();
    this.sight = this.stage.sight;
    if (this.grid && (layers.heat || layers.grid)) this.#drawTiles();
    if (layers.removed) this.#crossOutRemovedTiles();
    if (layers.tissue) this.#trace(this.#path(layers.tissue), { line: "#00a83c" });
    for (const region of layers.regions) this.#traceRegion(this.#path(region.polygons));
    for (const example of layers.examples) this.#traceExample(example);
    if (layers.sketch) this.#traceRegion(pathOf([[layers.sketch.flat()]]));
    for (const region of layers.regions) this.#drawNumber(region);
    if (layers.chosen !== null) this.#frameChosenTile();
  }

  /** Return a level-0 rectangle in whole device pixels, so that neighbours meet with no seam. */
  #onScreen([x, y, width, height]) {
    const { sight } = this;
    const pixels = (distance) => Math.round(distance * sight.scale * devicePixelRatio);
    const left = pixels(x - sight.x);
    const top = pixels(y - sight.y);
    return [left, top, pixels(x + width - sight.x) - left, pixels(y + height - sight.y) - top];
  }

  /** Draw a path that is in level-0 pixels. `width` is in screen pixels. */
  #trace(path, { line, width = 2, inside = "transparent" }) {
    const { context, sight } = this;
    const scale = sight.scale * devicePixelRatio;
    context.save();
    context.setTransform(scale, 0, 0, scale, -sight.x * scale, -sight.y * scale);
    context.fillStyle = inside;
    context.fill(path, "evenodd");
    context.strokeStyle = line;
    context.lineWidth = width / sight.scale;
    context.lineJoin = "round";
    context.stroke(path);
    context.restore();
  }

  #traceRegion(path) {
    this.#trace(path, { line: INK, width: 4 });
    this.#trace(path, { line: "#00e5ff", inside: "rgb(0 229 255 / 0.15)" });
  }

  #traceExample({ polygons, top, number, class: name }) {
    this.#trace(this.#path(polygons), { line: INK, width: 4 });
    this.#trace(this.#path(polygons), { line: "#fff" });
    const { context } = this;
    context.save();
    context.translate(...this.#onScreen([...top, 0, 0]).slice(0, 2));
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: "bold 13px system-ui, sans-serif", textAlign: "center", lineJoin: "round" });
    Object.assign(context, { strokeStyle: INK, lineWidth: 4, fillStyle: "#fff" });
    const label = `${name ?? "example"} ${number}`;
    context.strokeText(label, 0, -6);
    context.fillText(label, 0, -6);
    context.restore();
  }

  #frameChosenTile() {
    const square = new Path2D();
    square.rect(...this.grid.square(this.layers.chosen));
    this.#trace(square, { line: INK, width: 4 });
    this.#trace(square, { line: "#ffe600" });
  }

  #drawNumber({ number, top }) {
    const { context } = this;
    const [x, y] = this.#onScreen([...top, 0, 0]);
    context.save();
    context.translate(x, y);
    context.scale(devicePixelRatio, devicePixelRatio);
    context.beginPath();
    context.arc(0, -BADGE_RADIUS, BADGE_RADIUS, 0, 2 * Math.PI);
    context.fillStyle = INK;
    context.fill();
    context.fillStyle = "#fff";
    context.font = "bold 13px system-ui, sans-serif";
    context.textAlign = "center";
    context.textBaseline = "middle";
    context.fillText(number, 0, 1 - BADGE_RADIUS);
    context.restore();
  }

  #crossOutRemovedTiles() {
    const { context } = this;
    const { removed } = this.layers;
    const tiles = removed.within(this.sight);
    context.save();
    context.fillStyle = "rgb(21 25 31 / 0.45)";
    context.strokeStyle = "rgb(255 255 255 / 0.75)";
    context.beginPath();
    for (const tile of tiles) {
      const [x, y, width, height] = this.#onScreen(removed.square(tile));
      context.fillRect(x, y, width, height);
      if (width < 12) continue; // too small for a cross
      context.rect(x, y, width, height);
      context.lineTo(x + width, y + height);
      context.moveTo(x + width, y);
      context.lineTo(x, y + height);
    }
    context.stroke();
    context.restore();
  }

  #drawTiles() {
    const { context, grid, sight } = this;
    const { heat, opacity, grid: hasLines } = this.layers;
    const tiles = grid.within(sight);
    const side = grid.side * sight.scale;
    context.save();
    if (heat && grid.overlap) {
      const picture = this.#picture(heat);
      context.globalAlpha = opacity * (1 - (1 - FADED_TO) * closeness(side));
      context.imageSmoothingEnabled = Boolean(heat.steps);
      context.drawImage(picture.canvas, ...this.#onScreen(picture.extent));
      if (hasLines && tiles.length <= MOST_SQUARES) this.#outlineTiles(tiles);
    } else if (tiles.length > MOST_SQUARES) {
      const picture = this.#picture(heat ?? GREY_TILES);
      context.globalAlpha = heat ? opacity : 1;
      context.imageSmoothingEnabled = side < 2;
      context.drawImage(picture.canvas, ...this.#onScreen(picture.extent));
    } else {
      if (heat) this.#colourTiles(tiles, side);
      if (hasLines) this.#outlineTiles(tiles);
    }
    context.restore();
  }

  #colourTiles(tiles, side) {
    const { context, grid } = this;
    const { heat, opacity } = this.layers;
    const framed = closeness(side);
    const frame = Math.round(FRAME_WIDTH * devicePixelRatio);
    context.lineWidth = frame;
    for (const tile of tiles) {
      const [x, y, width, height] = this.#onScreen(grid.square(tile));
      context.fillStyle = heat.colourOf(tile);
      context.globalAlpha = opacity * (1 - framed);
      context.fillRect(x, y, width, height);
      if (!framed) continue;
      context.strokeStyle = heat.colourOf(tile);
      context.globalAlpha = Math.sqrt(opacity) * framed;
      context.strokeRect(x + frame / 2, y + frame / 2, width - frame, height - frame);
    }
  }

  #outlineTiles(tiles) {
    const { context, grid } = this;
    context.strokeStyle = INK;
    context.lineWidth = 1;
    context.globalAlpha = 0.5;
    context.translate(0.5, 0.5); // onto the pixels' centres, for a sharp line
    context.beginPath();
    for (const tile of tiles) context.rect(...this.#onScreen(grid.square(tile)));
    context.stroke();
  }

  #picture(heat) {
    const paint = this.grid.overlap ? blendedPictureOf : pictureOf;
    if (!this.#pictures.has(heat)) this.#pictures.set(heat, paint(this.grid, heat));
    return this.#pictures.get(heat);
  }

  #path(polygons) {
    if (!this.#paths.has(polygons)) this.#paths.set(polygons, pathOf(polygons));
    return this.#paths.get(polygons);
  }
}

/** Return how far a tile of this width on the screen has gone from filled, 0, to framed, 1. */
function closeness(side) {
  return clamp((side - FILLED_UP_TO) / (FRAMED_FROM - FILLED_UP_TO), 0, 1);
}

/** Paint all tiles on one canvas, each at a whole number of pixels so that a lattice is drawn exactly. */
function pictureOf(grid, heat) {
  const [left, top, across, down] = grid.extent;
  const fitting = (PICTURE_SIDE * grid.side) / Math.max(across, down);
  const side = Math.floor(fitting) || fitting;
  const scale = side / grid.side;
  const canvas = el("canvas", { width: Math.ceil(across * scale), height: Math.ceil(down * scale) });
  const context = canvas.getContext("2d");
  for (let tile = 0; tile < grid.length; tile++) {
    context.fillStyle = heat.colourOf(tile);
    context.fillRect(Math.round((grid.x[tile] - left) * scale), Math.round((grid.y[tile] - top) * scale), side, side);
  }
  return { canvas, extent: [left, top, canvas.width / scale, canvas.height / scale] };
}

/** Paint overlapping tiles. A number is the mean of those that cover a point, and a category that of the nearest. */
function blendedPictureOf(grid, heat) {
  const [left, top, across, down] = grid.extent;
  const side = clamp(Math.floor((PICTURE_SIDE * grid.side) / Math.max(across, down)), 2, BLENDED_TILE);
  const scale = side / grid.side;
  const width = Math.round(across * scale) + 1;
  const height = Math.round(down * scale) + 1;
  const tent = Array.from({ length: side }, (_, pixel) => 1 - Math.abs((2 * pixel + 1) / side - 1));
  const weights = new Float32Array(width * height);
  const values = new Float32Array(width * height); // a weighted sum of steps, or the nearest tile's number
  for (let tile = 0; tile < grid.length; tile++) {
    const corner = Math.round((grid.y[tile] - top) * scale) * width + Math.round((grid.x[tile] - left) * scale);
    for (let row = 0; row < side; row++) {
      for (let column = 0; column < side; column++) {
        const pixel = corner + row * width + column;
        const weight = tent[row] * tent[column];
        if (heat.steps) {
          values[pixel] += weight * heat.steps[tile];
          weights[pixel] += weight;
        } else if (weight > weights[pixel]) {
          values[pixel] = tile;
          weights[pixel] = weight;
        }
      }
    }
  }

  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  weights.forEach((weight, pixel) => {
    if (!weight) return;
    const value = values[pixel];
    pixels[pixel] = asPixel(heat.steps ? heat.colours[Math.round(value / weight)] : heat.colourOf(value));
  });
  const canvas = el("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return { canvas, extent: [left, top, width / scale, height / scale] };
}

const pixelsOfColours = new Map();

/** Return a CSS colour as the four bytes of a pixel. */
function asPixel(colour) {
  if (!pixelsOfColours.has(colour)) {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.fillStyle = colour;
    context.fillRect(0, 0, 1, 1);
    pixelsOfColours.set(colour, new Uint32Array(context.getImageData(0, 0, 1, 1).data.buffer)[0]);
  }
  return pixelsOfColours.get(colour);
}

/** A polygon is a list of rings, and a ring is x, y, x, y and so on. */
function pathOf(polygons) {
  const path = new Path2D();
  for (const ring of polygons.flat()) {
    path.moveTo(ring[0], ring[1]);
    for (let at = 2; at < ring.length; at += 2) path.lineTo(ring[at], ring[at + 1]);
    path.closePath();
  }
  return path;
}
