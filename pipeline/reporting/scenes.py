"""What a heatmap is drawn on: the slide where its file is still at hand, else the stored preview."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from wsi_pipeline.files import Record, read_record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.slidework.identity import fingerprint
from wsi_pipeline.slidework.sources import find_slides
from wsi_pipeline.stages.errors import PipelineError
from wsi_pipeline.stages.explain.attending import SlideAttention
from wsi_pipeline.stages.explain.heatmap import Backdrop, TileMap
from wsi_pipeline.stages.slides.opening import open_slide
from wsi_pipeline.stages.slides.overview import read_overview
from wsi_pipeline.stages.slides.tiles import open_tile_plane, read_tile

BACKDROP_SIDE, TOP_TILES = 1024, 8


@dataclass(frozen=True)
class Scene:
    """`attributes` are the slide's store's. `last_seen` is where its file was, if the file is wanted."""

    folder: OutputFolder
    id: str
    attributes: Record
    last_seen: str | None = None

    @property
    def origin(self) -> tuple[int, int]:
        x, y, *_ = self.attributes.get("bounds", (0, 0))
        return x, y

    @property
    def in_slide_pixels(self) -> bool:
        """STAMP's coordinates, imported without a resolution, give the tiles' layout but not their place."""
        return "microns_per_unit" not in self.attributes.get("foreign", {}).get("extra", {})

    @cached_property
    def file(self) -> Path | None:
        """The slide's file, if it is there and is still the one that the features came from."""
        with suppress(OSError, PipelineError):
            if (
                self.last_seen
                and fingerprint(slide := find_slides([self.last_seen])[0])[1] == self.attributes["fingerprint"]
            ):
                return slide.path
        return None

    @cached_property
    def backdrop(self) -> Backdrop | None:
        if self.file:
            with open_slide(self.file) as slide:
                mpp = self.attributes["slide_mpp"]
                overview = read_overview(slide, mpp, mpp * max(slide.bounds[2:]) / BACKDROP_SIDE)
            height, width = np.array(overview.pixels.shape[:2]) * overview.downsample
            return Backdrop(overview.pixels, (*overview.origin, width, height))
        preview = self.folder.tissue(self.attributes.get("tissue_key", "none"), self.id, ".jpg")
        tissue = read_record(preview.with_suffix(".json"))
        if tissue and tissue["fingerprint"] == self.attributes["fingerprint"] and preview.is_file():
            return Backdrop(np.asarray(Image.open(preview)), tuple(tissue["preview_extent"]))
        return None

    def tile_map(self, attention: SlideAttention) -> TileMap | None:
        if attention.coords is None or not attention.footprint:
            return None
        return TileMap(
            attention.coords, attention.footprint, attention.ranks, self.attributes["slide_mpp"], self.backdrop
        )

    def top_tiles(self, attention: SlideAttention) -> Iterator[tuple[str, bytes]]:
        """Yield the file name and JPEG of each of the most attended tiles."""
        if self.file and attention.coords is not None and attention.footprint:
            side = self.attributes["tile_size"]
            with open_slide(self.file) as slide, open_tile_plane(slide, attention.footprint, side, "exact") as plane:
                for rank, row in enumerate(np.argsort(-attention.weights, kind="stable")[:TOP_TILES], 1):
                    x, y = attention.coords[row].tolist()
                    tile = Image.fromarray(read_tile(plane, x, y, attention.footprint)).resize((side, side))
                    tile.save(buffer := io.BytesIO(), "JPEG", quality=90)
                    yield f"{rank}_x{x}_y{y}.jpg", buffer.getvalue()
