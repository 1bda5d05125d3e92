"""The step that lays the grid of tiles on a slide's tissue, and stores the corners of those that its regions keep."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import Mask
from wsi_pipeline.features.identity import SlideChanged
from wsi_pipeline.features.masking.masks import NO_TILE_LEFT, RegionKeys, Regions, combined, with_files
from wsi_pipeline.features.records import Tiles, Tissue
from wsi_pipeline.features.steps.slide_step import OutlineStep
from wsi_pipeline.runner.files import write_array
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.slides.geometry import TOLERANCE, footprint
from wsi_pipeline.stages.tile.settings import TileSettings


@dataclass(frozen=True)
class TilesStep(OutlineStep[Tiles]):
    """A slide with region files also gets a preview, in which the tiles that they leave out are marked."""

    regions: RegionKeys
    kind = Tiles

    @property
    def directory(self) -> Path:
        name = f"{self.keys.tiles}.regions" if self.regions else self.keys.tiles
        return self.folder.root / "tiles" / name

    def accepts(self, record: Tiles) -> bool:
        return super().accepts(record) and record.regions == with_files(self.regions)

    def fill(self, partial: Path, tissue: Stored[Tissue], settings: TileSettings, regions: Regions) -> Tiles:
        scan = tissue.record
        side = footprint(settings.size, settings.mpp, scan.slide_mpp)
        grid = tile_grid(tissue, side, settings)
        kept = combined(regions.masks(self.slide, grid, side, scan.bounds, settings.min_tissue).values())
        self.confirm(regions)
        coords = grid if kept is None else grid[kept]
        write_array(partial / ".npy", coords)
        if kept is not None:
            from wsi_pipeline.stages.tile.preview import mark_tiles

            (partial / ".jpg").write_bytes(mark_tiles(tissue.read(".jpg"), scan.preview_extent, grid[~kept], side))

        empty = None
        if not len(grid):
            too_little = f"no tile is {settings.min_tissue:.0%} tissue; lower --set tile.min_tissue to keep some"
            empty = scan.empty or too_little
        elif not len(coords):
            empty = NO_TILE_LEFT
        warnings = []
        if scan.slide_mpp > settings.mpp * (1 + TOLERANCE):
            warnings.append(f"scanned at {scan.slide_mpp:.3g} µm/px, so tiles are upsampled to {settings.mpp:g}")
        return Tiles(
            **scan.inherited(warnings), tiles=len(coords), footprint=side, empty=empty, regions=with_files(self.regions)
        )

    def confirm(self, regions: Regions) -> None:
        """Raise an error if the region files are no longer this step's. Call it after reading them."""
        if regions.keys(self.slide) != self.regions:
            raise SlideChanged("its regions changed while they were read. Run the command again.")


def tile_grid(tissue: Stored[Tissue], side: int, settings: TileSettings) -> np.ndarray:
    """Return the corners of all tiles on a slide's tissue, whatever its regions."""
    from wsi_pipeline.stages.segment.geojson import read_outlines
    from wsi_pipeline.stages.tile.grid import tile_coordinates

    outlines = read_outlines(tissue.read(".geojson"), tissue.record.bounds[:2])
    return tile_coordinates(outlines, side, settings.min_tissue, settings.overlap)


def tiles_among(coords: np.ndarray, others: np.ndarray) -> Mask:
    """Return True for each tile that is also one of the `others`."""
    corners = {(x, y) for x, y in others.tolist()}
    return np.array([(x, y) in corners for x, y in coords.tolist()], bool)
