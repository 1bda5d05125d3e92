"""The review: slides and regions to leave out, as plain files in review/. No result depends on them until asked to."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import shapely

from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import plain_text, read_table, write_csv
from wsi_pipeline.stages.segment.geojson import read_regions, tissue_geojson
from wsi_pipeline.stages.segment.outlines import polygons_of
from wsi_pipeline.viewer.slide import SlideResults

COLUMNS = ("slide_id", "note")
IGNORED = {"name": "Ignore*", "color": [180, 180, 180]}  # QuPath's own class for such regions


@dataclass(frozen=True)
class Review:
    folder: OutputFolder

    @property
    def table(self) -> Path:
        return self.folder.root / "review" / "excluded.csv"

    @property
    def regions_folder(self) -> Path:
        return self.folder.root / "review" / "regions"

    def excluded(self) -> dict[str, str]:
        """Return each excluded slide's note."""
        return {row["slide_id"]: row.get("note", "") for row in self._rows()}

    def exclude(self, slide: str, note: str | None) -> None:
        """None takes the slide back in. Columns that a person has added to the table stay."""
        with self._lock():
            rows = {row["slide_id"]: row for row in self._rows()}
            row = rows.pop(slide, {"slide_id": slide})
            rows |= {} if note is None else {slide: row | {"note": note}}
            write_atomic(self.table, write_csv([rows[name] for name in sorted(rows)]) or "slide_id,note\n")

    def with_regions(self) -> list[str]:
        return sorted(path.name.removesuffix(".geojson") for path in self.regions_folder.glob("*.geojson"))

    def regions(self, slide: SlideResults) -> shapely.MultiPolygon:
        path = self._file(slide)
        return read_regions(path, slide.scan.bounds[:2]) if slide.scan and path.exists() else shapely.MultiPolygon()

    def add_region(self, slide: SlideResults, outline: list[tuple[float, float]]) -> None:
        if not (drawn := polygons_of([shapely.make_valid(shapely.Polygon(outline), method="structure")])):
            raise UsageError("That line encloses nothing. Draw around an area.")
        self._change(slide, lambda pieces: polygons_of([shapely.union_all([*pieces, *drawn])]))

    def remove_region(self, slide: SlideResults, number: int) -> None:
        self._change(slide, lambda pieces: pieces[:number] + pieces[number + 1 :])

    def _change(self, slide: SlideResults, change: Callable[[list[shapely.Polygon]], list[shapely.Polygon]]) -> None:
        if not slide.scan:
            raise UsageError("Regions can be excluded only from slides that wsi-pipeline has segmented.")
        with self._lock():
            if not (pieces := change(list(self.regions(slide).geoms))):
                self._file(slide).unlink(missing_ok=True)
                return
            document = tissue_geojson(shapely.MultiPolygon(pieces), slide.scan.bounds[:2], IGNORED)
            write_atomic(self._file(slide), json.dumps(document))

    def _file(self, slide: SlideResults) -> Path:
        return self.regions_folder / f"{slide.id}.geojson"

    def _rows(self) -> list[dict[str, str]]:
        if not self.table.exists():
            return []
        table = read_table(self.table, COLUMNS)
        names = [own if (own := name.lower().replace(" ", "_")) in COLUMNS else name for name in table.names]
        rows = [dict(zip(names, map(plain_text, row), strict=True)) for row in table.rows]
        slides = map(plain_text, table.column("slide_id"))
        return [row | {"slide_id": slide} for row, slide in zip(rows, slides, strict=True) if slide]

    def _lock(self) -> AbstractContextManager[None]:
        self.folder.prepare()
        return self.folder.lock("notes", "review")
