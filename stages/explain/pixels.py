"""What explanations read from the slide itself."""

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from wsi_pipeline.stages.explain.attending import SlideAttention
from wsi_pipeline.stages.explain.heatmap import Backdrop
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.overview import read_overview
from wsi_pipeline.stages.slides.reading.tiles import open_tile_plane, read_tile
from wsi_pipeline.stages.slides.remote.location import Location

BACKDROP_SIDE, TOP_TILES = 1024, 8


def read_backdrop(file: Location, mpp: float) -> Backdrop:
    with open_slide(file) as slide:
        overview = read_overview(slide, mpp, mpp * max(slide.bounds[2:]) / BACKDROP_SIDE)
    height, width = np.array(overview.pixels.shape[:2]) * overview.downsample
    return Backdrop(overview.pixels, (*overview.origin, width, height))


def read_top_tiles(file: Location, attention: SlideAttention, side: int) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and JPEG of each of the most attended tiles."""
    if attention.coords is not None and attention.footprint:
        with open_slide(file) as slide, open_tile_plane(slide, attention.footprint, side, "exact") as plane:
            for rank, row in enumerate(np.argsort(-attention.weights, kind="stable")[:TOP_TILES], 1):
                x, y = attention.coords[row].tolist()
                tile = Image.fromarray(read_tile(plane, x, y, attention.footprint)).resize((side, side))
                tile.save(buffer := io.BytesIO(), "JPEG", quality=90)
                yield f"{rank}_x{x}_y{y}.jpg", buffer.getvalue()
