// A slide's tiles, by their number in its bag. They may overlap, and imported ones need not lie on one lattice.

export class Grid {
  /** `corners` is x, y, x, y and so on, and `side` is a tile's, all in level-0 pixels. */
  constructor({ corners, side, overlap }) {
    this.overlap = overlap;
    this.side = side;
    this.length = corners.length / 2;
    this.x = Float64Array.from({ length: this.length }, (_, tile) => corners[2 * tile]);
    this.y = Float64Array.from({ length: this.length }, (_, tile) => corners[2 * tile + 1]);
    this.extent = extentOf(this.x, this.y, side);
  }

  /** Return a tile as [x, y, width, height]. */
  square(tile) {
    return [this.x[tile], this.y[tile], this.side, this.side];
  }

  /** Return the tiles that touch a rectangle. */
  within({ x, y, width, height }) {
    const found = [];
    for (let tile = 0; tile < this.length; tile++) {
      const across = this.x[tile] - x;
      const down = this.y[tile] - y;
      if (across <= width && down <= height && across > -this.side && down > -this.side) found.push(tile);
    }
    return found;
  }

  /** Return the tile at a point, if there is one. Of several, it is the one whose middle is nearest. */
  at([x, y]) {
    const away = (tile) => Math.hypot(this.x[tile] + this.side / 2 - x, this.y[tile] + this.side / 2 - y);
    return this.within({ x, y, width: 0, height: 0 }).sort((a, b) => away(a) - away(b))[0];
  }
}

function extentOf(xs, ys, side) {
  const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
  const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
  return [least(xs), least(ys), most(xs) + side - least(xs), most(ys) + side - least(ys)];
}
