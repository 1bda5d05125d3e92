// Draws the layers over the slide, in the same frame as the slide itself.

import { el } from "../dom.js";

const MOST_SQUARES = 4000; // in sight; beyond that, a picture of them all stands in
const PICTURE_SIDE = 2048;
const CLEAR_FROM = [180, 420]; // A tile this wide on the screen turns into a frame, so that its cells show.

export class Overlay {
  /** What to draw. `heat` colours the tiles, and `sketch` is a region that is being drawn. */
  layers = { heat: null, opacity: 1, tissue: null, grid: false, chosen: null, regions: [], sketch: null };
  #pictures = new WeakMap();
  #paths = new WeakMap();

  constructor(stage, grid) {
    Object.assign(this, { stage, grid, canvas: el("canvas.overlay") });
    stage.viewer.canvas.append(this.canvas);
    for (const event of ["viewport-change", "after-resize"]) stage.on(event, () => this.draw());
  }

  set(layers) {
    Object.assign(this.layers, layers);
    this.draw();
  }

  draw() {
    const { canvas, grid, layers } = this;
    const [sight, context] = [this.stage.sight, canvas.getContext("2d")];
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) =>
      Math.round(side * devicePixelRatio),
    );
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    context.reset();
    const scale = sight.scale * devicePixelRatio;
    // Whole device pixels, so that neighbours meet with no seam.
    const onScreen = ([x, y, across, down]) => {
      const [left, top] = [Math.round((x - sight.x) * scale), Math.round((y - sight.y) * scale)];
      return [
        left,
        top,
        Math.round((x + across - sight.x) * scale) - left,
        Math.round((y + down - sight.y) * scale) - top,
      ];
    };
    if (grid) this.#drawTiles(context, sight, onScreen);
    context.setTransform(scale, 0, 0, scale, -sight.x * scale, -sight.y * scale);
    const trace = (path, stroke, lineWidth, inside = "transparent") => {
      Object.assign(context, {
        strokeStyle: stroke,
        fillStyle: inside,
        lineWidth: lineWidth / sight.scale,
        lineJoin: "round",
      });
      context.fill(path, "evenodd");
      context.stroke(path);
    };
    if (layers.tissue) trace(this.#path(layers.tissue), "#00a83c", 2);
    trace(this.#path(layers.regions), "#15191f", 2, "rgb(30 34 40 / 0.45)");
    if (layers.sketch) trace(pathOf([[layers.sketch.flat()]]), "#15191f", 2, "rgb(30 34 40 / 0.2)");
    if (layers.chosen !== null) {
      const square = new Path2D();
      square.rect(...grid.square(layers.chosen));
      trace(square, "#15191f", 4);
      trace(square, "#ffe600", 2);
    }
  }

  #drawTiles(context, sight, onScreen) {
    const {
      grid,
      layers: { heat, opacity, grid: lines },
    } = this;
    if (!heat && !lines) return;
    const [tiles, side] = [grid.within(sight), grid.side * sight.scale];
    if (tiles.length > MOST_SQUARES) {
      const picture = this.#picture(heat ?? UNIFORM);
      Object.assign(context, { globalAlpha: heat ? opacity : 1, imageSmoothingEnabled: side < 2 });
      context.drawImage(picture.canvas, ...onScreen(picture.extent));
    } else {
      const clear = Math.min(1, Math.max(0, (side - CLEAR_FROM[0]) / (CLEAR_FROM[1] - CLEAR_FROM[0])));
      const frame = Math.round(6 * devicePixelRatio);
      for (const tile of heat ? tiles : []) {
        const [x, y, width, height] = onScreen(grid.square(tile));
        const colour = heat.colourOf(tile);
        Object.assign(context, { fillStyle: colour, globalAlpha: opacity * (1 - clear) }).fillRect(x, y, width, height);
        if (!clear) continue;
        Object.assign(context, { strokeStyle: colour, lineWidth: frame, globalAlpha: Math.sqrt(opacity) * clear });
        context.strokeRect(x + frame / 2, y + frame / 2, width - frame, height - frame);
      }
      Object.assign(context, { strokeStyle: "#15191f", lineWidth: 1, globalAlpha: 0.5 }).translate(0.5, 0.5);
      context.beginPath();
      for (const tile of lines ? tiles : []) context.rect(...onScreen(grid.square(tile)));
      context.stroke();
    }
    context.globalAlpha = 1;
  }

  /** Every tile at a whole number of pixels, so that a lattice is drawn exactly. */
  #picture(heat) {
    if (!this.#pictures.has(heat)) {
      const {
        x,
        y,
        side,
        length,
        extent: [left, top, across, down],
      } = this.grid;
      const fitting = (PICTURE_SIDE * side) / Math.max(across, down);
      const pixels = Math.floor(fitting) || fitting;
      const [width, height] = [across, down].map((each) => Math.ceil((each * pixels) / side));
      const context = el("canvas", { width, height }).getContext("2d");
      for (let tile = 0; tile < length; tile++) {
        context.fillStyle = heat.colourOf(tile);
        context.fillRect(
          Math.round(((x[tile] - left) * pixels) / side),
          Math.round(((y[tile] - top) * pixels) / side),
          pixels,
          pixels,
        );
      }
      this.#pictures.set(heat, {
        canvas: context.canvas,
        extent: [left, top, (width * side) / pixels, (height * side) / pixels],
      });
    }
    return this.#pictures.get(heat);
  }

  #path(polygons) {
    if (!this.#paths.has(polygons)) this.#paths.set(polygons, pathOf(polygons));
    return this.#paths.get(polygons);
  }
}

const UNIFORM = { colourOf: () => "rgb(21 25 31 / 0.25)" };

function pathOf(polygons) {
  const path = new Path2D();
  for (const ring of polygons.flat()) {
    path.moveTo(ring[0], ring[1]);
    for (let at = 2; at < ring.length; at += 2) path.lineTo(ring[at], ring[at + 1]);
    path.closePath();
  }
  return path;
}
