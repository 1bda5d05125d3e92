"""The pictures of the tiles that a run of `explore` or `select` shows. Only these need the slides themselves."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.features.sources import slide_paths
from wsi_pipeline.models.derived import DerivedStep, derived_place
from wsi_pipeline.models.run_records import ClassifiedRecord, Derived
from wsi_pipeline.models.runs import Run
from wsi_pipeline.reports.maps.slide_pictures import SlideFinder
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.runner.stored import Damaged, Stored
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.explain.pixels import read_tile_pictures
from wsi_pipeline.stages.patterns.galleries import ShownTile
from wsi_pipeline.stages.slides.remote.location import Location

GALLERY = "gallery"
SIDE = 256


@dataclass(frozen=True)
class GalleryStep(DerivedStep[Derived]):
    run: Run[ClassifiedRecord]
    kind = Derived

    def fill(self, partial: Path, files: Mapping[str, Location]) -> Derived:
        for slide, tiles in _by_slide(self.run.record).items():
            if slide not in files:
                continue
            footprint = self.run.bags.store(slide).record.footprint
            assert footprint
            pictures = read_tile_pictures(files[slide], [(tile.x, tile.y) for tile in tiles], footprint, SIDE)
            try:
                for tile, picture in zip(tiles, pictures, strict=True):
                    write_atomic(partial / picture_name(tile), picture)
            except SlideError as error:
                warn(f"Some tiles of {slide} are not shown: {error}")
        return Derived(key=self.key)


def ensure_gallery(run: Run[ClassifiedRecord], slide_folder: PathLike | None) -> None:
    """Read the tiles of the slides that are at hand, unless no more are at hand than when they were last read."""
    shown = _by_slide(run.record)
    earlier = stored_gallery(run)
    pictured = {slide for slide, tiles in shown.items() if earlier and picture_name(tiles[0]) in earlier.record.files}
    finder = SlideFinder(slide_folder)
    last_seen = slide_paths(run.folder)
    files = {}
    for slide in shown:
        pictures = finder.pictures(run.bags, slide, last_seen)
        if pictures.store.footprint and pictures.file:
            files[slide] = pictures.file
    if len(files) > len(pictured):
        ensure(GalleryStep(run.folder, run, GALLERY, digest(sorted(files))), files)


def stored_gallery(run: Run[ClassifiedRecord]) -> Stored[Derived] | None:
    stored = derived_place(run, GALLERY).open(Derived)
    return stored if stored and stored.is_sound() else None


def picture_of(gallery: Stored[Derived] | None, tile: ShownTile) -> bytes | None:
    """Return a tile's JPEG, if its slide was at hand."""
    if gallery and picture_name(tile) in gallery.record.files:
        with suppress(Damaged):
            return gallery.read(picture_name(tile))
    return None


def picture_name(tile: ShownTile) -> str:
    return f"tiles/{tile.slide}_x{tile.x}_y{tile.y}.jpg"


def _by_slide(record: ClassifiedRecord) -> dict[str, list[ShownTile]]:
    tiles = defaultdict(list)
    for gallery in record.galleries.values():
        for tile in gallery:
            tiles[tile.slide].append(tile)
    return tiles
