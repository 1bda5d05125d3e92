"""A slide's tile grid."""

from pathlib import Path

from wsi_pipeline.features.records import Tiles, Tissue
from wsi_pipeline.features.steps.slide_step import OutlineStep
from wsi_pipeline.runner.files import write_array
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.slides.geometry import TOLERANCE, footprint
from wsi_pipeline.stages.tile.settings import TileSettings


class TilesStep(OutlineStep[Tiles]):
    kind, stage = Tiles, "tiles"

    def fill(self, partial: Path, tissue: Stored[Tissue], settings: TileSettings) -> Tiles:
        from wsi_pipeline.stages.segment.geojson import read_regions
        from wsi_pipeline.stages.tile.grid import tile_coordinates

        found = tissue.record
        (outlines := partial / "outlines").write_bytes(tissue.read(".geojson"))
        side = footprint(settings.size, settings.mpp, found.slide_mpp)
        coords = tile_coordinates(read_regions(outlines, found.bounds[:2]), side, settings.min_tissue)
        outlines.unlink()
        write_array(partial / ".npy", coords)
        upsampled = f"scanned at {found.slide_mpp:.3g} µm/px, so tiles are upsampled to {settings.mpp:g}"
        too_little = f"no tile is {settings.min_tissue:.0%} tissue; lower --set tile.min_tissue to keep some"
        warnings = found.warnings + [upsampled] * (found.slide_mpp > settings.mpp * (1 + TOLERANCE))
        empty = None if len(coords) else found.empty or too_little
        return Tiles(**found.scan() | {"warnings": warnings}, tiles=len(coords), footprint=side, empty=empty)
