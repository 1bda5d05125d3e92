"""Where a TIFF page's stored tiles lie, in the picture and in the file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import tifffile

from wsi_pipeline.stages.errors import SlideError
from wsi_pipeline.stages.slides.slide import Level

Window = tuple[slice, slice]


@dataclass(frozen=True)
class TiffLayout:
    """A grid of stored tiles. A strip is a tile as wide as the page."""

    width: int
    height: int
    tile_width: int
    tile_height: int
    offsets: Sequence[int]
    sizes: Sequence[int]

    @classmethod
    def of(cls, page: tifffile.TiffPage) -> "TiffLayout":
        width, height = page.imagewidth, page.imagelength
        tile = (page.tilewidth, page.tilelength) if page.is_tiled else (width, min(page.rowsperstrip or height, height))
        layout = cls(width, height, *tile, page.dataoffsets, page.databytecounts)
        needed = layout.columns * -(-height // layout.tile_height)
        if min(len(layout.offsets), len(layout.sizes)) < needed:
            raise SlideError(
                f"the file declares a size of {width} × {height} pixels, which takes {needed} stored tiles, but lists "
                f"{len(layout.offsets)}. Its header is damaged: export or copy the slide again."
            )
        return layout

    @property
    def columns(self) -> int:
        return -(-self.width // self.tile_width)

    def reduced(self, factor: int) -> "TiffLayout":
        """Return the layout with every tile decoded at 1/`factor`, which must divide the tile's sides."""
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


def find_page(tiff: tifffile.TiffFile, level: Level) -> tifffile.TiffPage | None:
    """Return the first page of a level's size."""
    pages = chain.from_iterable((series.keyframe for series in pyramid.levels) for pyramid in tiff.series)
    return next((page for page in pages if (page.imagewidth, page.imagelength) == (level.width, level.height)), None)


def _spans(start: int, length: int, step: int, limit: int) -> Iterator[tuple[int, slice, slice]]:
    first, last = max(start, 0), min(start + length, limit)
    if first < last:
        for index in range(first // step, (last - 1) // step + 1):
            low, high = max(first, index * step), min(last, (index + 1) * step)
            yield index, slice(low - start, high - start), slice(low - index * step, high - index * step)
