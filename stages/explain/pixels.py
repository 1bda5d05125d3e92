"""The pictures that explanations take from a slide: a backdrop for heatmaps, and the most attended tiles."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from wsi_pipeline.stages.explain.attention import SlideAttention
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.overview import read_overview
from wsi_pipeline.stages.slides.reading.tiles import open_tiles
from wsi_pipeline.stages.slides.remote.location import Location

BACKDROP_SIDE = 1024
TOP_TILES = 8


@dataclass(frozen=True)
class Backdrop:
    """A picture of the slide, and the level-0 rectangle that it covers: x, y, width, height."""

    pixels: np.ndarray
    extent: tuple[float, ...]

    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels)


def read_backdrop(file: Location, mpp: float) -> Backdrop:
    """Read the slide's scanned area as a small picture. `mpp` is the resolution of its level 0."""
    with open_slide(file) as slide:
        longer_side = max(slide.bounds[2:])
        overview = read_overview(slide, mpp, mpp * longer_side / BACKDROP_SIDE)
    height, width = np.array(overview.pixels.shape[:2]) * overview.downsample
    return Backdrop(overview.pixels, (*overview.origin, width, height))


def read_top_tiles(file: Location, attention: SlideAttention, side: int) -> Iterator[tuple[str, bytes]]:
    """Yield a file name and a JPEG, of `side` pixels, for each of the most attended tiles."""
    if attention.coords is None or not attention.footprint:
        return
    top_rows = np.argsort(-attention.weights, kind="stable")[:TOP_TILES]
    corners = attention.coords[top_rows].tolist()
    pictures = read_tile_pictures(file, corners, attention.footprint, side)
    for rank, ((x, y), picture) in enumerate(zip(corners, pictures, strict=True), 1):
        yield f"{rank}_x{x}_y{y}.jpg", picture


def read_tile_pictures(file: Location, corners: Iterable[Sequence[int]], footprint: int, side: int) -> Iterator[bytes]:
    """Yield a JPEG, of `side` pixels, for the tile at each of these level-0 corners."""
    with open_slide(file) as slide:
        tiles = open_tiles(slide, footprint, side, "exact")
        for x, y in corners:
            yield as_jpeg(Image.fromarray(tiles.read(x, y)).resize((side, side)))


def as_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
