"""Where a picture's stored tiles lie in it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

Window = tuple[slice, slice]


@dataclass(frozen=True)
class Grid:
    """Tiles are numbered along the rows. A strip is a tile as wide as the picture."""

    width: int
    height: int
    tile_width: int
    tile_height: int

    @property
    def columns(self) -> int:
        return -(-self.width // self.tile_width)

    @property
    def count(self) -> int:
        return self.columns * -(-self.height // self.tile_height)

    def reduced(self, factor: int) -> Self:
        """Return the grid with every tile decoded at 1/`factor`, which must divide the tile's sides."""
        sides = {name: -(-getattr(self, name) // factor) for name in ("width", "height", "tile_width", "tile_height")}
        return replace(self, **sides)

    def corner(self, index: int) -> tuple[int, int]:
        row, column = divmod(index, self.columns)
        return column * self.tile_width, row * self.tile_height

    def overlaps(self, x: int, y: int, width: int, height: int) -> Iterator[tuple[int, Window, Window]]:
        """Yield each stored tile under a region: its index, its window in the region, and its own window."""
        columns, across = list(_spans(x, width, self.tile_width, self.width)), self.columns
        for row, target_rows, source_rows in _spans(y, height, self.tile_height, self.height):
            for column, target_columns, source_columns in columns:
                yield row * across + column, (target_rows, target_columns), (source_rows, source_columns)


def _spans(start: int, length: int, step: int, limit: int) -> Iterator[tuple[int, slice, slice]]:
    first, last = max(start, 0), min(start + length, limit)
    if first < last:
        for index in range(first // step, (last - 1) // step + 1):
            low, high = max(first, index * step), min(last, (index + 1) * step)
            yield index, slice(low - start, high - start), slice(low - index * step, high - index * step)
