"""The regions that are drawn on one slide in a review: adding, removing and restoring them, and the tiles they remove.

They are QuPath annotations in review/regions/<slide>.geojson, named "Region 1" and so on. A region keeps its number
while others come and go. Its id is a hash of its outline, so a request from a stale page cannot hit another region.
The examples for `select` are kept in the same way in review/examples/, each with its class, and remove no tile.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely import MultiPolygon
from shapely.geometry import mapping, shape

from wsi_pipeline.features.masking.review import Review
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.segment.geojson import tissue_geojson
from wsi_pipeline.stages.segment.outlines import polygons_of
from wsi_pipeline.stages.tile.mask import region_mask
from wsi_pipeline.stages.tile.regions.geojson import MALFORMED
from wsi_pipeline.stages.tile.regions.reading import read_region_file
from wsi_pipeline.stages.tile.regions.region import enclosed_areas
from wsi_pipeline.viewer.layers import flat_polygons
from wsi_pipeline.viewer.slide import SlideResults, TileGrid

IGNORED = {"name": "Ignore*", "color": [180, 180, 180]}  # QuPath's own class for such regions
NAME = re.compile(r"Region (\d+)")


@dataclass(frozen=True)
class DrawnRegion:
    """One annotation. `feature` is as the file has it, and `area` is in level-0 pixels."""

    feature: Json
    area: MultiPolygon
    number: int

    @property
    def id(self) -> str:
        return digest(self.area.wkb_hex)


@dataclass(frozen=True)
class SlideRegions:
    review: Review
    slide: SlideResults
    are_examples: bool = False

    @property
    def _file(self) -> Path:
        return (self.review.examples_file if self.are_examples else self.review.region_file)(self.slide.id)

    def describe(self) -> Json:
        """Return the regions, and the tiles that they remove by the very rule that `--review` applies."""
        regions = self._read()
        grid = self.slide.all_tiles if regions and not self.are_examples else None
        answer: Json = {"regions": [_describe(region, grid) for region in regions], "removed": None, "tiles": None}
        if grid:
            together = read_region_file(self._file, self.slide.origin)
            answer["removed"] = TileGrid(grid.corners[_removed(grid, together)], grid.side).as_json()
            answer["tiles"] = len(grid.corners)
        return answer

    def add(self, outline: list[tuple[float, float]], example_of: str = "") -> DrawnRegion:
        """Add what a line through these level-0 points encloses. An example needs its class."""
        if self.are_examples and not example_of:
            raise UsageError("Say what it is an example of, such as tumour.")
        area = MultiPolygon(enclosed_areas(shapely.Polygon(outline), (0, 0)))
        if area.is_empty:
            raise UsageError("That line encloses nothing. Draw around an area.")
        if self.slide.scan:
            x, y, width, height = self.slide.scan.bounds
            area = MultiPolygon(polygons_of([area.intersection(shapely.box(x, y, x + width, y + height))]))
        if area.is_empty:
            raise UsageError("That region lies outside the slide.")
        geometry = mapping(shapely.transform(area, lambda points: points - self.slide.origin))
        properties = {
            "objectType": "annotation",
            "classification": {"name": example_of} if self.are_examples else IGNORED,
        }
        return self.restore({"type": "Feature", "geometry": geometry, "properties": properties})

    def restore(self, feature: Json) -> DrawnRegion:
        """Put back a feature that `remove` returned, under its old number if that is free."""
        if not self.slide.takes_regions:
            raise UsageError("Regions need to know where the slide's tiles lie, and these features do not say.")
        with self.review.changing():
            regions = self._read()
            try:
                region = self._numbered(feature, taken={other.number for other in regions})
            except MALFORMED as error:
                raise UsageError(f"That is no region: {error}") from error
            twin = next((other for other in regions if other.id == region.id), None)
            if twin:
                return twin
            self._write([*regions, region])
        return region

    def remove(self, region_id: str) -> DrawnRegion | None:
        """Remove a region and return it, or None if it was gone already."""
        with self.review.changing():
            regions = self._read()
            removed = next((region for region in regions if region.id == region_id), None)
            if removed:
                self._write([region for region in regions if region is not removed])
        return removed

    def _read(self) -> list[DrawnRegion]:
        path = self._file
        regions: list[DrawnRegion] = []
        try:
            for feature in json.loads(path.read_bytes())["features"]:
                regions.append(self._numbered(feature, taken={region.number for region in regions}))
        except FileNotFoundError:
            return []
        except MALFORMED as error:
            raise UsageError(
                f"{path} is not a FeatureCollection of areas, as the viewer writes. Repair it, or move it elsewhere."
            ) from error
        return regions

    def _numbered(self, feature: Json, taken: set[int]) -> DrawnRegion:
        """Take a feature's number from its name, or give it the next one. A name of the user's own stays."""
        area = MultiPolygon(enclosed_areas(shape(feature["geometry"]), self.slide.origin))
        if area.is_empty:
            raise ValueError("it encloses nothing")
        properties = feature.get("properties") or {}
        name = properties.get("name", "")
        named = NAME.fullmatch(name)
        number = int(named[1]) if named and int(named[1]) not in taken else max(taken, default=0) + 1
        if named or not name:
            properties = properties | {"name": f"Region {number}"}
        return DrawnRegion(feature | {"properties": properties}, area, number)

    def _write(self, regions: list[DrawnRegion]) -> None:
        path = self._file
        if not regions:
            path.unlink()
            return
        document = tissue_geojson(MultiPolygon(), self.slide.origin)
        document["features"] = [region.feature for region in sorted(regions, key=lambda region: region.number)]
        write_atomic(path, json.dumps(document))


def _describe(region: DrawnRegion, grid: TileGrid | None) -> dict[str, Any]:
    points = shapely.get_coordinates(region.area)
    classification = region.feature["properties"].get("classification")
    left, top, right, bottom = region.area.bounds
    return {
        "id": region.id,
        "number": region.number,
        "class": classification.get("name") if isinstance(classification, dict) else classification,
        "polygons": flat_polygons(region.area),
        "top": points[points[:, 1].argmin()].tolist(),  # where its number is shown
        "extent": [left, top, right - left, bottom - top],
        "tiles": int(_removed(grid, region.area).sum()) if grid else None,
    }


def _removed(grid: TileGrid, area: MultiPolygon) -> np.ndarray:
    return ~region_mask(grid.corners, grid.side, exclude=area)
