"""A slide's tile grid."""

import io
from pathlib import Path

import numpy as np

from wsi_pipeline.inputs.places import slide_place
from wsi_pipeline.records.slides import Tiles, Tissue
from wsi_pipeline.runner.stored import Place, Stored
from wsi_pipeline.stages.slides.geometry import TOLERANCE, footprint
from wsi_pipeline.stages.tile.settings import TileSettings
from wsi_pipeline.steps.slide_step import SlideStep


class TilesStep(SlideStep[Tiles]):
    kind = Tiles

    @property
    def place(self) -> Place:
        return slide_place(self.folder.root / "tiles" / self.plan.tiles_key, self.slide)

    def copies(self) -> list[Place]:
        return [slide_place(path, self.slide) for path in self.folder.editions("tiles", self.plan.tiles_key)]

    def fill(self, partial: Path, tissue: Stored[Tissue], settings: TileSettings) -> Tiles:
        from wsi_pipeline.stages.segment.geojson import read_regions
        from wsi_pipeline.stages.tile.grid import tile_coordinates

        found = tissue.record
        (outlines := partial / "outlines").write_bytes(tissue.read(".geojson"))
        side = footprint(settings.size, settings.mpp, found.slide_mpp)
        coords = tile_coordinates(read_regions(outlines, found.bounds[:2]), side, settings.min_tissue)
        outlines.unlink()
        np.save(content := io.BytesIO(), coords)
        (partial / ".npy").write_bytes(content.getvalue())
        upsampled = f"scanned at {found.slide_mpp:.3g} µm/px, so tiles are upsampled to {settings.mpp:g}"
        too_little = f"no tile is {settings.min_tissue:.0%} tissue; lower --set tile.min_tissue to keep some"
        warnings = found.warnings + [upsampled] * (found.slide_mpp > settings.mpp * (1 + TOLERANCE))
        empty = None if len(coords) else found.empty or too_little
        return Tiles(**found.scan() | {"warnings": warnings}, tiles=len(coords), footprint=side, empty=empty)
