// A slide's tiles, by their number in its bag. Imported ones need not lie on one lattice, and may overlap.

export class Grid {
  constructor({ corners, side }) {
    this.side = side;
    this.length = corners.length / 2;
    [this.x, this.y] = [0, 1].map((axis) =>
      Float64Array.from({ length: this.length }, (_, tile) => corners[2 * tile + axis]),
    );
    const [left, top] = [this.x, this.y].map((values) => values.reduce((a, b) => Math.min(a, b)));
    const [right, bottom] = [this.x, this.y].map((values) => values.reduce((a, b) => Math.max(a, b)) + side);
    this.extent = [left, top, right - left, bottom - top];
  }

  square(tile) {
    return [this.x[tile], this.y[tile], this.side, this.side];
  }

  /** Return the tiles that touch a rectangle. */
  within({ x, y, width, height }) {
    const found = [];
    for (let tile = 0; tile < this.length; tile++) {
      const [across, down] = [this.x[tile] - x, this.y[tile] - y];
      if (across <= width && down <= height && across > -this.side && down > -this.side) found.push(tile);
    }
    return found;
  }

  /** Return the tile that is drawn on top at a point, if there is one. */
  at([x, y]) {
    return this.within({ x, y, width: 0, height: 0 }).at(-1);
  }
}
